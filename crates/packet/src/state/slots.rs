//! A service's table in the arena: a list of backend ids, then for each slot a place in that list.
//!
//! A slot takes the fewest bits that serve. With hundreds of services the tables then still fit
//! the CPU's caches, and a cache miss is most of what a new flow costs.

use core::sync::atomic::AtomicU64;

use super::backend::BackendId;
use super::maps::{Arrays, Map};
use super::words::{Bits, HIGH, LOW};
use crate::access::Word;

const WORDS_PER_ROW: u32 = Map::Arena.words() as u32;
const IDS_PER_WORD: u32 = 4;

/// Where a table lies, and its shape. The default is no table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotTable {
    /// The arena row of the list.
    pub start: u32,
    /// The number of slots.
    pub size: u32,
    /// The arena row of the slots.
    slots: u32,
    /// The bits of a slot.
    width: u32,
    /// How many slots a word holds. No slot is split between two words.
    per_word: u32,
    /// The high half of a number times this is that number divided by `per_word`.
    reciprocal: u32,
}

impl SlotTable {
    const SIZE: Bits = Bits::new(32, 27);
    const WIDTH: Bits = Bits::new(59, 5);

    /// A table of `size` slots over `backends` ids. `take` allocates a number of rows.
    pub fn new(size: u32, backends: usize, take: impl FnOnce(u32) -> u32) -> Self {
        let width = backends.max(2).next_power_of_two().ilog2();
        let list_rows = (backends.max(1) as u32).div_ceil(IDS_PER_WORD * WORDS_PER_ROW);
        let per_word = 64 / width;
        let reciprocal = u32::MAX / per_word + 1;
        let shape = Self { start: 0, size, slots: list_rows, width, per_word, reciprocal };
        let start = take(shape.extent().end);
        Self { start, slots: start + list_rows, ..shape }
    }

    pub fn extent(self) -> core::ops::Range<u32> {
        self.start..self.slots + self.size.div_ceil(self.per_word.max(1) * WORDS_PER_ROW)
    }

    /// The words of [`Self::extent`], as the list and the slots.
    fn split(self, words: &[AtomicU64]) -> (&[AtomicU64], &[AtomicU64]) {
        words.split_at(((self.slots - self.start) * WORDS_PER_ROW) as usize)
    }

    /// Fills the words of [`Self::extent`]. With no `slots`, every slot has no owner.
    pub fn write(self, words: &[AtomicU64], ids: &[BackendId], slots: &[u16]) {
        let (list, rest) = self.split(words);
        let mut ids = if slots.is_empty() { &[] } else { ids }.chunks(IDS_PER_WORD as usize);
        for word in list {
            word.set(BackendId::pack(ids.next().unwrap_or_default().iter().copied()));
        }
        let mut slots = slots.chunks(self.per_word as usize);
        for word in rest {
            let places = slots.next().unwrap_or_default().iter().rev();
            word.set(places.fold(0, |word, &place| word << self.width | u64::from(place)));
        }
    }

    #[inline(always)]
    pub fn owner(self, arrays: &impl Arrays, slot: u32) -> BackendId {
        // Reading the list's start now overlaps its cache miss with the slot's.
        arrays.arena_word(self.start, 0).map(Word::get);
        let index = HIGH.of(u64::from(slot) * u64::from(self.reciprocal)) as u32;
        let word = arrays.arena_word(self.slots, index).map_or(0, Word::get);
        let place = self.place(word, slot - index * self.per_word);
        BackendId::unpack(
            arrays.arena_word(self.start, place / IDS_PER_WORD).map_or(0, Word::get),
            place,
        )
    }

    /// Every slot's owner, from the words of [`Self::extent`].
    pub fn owners(self, words: &[AtomicU64]) -> impl Iterator<Item = BackendId> {
        let (list, rest) = self.split(words);
        let places = move |word: u64| (0..self.per_word).map(move |n| self.place(word, n));
        let places = rest.iter().map(Word::get).flat_map(places).take(self.size as usize);
        places.map(|place| BackendId::unpack(list[(place / IDS_PER_WORD) as usize].get(), place))
    }

    #[inline(always)]
    fn place(self, word: u64, n: u32) -> u32 {
        word.wrapping_shr(n * self.width) as u32 & !u32::MAX.wrapping_shl(self.width)
    }

    /// ```text
    ///  63   59 58          32 31                  0
    /// │ width │    size      │  row of the slots   │
    /// │      reciprocal      │  slots in a word    │
    /// │   row of the list    │                     │
    /// ```
    pub(crate) fn pack(self) -> [u64; 3] {
        [
            LOW.put(self.slots) | Self::SIZE.put(self.size) | Self::WIDTH.put(self.width),
            LOW.put(self.per_word) | HIGH.put(self.reciprocal),
            HIGH.put(self.start),
        ]
    }

    #[inline(always)]
    pub(crate) fn unpack([first, second, third]: [u64; 3]) -> Self {
        Self {
            start: HIGH.of(third) as u32,
            per_word: LOW.of(second) as u32,
            reciprocal: HIGH.of(second) as u32,
            size: Self::SIZE.of(first) as u32,
            slots: LOW.of(first) as u32,
            width: Self::WIDTH.of(first) as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reciprocal_divides_exactly_at_every_width_up_to_the_largest_table() {
        for backends in (0..16).map(|bits| 1 << bits) {
            let SlotTable { per_word, reciprocal, .. } = SlotTable::new(7, backends, |_| 1);
            for slot in (0..1000).chain((1 << 23) - 1000..1 << 23) {
                assert_eq!(
                    (u64::from(slot) * u64::from(reciprocal)) >> 32,
                    u64::from(slot / per_word)
                );
            }
        }
    }
}
