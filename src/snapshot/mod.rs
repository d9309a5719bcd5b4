//! What the control plane publishes: services, backends and tables, immutable and all at once.

mod table;

pub use table::Table;

use crate::config::{self, Name};
use std::{net::SocketAddr, sync::Arc, time::Instant};

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// Rises by one with each change.
    pub generation: u64,
    /// In the file's order. A service's `Arc` stays the same while nothing about it changes.
    pub services: Vec<Arc<Service>>,
}

impl Snapshot {
    pub fn service(&self, name: &str) -> Option<&Arc<Service>> {
        self.services.iter().find(|service| &*service.config.name == name)
    }
}

#[derive(Clone, Debug)]
pub struct Service {
    pub config: Arc<config::Service>,
    /// Primaries by name, then backups by name. No two share a name or an address.
    pub backends: Vec<Backend>,
    /// Where new flows go, or `None` if no backend takes them. Services with one pool share it.
    pub table: Option<Arc<Table>>,
    /// The first lookups and checks are not all in, so tables adopted from an earlier run stay.
    pub starting: bool,
    /// Backends, current or removed, whose flows must end now: TCP is reset and UDP moves. Sorted.
    pub evicted: Vec<SocketAddr>,
}

impl Service {
    pub fn evicts(&self, backend: SocketAddr) -> bool {
        self.evicted.binary_search(&backend).is_ok()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub name: Name,
    /// The port is 0 under a service on every port.
    pub address: SocketAddr,
    pub weight: u32,
    pub backup: bool,
    pub max_connections: Option<u32>,
    /// The operator wants no new flows here, by command or by weight 0.
    pub draining: bool,
    /// Its health check fails.
    pub down: bool,
    /// Its first check is not in.
    pub checking: bool,
    /// Set aside for a while after failed connects.
    pub ejected: bool,
    /// The outcome of the facts above, backups and `fail_open`: it takes new flows.
    pub serving: bool,
    /// When it began serving, for slow start. `None` if it has served since its service started.
    pub serving_since: Option<Instant>,
}
