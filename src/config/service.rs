//! A `[[service]]` section.

use super::{HashOn, Health, Name, Passive, Protocol, ProxyOptions};
use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: Name,
    /// Port 0 stands for `ADDR:*`, every port, which only the packet path serves.
    pub listen: SocketAddr,
    pub protocol: Protocol,
    pub forward: Forward,
    pub algorithm: Algorithm,
    pub hash_on: HashOn,
    pub table_size: u32,
    pub points: u32,
    pub idle_timeout: Duration,
    pub fail_open: bool,
    pub on_down: OnDown,
    /// How long a draining or removed backend keeps its flows.
    pub drain_timeout: Option<Duration>,
    pub tracking: bool,
    pub second_chance: bool,
    pub preserve_client: bool,
    pub source_addresses: Vec<IpAddr>,
    pub announce_address: bool,
    pub proxy: ProxyOptions,
    pub health: Option<Arc<Health>>,
    pub passive: Option<Passive>,
    /// As the file lists them. Data planes use the snapshot's backends instead.
    pub backends: Vec<Backend>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub name: Name,
    pub target: Target,
    pub weight: u32,
    pub backup: bool,
    pub max_connections: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Address(SocketAddr),
    /// One backend for each A and AAAA record.
    Host(Name, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Forward {
    Proxy,
    Nat,
    L2,
    Ipip,
    Gre,
    Gue,
}

impl Forward {
    /// Whether the packet path carries the service.
    pub fn is_packet(self) -> bool {
        self != Self::Proxy
    }

    /// Whether backends hold the service's address and answer clients directly.
    pub fn is_direct_return(self) -> bool {
        !matches!(self, Self::Proxy | Self::Nat)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    Maglev,
    Ring,
    Rendezvous,
    Modulo,
    Nginx,
    LeastConnections,
}

/// What happens to a backend's TCP flows when it goes down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDown {
    Keep,
    Close,
}
