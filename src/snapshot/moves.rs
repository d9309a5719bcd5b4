//! Where in a table slots changed backend, summed up small enough to keep after the old table.

use super::ServiceSnapshot;
use crate::config::Name;
use std::{ops::Range, time::Instant};

/// A table is summed up in this many stretches of neighbouring slots, or fewer if it is smaller.
const STRETCHES: usize = 128;

#[derive(Debug, PartialEq)]
pub struct SlotMoves {
    pub at: Instant,
    /// For each stretch, who had its first slot before. Empty if the table's size changed.
    pub before: Vec<Name>,
    /// For each stretch, how many of its slots lead to another address now.
    pub moved: Vec<usize>,
}

impl SlotMoves {
    /// A new table size moves every slot.
    pub fn between(old: &ServiceSnapshot, new: &ServiceSnapshot, at: Instant) -> Self {
        let (was, is) = (old.slots(), new.slots());
        if was.len() != is.len() {
            return Self {
                at,
                before: Vec::new(),
                moved: stretches(is).map(|s| s.len()).collect(),
            };
        }
        let renumbered = new.renumber(old);
        let moved_in = |stretch: Range<usize>| {
            let pairs = was[stretch.clone()].iter().zip(&is[stretch]);
            pairs.filter(|&(&was, &is)| renumbered[usize::from(was)] != is).count()
        };
        Self { at, before: old.sampled_owners(), moved: stretches(is).map(moved_in).collect() }
    }

    pub fn slots_moved(&self) -> u64 {
        self.moved.iter().sum::<usize>() as u64
    }
}

impl ServiceSnapshot {
    /// The first slot of each stretch.
    pub fn sampled_slots(&self) -> impl Iterator<Item = usize> {
        stretches(self.slots()).map(|stretch| stretch.start)
    }

    /// The backends of those slots.
    pub fn sampled_owners(&self) -> Vec<Name> {
        let owner = |slot: usize| self.backends[usize::from(self.slots()[slot])].name.clone();
        self.sampled_slots().map(owner).collect()
    }
}

fn stretches(slots: &[u16]) -> impl Iterator<Item = Range<usize>> {
    let (size, count) = (slots.len(), slots.len().min(STRETCHES));
    (0..count).map(move |n| n * size / count..(n + 1) * size / count)
}
