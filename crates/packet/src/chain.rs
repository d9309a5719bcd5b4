//! Second chance: the other backends that may hold a flow, carried in its packets.
//!
//! A service's chains lie beside its table, two words a slot. On the wire a chain follows the
//! fixed part of the GUE header, as private data that Linux's own GUE skips:
//!
//! | Bytes | |
//! |---|---|
//! | 1 | how many addresses follow |
//! | 1 | how many of them were tried |
//! | 1 | which tried address, from 1, now names a backend with a closed socket; or 0 |
//! | 1 | how many of the last addresses are doubtful: down or removed |
//! | 4 or 16 each | the addresses, of the outer header's family |

use crate::access::steps;
use crate::backend::{Backend, Id};
use crate::tables::{Row, Word};
use crate::wire::{Field, Header};
use crate::{Family, Frame, Tables, rewrite};

/// The most backends in a chain: GUE has room for seven IPv6 addresses.
pub const MAX_LEN: usize = 7;
pub const WORDS_PER_SLOT: usize = 2;

pub(crate) const HEAD_LEN: usize = 4;
pub(crate) const COUNT: Field<u8, 0> = Field::AT;
pub(crate) const TRIED: Field<u8, 1> = Field::AT;
pub(crate) const FALLBACK: Field<u8, 2> = Field::AT;
pub(crate) const DOUBTFUL: Field<u8, 3> = Field::AT;

/// Beside the count: the slot has no owner, so its packets start at the chain's first backend.
const OWNERLESS: u16 = 8;
/// Where the number of doubtful backends lies beside the count.
const DOUBTFUL_SHIFT: u32 = 4;
/// Beside the count, for the next daemon: see [`Chain::names_next`].
const NAMES_NEXT: u16 = 1 << 8;

/// The words for a chain of the first [`MAX_LEN`] of `ids`, which must all be of one family:
/// a count, then the ids. The last `doubtful` of them may not be running.
pub fn pack(owner: Id, ids: &[Id], doubtful: usize, names_next: bool) -> [u64; WORDS_PER_SLOT] {
    let ids = &ids[..ids.len().min(MAX_LEN)];
    let flag = if owner == Id::NONE && !ids.is_empty() { OWNERLESS } else { 0 };
    let flag = flag | if names_next && !ids.is_empty() { NAMES_NEXT } else { 0 };
    let mut all =
        [Id(ids.len() as u16 | flag | (doubtful.min(ids.len()) as u16) << DOUBTFUL_SHIFT)]
            .into_iter()
            .chain(ids.iter().copied());
    [(); WORDS_PER_SLOT].map(|()| Id::pack(all.by_ref().take(4)))
}

/// One slot's chain.
#[derive(Clone, Copy)]
pub struct Chain<'a>(Option<&'a Row<WORDS_PER_SLOT>>);

impl<'a> Chain<'a> {
    pub(crate) const EMPTY: Self = Self(None);

    /// The chain of `slot` among those that start at arena row `start`.
    #[inline(always)]
    pub fn of(tables: &'a impl Tables, start: u32, slot: u32) -> Self {
        Self(tables.arena_pair(start, slot).filter(|words| words[0].get() != 0))
    }

    pub fn ids(self) -> impl Iterator<Item = Id> {
        self.0.into_iter().flat_map(|words| (0..len(words)).map(|n| id(words, n)))
    }

    #[inline(always)]
    pub(crate) fn get(self, n: usize) -> Id {
        self.0.map_or(Id::NONE, |words| id(words, n))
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
        self.0.map_or(0, |words| wire_len(len(words), family))
    }

    #[inline(always)]
    pub(crate) fn write(
        self,
        frame: &mut impl Frame,
        tables: &impl Tables,
        at: usize,
        family: Family,
    ) -> Option<()> {
        let Some(words) = self.0 else { return Some(()) };
        core::hint::cold_path();
        let head = frame.bytes::<HEAD_LEN>(at)?;
        head.set(COUNT, len(words) as u8);
        head.set(TRIED, u8::from(words[0].get() as u16 & OWNERLESS != 0));
        head.set(FALLBACK, 0);
        head.set(DOUBTFUL, words[0].get() as u8 >> DOUBTFUL_SHIFT);
        for n in steps(MAX_LEN).take_while(|&n| n < len(words)) {
            let address = Backend::get(tables, id(words, n))?.address();
            rewrite::put_address(frame, at + wire_len(n, family), family, address)?;
        }
        Some(())
    }
}

#[inline(always)]
fn len(words: &Row<WORDS_PER_SLOT>) -> usize {
    words[0].get() as usize & MAX_LEN
}

#[inline(always)]
fn id(words: &Row<WORDS_PER_SLOT>, n: usize) -> Id {
    Id::unpack(words[(n + 1) / 4 % WORDS_PER_SLOT].get(), n as u32 + 1)
}

/// The bytes that a chain of `count` addresses takes in a packet.
#[inline(always)]
pub const fn wire_len(count: usize, family: Family) -> usize {
    HEAD_LEN + count * family.address_len()
}
