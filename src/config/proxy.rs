//! The options that only the proxy supports.

use super::{Keyword, limits::SECOND};
use ipnet::IpNet;
use std::time::Duration;

/// What the proxy must do for one service.
#[derive(Clone, Debug)]
pub struct ProxyDuty {
    pub options: ProxyOptions,
    /// If the listener cannot be bound, that is no error: the proxy tries again later.
    pub is_optional: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProxyOptions {
    pub connect_timeout: Duration,
    /// How many more backends to try after a failed connect.
    pub retries: u32,
    pub send_proxy: Option<ProxyProtocol>,
    /// Peers in these networks must send a PROXY header.
    pub accept_proxy: Vec<IpNet>,
    pub slow_start: Option<Duration>,
    /// Bounded loads: no backend holds more than this many times its fair share of flows.
    pub load_bound: Option<f64>,
    /// TCP connections or UDP sessions, for the whole service.
    pub max_connections: Option<u32>,
    /// Idle time before TCP keepalive probes, on both sides.
    pub keepalive: Option<Duration>,
    /// A UDP session ends after this many replies to each request.
    pub replies: Option<u32>,
    /// Bind the listener even if the host does not have the address yet.
    pub free_bind: bool,
}

impl Default for ProxyOptions {
    fn default() -> Self {
        Self {
            connect_timeout: 5 * SECOND,
            retries: 3,
            send_proxy: None,
            accept_proxy: Vec::new(),
            slow_start: None,
            load_bound: None,
            max_connections: None,
            keepalive: None,
            replies: None,
            free_bind: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProxyProtocol {
    V1,
    V2,
}

impl Keyword for ProxyProtocol {
    const WORDS: &[(&str, Self)] = &[("v1", Self::V1), ("v2", Self::V2)];
}
