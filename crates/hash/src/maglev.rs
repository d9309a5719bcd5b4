//! Filling a table as in section 3.4 of the Maglev paper.

use crate::{Backends, TableSize, quota, size::wrap};
use xxhash_rust::xxh64::xxh64;

/// A backend's order of preference over the slots: `next`, `next + skip`, and so on.
#[derive(Clone, Copy)]
pub(crate) struct Preference {
    pub next: u32,
    pub skip: u32,
}

impl Preference {
    pub fn of(name: &str, size: TableSize) -> Self {
        let size = u64::from(size.get());
        Self {
            next: (xxh64(name.as_bytes(), 0) % size) as u32,
            skip: (xxh64(name.as_bytes(), 1) % (size - 1) + 1) as u32,
        }
    }
}

pub(crate) fn fill(backends: &Backends, size: TableSize) -> Vec<u16> {
    let preferences = backends.iter().map(|backend| Preference::of(backend.name(), size));
    populate(preferences.collect(), &quota::turns(backends, size.get()))
}

/// At each turn, that backend takes the free slot that it likes best.
fn populate(mut preferences: Vec<Preference>, turns: &[u16]) -> Vec<u16> {
    let size = turns.len() as u32;
    let mut slots = vec![u16::MAX; turns.len()];
    for &backend in turns {
        let Preference { next, skip } = &mut preferences[usize::from(backend)];
        while slots[*next as usize] != u16::MAX {
            *next = wrap(*next + *skip, size);
        }
        slots[*next as usize] = backend;
    }
    slots
}
