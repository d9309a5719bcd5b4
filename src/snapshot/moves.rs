//! A summary of which slots of a table went to another backend. It is small, so it can be kept
//! after the old table is freed.

use super::ServiceSnapshot;
use crate::config::Name;
use std::{ops::Range, time::Instant};

/// The summary divides a table into this many segments of neighbouring slots. A smaller table has
/// one segment for each slot.
const SEGMENTS: usize = 128;

#[derive(Debug, PartialEq)]
pub struct SlotMoves {
    pub at: Instant,
    /// For each segment, the backend that owned its first slot before. Empty if the table's size
    /// changed.
    pub before: Vec<Name>,
    /// For each segment, how many of its slots now go to another address.
    pub moved: Vec<usize>,
}

impl SlotMoves {
    /// A new table size moves every slot.
    pub fn between(old: &ServiceSnapshot, new: &ServiceSnapshot, at: Instant) -> Self {
        let (was, is) = (old.slots(), new.slots());
        if was.len() != is.len() {
            return Self { at, before: Vec::new(), moved: segments(is).map(|s| s.len()).collect() };
        }
        let renumbered = new.renumber(old);
        let moved_in = |segment: Range<usize>| {
            let pairs = was[segment.clone()].iter().zip(&is[segment]);
            pairs.filter(|&(&was, &is)| renumbered[usize::from(was)] != is).count()
        };
        Self { at, before: old.sampled_owners(), moved: segments(is).map(moved_in).collect() }
    }

    pub fn slots_moved(&self) -> u64 {
        self.moved.iter().sum::<usize>() as u64
    }
}

impl ServiceSnapshot {
    /// The first slot of each segment.
    pub fn sampled_slots(&self) -> impl Iterator<Item = usize> {
        segments(self.slots()).map(|segment| segment.start)
    }

    /// The backends of those slots.
    pub fn sampled_owners(&self) -> Vec<Name> {
        let owner = |slot: usize| self.backends[usize::from(self.slots()[slot])].name.clone();
        self.sampled_slots().map(owner).collect()
    }
}

fn segments(slots: &[u16]) -> impl Iterator<Item = Range<usize>> {
    let (size, count) = (slots.len(), slots.len().min(SEGMENTS));
    (0..count).map(move |n| n * size / count..(n + 1) * size / count)
}
