//! Counts the flows in the kernel's tables by reading them, while packets go on.
//!
//! Flows expire by the clock alone, so no counter could keep track of them.

use super::{Maps, maps};
use arc_swap::ArcSwapOption;
use maglev_packet::{
    Protocol,
    state::{
        Arrays, Map,
        backend::{BackendId, KeptFlows},
        counters::{BackendCounter, Counter},
        flows::{self, Overdue},
        in_use,
        nat::{NatSession, SessionPhase, SessionState},
    },
};
use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

const TABLES: [Map; 2] = [Map::Flows, Map::Sessions];

/// Up to this many rows in use are read for each request, which takes about a millisecond.
const FEW_ROWS: u64 = 16_384;

/// The flows of each backend, at one time.
pub struct FlowCount {
    /// The second in which the count began.
    pub began: u32,
    /// By id: its entries, and those of them that are open flows.
    counts: Vec<(u32, u32)>,
    /// For a count that is kept for later: how many flows each backend had ever begun at the count
    /// before. A flow that began since then may have got its entry after this count.
    begun: Vec<u64>,
}

impl FlowCount {
    fn new(maps: &Maps) -> Self {
        Self {
            began: maps.now(),
            counts: vec![(0, 0); BackendId::COUNT as usize],
            begun: Vec::new(),
        }
    }

    /// Reads the whole of both tables, and marks the rows that are in use.
    pub fn of_all_rows(maps: &Maps) -> Self {
        let maps = &maps.at_this_second();
        let mut count = Self::new(maps);
        for table in TABLES {
            for row in 0..maps.rows(table) {
                if is_used(maps, table, row, count.began) {
                    in_use::mark(maps, table, row);
                    count.add_row(maps, table, row);
                }
            }
        }
        count
    }

    fn of_marked_rows(maps: &Maps) -> Self {
        let maps = &maps.at_this_second();
        let mut count = Self::new(maps);
        let now = count.began;
        for table in TABLES {
            let is_used = |row| is_used(maps, table, row, now);
            in_use::visit_marked(maps, table, is_used, |row| count.add_row(maps, table, row));
        }
        count
    }

    fn add_row(&mut self, maps: &Maps, table: Map, row: u32) {
        let mut add = |id: BackendId, is_open: bool| {
            let (entries, flows) = &mut self.counts[usize::from(id.0)];
            *entries += 1;
            *flows += u32::from(is_open);
        };
        if table == Map::Flows {
            flows::sweep(maps, bucket(maps, row), Overdue::Shorten, add);
        } else if let Some(state) = NatSession::get(maps, row).map(NatSession::state) {
            add(state.backend(), state.phase() != SessionPhase::Closed);
        }
    }

    /// Whether any entry, even of a closed flow, names `id`.
    pub fn refers_to(&self, id: BackendId) -> bool {
        self.counts[usize::from(id.0)].0 > 0
    }

    /// The open flows on a backend. Flows that it is no longer allowed to keep do not count.
    pub fn live(&self, maps: &Maps, id: BackendId) -> u64 {
        let record = maps.backend(id);
        let is_tcp = record.identity().is_some_and(|i| i.service.protocol == Protocol::Tcp as u8);
        match (record.kept_flows(), self.counts[usize::from(id.0)].1) {
            (KeptFlows::Connections, _) if !is_tcp => 0,
            (KeptFlows::Nothing, _) => 0,
            // An old count must not make a drain look finished, if flows have begun since.
            (_, 0) => self
                .begun
                .get(usize::from(id.0))
                .map_or(0, |&then| begun(maps, id).saturating_sub(then)),
            (_, flows) => flows.into(),
        }
    }

    /// The open flows of all backends.
    pub fn total(&self) -> u64 {
        self.counts.iter().map(|&(_, flows)| u64::from(flows)).sum()
    }
}

fn bucket(maps: &Maps, row: u32) -> &[std::sync::atomic::AtomicU64] {
    maps.row::<16>(Map::Flows, row).map_or(&[], |bucket| bucket)
}

fn is_used(maps: &Maps, table: Map, row: u32, now: u32) -> bool {
    match table {
        Map::Flows => maps::read(bucket(maps, row)).any(|entry| entry != 0),
        _ => NatSession::get(maps, row).is_some_and(|session| session.state().left(now) > 0),
    }
}

fn begun(maps: &Maps, id: BackendId) -> u64 {
    Counter::Backend(id, BackendCounter::Flows).total(maps)
}

/// Gives status a count in a time that does not depend on the tables' size. While few rows are in
/// use it reads just those. With more, it hands out the count that the upkeep thread last made.
pub struct FlowCounter {
    maps: Arc<Maps>,
    /// Every row in use is marked. Another release's programs may have added flows without marks.
    is_marked: AtomicBool,
    latest: ArcSwapOption<FlowCount>,
    /// How many flows each backend had ever begun when `latest` was made.
    begun: Mutex<Option<Vec<u64>>>,
}

