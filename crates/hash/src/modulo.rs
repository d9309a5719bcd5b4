//! The hash modulo the number of backends: what consistent hashing is measured against.

use crate::{Backends, Placement, Stop, placement::scatter, size::Modulus};

/// Stops of a walk that follow the weights. Later ones do not, so that the lightest backend is
/// soon found whatever the others weigh.
const WEIGHTED_STOPS: u64 = 64;

/// `hash % n`, over the backends in order of name. It is even and fast, but any change to the
/// backends moves nearly every key. With unequal weights, each backend takes as many remainders
/// of the total weight as it weighs.
///
/// ```
/// use maglev_hash::{Backends, Modulo, Placement};
///
/// assert_eq!(Modulo::new(&Backends::new(["a", "b", "c"])?).owner(7), 1);
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Modulo {
    backends: Backends,
    modulus: Modulus,
    /// Running totals of the weights, or nothing when they are equal.
    ends: Vec<u64>,
}

impl Modulo {
    /// Mod N over these backends.
    pub fn new(backends: &Backends) -> Self {
        let mut ends = Vec::new();
        if !backends.is_uniform() {
            ends.extend(backends.iter().scan(0, |total, backend| {
                *total += u64::from(backend.weight());
                Some(*total)
            }));
        }
        let modulus = Modulus::new(ends.last().copied().unwrap_or(backends.len() as u64));
        Self { backends: backends.clone(), modulus, ends }
    }
}

impl Placement for Modulo {
    #[inline]
    fn backends(&self) -> &Backends {
        &self.backends
    }

    #[inline]
    fn first_stop(&self, hash: u64) -> Stop {
        let rest = self.modulus.reduce(hash);
        let backend = match self.ends.as_slice() {
            [] => rest as u16,
            ends => ends.partition_point(|&end| end <= rest) as u16,
        };
        Stop { backend, cursor: 0 }
    }

    fn next_stop(&self, hash: u64, previous: Stop) -> Stop {
        let hash = scatter(hash, previous.cursor);
        let backend = match previous.cursor {
            ..WEIGHTED_STOPS => self.first_stop(hash).backend,
            _ => (hash % self.backends.len() as u64) as u16,
        };
        Stop { backend, cursor: previous.cursor + 1 }
    }

    fn memory(&self) -> usize {
        size_of_val(&*self.ends)
    }
}
