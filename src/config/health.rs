//! A service's `[service.health]` section.

use std::{ops::RangeInclusive, time::Duration};

/// How a backend is probed, and how many results make a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Health {
    pub check: Check,
    pub port: Option<u16>,
    pub interval: Duration,
    pub timeout: Duration,
    pub jitter: Duration,
    pub rise: u32,
    pub fall: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Check {
    Tcp { send: Vec<u8>, expect: Vec<u8> },
    Udp { send: Vec<u8>, expect: Vec<u8> },
    Http(Http),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Http {
    pub path: String,
    pub host: Option<String>,
    pub status: Vec<RangeInclusive<u16>>,
}

/// Ejection after failed connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passive {
    pub failures: u32,
    pub period: Duration,
}