impl FlowCounter {
    pub fn new(maps: Arc<Maps>, is_marked: bool) -> Self {
        Self {
            maps,
            is_marked: is_marked.into(),
            latest: ArcSwapOption::empty(),
            begun: Mutex::default(),
        }
    }

    pub fn maps(&self) -> &Maps {
        &self.maps
    }

    pub fn current(&self) -> Arc<FlowCount> {
        match self.latest.load_full() {
            _ if !self.is_marked() => FlowCount::of_all_rows(&self.maps).into(),
            Some(latest) => latest,
            None => FlowCount::of_marked_rows(&self.maps).into(),
        }
    }

    pub fn is_marked(&self) -> bool {
        self.is_marked.load(Relaxed)
    }

    /// Marks every row in use. Only today's programs may be running.
    pub fn mark_all(&self) {
        FlowCount::of_all_rows(&self.maps);
        self.is_marked.store(true, Relaxed);
    }

    /// Counts ahead of the next request, if many rows are in use.
    pub fn refresh(&self) {
        let maps = &*self.maps;
        let rows: u64 = TABLES.iter().map(|&table| in_use::marked_rows(maps, table)).sum();
        let ids = (0..BackendId::COUNT as u16).map(BackendId);
        let begun_by = |id| maps.backend(id).identity().map_or(0, |_| begun(maps, id));
        let now: Option<Vec<_>> = (rows > FEW_ROWS).then(|| ids.map(begun_by).collect());
        let before = std::mem::replace(
            &mut *self.begun.lock().expect("no panic under this lock"),
            now.clone(),
        );
        let count = |now| {
            FlowCount { begun: before.unwrap_or(now), ..FlowCount::of_marked_rows(maps) }.into()
        };
        self.latest.store(now.map(count));
    }
}

/// The NAT sessions that have not expired.
pub fn sessions(maps: &Maps, now: u32) -> impl Iterator<Item = (NatSession<'_>, SessionState)> {
    let rows = maps.words(Map::Sessions).as_chunks().0.iter().map(NatSession);
    rows.map(|session| (session, session.state())).filter(move |(_, state)| state.left(now) > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::{Capacity, TableSizes};
    use maglev_packet::{
        state::{
            ServiceAddress,
            backend::BackendIdentity,
            nat::{self, FlowProgress, NatFlow},
        },
        wire::{Address, BackendMode, Tuple},
    };

    /// Opens a flow on the backend with this id, as a packet would.
    fn open(maps: &Maps, id: BackendId, port: u16) {
        let address = |low| Address { high: 1, low };
        let service = ServiceAddress { address: address(1), port: 53, protocol: 17 };
        let backend = BackendIdentity {
            service,
            address: address(id.0.into()),
            port: 53,
            mode: BackendMode::Nat,
        };
        maps.backend(id).assign(&backend);
        let client = Tuple {
            source: backend.address,
            destination: service.address,
            source_port: port,
            destination_port: 53,
            protocol: 17,
        };
        let flow = NatFlow {
            backend,
            client,
            reply: Tuple { source_port: 53, destination_port: port, ..client },
            phase: SessionPhase::Established,
            seconds_left: 60,
            is_superseded: false,
            way_back: Default::default(),
            progress: FlowProgress::Udp { requests: 1, replies: 1 },
        };
        nat::import(maps, &flow, id).unwrap();
        maps.row::<5>(Map::Counters, id.0.into()).unwrap()[BackendCounter::Flows as usize]
            .fetch_add(1, Relaxed);
    }

    #[test]
    fn many_flows_are_counted_ahead_and_a_backend_with_a_new_one_does_not_look_idle() {
        let capacity =
            Capacity { arena_rows: 1, tables: TableSizes::new(1 << 17, false, true), cpus: 1 };
        let maps = Arc::new(Maps::in_memory(&capacity, || 1000));
        let counter = FlowCounter::new(maps.clone(), true);
        let [busy, quiet] = [40, 41].map(BackendId);
        let live = |id| counter.current().live(&maps, id);
        counter.refresh();
        open(&maps, busy, 0);
        assert_eq!(live(busy), 1, "few flows are counted for each request");
        (1..20_000).for_each(|port| open(&maps, busy, port));
        counter.refresh();
        [busy, quiet].into_iter().for_each(|id| open(&maps, id, 20_000));
        assert_eq!((live(busy), live(quiet)), (20_000, 1));
        counter.refresh();
        assert_eq!((live(busy), live(quiet)), (20_001, 1));
    }
}
