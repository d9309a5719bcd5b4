//! Jump consistent hash (Lamping and Veach).

use crate::{Backends, Error, Placement, Stop, placement::scatter};
use multiversion::multiversion;
use std::num::NonZeroU32;

/// Jump hash: no table, and even shares. Backends are numbered **in the order given**, so only
/// adding or removing the last one is cheap. It has no weights.
///
/// ```
/// use maglev_hash::{Backends, Jump, Placement};
///
/// let before = Jump::new(&Backends::new(["a", "b"])?)?;
/// let after = Jump::new(&Backends::new(["a", "b", "new"])?)?;
/// let owner = after.lookup("user:42");
/// assert!(owner.name() == "new" || owner == before.lookup("user:42"));
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Jump {
    backends: Backends,
}

impl Jump {
    /// Refuses backends whose weights differ.
    pub fn new(backends: &Backends) -> Result<Self, Error> {
        if !backends.is_uniform() {
            return Err(Error::JumpWithWeights);
        }
        Ok(Self { backends: backends.clone() })
    }

    #[inline]
    fn stop(&self, hash: u64, cursor: u64) -> Stop {
        let listed = self.backends.listed();
        Stop { backend: listed[bucket(hash, listed.len() as u32) as usize], cursor }
    }
}

impl Placement for Jump {
    #[inline]
    fn backends(&self) -> &Backends {
        &self.backends
    }

    #[inline]
    fn first_stop(&self, hash: u64) -> Stop {
        self.stop(hash, 0)
    }

    fn next_stop(&self, hash: u64, previous: Stop) -> Stop {
        self.stop(scatter(hash, previous.cursor), previous.cursor + 1)
    }

    fn memory(&self) -> usize {
        0
    }
}

/// The bucket, below `buckets`, of a 64-bit key, as the paper computes it.
///
/// ```
/// let buckets = std::num::NonZeroU32::new(100).unwrap();
/// assert_eq!(maglev_hash::jump(1, buckets), 55);
/// ```
pub fn jump(key: u64, buckets: NonZeroU32) -> u32 {
    bucket(key, buckets.get())
}

/// The paper's loop ends at a moment that the processor cannot predict, which costs more than
/// several jumps. So jumps are made in batches, whose first is nearly always enough.
#[multiversion(targets("x86_64+avx2+bmi2+lzcnt"))]
fn bucket(mut key: u64, buckets: u32) -> u32 {
    let batch = buckets.ilog2() + 2;
    let limit = f64::from(buckets);
    let (mut last, mut next) = (0.0, 0.0);
    loop {
        for _ in 0..batch {
            key = key.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
            let stretch = 2_147_483_648.0 / f64::from((key >> 33) as u32 + 1);
            next = ((next + 1.0) * stretch).floor();
            last = std::hint::select_unpredictable(next < limit, next, last);
        }
        if next >= limit {
            return last as u32;
        }
    }
}
