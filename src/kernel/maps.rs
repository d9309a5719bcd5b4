//! The packet path's arrays as the daemon sees them: the kernel's own memory, or ordinary memory.

use crate::{config::ForwardMode, snapshot::Snapshot};
use maglev_packet::state::{
    Arrays, Map, Root, Row,
    backend::{BackendId, BackendRow},
    counters::SERVICE_NUMBERS,
    flows, fragments, in_use, nat, probes, recent,
};
use std::{
    ops::{Deref, Range},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

pub(super) type Words = Arc<dyn Deref<Target = [AtomicU64]> + Send + Sync>;
pub(super) type Clock = Arc<dyn Fn() -> u32 + Send + Sync>;

/// How large the arrays are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub arena_rows: u32,
    pub tables: TableSizes,
    pub cpus: u32,
}

/// The rows of the two flow tables: direct return's, and NAT's. One that is not needed has 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableSizes {
    pub flows: u32,
    pub sessions: u32,
}

impl TableSizes {
    /// The sizes for `flows` flows under direct return, under NAT, or both.
    pub fn new(flows: u32, direct: bool, nat: bool) -> Self {
        Self {
            flows: if direct { flows::rows_for(flows) } else { 0 },
            sessions: if nat { flows } else { 0 },
        }
    }

    /// How many flows the smaller table is sized for. That is `asked` unless it could not be resized.
    pub(super) fn room(self, asked: u32) -> u32 {
        let direct =
            if self.flows == flows::rows_for(asked) { asked } else { flows::room_in(self.flows) };
        [direct, self.sessions].into_iter().filter(|&room| room > 0).min().unwrap_or(asked)
    }

    /// The sizes that the services of `snapshot` need.
    pub(super) fn needed_by(snapshot: &Snapshot) -> Self {
        let configs = || snapshot.services.iter().map(|service| &service.config);
        let direct = configs().any(|config| config.uses_flow_table());
        let nat = configs().any(|config| config.mode() == ForwardMode::Nat);
        Self::new(snapshot.config.packet.flows, direct, nat)
    }
}

impl Capacity {
    /// The capacity of arrays that have so many `rows`.
    pub(super) fn of(rows: impl Fn(Map) -> u32) -> Self {
        let table = |map| Some(rows(map)).filter(|&rows| rows > 1).unwrap_or(0);
        Self {
            arena_rows: rows(Map::Arena).max(1),
            tables: TableSizes { flows: table(Map::Flows), sessions: table(Map::Sessions) },
            cpus: rows(Map::Counters) / BackendId::COUNT,
        }
    }

    pub fn rows(&self, map: Map) -> u32 {
        let rows = match map {
            Map::Arena => self.arena_rows,
            Map::Backends => BackendId::COUNT,
            Map::Counters => BackendId::COUNT * self.cpus,
            Map::ServiceDrops => SERVICE_NUMBERS * self.cpus,
            Map::Flows => self.tables.flows,
            Map::Recent => recent::ROWS,
            Map::Fragments => fragments::ROWS,
            Map::Probes => probes::ROWS,
            Map::Sessions => self.tables.sessions,
            Map::SessionIndex => nat::index_rows_for(self.tables.sessions),
            Map::RowsInUse => in_use::ROWS,
        };
        // The kernel has no empty arrays.
        rows.max(1)
    }

    /// Whether an existing `map` can be used as it is, given the `rows` of the existing arrays.
    pub(super) fn keeps(&self, map: Map, rows: impl Fn(Map) -> u32) -> bool {
        let has_size = |map| rows(map) == self.rows(map);
        has_size(map)
            && match map {
                // These hold the numbers of the flow tables' rows.
                Map::Fragments | Map::SessionIndex => has_size(Map::Sessions),
                Map::RowsInUse => has_size(Map::Sessions) && has_size(Map::Flows),
                _ => true,
            }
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
        Self::new(Map::ALL.iter().map(|&map| zeros(capacity, map)).collect(), Arc::new(clock))
    }

    /// The same arrays, but with an empty NAT table of another size in ordinary memory.
    pub fn with_nat_table_in_memory(&self, sessions: u32) -> Self {
        let mut capacity = Capacity::of(|map| self.rows(map));
        capacity.tables.sessions = sessions;
        let array = |&map: &Map| match capacity.keeps(map, |map| self.rows(map)) {
            true => self.arrays[map as usize].clone(),
            false => zeros(&capacity, map),
        };
        Self::new(Map::ALL.iter().map(array).collect(), self.clock.clone())
    }

    /// The same arrays, with the clock stopped. Reading the kernel's clock is a system call, which
    /// is too slow for work on each flow.
    pub fn at_this_second(&self) -> Self {
        let now = self.now();
        Self::new(self.arrays.clone(), Arc::new(move || now))
    }

    pub fn words(&self, map: Map) -> &[AtomicU64] {
        &self.arrays[map as usize]
    }

    /// The words of some rows of the arena.
    pub(super) fn arena(&self, rows: Range<u32>) -> &[AtomicU64] {
        let words = Map::Arena.words();
        &self.words(Map::Arena)[rows.start as usize * words..rows.end as usize * words]
    }

    pub(super) fn root_row(&self) -> Root<'_> {
        self.root().expect("no array is empty")
    }

    pub(super) fn backend(&self, id: BackendId) -> BackendRow<'_> {
        BackendRow::get(self, id).expect("every id has a row")
    }

    /// The bytes of all the arrays.
    pub fn bytes(&self) -> usize {
        self.arrays.iter().map(|words| words.len() * 8).sum()
    }
}

fn zeros(capacity: &Capacity, map: Map) -> Words {
    let words = capacity.rows(map) as usize * map.words();
    Arc::new((0..words).map(|_| AtomicU64::new(0)).collect::<Vec<_>>())
}

/// Writes `values` to `words`, as far as the shorter goes.
pub(super) fn fill(words: &[AtomicU64], values: impl IntoIterator<Item = u64>) {
    words.iter().zip(values).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
}

pub(super) fn read(words: &[AtomicU64]) -> impl Iterator<Item = u64> {
    words.iter().map(|word| word.load(Ordering::Relaxed))
}

impl Arrays for Maps {
    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>> {
        self.words(map).as_chunks().0.get(index as usize)
    }

    fn rows(&self, map: Map) -> u32 {
        (self.words(map).len() / map.words()) as u32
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

    fn set_bits(&self, word: &AtomicU64, bits: u64) {
        word.fetch_or(bits, Ordering::SeqCst);
    }

    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F) {
        (0..limit).all(|_| step());
    }
}
