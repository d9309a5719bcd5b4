//! The packet path's arrays as the daemon sees them: the kernel's own memory, or ordinary memory.

use crate::{config::ForwardMode, snapshot::Snapshot};
use maglev_packet::{
    Tables,
    backend::Id,
    flows, nat, probe, recent,
    tables::{FRAGMENT_ROWS, Map, Row, Sizes},
};
use std::{
    ops::{Deref, Range},
    sync::atomic::{AtomicU64, Ordering},
};

pub(super) type Words = Box<dyn Deref<Target = [AtomicU64]> + Send + Sync>;
pub(super) type Clock = Box<dyn Fn() -> u32 + Send + Sync>;

/// How large the arrays are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub arena_rows: u32,
    pub tables: Sizes,
    pub cpus: u32,
}

impl Capacity {
    /// The sizes for `flows` flows under direct return, under NAT, or both.
    pub fn tables(flows: u32, direct: bool, nat: bool) -> Sizes {
        let sessions = if nat { flows } else { 0 };
        Sizes {
            flows: if direct { flows::rows_for(flows) } else { 0 },
            sessions,
            session_index: nat::index_rows_for(sessions),
        }
    }

    /// The sizes that the services of `snapshot` need.
    pub(super) fn tables_for(snapshot: &Snapshot) -> Sizes {
        let configs = || snapshot.services.iter().map(|service| &service.config);
        let direct = configs().any(|config| config.uses_flow_table());
        let nat = configs().any(|config| config.mode() == ForwardMode::Nat);
        Self::tables(snapshot.config.packet.flows, direct, nat)
    }

    pub fn rows(&self, map: Map) -> u32 {
        let rows = match map {
            Map::Arena => self.arena_rows,
            Map::Backends => Id::COUNT,
            Map::Counters => Id::COUNT * self.cpus,
            Map::Flows => self.tables.flows,
            Map::Recent => recent::ROWS,
            Map::Fragments => FRAGMENT_ROWS,
            Map::Probes => probe::ROWS,
            Map::Sessions => self.tables.sessions,
            Map::SessionIndex => self.tables.session_index,
        };
        // The kernel has no empty arrays.
        rows.max(1)
    }
}

pub struct Maps {
    /// In the order of [`Map::ALL`].
    arrays: Vec<Words>,
    clock: Clock,
}

impl Maps {
    pub(super) fn new(arrays: Vec<Words>, clock: Clock) -> Self {
        Self { arrays, clock }
    }

    /// Arrays in ordinary memory, for running the forwarding logic natively.
    pub fn in_memory(capacity: &Capacity, clock: impl Fn() -> u32 + Send + Sync + 'static) -> Self {
        let array = |&map| {
            let words = capacity.rows(map) as usize * Map::words(map);
            Box::new((0..words).map(|_| AtomicU64::new(0)).collect::<Vec<_>>()) as Words
        };
        Self::new(Map::ALL.iter().map(array).collect(), Box::new(clock))
    }

    pub fn words(&self, map: Map) -> &[AtomicU64] {
        &self.arrays[map as usize]
    }

    pub fn rows(&self, map: Map) -> u32 {
        (self.words(map).len() / map.words()) as u32
    }

    /// The words of some rows of the arena.
    pub(super) fn arena(&self, rows: Range<u32>) -> &[AtomicU64] {
        let words = Map::Arena.words();
        &self.words(Map::Arena)[rows.start as usize * words..rows.end as usize * words]
    }

    pub(super) fn head(&self) -> maglev_packet::tables::Root<'_> {
        self.root().expect("no array is empty")
    }

    pub(super) fn backend(&self, id: Id) -> maglev_packet::backend::Backend<'_> {
        maglev_packet::backend::Backend::get(self, id).expect("every id has a row")
    }

    /// The bytes of all the arrays.
    pub fn bytes(&self) -> usize {
        self.arrays.iter().map(|words| words.len() * 8).sum()
    }
}

/// Writes `values` to `words`, as far as the shorter goes.
pub(super) fn fill(words: &[AtomicU64], values: impl IntoIterator<Item = u64>) {
    words.iter().zip(values).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
}

pub(super) fn read(words: &[AtomicU64]) -> impl Iterator<Item = u64> {
    words.iter().map(|word| word.load(Ordering::Relaxed))
}

impl Tables for Maps {
    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>> {
        self.words(map).as_chunks().0.get(index as usize)
    }

    fn now(&self) -> u32 {
        (self.clock)()
    }

    fn cpu(&self) -> u32 {
        0
    }

    fn exchange(&self, word: &AtomicU64, old: u64, new: u64) -> bool {
        word.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }

    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F) {
        (0..limit).all(|_| step());
    }
}
