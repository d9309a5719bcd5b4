//! The algorithms by name, and which settings each one has.

use anyhow::{Context, ensure};
use maglev_hash::{Algorithm, Fill, Ring, Slots, TableSize};
use serde::Serialize;

/// Tokens are allocated for this many replicas whatever is asked later, so that a key's owner
/// does not depend on how many of its replicas are printed.
const ALLOCATED_FOR: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum AlgorithmName {
    /// Maglev's table
    Maglev,
    /// A ring with virtual nodes
    Ring,
    /// Highest random weight
    Rendezvous,
    /// The hash modulo the number of backends
    Modulo,
    /// Jump hash, over the backends in the order given; no weights
    Jump,
    /// Fixed slots; with 16384 of them, keys are hashed as in Redis Cluster
    Slots,
    /// libketama's ring
    Ketama,
    /// The ring of nginx's `hash ... consistent`
    Nginx,
    /// A ring with tokens placed to even the load, for the backends in the order given
    Allocated,
}

impl AlgorithmName {
    pub fn has_points(self) -> bool {
        matches!(self, Self::Ring | Self::Allocated)
    }

    pub fn has_slots(self, as_table: bool) -> bool {
        self == Self::Slots || self.fill(0).is_some_and(|fill| as_table || fill == Fill::Maglev)
    }

    /// Whether a service can use it.
    pub fn is_for_services(self) -> bool {
        self == Self::Nginx || self.fill(0).is_some()
    }

    fn fill(self, points: u32) -> Option<Fill> {
        match self {
            Self::Maglev => Some(Fill::Maglev),
            Self::Ring => Some(Fill::Ring { points }),
            Self::Rendezvous => Some(Fill::Rendezvous),
            Self::Modulo => Some(Fill::Modulo),
            _ => None,
        }
    }

    /// The algorithm with these settings or their defaults: in its own form, or as services use it.
    pub fn algorithm(
        self,
        as_table: bool,
        slots: Option<u32>,
        points: Option<u32>,
    ) -> anyhow::Result<Algorithm> {
        ensure!(
            !as_table || self.is_for_services(),
            "services cannot use {self}: leave out --as-table"
        );
        let tokens = points.unwrap_or(Ring::DEFAULT_TOKENS);
        let points = points.unwrap_or(Ring::DEFAULT_POINTS);
        let table = |fill| {
            let size = slots.map_or(Ok(TableSize::DEFAULT), |slots| TableSize::new(slots.into()));
            Ok(Algorithm::Table(fill, size.context("--table-size")?))
        };
        if let Some(fill) = self.fill(points).filter(|_| as_table) {
            return table(fill);
        }
        Ok(match self {
            Self::Maglev => return table(Fill::Maglev),
            Self::Ring => Algorithm::Ring { points },
            Self::Rendezvous => Algorithm::Rendezvous,
            Self::Modulo => Algorithm::Modulo,
            Self::Jump => Algorithm::Jump,
            Self::Slots => Algorithm::Slots { count: slots.unwrap_or(Slots::REDIS) },
            Self::Ketama => Algorithm::Ketama,
            Self::Nginx => Algorithm::Nginx,
            Self::Allocated => Algorithm::Allocated { tokens, replicas: ALLOCATED_FOR },
        })
    }
}

/// The number of slots and the points for each unit of weight, where the algorithm has them.
pub fn settings(algorithm: Algorithm) -> (Option<u32>, Option<u32>) {
    match algorithm {
        Algorithm::Table(Fill::Ring { points }, size) => (Some(size.get()), Some(points)),
        Algorithm::Table(_, size) => (Some(size.get()), None),
        Algorithm::Slots { count } => (Some(count), None),
        Algorithm::Ring { points } | Algorithm::Allocated { tokens: points, .. } => {
            (None, Some(points))
        }
        _ => (None, None),
    }
}
