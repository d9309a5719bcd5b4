//! Consistent hashing with bounded loads (Mirrokni, Thorup and Zadimoghaddam).

use crate::{Error, Placement};

/// The most load that bounded loads let a backend hold, of `total` in all, if it has `weight` out
/// of `total_weight`. [`Bounded`] applies it; use it directly where loads are counted elsewhere.
#[inline]
pub fn load_limit(factor: f64, total: u64, weight: u32, total_weight: u64) -> u64 {
    (factor * total as f64 * f64::from(weight) / total_weight as f64).ceil() as u64
}

/// Counts the work in progress on each backend, and passes a key along its walk while a backend
/// is full. No backend is taken above `factor` times its fair share, rounded up.
///
/// ```
/// use maglev_hash::{Backends, Bounded, Ring};
///
/// let ring = Ring::new(&Backends::new(["a", "b", "c", "d"])?, 160)?;
/// let mut pool = Bounded::new(ring, 1.25)?;
/// let taken: Vec<usize> = (0..80).map(|_| pool.acquire("one hot key")).collect();
/// assert_eq!(pool.loads().iter().max(), Some(&25));
/// taken.into_iter().for_each(|index| pool.release(index));
/// assert_eq!(pool.loads(), [0; 4]);
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Bounded<P> {
    placement: P,
    factor: f64,
    total_weight: u64,
    loads: Vec<u64>,
    total: u64,
}

impl<P: Placement> Bounded<P> {
    /// Starts with no load. `factor` is at least 1; 1.25 is usual.
    pub fn new(placement: P, factor: f64) -> Result<Self, Error> {
        if !(1.0..).contains(&factor) {
            return Err(Error::LoadFactor);
        }
        // Backends that own no key are on no walk, so the others must have room for everything.
        let backends = placement.backends();
        let total_weight = if placement.reachable() == backends.len() {
            backends.total_weight()
        } else {
            placement.walk(0).map(|index| u64::from(backends[index].weight())).sum()
        };
        let loads = vec![0; backends.len()];
        Ok(Self { placement, factor, total_weight, loads, total: 0 })
    }

    /// Adds one unit of load to the first backend on the key's walk that has room, and returns its index.
    pub fn acquire(&mut self, key: impl AsRef<[u8]>) -> usize {
        let hash = self.placement.hash(key.as_ref());
        self.total += 1;
        let has_room = |&index: &usize| {
            let weight = self.placement.backends()[index].weight();
            self.loads[index] < load_limit(self.factor, self.total, weight, self.total_weight)
        };
        // The limits add up to more than the load, so somebody has room.
        let found = self.placement.walk(hash).find(has_room);
        let index = found.unwrap_or_else(|| self.placement.owner(hash));
        self.loads[index] += 1;
        index
    }

    /// Takes one unit of load off this backend, if it has any.
    pub fn release(&mut self, index: usize) {
        if let Some(load @ 1..) = self.loads.get_mut(index) {
            *load -= 1;
            self.total -= 1;
        }
    }

    /// Each backend's load.
    pub fn loads(&self) -> &[u64] {
        &self.loads
    }

    /// The placement underneath.
    pub fn placement(&self) -> &P {
        &self.placement
    }
}
