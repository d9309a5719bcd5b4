//! The proxy's counters. Workers update them without locks, and they are added up on request.

use super::flow::RefusalReason;
use crate::{
    config::Name,
    plane::{BackendTraffic, Counters, Latency, ServiceTraffic},
    snapshot::BackendSnapshot,
};
use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use strum::{EnumCount, VariantNames};

/// With more workers than this, some share a shard. That limits the memory that a large pool needs.
const MAX_SHARDS: usize = 16;

/// "In" is from client to backend, and "out" is the way back.
#[derive(Clone, Copy)]
pub enum Direction {
    In,
    Out,
}

/// One worker's part of a backend's totals, on a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Shard {
    bytes: [AtomicU64; 2],
    packets: [AtomicU64; 2],
    flows: AtomicU64,
}

pub struct BackendCounters {
    pub name: Name,
    pub address: SocketAddr,
    /// Flows open or connecting. Limits and least-connections read this.
    pub live: AtomicU32,
    pub connect_failures: AtomicU64,
    /// The last connect failed.
    pub failing: AtomicBool,
    shards: Box<[Shard]>,
}

impl BackendCounters {
    fn shard(&self, worker: usize) -> &Shard {
        &self.shards[worker & (self.shards.len() - 1)]
    }

    pub fn count_flow(&self, worker: usize) {
        self.shard(worker).flows.fetch_add(1, Relaxed);
    }

    pub fn count_traffic(&self, worker: usize, direction: Direction, packets: u64, bytes: u64) {
        let shard = self.shard(worker);
        shard.bytes[direction as usize].fetch_add(bytes, Relaxed);
        if packets > 0 {
            shard.packets[direction as usize].fetch_add(packets, Relaxed);
        }
    }

    fn add_to(&self, sum: &mut Counters) {
        for shard in &self.shards {
            sum.bytes_in += shard.bytes[Direction::In as usize].load(Relaxed);
            sum.bytes_out += shard.bytes[Direction::Out as usize].load(Relaxed);
            sum.packets_in += shard.packets[Direction::In as usize].load(Relaxed);
            sum.packets_out += shard.packets[Direction::Out as usize].load(Relaxed);
            sum.flows += shard.flows.load(Relaxed);
        }
        sum.connect_failures += self.connect_failures.load(Relaxed);
    }

    fn restore(&self, earlier: &Counters) {
        self.count_traffic(0, Direction::In, earlier.packets_in, earlier.bytes_in);
        self.count_traffic(0, Direction::Out, earlier.packets_out, earlier.bytes_out);
        self.shard(0).flows.fetch_add(earlier.flows, Relaxed);
        self.connect_failures.fetch_add(earlier.connect_failures, Relaxed);
    }
}

#[derive(Default)]
pub struct ServiceCounters {
    /// Open flows, including those that have no backend yet.
    pub live: AtomicU32,
    pub retries: AtomicU64,
    refusals: [AtomicU64; RefusalReason::COUNT],
    latency: [AtomicU64; Latency::BOUNDS.len() + 1],
    latency_nanos: AtomicU64,
    totals: Mutex<BackendTotals>,
}

/// The counters of a service's backends, past and present. Workers do not use this lock to relay.
#[derive(Default)]
struct BackendTotals {
    backends: HashMap<(Name, SocketAddr), Arc<BackendCounters>>,
    /// The traffic of backends that are gone.
    retired: Counters,
}

/// A service's totals, as one process hands them to the next.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct SavedCounters {
    backends: Vec<(Name, SocketAddr, Counters)>,
    retired: Counters,
    refusals: crate::plane::Drops,
    retries: u64,
    latency: Option<Latency>,
}

