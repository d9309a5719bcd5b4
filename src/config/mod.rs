//! The configuration: what services exist, and the settings of the process.
//!
//! A [`ServiceConfig`] is a [`Listener`], a [`Pool`] and a [`Forwarding`]. These types know nothing
//! of TOML. `file` reads them from a config file, and `validate` holds the rules that they must
//! pass, wherever they come from.

pub mod affinity;
mod allow;
mod backend;
mod file;
mod forwarding;
mod health;
pub mod limits;
mod listener;
mod pool;
mod proxy;
mod service;
mod settings;
#[cfg(test)]
mod tests;
mod validate;

pub use allow::{AllowList, network};
pub use backend::{BackendConfig, BackendTarget, EndpointSource, unbracket};
pub use file::{ConfigError, ConfigText};
pub use forwarding::{
    DirectOptions, Encapsulation, ForwardMode, Forwarding, NatOptions, NatSource,
};
pub use health::{Check, Ejection, Health, Http, Trust};
pub use listener::Listener;
pub use maglev_api::Name;
pub use maglev_packet::{HashOn, Protocol};
pub use pool::{OnDown, Pool, PoolAlgorithm};
pub use proxy::{ProxyDuty, ProxyOptions, ProxyProtocol};
pub use service::ServiceConfig;
pub use settings::{AdminSettings, FleetSettings, Hook, PacketSettings, ProxySettings};
pub use validate::{Invalid, KeyPath, ValidServices};

use std::{collections::BTreeSet, mem::discriminant, net::SocketAddr, sync::Arc};
use unicode_normalization::UnicodeNormalization;

/// A whole configuration, with every default filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub admin: AdminSettings,
    pub proxy: ProxySettings,
    pub packet: PacketSettings,
    pub fleet: FleetSettings,
    /// The `[dns]` section's servers. If it is empty, the host's resolver is used.
    pub name_servers: Vec<SocketAddr>,
    /// They come from [`ValidServices`], so they have passed every rule.
    pub services: Vec<Arc<ServiceConfig>>,
}

impl Config {
    /// The sources that the pools take backends from.
    pub fn sources(&self) -> BTreeSet<&EndpointSource> {
        let backends = self.services.iter().flat_map(|service| &service.pool.backends);
        backends.filter_map(|backend| backend.target.source()).collect()
    }
}

/// An enum whose variants are written as words, in the file and in the API.
pub trait Keyword: Copy + 'static {
    const WORDS: &[(&str, Self)];

    /// The word for this variant.
    fn word(self) -> &'static str {
        let is_same = |(_, other): &&(_, Self)| discriminant(other) == discriminant(&self);
        Self::WORDS.iter().find(is_same).map_or("", |(word, _)| word)
    }
}

/// Checks the length of a service's or a backend's name, and normalizes it.
fn name(text: &str) -> Result<Name, String> {
    check_name_length(text).map(|()| normal(text))
}

fn check_name_length(name: &str) -> Result<(), String> {
    match (1..=limits::NAME_BYTES).contains(&name.len()) {
        true => Ok(()),
        false => Err(format!("a name has 1 to {} bytes", limits::NAME_BYTES)),
    }
}

/// A name in Unicode's composed form (NFC). Names are hashed, so two names that look the same must
/// have the same bytes.
pub fn normal(name: &str) -> Name {
    name.nfc().collect::<String>().into()
}
