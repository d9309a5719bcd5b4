//! A proxied service as the workers see it, and how a flow gets its backend.

use super::{
    counters::{BackendCounters, ServiceCounters},
    flow::{ProxyFlow, RefusalReason},
};
use crate::{
    config::{self, Name, PoolAlgorithm, Protocol, ProxyOptions},
    snapshot,
};
use arc_swap::ArcSwapOption;
use maglev_hash::load_limit;
use maglev_packet::flow_hash;
use std::{
    net::SocketAddr,
    ops::Deref,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

/// Each UDP session holds a descriptor and a source port, and costs its sender one datagram, so
/// there is always a limit.
const DEFAULT_SESSION_LIMIT: u32 = 16_384;

/// The least share of its flows that a backend takes as its slow start begins.
const LEAST_WARMTH: f64 = 0.01;

/// What lasts of a service through reloads, and after its removal for as long as it has flows.
pub struct ProxiedService {
    pub name: Name,
    pub counters: ServiceCounters,
    /// Empty only for flows that an upgrade brought from a service that is no longer configured.
    pub route: ArcSwapOption<Chooser>,
}

impl ProxiedService {
    pub fn new(name: Name) -> Arc<Self> {
        Arc::new(Self { name, counters: ServiceCounters::default(), route: None.into() })
    }
}

/// One snapshot of a service, joined to its backends' counters.
pub struct Chooser {
    pub snapshot: Arc<snapshot::ServiceSnapshot>,
    pub options: ProxyOptions,
    /// In the order of the snapshot's backends.
    counters: Vec<Arc<BackendCounters>>,
    /// The backends that take new flows, by index.
    serving: Vec<usize>,
    serving_weight: u64,
    /// The serving backend that is furthest through its slow start.
    warmest: usize,
}

/// What the choice of a backend needs to know of a flow.
struct Arrival<'a> {
    client: SocketAddr,
    local: SocketAddr,
    now: Instant,
    service: &'a ProxiedService,
    /// It is only supposed, so it is not among the service's live flows.
    uncounted: bool,
}

impl Chooser {
    pub fn new(
        snapshot: Arc<snapshot::ServiceSnapshot>,
        options: ProxyOptions,
        service: &ProxiedService,
        workers: usize,
    ) -> Self {
        let backends = &snapshot.backends;
        let serving: Vec<_> = (0..backends.len()).filter(|&i| backends[i].serving).collect();
        let counters =
            backends.iter().map(|b| service.counters.backend(&b.name, b.address, workers));
        Self {
            counters: counters.collect(),
            serving_weight: serving.iter().map(|&i| u64::from(backends[i].weight)).sum(),
            warmest: serving
                .iter()
                .copied()
                .min_by_key(|&i| backends[i].serving_since)
                .unwrap_or(0),
            serving,
            snapshot,
            options,
        }
    }

    pub fn config(&self) -> &config::ServiceConfig {
        &self.snapshot.config
    }

    /// The most flows that the service may have at once.
    pub fn flow_limit(&self) -> u32 {
        self.options.max_connections.unwrap_or(match self.config().listener.protocol {
            Protocol::Tcp => u32::MAX,
            Protocol::Udp => DEFAULT_SESSION_LIMIT,
        })
    }

    /// Flows should wait, since the first checks will say in a moment who can take them.
    pub fn is_undecided(&self) -> bool {
        self.snapshot.starting && self.serving.is_empty()
    }

    /// Takes a place for `flow` on the best backend that is not among `tried`.
    pub fn choose(&self, flow: &ProxyFlow, tried: &[SocketAddr]) -> Result<Lease, RefusalReason> {
        let (client, local, now) = (flow.client, flow.local, flow.active);
        let arrival = Arrival { client, local, now, service: &flow.service, uncounted: false };
        let take = |index: usize, limit| {
            let one_more = |live| (live < limit).then(|| live + 1);
            self.counters[index].live.fetch_update(Relaxed, Relaxed, one_more).is_ok()
        };
        self.select(&arrival, tried, take).map(|index| Lease(self.counters[index].clone()))
    }

    /// The backend that a new flow would get at this moment. It takes no place.
    pub fn predict(
        &self,
        service: &ProxiedService,
        client: SocketAddr,
        local: SocketAddr,
    ) -> Result<SocketAddr, RefusalReason> {
        if service.counters.live.load(Relaxed) >= self.flow_limit() {
            return Err(RefusalReason::ServiceFull);
        }
        let arrival = Arrival { client, local, now: Instant::now(), service, uncounted: true };
        let has_room = |index: usize, limit| self.counters[index].live.load(Relaxed) < limit;
        self.select(&arrival, &[], has_room).map(|index| self.snapshot.backends[index].address)
    }

