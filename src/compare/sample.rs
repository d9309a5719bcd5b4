//! Where a sample of keys goes, and what a change or a failure does to it.

use super::shares;
use maglev_hash::{AnyPlacement, Placement};
use rayon::prelude::*;
use std::collections::BinaryHeap;

/// Fills the end of a replica list that is short because some backends own nothing.
const NOBODY: u16 = u16::MAX;

#[derive(Clone, Copy)]
pub enum Keys {
    /// This many keys: `key-0`, `key-1` and so on.
    Text(u32),
    /// Every slot of a table of this size.
    Slots(u32),
}

pub struct Sample<'a> {
    placement: &'a AnyPlacement,
    hashes: Vec<u64>,
    replicas: usize,
    /// Each key's replicas in turn.
    lists: Vec<u16>,
}

#[derive(Clone, Copy)]
pub struct KeyMoves {
    pub moved: f64,
    pub copied: f64,
}

impl<'a> Sample<'a> {
    pub fn new(placement: &'a AnyPlacement, keys: Keys, replicas: usize) -> Self {
        let hashes: Vec<u64> = match keys {
            Keys::Text(count) => {
                (0..count).into_par_iter().map(|n| placement.hash(key(n).as_bytes())).collect()
            }
            Keys::Slots(count) => (0..count.into()).collect(),
        };
        let mut lists = vec![NOBODY; hashes.len() * replicas];
        lists.par_chunks_mut(replicas).zip(&hashes).for_each(|(list, &hash)| {
            list.iter_mut()
                .zip(placement.walk(hash))
                .for_each(|(cell, index)| *cell = index as u16);
        });
        Self { placement, hashes, replicas, lists }
    }

    /// The highest ratio of a load to its fair share, when each key loads this many of its
    /// replicas.
    pub fn busiest(&self, replicas: usize) -> f64 {
        let mut counts = vec![0.0; self.placement.backends().len()];
        let held = self.lists.chunks(self.replicas).flat_map(|list| &list[..replicas]);
        held.filter(|&&index| index != NOBODY).for_each(|&index| counts[usize::from(index)] += 1.0);
        let total: f64 = counts.iter().sum();
        let loads = counts.iter().zip(shares(self.placement.backends(), replicas));
        loads.map(|(count, share)| count / total / share).fold(0.0, f64::max)
    }

    /// What moves in a change to `next`, which is the same algorithm over other backends.
    pub fn change_to(&self, next: &AnyPlacement) -> KeyMoves {
        let old_index = |name| self.placement.backends().index_of(name);
        let old: Vec<_> = next.backends().iter().map(|backend| old_index(backend.name())).collect();
        self.change(|hash| next.walk(hash).map(|index| old[index]))
    }

    /// What moves when this backend fails and nothing is rebuilt.
    pub fn failure(&self, failed: usize) -> KeyMoves {
        self.change(|hash| {
            self.placement.walk(hash).filter(move |&index| index != failed).map(Some)
        })
    }

    /// `walk` gives a hash's new backends by their old indices, and an added one as `None`.
    fn change<I: Iterator<Item = Option<usize>>>(
        &self,
        walk: impl Fn(u64) -> I + Sync,
    ) -> KeyMoves {
        let keys = self.lists.par_chunks(self.replicas).zip(&self.hashes);
        let each = keys.map(|(before, &hash)| {
            let mut after = walk(hash)
                .take(self.replicas)
                .map(|index| index.map(|index| index as u16))
                .peekable();
            let moved = after.peek() != Some(&Some(before[0]));
            (
                usize::from(moved),
                after.filter(|index| index.is_none_or(|index| !before.contains(&index))).count(),
            )
        });
        let (moved, copied) = each.reduce(|| (0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        KeyMoves {
            moved: moved as f64 / self.hashes.len() as f64,
            copied: copied as f64 / self.lists.len() as f64,
        }
    }

    /// Fails `first`, then the most overloaded backend for as long as one carries more than
    /// `capacity` times its fair share of the whole pool. Returns how many fail.
    pub fn cascade(&self, first: usize, capacity: f64) -> usize {
        let shares = shares(self.placement.backends(), 1);
        let mut held = vec![Vec::new(); shares.len()];
        for (list, &hash) in self.lists.chunks(self.replicas).zip(&self.hashes) {
            held[usize::from(list[0])].push(hash);
        }
        let limit = capacity * self.hashes.len() as f64;
        // The bits of positive floats sort as they do. Loads only grow, so stale entries come last.
        let overload = |index: usize, keys: usize| {
            let load = keys as f64 / shares[index];
            (load > limit).then_some((load.to_bits(), index))
        };
        let mut overloaded: BinaryHeap<_> = held
            .iter()
            .enumerate()
            .filter_map(|(index, keys)| overload(index, keys.len()))
            .collect();
        overloaded.push((u64::MAX, first));

        let mut up = vec![true; shares.len()];
        let mut surviving_share = 1.0;
        while let Some((_, failed)) = overloaded.pop() {
            if !std::mem::take(&mut up[failed]) {
                continue;
            }
            // Once the survivors together cannot carry the load, one of them is always overloaded.
            surviving_share -= shares[failed];
            if surviving_share * capacity < 1.0 {
                return shares.len();
            }
            for hash in std::mem::take(&mut held[failed]) {
                let Some(heir) = self.placement.walk(hash).find(|&index| up[index]) else {
                    return shares.len();
                };
                held[heir].push(hash);
                overloaded.extend(overload(heir, held[heir].len()));
            }
        }
        up.iter().filter(|&&up| !up).count()
    }
}

pub fn key(number: u32) -> String {
    format!("key-{number}")
}
