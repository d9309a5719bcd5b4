//! How a pool's backends are checked: by probes, and by what happens to real traffic.

use super::limits::SECOND;
use hyper::http::uri::{Authority, PathAndQuery};
use rustls::pki_types::CertificateDer;
use std::{ops::RangeInclusive, time::Duration};

/// An active check: how a backend is probed, and how many results in a row change its state.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Health {
    pub check: Check,
    pub port: Option<u16>,
    pub interval: Duration,
    pub timeout: Duration,
    /// Each wait is longer or shorter than `interval` by up to this much.
    pub jitter: Duration,
    pub rise: u32,
    pub fall: u32,
    /// Whether a probe starts with a PROXY header, in a service that sends such headers.
    pub send_proxy: Option<bool>,
}

impl Health {
    /// `check` on the backend's own port, with the default timing.
    pub fn new(check: Check) -> Self {
        let interval = 2 * SECOND;
        let (timeout, jitter) = (interval, interval / 10);
        Self { check, port: None, interval, timeout, jitter, rise: 2, fall: 3, send_proxy: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Check {
    Tcp {
        send: Vec<u8>,
        expect: Vec<u8>,
    },
    Udp {
        send: Vec<u8>,
        expect: Vec<u8>,
    },
    Http(Http),
    /// Whether the backend's host answers ARP or neighbour discovery. The control plane uses it
    /// for a pool that has no check.
    Neighbour,
}

impl Check {
    /// The check that only asks whether a TCP port is open.
    pub const CONNECT: Self = Self::Tcp { send: Vec::new(), expect: Vec::new() };
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Http {
    pub path: PathAndQuery,
    pub host: Option<Authority>,
    pub status: Vec<RangeInclusive<u16>>,
    /// What the body must contain.
    pub expect: Vec<u8>,
    pub tls: Option<Trust>,
}

/// Which certificates an HTTPS check accepts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trust {
    System,
    Roots(Vec<CertificateDer<'static>>),
    Anyone,
}

/// A passive check: after this many failed connects or ICMP errors in a row, a backend gets no new
/// flows for `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ejection {
    pub failures: u32,
    pub period: Duration,
}
