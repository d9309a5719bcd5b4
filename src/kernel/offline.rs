//! A packet path with no interfaces, which is handed frames one by one: for tests and benchmarks.

use super::{
    Capacity, Maps,
    census::Census,
    programs::{self, Programs},
    report::Cast,
    store::Store,
};
use crate::{config::ServiceConfig, plane::PlaneTraffic, snapshot::Snapshot};
use maglev_packet::backend::Hop;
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
        Ok(Self::new(Arc::new(maps), None, &capacity))
    }

    /// The kernel's programs and arrays, sized for `snapshot`. Nothing is pinned or attached.
    pub fn in_kernel(snapshot: &Snapshot) -> anyhow::Result<Self> {
        programs::check_privileges()?;
        let capacity = capacity(snapshot, programs::cpus()?);
        let programs = Programs::load(&capacity, None)?;
        Ok(Self::new(programs.maps.clone(), Some(programs), &capacity))
    }

    fn new(maps: Arc<Maps>, programs: Option<Programs>, capacity: &Capacity) -> Self {
        // One secret for all, so that runs can be compared.
        maps.head().initialise(0x5eed);
        maps.head().set_sizes(capacity.tables);
        maps.head().set_host_ports(32768, 60999);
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
        let rows = self.maps.rows(maglev_packet::tables::Map::Arena);
        anyhow::ensure!(
            staged.rows() <= rows,
            "the snapshot needs more room than the first one left"
        );
        for (id, member) in self.store.roster.members() {
            let (hop, source) = route(member.address().ip());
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
        self.store.tidy(&self.maps, &Census::take(&self.maps));
        self.store.roster.members().count()
    }

    pub fn traffic(&self) -> PlaneTraffic {
        Cast::new(&self.store, &self.maps, &self.snapshot, None).traffic()
    }
}

fn capacity(snapshot: &Snapshot, cpus: u32) -> Capacity {
    let configs = snapshot.services.iter().map(|service| &*service.config);
    // Every service can change: two tables and a history, or two tables with their chains.
    let per_slot = |config: &ServiceConfig| if config.has_second_chance() { 10 } else { 3 };
    let rows = configs.map(|config| config.pool.table_size.get() / 16 * per_slot(config) + 64);
    let arena_rows = rows.sum::<u32>() + (1 << 16);
    Capacity { arena_rows, tables: Capacity::tables_for(snapshot), cpus }
}
