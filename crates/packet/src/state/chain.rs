//! Second chance: the other backends that may hold a flow, carried in its packets.
//!
//! A service's chains lie in the arena beside its table, two words for each slot.
//!
//! ```text
//!    63    48 47    32 31    16     8         7 4          3      2  0
//! 0 │ third  │ second │ first  │ names next │ doubtful │ no owner │ count │
//! 1 │ seventh│ sixth  │ fifth  │                fourth                    │
//! ```

use super::backend::{BackendId, BackendRow};
use super::maps::Arrays;
use super::words::Row;
use crate::access::{Word, steps};
use crate::wire::header::{Header, gue_chain};
use crate::wire::{Family, Frame, rewrite};

/// The most backends in a chain.
pub const MAX_LEN: usize = gue_chain::MAX_COUNT;
pub const WORDS_PER_SLOT: usize = 2;

/// The slot has no owner, so its packets start at the chain's first backend.
const OWNERLESS: u16 = 8;
/// Where the number of backends that are down or removed lies.
const DOUBTFUL_SHIFT: u32 = 4;
/// Only a later daemon reads this: see [`Chain::names_next`].
const NAMES_NEXT: u16 = 1 << 8;

/// The words for a chain of the first [`MAX_LEN`] of `ids`, which must all be of one family:
/// a count, then the ids. The last `doubtful` of them may not be running.
pub fn pack(
    owner: BackendId,
    ids: &[BackendId],
    doubtful: usize,
    names_next: bool,
) -> [u64; WORDS_PER_SLOT] {
    let ids = &ids[..ids.len().min(MAX_LEN)];
    let flag = if owner == BackendId::NONE && !ids.is_empty() { OWNERLESS } else { 0 };
    let flag = flag | if names_next && !ids.is_empty() { NAMES_NEXT } else { 0 };
    let mut all =
        [BackendId(ids.len() as u16 | flag | (doubtful.min(ids.len()) as u16) << DOUBTFUL_SHIFT)]
            .into_iter()
            .chain(ids.iter().copied());
    [(); WORDS_PER_SLOT].map(|()| BackendId::pack(all.by_ref().take(4)))
}

/// One slot's chain.
#[derive(Clone, Copy)]
pub struct Chain<'a>(Option<&'a Row<WORDS_PER_SLOT>>);

impl<'a> Chain<'a> {
    pub(crate) const EMPTY: Self = Self(None);

    /// The chain of `slot` among those that start at arena row `start`.
    #[inline(always)]
    pub fn of(arrays: &'a impl Arrays, start: u32, slot: u32) -> Self {
        Self(arrays.arena_pair(start, slot).filter(|words| words[0].get() != 0))
    }

    pub fn ids(self) -> impl Iterator<Item = BackendId> {
        self.0.into_iter().flat_map(|words| (0..len(words)).map(|n| id(words, n)))
    }

    #[inline(always)]
    pub(crate) fn get(self, n: usize) -> BackendId {
        self.0.map_or(BackendId::NONE, |words| id(words, n))
    }

    /// How many of the last backends are down or removed.
    pub fn doubtful(self) -> usize {
        self.0.map_or(0, |words| usize::from(words[0].get() as u8 >> DOUBTFUL_SHIFT))
    }

    /// Whether the last backend before those has never owned the slot, and is only likely to.
    pub fn names_next(self) -> bool {
        // A slot remembers one earlier owner fewer than a chain holds.
        self.0.is_some_and(|words| words[0].get() as u16 & NAMES_NEXT != 0 || len(words) == MAX_LEN)
    }

    #[inline(always)]
    pub(crate) fn wire_len(self, family: Family) -> usize {
        self.0.map_or(0, |words| gue_chain::len(len(words), family))
    }

    #[inline(always)]
    pub(crate) fn write(
        self,
        frame: &mut impl Frame,
        arrays: &impl Arrays,
        at: usize,
        family: Family,
    ) -> Option<()> {
        let Some(words) = self.0 else { return Some(()) };
        core::hint::cold_path();
        let head = frame.bytes::<{ gue_chain::HEAD_LEN }>(at)?;
        head.set(gue_chain::COUNT, len(words) as u8);
        head.set(gue_chain::TRIED, u8::from(words[0].get() as u16 & OWNERLESS != 0));
        head.set(gue_chain::FALLBACK, 0);
        head.set(gue_chain::DOUBTFUL, words[0].get() as u8 >> DOUBTFUL_SHIFT);
        for n in steps(MAX_LEN).take_while(|&n| n < len(words)) {
            let address = BackendRow::get(arrays, id(words, n))?.address();
            rewrite::put_address(frame, at + gue_chain::len(n, family), family, address)?;
        }
        Some(())
    }
}

#[inline(always)]
fn len(words: &Row<WORDS_PER_SLOT>) -> usize {
    words[0].get() as usize & MAX_LEN
}

#[inline(always)]
fn id(words: &Row<WORDS_PER_SLOT>, n: usize) -> BackendId {
    BackendId::unpack(words[(n + 1) / 4 % WORDS_PER_SLOT].get(), n as u32 + 1)
}
