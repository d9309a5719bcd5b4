//! A pool: backends, and how they are checked and chosen.

use super::{BackendConfig, Ejection, HashOn, Health, Keyword, limits};
use maglev_hash::{Ring, TableSize};
use std::{net::IpAddr, sync::Arc, time::Duration};

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// As configured, sorted by name. Data planes use the snapshot's backends, which also include
    /// those from commands and from sources.
    pub backends: Vec<BackendConfig>,
    pub algorithm: PoolAlgorithm,
    pub hash_on: HashOn,
    pub table_size: TableSize,
    /// The active check.
    pub health: Option<Arc<Health>>,
    /// The passive check.
    pub ejection: Option<Ejection>,
    /// When no backend is up, use those that are down.
    pub fail_open: bool,
    pub on_down: OnDown,
    /// How long a draining or removed backend keeps its flows.
    pub drain_timeout: Option<Duration>,
}

/// An empty pool with no checks.
impl Default for Pool {
    fn default() -> Self {
        Self {
            backends: Vec::new(),
            algorithm: PoolAlgorithm::Maglev,
            hash_on: HashOn::FiveTuple,
            table_size: TableSize::DEFAULT,
            health: None,
            ejection: None,
            fail_open: false,
            on_down: OnDown::Keep,
            drain_timeout: None,
        }
    }
}

impl Pool {
    /// The IP address of each backend that is configured by address.
    pub fn listed_hosts(&self) -> impl Iterator<Item = IpAddr> {
        self.backends.iter().filter_map(|backend| Some(backend.target.address()?.ip()))
    }

    /// Fails if the table cannot hold `count` backends whose weights add up to `weight`.
    pub fn can_hold(&self, count: usize, weight: u64) -> Result<(), String> {
        if count > limits::BACKENDS_PER_SERVICE {
            return Err(format!("over the limit of {} backends", limits::BACKENDS_PER_SERVICE));
        }
        self.table_size.check_fits(count).map_err(|error| error.to_string())?;
        if weight * u64::from(self.algorithm.ring_points().unwrap_or(0)) > limits::RING_POINTS {
            return Err(format!(
                "the ring would pass the limit of {} points: use smaller weights",
                limits::RING_POINTS
            ));
        }
        let scores = count as u64 * u64::from(self.table_size.get());
        if self.algorithm == PoolAlgorithm::Rendezvous && scores > limits::RENDEZVOUS_SCORES {
            return Err(format!(
                "table_size × backends passes rendezvous's limit of {}: use maglev",
                limits::RENDEZVOUS_SCORES
            ));
        }
        Ok(())
    }
}

/// How a pool chooses the backend for a new flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolAlgorithm {
    Maglev,
    Ring { points: u32 },
    Rendezvous,
    Modulo,
    Nginx,
    LeastConnections,
}

impl PoolAlgorithm {
    /// The points for each unit of weight, if it builds a ring.
    pub fn ring_points(self) -> Option<u32> {
        match self {
            Self::Ring { points } => Some(points),
            Self::Nginx => Some(Ring::DEFAULT_POINTS),
            Self::Maglev | Self::Rendezvous | Self::Modulo | Self::LeastConnections => None,
        }
    }
}

/// What happens to a backend's TCP flows when it goes down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDown {
    Keep,
    Close,
}

impl Keyword for PoolAlgorithm {
    const WORDS: &[(&str, Self)] = &[
        ("maglev", Self::Maglev),
        ("ring", Self::Ring { points: Ring::DEFAULT_POINTS }),
        ("rendezvous", Self::Rendezvous),
        ("modulo", Self::Modulo),
        ("nginx", Self::Nginx),
        ("least-connections", Self::LeastConnections),
    ];
}

impl Keyword for OnDown {
    const WORDS: &[(&str, Self)] = &[("keep", Self::Keep), ("close", Self::Close)];
}

impl Keyword for HashOn {
    const WORDS: &[(&str, Self)] = &[("5-tuple", Self::FiveTuple), ("source", Self::Source)];
}
