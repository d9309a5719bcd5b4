//! The reply to `GET /v1/status`.

use crate::{Counters, Drops, FlowTable, Latency, Name, Override};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// Seconds since the Unix epoch.
    pub started: u64,
    pub file: Option<PathBuf>,
    pub http: Option<SocketAddr>,
    pub ready: bool,
    #[serde(default)]
    pub stopping: bool,
    /// `None` unless the config has a `route_table`.
    pub announcements: Option<Announcements>,
    pub generation: u64,
    pub reload_error: Option<String>,
    #[serde(default)]
    pub faults: Vec<FaultStatus>,
    pub services: Vec<ServiceStatus>,
    pub overrides: Vec<OverrideStatus>,
    pub drops: Drops,
    pub flow_table: Option<FlowTable>,
    pub events: Vec<Arc<LogEntry>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: Name,
    pub listen: String,
    pub protocol: String,
    pub forward: String,
    pub algorithm: String,
    pub table_size: u32,
    /// Sixteen hexadecimal digits, or `None` while no backend serves.
    pub fingerprint: Option<String>,
    pub slots_moved: u64,
    pub second_chance: Option<Chains>,
    pub starting: bool,
    /// Whether live flows are counted, which `drain --wait` needs.
    pub counts_flows: bool,
    pub warnings: Vec<String>,
    pub traffic: Counters,
    pub retries: u64,
    pub connect_latency: Option<Latency>,
    pub drops: Drops,
    pub backends: Vec<BackendStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendStatus {
    pub name: Name,
    pub address: SocketAddr,
    pub state: BackendState,
    pub serving: bool,
    pub draining: bool,
    pub ejected: bool,
    /// Its service has no health check.
    #[serde(default)]
    pub unchecked: bool,
    /// Whether its check passes, once that is known.
    pub healthy: Option<bool>,
    pub failure: Option<Name>,
    pub health_changes: u64,
    pub weight: u32,
    pub backup: bool,
    /// Its fraction of the table.
    pub share: f64,
    pub traffic: Counters,
}

/// A backend's state in one word. [`BackendStatus`] also has the separate facts behind it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendState {
    Up,
    /// A healthy backup that is not needed.
    Standby,
    Checking,
    Draining,
    Ejected,
    Down,
    /// No longer in the service, but it still has flows.
    Removed,
}

impl fmt::Display for BackendState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverrideStatus {
    pub service: Name,
    pub backend: Name,
    #[serde(flatten)]
    pub change: Override,
    /// Whether such a backend exists now. If not, the override applies when the backend returns.
    pub in_effect: bool,
}

/// Counts for a service that has `second_chance = true`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chains {
    /// Slots that list their new owner, and wait for the other balancers before they move to it.
    pub moving_slots: u64,
    /// How often a slot's list of earlier owners was full, and lost one.
    pub forgotten_owners: u64,
}

/// The service addresses for which a balancer announces routes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Announcements {
    /// Whether `maglev withdraw` is in force.
    pub withdrawn: bool,
    pub addresses: BTreeSet<IpAddr>,
}

/// One of the latest lines of the balancer's log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// RFC 3339, in UTC.
    pub time: String,
    pub warning: bool,
    pub text: String,
}

/// A problem on the host, which the balancer keeps trying to repair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultStatus {
    pub text: String,
    /// Whether traffic is being lost, which makes the balancer not ready.
    pub stops_traffic: bool,
}