    /// `take` is given a backend's index and the most flows that it may hold, and says whether
    /// the flow has got a place there.
    fn select(
        &self,
        flow: &Arrival,
        tried: &[SocketAddr],
        take: impl Fn(usize, u32) -> bool,
    ) -> Result<usize, RefusalReason> {
        if self.serving.is_empty() {
            return Err(RefusalReason::NoBackend);
        }
        let untried = |&index: &usize| !tried.contains(&self.snapshot.backends[index].address);
        let take = |index, bound| take(index, self.limit(index).min(bound));
        let index = match self.config().pool.algorithm {
            PoolAlgorithm::LeastConnections => self.least_loaded(flow, untried, take),
            _ => self.first_with_room(flow, untried, take),
        };
        index.ok_or(RefusalReason::BackendsFull)
    }

    /// The flow's own backend, else the next along its walk. Slow start and the load bound are
    /// wishes, which give way when nobody else is left; `max_connections` never does.
    fn first_with_room(
        &self,
        flow: &Arrival,
        untried: impl Fn(&usize) -> bool,
        take: impl Fn(usize, u32) -> bool,
    ) -> Option<usize> {
        let willing = |&index: &usize| {
            self.is_warm_for(index, flow) && take(index, self.load_bound(index, flow))
        };
        let walk = || self.snapshot.candidates(flow.client, flow.local).filter(&untried);
        let own = self.snapshot.choose(flow.client, flow.local).filter(&untried);
        own.filter(willing)
            .or_else(|| walk().find(willing))
            .or_else(|| walk().find(|&index| take(index, u32::MAX)))
    }

    fn least_loaded(
        &self,
        flow: &Arrival,
        untried: impl Fn(&usize) -> bool,
        take: impl Fn(usize, u32) -> bool,
    ) -> Option<usize> {
        // Ties go to the first met, so each flow starts looking at a place of its own.
        let (before, after) = self.serving.split_at(self.hash(flow) as usize % self.serving.len());
        let load = |index: usize| {
            let live = self.counters[index].live.load(Relaxed);
            let weight = f64::from(self.snapshot.backends[index].weight);
            let share = weight * self.warmth(index, flow.now);
            (live < self.limit(index)).then(|| (index, f64::from(live + 1) / share))
        };
        loop {
            let loads = after.iter().chain(before).copied().filter(&untried).filter_map(load);
            let (least, _) = loads.min_by(|a, b| a.1.total_cmp(&b.1))?;
            // This fails only if another worker has just taken the backend's last place.
            if take(least, u32::MAX) {
                return Some(least);
            }
        }
    }

    fn limit(&self, index: usize) -> u32 {
        self.snapshot.backends[index].max_connections.unwrap_or(u32::MAX)
    }

    /// The most flows that bounded loads let a backend hold, counting this one.
    fn load_bound(&self, index: usize, flow: &Arrival) -> u32 {
        self.options.load_bound.map_or(u32::MAX, |factor| {
            let flows =
                u64::from(flow.service.counters.live.load(Relaxed)) + u64::from(flow.uncounted);
            let weight = self.snapshot.backends[index].weight;
            load_limit(factor, flows, weight, self.serving_weight).try_into().unwrap_or(u32::MAX)
        })
    }

    /// How far a backend is through its slow start, up to 1.
    fn warmth(&self, index: usize, now: Instant) -> f64 {
        match (self.options.slow_start, self.snapshot.backends[index].serving_since) {
            (Some(ramp), Some(since)) => {
                now.duration_since(since).div_duration_f64(ramp).clamp(LEAST_WARMTH, 1.0)
            }
            _ => 1.0,
        }
    }

    /// Each flow has a fixed rank, so a client moves to a warming backend once, and stays.
    fn is_warm_for(&self, index: usize, flow: &Arrival) -> bool {
        let warmth = self.warmth(index, flow.now);
        let rank = || (self.hash(flow) >> 32) as f64 / 2f64.powi(32);
        warmth == 1.0 || rank() < warmth / self.warmth(self.warmest, flow.now)
    }

    fn hash(&self, flow: &Arrival) -> u64 {
        flow_hash(
            self.config().pool.hash_on,
            self.config().listener.protocol,
            flow.client,
            flow.local,
        )
    }
}

/// A flow's place on a backend, given up on drop.
pub struct Lease(Arc<BackendCounters>);

impl Lease {
    /// For a flow that has its backend already, whatever the limits say now.
    pub fn resume(backend: Arc<BackendCounters>) -> Self {
        backend.live.fetch_add(1, Relaxed);
        Self(backend)
    }
}

impl Deref for Lease {
    type Target = BackendCounters;

    fn deref(&self) -> &BackendCounters {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.live.fetch_sub(1, Relaxed);
    }
}
