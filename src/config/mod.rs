//! The checked configuration: every value here has passed the rules, and every default is filled in.

mod health;
mod proxy;
mod service;

pub use health::{Check, Health, Http, Passive};
pub use maglev_packet::{HashOn, Protocol};
pub use proxy::{Proxy, ProxyOptions, ProxyProtocol};
pub use service::{Algorithm, Backend, Forward, OnDown, Service, Target};

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

/// A service's or a backend's name.
pub type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub admin: Admin,
    pub proxy: Proxy,
    pub packet: Packet,
    pub services: Vec<Arc<Service>>,
}

/// The `[admin]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Admin {
    pub http: Option<SocketAddr>,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
}

/// The `[packet]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    /// When absent, the host's routes decide.
    pub interfaces: Option<Vec<String>>,
    pub hook: Hook,
    /// How many flows the flow table is sized for.
    pub flows: u32,
    pub pin_dir: Option<PathBuf>,
}

/// Where the packet path attaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Auto,
    Xdp,
    Tc,
}
