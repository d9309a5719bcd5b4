//! Weighted rendezvous (highest random weight) hashing.

use crate::{Backends, Placement, Stop};
use multiversion::multiversion;
use xxhash_rust::xxh64::xxh64;

/// Draws lie below this.
const RANGE: f64 = 4_294_967_296.0;
/// Covers the rounding in an `f32` estimate, many times over.
const SLACK: f64 = 1.000_01;

/// Every backend draws a number for the key, and they queue in order of their draws. Any change
/// moves the fewest keys possible, and a lookup takes time in proportion to the number of backends.
///
/// A draw `u` between 0 and 1 stands for a wait of −ln(1 − `u`) ÷ weight, which makes a backend's
/// chance of coming first exactly its share of the weight.
///
/// ```
/// use maglev_hash::{Backends, Placement, Rendezvous};
///
/// let pool = Rendezvous::new(&Backends::weighted([("small", 1), ("large", 9)])?);
/// let large = (0..1000).filter(|n| pool.lookup(n.to_string()).name() == "large").count();
/// assert!((860..940).contains(&large));
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rendezvous {
    backends: Backends,
    /// The halves of each name's hash.
    low: Box<[u32]>,
    high: Box<[u32]>,
    /// 1 ÷ each weight, or nothing when they are equal.
    scales: Box<[f32]>,
}

/// A place in the queue: the wait's bits, which sort as it does, then the ticket.
type Rank = (u64, u64);

impl Rendezvous {
    /// Rendezvous hashing over these backends.
    pub fn new(backends: &Backends) -> Self {
        let seeds = backends.iter().map(|backend| xxh64(backend.name().as_bytes(), 0));
        let (low, high): (Vec<_>, Vec<_>) =
            seeds.map(|seed| (seed as u32, (seed >> 32) as u32)).unzip();
        let scales = match backends.is_uniform() {
            true => Box::default(),
            false => backends.iter().map(|backend| 1.0 / backend.weight() as f32).collect(),
        };
        Self { backends: backends.clone(), low: low.into(), high: high.into(), scales }
    }

    fn draw(&self, hash: u64, index: usize) -> u32 {
        draw(hash, self.low[index], self.high[index])
    }

    /// The wait is in units of 1 ÷ `RANGE`. `libm` gives the same bits on every platform.
    fn rank(&self, hash: u64, index: usize) -> Rank {
        let draw = self.draw(hash, index);
        let wait = -libm::log1p(-(f64::from(draw) + 0.5) / RANGE) * RANGE;
        ((wait / f64::from(self.backends[index].weight())).to_bits(), ticket(draw, index))
    }

    /// `u` ≤ −ln(1 − `u`) ≤ `u` ÷ (1 − `u`), which nearly always settles it without a logarithm.
    fn first_weighted(&self, hash: u64) -> u16 {
        let first = lowest_estimate(&self.low, &self.high, &self.scales, hash, 0);
        let second = lowest_estimate(&self.low, &self.high, &self.scales, hash, first + 1);
        let index = usize::from(first as u16);
        let above = f64::from(self.draw(hash, index)) + 1.0;
        let at_most = above * RANGE / (RANGE - above) * f64::from(self.scales[index]);
        if at_most * SLACK < f32::from_bits((second >> 16) as u32).into() {
            return first as u16;
        }
        self.next_weighted(hash, None).unwrap_or(first as u16)
    }

    fn next_weighted(&self, hash: u64, after: Option<Rank>) -> Option<u16> {
        let mut best: Option<Rank> = None;
        let mut limit = f64::INFINITY;
        for (index, &scale) in self.scales.iter().enumerate() {
            if f64::from(estimate(self.draw(hash, index), scale)) <= limit {
                let rank = self.rank(hash, index);
                if Some(rank) > after && best.is_none_or(|best| rank < best) {
                    best = Some(rank);
                    limit = f64::from_bits(rank.0) * SLACK;
                }
            }
        }
        best.map(|(_, ticket)| ticket as u16)
    }
}

impl Placement for Rendezvous {
    #[inline]
    fn backends(&self) -> &Backends {
        &self.backends
    }

    #[inline]
    fn first_stop(&self, hash: u64) -> Stop {
        let backend = match self.scales.is_empty() {
            true => lowest_ticket(&self.low, &self.high, hash, 0) as u16,
            false => self.first_weighted(hash),
        };
        Stop { backend, cursor: 0 }
    }

    fn next_stop(&self, hash: u64, previous: Stop) -> Stop {
        let index = usize::from(previous.backend);
        let backend = if self.scales.is_empty() {
            let from = ticket(self.draw(hash, index), index) + 1;
            lowest_ticket(&self.low, &self.high, hash, from) as u16
        } else {
            let next = self.next_weighted(hash, Some(self.rank(hash, index)));
            next.unwrap_or_else(|| self.first_weighted(hash))
        };
        Stop { backend, cursor: 0 }
    }

    fn memory(&self) -> usize {
        size_of_val(&*self.low) + size_of_val(&*self.high) + size_of_val(&*self.scales)
    }
}

/// Mixes all 64 bits of the key's hash and of the name's, in 32-bit steps that vectorise well.
#[inline(always)]
fn draw(hash: u64, low: u32, high: u32) -> u32 {
    let x = (low ^ hash as u32).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 15)).wrapping_add(high ^ (hash >> 32) as u32).wrapping_mul(0xc2b2_ae35);
    (x ^ (x >> 16)).wrapping_mul(0x9e37_79b1)
}

/// A value with its backend, which breaks ties.
#[inline(always)]
fn ticket(value: u32, index: usize) -> u64 {
    u64::from(value) << 16 | index as u64
}

/// A lower bound of the wait, but for rounding.
#[inline(always)]
fn estimate(draw: u32, scale: f32) -> f32 {
    (draw >> 1) as i32 as f32 * (2.0 * scale)
}

/// The lowest ticket from `from` on, or else the lowest of all.
#[inline(always)]
fn lowest(values: impl Iterator<Item = u32>, from: u64) -> u64 {
    let ahead = values.enumerate().map(|(index, value)| ticket(value, index).wrapping_sub(from));
    ahead.fold(u64::MAX, u64::min).wrapping_add(from)
}

#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn lowest_ticket(low: &[u32], high: &[u32], hash: u64, from: u64) -> u64 {
    lowest(low.iter().zip(high).map(|(&low, &high)| draw(hash, low, high)), from)
}

#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn lowest_estimate(low: &[u32], high: &[u32], scales: &[f32], hash: u64, from: u64) -> u64 {
    let draws = low.iter().zip(high).map(|(&low, &high)| draw(hash, low, high));
    lowest(draws.zip(scales).map(|(draw, &scale)| estimate(draw, scale).to_bits()), from)
}
