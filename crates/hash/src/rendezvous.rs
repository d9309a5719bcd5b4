//! Weighted rendezvous (highest random weight) hashing.

use crate::{Backends, Placement, Stop};
use xxhash_rust::xxh64::xxh64;

/// Every backend draws a number for the key, and the best draw, scaled by weight, wins.
#[derive(Clone, Debug)]
pub struct Rendezvous {
    backends: Backends,
    seeds: Vec<u64>,
}

impl Rendezvous {
    /// Rendezvous hashing over these backends.
    pub fn new(backends: &Backends) -> Self {
        let seeds = backends.iter().map(|b| xxh64(b.name().as_bytes(), 0)).collect();
        Self { backends: backends.clone(), seeds }
    }

    fn rank(&self, hash: u64, index: usize) -> (u64, u32, usize) {
        let seed = self.seeds[index] ^ hash;
        let draw = draw(seed as u32, (seed >> 32) as u32);
        let wait = -libm::log1p(-(f64::from(draw) + 0.5) / 4_294_967_296.0);
        ((wait / f64::from(self.backends[index].weight())).to_bits(), draw, index)
    }
}

fn draw(low: u32, high: u32) -> u32 {
    let x = low.wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 15)).wrapping_add(high).wrapping_mul(0xc2b2_ae35);
    (x ^ (x >> 16)).wrapping_mul(0x9e37_79b1)
}

impl Placement for Rendezvous {
    fn backends(&self) -> &Backends {
        &self.backends
    }

    fn first_stop(&self, hash: u64) -> Stop {
        let best = (0..self.seeds.len()).map(|index| self.rank(hash, index)).min();
        Stop { backend: best.map_or(0, |rank| rank.2 as u16), cursor: 0 }
    }

    fn next_stop(&self, hash: u64, previous: Stop) -> Stop {
        let last = self.rank(hash, previous.backend.into());
        let ranks = (0..self.seeds.len()).map(|index| self.rank(hash, index));
        let best = ranks.filter(|rank| *rank > last).min();
        best.map_or_else(
            || self.first_stop(hash),
            |rank| Stop { backend: rank.2 as u16, cursor: 0 },
        )
    }

    fn memory(&self) -> usize {
        size_of_val(&*self.seeds)
    }
}
