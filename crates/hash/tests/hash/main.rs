//! The library, through its public interface.

mod balance;
mod known_answers;
mod limits;
mod properties;

use maglev_hash::{Algorithm, Backends, Fill, TableSize};

const FILLS: [Fill; 4] = [Fill::Maglev, Fill::Ring { points: 40 }, Fill::Rendezvous, Fill::Modulo];
const ALLOCATED: Algorithm = Algorithm::Allocated { tokens: 16, replicas: 3 };

fn size(slots: u64) -> TableSize {
    TableSize::new(slots).unwrap()
}

fn every_algorithm() -> impl Iterator<Item = Algorithm> {
    FILLS.map(|fill| Algorithm::Table(fill, size(2003))).into_iter().chain([
        Algorithm::Ring { points: 40 },
        ALLOCATED,
        Algorithm::Ketama,
        Algorithm::Nginx,
        Algorithm::Rendezvous,
        Algorithm::Jump,
        Algorithm::Slots { count: 2048 },
        Algorithm::Slots { count: 16384 },
        Algorithm::Modulo,
    ])
}

fn pool(weights: impl IntoIterator<Item = u32>) -> Backends {
    let named = weights.into_iter().enumerate().map(|(n, weight)| (format!("node-{n:05}"), weight));
    Backends::weighted(named).unwrap()
}

fn equal(count: usize) -> Backends {
    pool(vec![1; count])
}

fn keys(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|n| format!("key-{n}"))
}
