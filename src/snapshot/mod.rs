//! What the control plane publishes. A snapshot holds every service's backends and table, and never
//! changes.

mod cache;
mod moves;
mod table;

pub use cache::{TableCache, TableRequest};
pub use moves::SlotMoves;
pub use table::{LookupTable, TABLE_BUILDS};

use crate::config::{Config, Name, ServiceConfig};
use maglev_packet::flow_hash;
use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Instant};

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// Rises by one with each change.
    pub generation: u64,
    pub config: Arc<Config>,
    /// In the file's order. A service's `Arc` stays the same while nothing about it changes.
    pub services: Vec<Arc<ServiceSnapshot>>,
}

impl Snapshot {
    pub fn service(&self, name: &str) -> Option<&Arc<ServiceSnapshot>> {
        self.services.iter().find(|service| &*service.config.name == name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSnapshot {
    pub config: Arc<ServiceConfig>,
    /// Primaries by name, then backups by name. No two share a name or an address.
    pub backends: Vec<BackendSnapshot>,
    /// Where new flows go, or `None` if no backend takes them. Services with one pool share it.
    pub table: Option<Arc<LookupTable>>,
    /// Some sources or checks have not reported yet. Until they have, the packet path keeps the
    /// table that it took over from an earlier process.
    pub starting: bool,
    /// Backends, current or removed, whose flows must end now: TCP is reset and UDP moves. Sorted.
    pub evicted: Vec<SocketAddr>,
    /// Backends, down or removed, whose hosts do not answer at all. One that refuses a connect or
    /// gives a wrong answer is not among them. Sorted.
    pub silent: Vec<SocketAddr>,
    /// Slots that have changed backend, over all changes so far.
    pub slots_moved: u64,
    /// The latest change that moved a slot.
    pub last_moves: Option<Arc<SlotMoves>>,
}

impl ServiceSnapshot {
    /// The hash that places a flow from `client` to the address `local`.
    pub fn hash(&self, client: SocketAddr, local: SocketAddr) -> u64 {
        let config = &self.config;
        let own = self.table.as_ref().and_then(|table| table.own_hash(client.ip()));
        own.unwrap_or_else(|| {
            flow_hash(config.pool.hash_on, config.listener.protocol, client, local)
        })
    }

    /// The index of the backend that the table gives this flow.
    pub fn choose(&self, client: SocketAddr, local: SocketAddr) -> Option<usize> {
        self.table.as_ref()?.owner(self.hash(client, local))
    }

    /// The serving backends in this flow's order of preference. The first is the chosen one, and
    /// each next one is used if those before it fail.
    pub fn candidates(&self, client: SocketAddr, local: SocketAddr) -> impl Iterator<Item = usize> {
        let hash = self.hash(client, local);
        let walk = self.table.iter().flat_map(move |table| table.walk(hash));
        walk.filter(|&index| self.backends[index].serving)
    }

    /// The fraction of new flows that the table gives the backend at `index`.
    pub fn share(&self, index: usize) -> f64 {
        self.table.as_ref().and_then(|table| table.shares().get(index).copied()).unwrap_or(0.0)
    }

    /// The table's slots, or none if it has no table.
    pub fn slots(&self) -> &[u16] {
        self.table.as_ref().map_or(&[], |table| table.slots())
    }

    /// For each backend of `old`, the index of the backend here that has the same address, or
    /// `u16::MAX` if there is none.
    pub fn renumber(&self, old: &Self) -> Vec<u16> {
        let index: HashMap<_, u16> = self.backends.iter().map(|b| b.address).zip(0..).collect();
        old.backends.iter().map(|b| index.get(&b.address).map_or(u16::MAX, |&i| i)).collect()
    }

    pub fn evicts(&self, backend: SocketAddr) -> bool {
        self.evicted.binary_search(&backend).is_ok()
    }

    pub fn is_silent(&self, backend: SocketAddr) -> bool {
        self.silent.binary_search(&backend).is_ok()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackendSnapshot {
    pub name: Name,
    /// The port is 0 under a service on every port.
    pub address: SocketAddr,
    pub weight: u32,
    pub backup: bool,
    pub max_connections: Option<u32>,
    /// It keeps its flows and gets no new ones: by command, by weight 0, or because its source says
    /// so.
    pub draining: bool,
    /// Its health check fails, or its source says that it is down. With no check, its host does not
    /// answer ARP or neighbour discovery.
    pub down: bool,
    /// Its first check has not finished.
    pub checking: bool,
    /// It gets no new flows for a while, because of failed connects or ICMP errors.
    pub ejected: bool,
    /// It takes new flows. This follows from the fields above, the other backends and `fail_open`.
    pub serving: bool,
    /// When it began serving, for slow start. `None` if it has served since its service started.
    pub serving_since: Option<Instant>,
    /// Why its check fails.
    pub failure: Option<Name>,
    /// How often it has gone down or come back up.
    pub health_changes: u64,
}
