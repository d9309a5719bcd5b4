//! The keys that only the proxy honours.

use ipnet::IpNet;
use std::{path::PathBuf, time::Duration};

/// The `[proxy]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    pub threads: usize,
    /// How long connections may go on after SIGTERM.
    pub shutdown_timeout: Duration,
    /// `-` is standard output.
    pub access_log: Option<PathBuf>,
}

/// A proxied service's own options.
#[derive(Clone, Debug, PartialEq)]
pub struct ProxyOptions {
    pub connect_timeout: Duration,
    /// Further backends to try after a failed connect.
    pub retries: u32,
    pub send_proxy: Option<ProxyProtocol>,
    /// Peers in these networks must send a PROXY header.
    pub accept_proxy: Vec<IpNet>,
    /// When present, the only clients served.
    pub allow: Option<Vec<IpNet>>,
    pub slow_start: Option<Duration>,
    /// Bounded loads: no backend holds more than this many times its fair share of flows.
    pub load_bound: Option<f64>,
    /// TCP connections or UDP sessions, for the whole service.
    pub max_connections: Option<u32>,
    /// Idle time before TCP keepalive probes, on both sides.
    pub keepalive: Option<Duration>,
    /// A UDP session ends after this many replies to each request.
    pub replies: Option<u32>,
    /// Bind `listen` even if the host does not have the address yet.
    pub free_bind: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProxyProtocol {
    V1,
    V2,
}
