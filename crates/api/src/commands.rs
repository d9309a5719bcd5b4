//! The requests that change a balancer, and their replies.

use crate::{Name, OverrideStatus};
use serde::{Deserialize, Serialize};
use std::{fmt, net::SocketAddr, ops::Not};

/// An operator's command about one backend.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackendCommand {
    pub action: Action,
    pub service: String,
    /// A name or an address; for `add`, an address.
    pub backend: String,
    /// For `weight`, and optionally for `add`.
    pub weight: Option<u32>,
    /// For `add`.
    pub name: Option<String>,
    /// For `add`.
    #[serde(default)]
    pub backup: bool,
}

impl BackendCommand {
    pub fn new(action: Action, service: &str, backend: &str) -> Self {
        let (service, backend) = (service.into(), backend.into());
        Self { action, service, backend, weight: None, name: None, backup: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Add a backend that the file does not list
    Add,
    /// Take a backend out of the table; its flows go on
    Remove,
    /// Send a backend no new flows, and move nobody else's
    #[cfg_attr(feature = "clap", value(alias = "disable"))]
    Drain,
    /// Undo a drain, a removal or a weight of 0
    Enable,
    /// Change a backend's weight
    Weight,
    /// Go back to what the file says
    Reset,
}

impl Action {
    /// Describes the result of this action. `left` is the backend's override afterwards.
    pub fn outcome(self, left: Option<&Override>) -> String {
        match left {
            Some(left) => left.to_string(),
            None if self == Self::Remove => "removed".into(),
            None => "as configured".into(),
        }
    }
}

/// What commands have changed about one backend, compared with the config file.
///
/// The balancer also stores this in `overrides.json`, so every release must read the earlier forms.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Override {
    /// The backend's address. With it, a drain still holds if the file renames the backend.
    pub address: Name,
    /// The file does not list it.
    #[serde(skip_serializing_if = "Not::not")]
    pub added: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub backup: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub removed: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub drained: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let weight = self.weight.map(|weight| format!("weight {weight}"));
        let parts = [
            self.added.then_some("added"),
            self.removed.then_some("removed"),
            self.drained.then_some("drained"),
            weight.as_deref(),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

/// The reply to a command about a backend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendChanged {
    pub backend: Name,
    /// Its address, or those of its DNS name.
    pub addresses: Vec<SocketAddr>,
    #[serde(rename = "override")]
    pub change: Option<Override>,
    /// How many of the service's backends take new flows now.
    pub serving: usize,
}

/// The reply to a reload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub generation: u64,
    pub services: usize,
    pub overrides: Vec<OverrideStatus>,
}

/// The reply to an upgrade: the process that serves now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upgraded {
    pub pid: u32,
    pub version: String,
}
