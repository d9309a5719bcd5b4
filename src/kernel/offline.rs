//! A packet path with no interfaces, which is handed frames one by one: for tests and benchmarks.

use super::{
    Capacity, Maps, TableSizes,
    flow_count::{FlowCount, FlowCounter},
    maps::Clock,
    programs::{self, Programs},
    report::TrafficReader,
    store::Store,
};
use crate::{config::ServiceConfig, plane::PlaneTraffic, snapshot::Snapshot};
use maglev_packet::{
    state::{Arrays, Map},
    wire::Hop,
};
use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

pub struct Offline {
    pub maps: Arc<Maps>,
    /// The kernel's programs, unless the arrays are in ordinary memory.
    pub programs: Option<Programs>,
    store: Store,
    snapshot: Arc<Snapshot>,
}

impl Offline {
    /// Arrays in ordinary memory, sized for `snapshot`, whose time is `clock`.
    pub fn native(snapshot: &Snapshot, clock: Arc<AtomicU32>) -> anyhow::Result<Self> {
        let capacity = capacity(snapshot, 1);
        let maps = Maps::in_memory(&capacity, move || clock.load(Ordering::Relaxed));
        Ok(Self::new(Arc::new(maps), None))
    }

    /// The kernel's programs and arrays, sized for `snapshot`. Nothing is pinned or attached. Their
    /// time is the kernel's, unless there is a `clock` to give to [`Programs::set_test_time`].
    pub fn in_kernel(snapshot: &Snapshot, clock: Option<Arc<AtomicU32>>) -> anyhow::Result<Self> {
        programs::check_privileges()?;
        let clock = clock.map(|clock| Arc::new(move || clock.load(Ordering::Relaxed)) as Clock);
        let programs = Programs::unpinned(&capacity(snapshot, programs::cpus()?), clock)?;
        Ok(Self::new(programs.maps.clone(), Some(programs)))
    }

    fn new(maps: Arc<Maps>, programs: Option<Programs>) -> Self {
        // One secret for all, so that runs can be compared.
        maps.root_row().initialise(0x5eed);
        maps.root_row().set_host_ports(32768, 60999);
        Self { store: Store::adopt(&maps), maps, programs, snapshot: Arc::default() }
    }

    /// Serves `snapshot`. `route` gives a backend's next hop, and our address on the way there.
    pub fn apply(
        &mut self,
        snapshot: &Arc<Snapshot>,
        route: impl Fn(IpAddr) -> (Hop, IpAddr),
    ) -> anyhow::Result<()> {
        // No packet is in flight between calls.
        self.store.reclaim(self.store.retired());
        let staged = self.store.stage(&self.maps, snapshot, &Default::default())?;
        let rows = self.maps.rows(Map::Arena);
        anyhow::ensure!(
            staged.rows() <= rows,
            "the snapshot needs more room than the first one left"
        );
        for (id, known) in self.store.backend_ids.backends() {
            let (hop, source) = route(known.address().ip());
            self.maps.backend(id).set_source(source.into());
            self.maps.backend(id).set_hop(&hop);
        }
        self.store.publish(&self.maps, staged);
        self.snapshot = snapshot.clone();
        Ok(())
    }

    /// Forgets all but the arrays, as a daemon that is killed and started again does.
    pub fn restart(&mut self) {
        self.store = Store::adopt(&self.maps);
    }

    /// As [`Self::restart`], after a time in which the kernel `was_forwarding` or was not.
    pub fn resume(&mut self, was_forwarding: bool) {
        self.restart();
        self.store.catch_up(&self.maps, was_forwarding);
    }

    /// Frees the ids that nothing refers to, and returns how many are still in use.
    pub fn tidy(&mut self) -> usize {
        self.store.listeners().iter().for_each(|listener| self.store.age(&self.maps, listener));
        self.store.tidy(&self.maps, &FlowCount::of_all_rows(&self.maps));
        self.store.backend_ids.backends().count()
    }

    pub fn traffic(&self) -> PlaneTraffic {
        let counter = FlowCounter::new(self.maps.clone(), true).into();
        TrafficReader::new(&self.store, counter, &self.snapshot, None).traffic()
    }
}

fn capacity(snapshot: &Snapshot, cpus: u32) -> Capacity {
    let configs = snapshot.services.iter().map(|service| &*service.config);
    // Every service can change: two tables and a history, or two tables with their chains.
    let per_slot = |config: &ServiceConfig| if config.has_second_chance() { 10 } else { 3 };
    let rows = configs.map(|config| config.pool.table_size.get() / 16 * per_slot(config) + 64);
    let arena_rows = rows.sum::<u32>() + (1 << 16);
    Capacity { arena_rows, tables: TableSizes::needed_by(snapshot), cpus }
}