impl ServiceCounters {
    fn totals(&self) -> MutexGuard<'_, BackendTotals> {
        self.totals.lock().expect("nothing panics under this lock")
    }

    /// A backend's counters. They are kept while a chooser or a flow refers to them.
    pub fn backend(
        &self,
        name: &Name,
        address: SocketAddr,
        workers: usize,
    ) -> Arc<BackendCounters> {
        let shards = workers.next_power_of_two().min(MAX_SHARDS);
        let new = || {
            Arc::new(BackendCounters {
                name: name.clone(),
                address,
                live: AtomicU32::new(0),
                connect_failures: AtomicU64::new(0),
                failing: AtomicBool::new(false),
                shards: (0..shards).map(|_| Shard::default()).collect(),
            })
        };
        self.totals().backends.entry((name.clone(), address)).or_insert_with(new).clone()
    }

    /// Adds the counters that nothing refers to any more to the service's total, and drops them.
    pub fn retire_unused(&self) {
        let BackendTotals { backends, retired } = &mut *self.totals();
        for (_, gone) in backends.extract_if(|_, backend| Arc::get_mut(backend).is_some()) {
            gone.add_to(retired);
        }
    }

    /// The backends that have flows and are not in `listed`, each with its count of replies.
    pub fn unlisted(&self, listed: &[BackendSnapshot]) -> Vec<(SocketAddr, u64)> {
        // Every listed backend has counters, so most services need no closer look.
        if self.totals().backends.len() == listed.len() {
            return Vec::new();
        }
        self.retire_unused();
        let listed: HashSet<_> = listed.iter().map(|backend| backend.address).collect();
        let unlisted = |backend: &Arc<BackendCounters>| {
            (backend.live.load(Relaxed) > 0 && !listed.contains(&backend.address)).then(|| {
                let mut counters = Counters::default();
                backend.add_to(&mut counters);
                (backend.address, counters.packets_out)
            })
        };
        self.totals().backends.values().filter_map(unlisted).collect()
    }

    pub fn count_refusals(&self, refusal: RefusalReason, count: u64) {
        self.refusals[refusal as usize].fetch_add(count, Relaxed);
    }

    pub fn count_connect(&self, took: Duration) {
        self.latency[Latency::bucket(took)].fetch_add(1, Relaxed);
        self.latency_nanos.fetch_add(took.as_nanos() as u64, Relaxed);
    }

    pub fn read(&self, name: &Name) -> ServiceTraffic {
        self.retire_unused();
        let totals = self.totals();
        let live_flows = |live: &AtomicU32| Some(live.load(Relaxed).into());
        let mut total = Counters { live_flows: live_flows(&self.live), ..totals.retired };
        let backends = totals.backends.values().map(|backend| {
            let mut counters = Counters { live_flows: live_flows(&backend.live), ..<_>::default() };
            backend.add_to(&mut counters);
            backend.add_to(&mut total);
            BackendTraffic { name: backend.name.clone(), address: backend.address, counters }
        });
        let backends = backends.collect();
        let refusals = RefusalReason::VARIANTS.iter().zip(&self.refusals);
        let drops = refusals
            .map(|(reason, count)| (reason.to_string(), count.load(Relaxed)))
            .filter(|&(_, count)| count > 0);
        ServiceTraffic {
            chains: None,
            name: name.clone(),
            total,
            backends,
            drops: drops.collect(),
            retries: self.retries.load(Relaxed),
            connect_latency: Some(Latency {
                buckets: self.latency.each_ref().map(|count| count.load(Relaxed)),
                sum: Duration::from_nanos(self.latency_nanos.load(Relaxed)),
            }),
        }
    }

    /// Call this while the workers are frozen, so that nothing is counted after it.
    pub fn save(&self, name: &Name) -> SavedCounters {
        let ServiceTraffic { backends, drops, retries, connect_latency, .. } = self.read(name);
        SavedCounters {
            backends: backends.into_iter().map(|b| (b.name, b.address, b.counters)).collect(),
            retired: self.totals().retired,
            refusals: drops,
            retries,
            latency: connect_latency,
        }
    }

    /// Call this before anything is counted here.
    pub fn restore(&self, saved: SavedCounters, workers: usize) {
        self.totals().retired = saved.retired;
        for (name, address, counters) in &saved.backends {
            self.backend(name, *address, workers).restore(counters);
        }
        for (reason, count) in RefusalReason::VARIANTS.iter().zip(&self.refusals) {
            count.store(saved.refusals.get(*reason).copied().unwrap_or(0), Relaxed);
        }
        self.retries.store(saved.retries, Relaxed);
        let latency = saved.latency.unwrap_or_default();
        self.latency.iter().zip(latency.buckets).for_each(|(bucket, n)| bucket.store(n, Relaxed));
        self.latency_nanos.store(latency.sum.as_nanos() as u64, Relaxed);
    }
}
