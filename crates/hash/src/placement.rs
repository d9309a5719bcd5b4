//! The one interface over every algorithm, and the walk that gives fallbacks and replicas.

use crate::{Backend, Backends};
use std::iter::FusedIterator;
use xxhash_rust::xxh3::xxh3_64;

/// Maps keys to backends.
///
/// Each key has an owner and, after it, a fixed order of the other backends: its *walk*. The walk
/// is the key's replica list, the order of its retries, and where it goes while its owner is down.
pub trait Placement {
    /// The backends that indices refer to.
    fn backends(&self) -> &Backends;

    /// The algorithm's hash of a key: 64-bit XXH3, unless it imitates another program.
    #[inline]
    fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64(key)
    }

    /// The first stop of this hash's walk.
    fn first_stop(&self, hash: u64) -> Stop;

    /// The stop after `previous`, which came from this placement and this hash. Stops never end,
    /// may repeat a backend, and in time reach every backend that owns any key.
    fn next_stop(&self, hash: u64, previous: Stop) -> Stop;

    /// How many backends own any key, which is the length of every walk.
    fn reachable(&self) -> usize {
        self.backends().len()
    }

    /// The bytes of heap that lookups use, apart from the backends themselves.
    fn memory(&self) -> usize;

    /// The index of the backend that owns this hash.
    #[inline]
    fn owner(&self, hash: u64) -> usize {
        self.first_stop(hash).backend.into()
    }

    /// The backend that owns this key.
    #[inline]
    fn lookup(&self, key: impl AsRef<[u8]>) -> &Backend {
        &self.backends()[self.owner(self.hash(key.as_ref()))]
    }

    /// The indices of distinct backends for this hash, its owner first.
    #[inline]
    fn walk(&self, hash: u64) -> Walk<'_, Self> {
        let seen = Seen::new(self.backends().len());
        Walk { placement: self, hash, stop: None, left: self.reachable(), seen }
    }

    /// Distinct backends for this key, its owner first: Dynamo's preference list.
    /// Use `take(r)` for `r` replicas, or `find` for the first that is up.
    #[inline]
    fn replicas(&self, key: impl AsRef<[u8]>) -> impl ExactSizeIterator<Item = &Backend> {
        self.walk(self.hash(key.as_ref())).map(|index| &self.backends()[index])
    }
}

/// One place on a walk. Only those who implement [`Placement`] need it.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    /// The index of the backend found there.
    pub backend: u16,
    /// Whatever the algorithm needs to go on from there.
    pub cursor: u64,
}

/// The iterator of [`Placement::walk`].
///
/// It does not allocate, unless it is taken past its 64th backend in a set of more than 1,024.
#[derive(Debug)]
pub struct Walk<'a, P: ?Sized> {
    placement: &'a P,
    hash: u64,
    stop: Option<Stop>,
    left: usize,
    seen: Seen,
}

impl<P: Placement + ?Sized> Iterator for Walk<'_, P> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.left = self.left.checked_sub(1)?;
        loop {
            let stop = match self.stop {
                None => self.placement.first_stop(self.hash),
                Some(previous) => self.placement.next_stop(self.hash, previous),
            };
            self.stop = Some(stop);
            if self.seen.insert(stop.backend) {
                return Some(stop.backend.into());
            }
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl<P: Placement + ?Sized> ExactSizeIterator for Walk<'_, P> {}
impl<P: Placement + ?Sized> FusedIterator for Walk<'_, P> {}

const INLINE_WORDS: usize = 64;

/// The backends that a walk has given so far.
#[derive(Debug)]
enum Seen {
    Bits([u16; INLINE_WORDS]),
    List([u16; INLINE_WORDS], usize),
    Spilled(Vec<u16>),
}

impl Seen {
    #[inline]
    fn new(backends: usize) -> Self {
        if backends <= INLINE_WORDS * 16 {
            Self::Bits([0; INLINE_WORDS])
        } else {
            Self::List([0; INLINE_WORDS], 0)
        }
    }

    /// Whether the backend is new.
    #[inline]
    fn insert(&mut self, backend: u16) -> bool {
        match self {
            Self::Bits(bits) => set_bit(bits, backend),
            Self::Spilled(bits) => set_bit(bits, backend),
            Self::List(list, len) if list[..*len].contains(&backend) => false,
            Self::List(list, INLINE_WORDS) => {
                let mut bits = vec![0; Backends::MAX.div_ceil(16)];
                for &seen in list.iter().chain([&backend]) {
                    set_bit(&mut bits, seen);
                }
                *self = Self::Spilled(bits);
                true
            }
            Self::List(list, len) => {
                list[*len] = backend;
                *len += 1;
                true
            }
        }
    }
}

#[inline]
fn set_bit(bits: &mut [u16], index: u16) -> bool {
    let (word, bit) = (&mut bits[usize::from(index / 16)], 1 << (index % 16));
    std::mem::replace(word, *word | bit) & bit == 0
}

/// Value `index` of the SplitMix64 sequence that starts at `seed`.
#[inline]
pub(crate) fn scatter(seed: u64, index: u64) -> u64 {
    let x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
