//! The keys that only the proxy honours.

use super::{
    Algorithm, Keyword, Protocol,
    limits::{DAY, HOUR, MILLISECOND, SECOND},
    network,
    reader::{Result, Section, Value},
};
use ipnet::IpNet;
use std::{num::NonZero, path::PathBuf, thread, time::Duration};

/// The `[proxy]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    pub threads: usize,
    /// How long connections may go on after SIGTERM.
    pub shutdown_timeout: Duration,
    /// `-` is standard output.
    pub access_log: Option<PathBuf>,
}

impl Proxy {
    pub(super) fn read(s: &mut Section) -> Result<Self> {
        let cores = || thread::available_parallelism().map_or(1, NonZero::get);
        let log = |v: Value| if v.text()? == "-" { Ok("-".into()) } else { v.path() };
        Ok(Self {
            threads: s.get("threads", |v| v.number(1..=1024))?.unwrap_or_else(cores),
            shutdown_timeout: s
                .get("shutdown_timeout", |v| v.duration(Duration::ZERO..=DAY))?
                .unwrap_or(30 * SECOND),
            access_log: s.get("access_log", log)?,
        })
    }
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

impl ProxyOptions {
    pub(super) fn read(s: &mut Section, protocol: Protocol, algorithm: Algorithm) -> Result<Self> {
        let options = Self {
            connect_timeout: s
                .get("connect_timeout", |v| v.duration(MILLISECOND..=HOUR))?
                .unwrap_or(5 * SECOND),
            retries: s.get("retries", |v| v.number(0..=100))?.unwrap_or(3),
            send_proxy: s.get("send_proxy", Value::keyword)?,
            accept_proxy: s
                .get("accept_proxy", |v| v.list(|v| v.parsed(network)))?
                .unwrap_or_default(),
            slow_start: s.get("slow_start", |v| v.duration(MILLISECOND..=DAY))?,
            load_bound: s.get("load_bound", load_bound)?,
            max_connections: s.get("max_connections", |v| v.number(1..=u32::MAX))?,
            keepalive: s.get("keepalive", |v| v.duration(SECOND..=9 * HOUR))?,
            replies: s.get("replies", |v| v.number(1..=u32::MAX))?,
            free_bind: s.get("free_bind", Value::flag)?.unwrap_or(false),
        };
        let tcp_only = ["connect_timeout", "retries", "send_proxy", "accept_proxy", "keepalive"];
        s.refuse(protocol != Protocol::Tcp, &tcp_only, "needs protocol = \"tcp\"")?;
        s.refuse(protocol != Protocol::Udp, &["replies"], "needs protocol = \"udp\"")?;
        s.refuse(
            algorithm == Algorithm::LeastConnections,
            &["load_bound"],
            "least-connections evens the load already: remove this",
        )?;
        Ok(options)
    }
}

fn load_bound(value: Value) -> Result<f64> {
    Some(value.float()?)
        .filter(|bound| (1.0..=100.0).contains(bound))
        .ok_or_else(|| value.fault("must be from 1 to 100; 1.25 is usual"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProxyProtocol {
    V1,
    V2,
}

impl Keyword for ProxyProtocol {
    const WORDS: &[(&str, Self)] = &[("v1", Self::V1), ("v2", Self::V2)];
}
