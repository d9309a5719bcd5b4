//! How the proxy chooses a backend for a new flow: by the table, and by loads and limits.

use super::{
    counters::{BackendCounters, ServiceCounters},
    flow::{ProxyFlow, RefusalReason},
};
use crate::{
    config::{Name, PoolAlgorithm, Protocol, ProxyOptions, ServiceConfig},
    snapshot::ServiceSnapshot,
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

/// UDP always has a limit. A client can open a session with one datagram, and each session holds a
/// descriptor and a source port.
const DEFAULT_SESSION_LIMIT: u32 = 16_384;

/// The share of its flows that a backend takes at the beginning of its slow start.
const MIN_SLOW_START_SHARE: f64 = 0.01;

/// The part of a service that stays the same through reloads. After the service is removed, it
/// lives as long as the service has flows.
pub struct ProxiedService {
    pub name: Name,
    pub counters: ServiceCounters,
    /// `None` only if an upgrade brought flows of a service that is no longer configured.
    pub chooser: ArcSwapOption<Chooser>,
}

impl ProxiedService {
    pub fn new(name: Name) -> Arc<Self> {
        Arc::new(Self { name, counters: ServiceCounters::default(), chooser: None.into() })
    }
}

/// Chooses backends by one snapshot of a service, and by the backends' live counters.
pub struct Chooser {
    pub snapshot: Arc<ServiceSnapshot>,
    pub options: ProxyOptions,
    /// In the order of the snapshot's backends.
    counters: Vec<Arc<BackendCounters>>,
    /// The backends that take new flows, by index.
    serving: Vec<usize>,
    serving_weight: u64,
    /// The serving backend that is furthest through its slow start.
    most_started: usize,
}

/// What the choice of a backend needs to know of a flow.
struct Arrival<'a> {
    client: SocketAddr,
    local: SocketAddr,
    now: Instant,
    service: &'a ProxiedService,
    /// The flow is only a prediction, so it is not counted in the service's live flows.
    uncounted: bool,
}

impl Chooser {
    pub fn new(
        snapshot: Arc<ServiceSnapshot>,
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
            most_started: serving
                .iter()
                .copied()
                .min_by_key(|&i| backends[i].serving_since)
                .unwrap_or(0),
            serving,
            snapshot,
            options,
        }
    }

    pub fn config(&self) -> &ServiceConfig {
        &self.snapshot.config
    }

    /// The most flows that the service may have at once.
    pub fn flow_limit(&self) -> u32 {
        self.options.max_connections.unwrap_or(match self.config().listener.protocol {
            Protocol::Tcp => u32::MAX,
            Protocol::Udp => DEFAULT_SESSION_LIMIT,
        })
    }

    /// Whether new flows should wait, because no backend serves yet and the first checks are still
    /// running.
    pub fn awaits_first_checks(&self) -> bool {
        self.snapshot.starting && self.serving.is_empty()
    }

    /// Chooses the best backend that is not in `tried`, and counts `flow` as one of its live flows.
    pub fn choose(&self, flow: &ProxyFlow, tried: &[SocketAddr]) -> Result<Lease, RefusalReason> {
        let (client, local, now) = (flow.client, flow.local, flow.active);
        let arrival = Arrival { client, local, now, service: &flow.service, uncounted: false };
        let take = |index: usize, limit| {
            let one_more = |live| (live < limit).then(|| live + 1);
            self.counters[index].live.fetch_update(Relaxed, Relaxed, one_more).is_ok()
        };
        self.select(&arrival, tried, take).map(|index| Lease(self.counters[index].clone()))
    }

    /// The backend that a new flow would get at this moment. Nothing is counted.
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

    /// `take` is called with a backend's index and the most flows that the backend may have. It
    /// returns whether the backend had room for this flow.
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

    /// The backend that the table gives, or else the next one in the flow's order of preference.
    /// Slow start and the load bound are ignored if no backend would be left. `max_connections` is
    /// never ignored.
    fn first_with_room(
        &self,
        flow: &Arrival,
        untried: impl Fn(&usize) -> bool,
        take: impl Fn(usize, u32) -> bool,
    ) -> Option<usize> {
        let willing = |&index: &usize| {
            self.slow_start_admits(index, flow) && take(index, self.load_bound(index, flow))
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
        // In a tie, the first backend wins. To spread ties evenly, each flow starts the search at a
        // position given by its hash.
        let (before, after) = self.serving.split_at(self.hash(flow) as usize % self.serving.len());
        let load = |index: usize| {
            let live = self.counters[index].live.load(Relaxed);
            let weight = f64::from(self.snapshot.backends[index].weight);
            let share = weight * self.slow_start_share(index, flow.now);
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
    fn slow_start_share(&self, index: usize, now: Instant) -> f64 {
        match (self.options.slow_start, self.snapshot.backends[index].serving_since) {
            (Some(ramp), Some(since)) => {
                now.duration_since(since).div_duration_f64(ramp).clamp(MIN_SLOW_START_SHARE, 1.0)
            }
            _ => 1.0,
        }
    }

    /// Whether a backend in slow start takes this flow yet. The flow's hash fixes the point at
    /// which that happens, so a client moves to the backend once and then stays.
    fn slow_start_admits(&self, index: usize, flow: &Arrival) -> bool {
        let slow_start_share = self.slow_start_share(index, flow.now);
        let rank = || (self.hash(flow) >> 32) as f64 / 2f64.powi(32);
        slow_start_share == 1.0
            || rank() < slow_start_share / self.slow_start_share(self.most_started, flow.now)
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

/// Counts a flow in its backend's live flows until it is dropped.
pub struct Lease(Arc<BackendCounters>);

impl Lease {
    /// For a flow that already has a backend. Limits are not checked.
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
