//! What the daemon asks of a data plane, and what a data plane reports back.

use crate::{config::Name, snapshot::Snapshot};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

/// The proxy or the packet path. Each sees every snapshot and serves its own services from it.
///
/// No method is called from an async task, so each may block briefly. `prepare`, its `Commit` and
/// `stop` are called from one thread; `traffic` may be called from another at any time.
pub trait DataPlane: Send + Sync {
    /// Acquires whatever `next` needs, such as listeners, without changing what is served.
    ///
    /// Called for every snapshot, so the cost should follow the services whose `Arc` changed.
    fn prepare<'a>(&'a self, next: &Arc<Snapshot>) -> anyhow::Result<Commit<'a>>;

    /// Reads the counters: of every service, or `only` of the one with that name.
    fn traffic(&self, only: Option<&str>) -> PlaneTraffic;

    /// The backends that their services no longer list, and that this plane may still send to.
    /// The control plane watches them. Called about once a second, so it must be cheap.
    fn removed_backends(&self) -> Vec<RemovedBackend> {
        Vec::new()
    }

    /// What is wrong on the host, and could not be repaired. Called about once a second.
    fn faults(&self) -> Vec<Fault> {
        Vec::new()
    }

    /// Takes no more flows. The daemon exits once `is_idle`, or at its deadline.
    fn stop(&self);

    /// Whether the process can exit without cutting a flow short.
    fn is_idle(&self) -> bool {
        true
    }

    /// In an upgrade, the new process is about to take over the state that is kept in the kernel.
    /// From now on this plane must not change that state, even when it is dropped.
    fn lend(&self) {}

    /// The upgrade failed and the new process is dead, so take the state back. The daemon then
    /// sends the current snapshot again.
    fn reclaim(&self) {}
}

/// Makes a prepared snapshot live, and returns once it is. Dropping it abandons the change.
///
/// If a commit fails during a reload, every plane is given the previous snapshot again.
pub type Commit<'a> = Box<dyn FnOnce() -> anyhow::Result<()> + 'a>;

/// A problem on the host that the balancer keeps trying to repair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub text: String,
    /// Traffic is lost meanwhile, so the balancer is not ready.
    pub stops_traffic: bool,
    /// If it is found while the balancer starts, the start fails.
    #[serde(skip)]
    pub refuses_start: bool,
}

impl Fault {
    pub fn outage(error: &anyhow::Error) -> Self {
        Self { stops_traffic: true, refuses_start: true, ..Self::warning(error) }
    }

    pub fn warning(error: &anyhow::Error) -> Self {
        Self { text: format!("{error:#}"), stops_traffic: false, refuses_start: false }
    }
}

#[derive(Clone, Debug)]
pub struct RemovedBackend {
    pub service: Name,
    pub address: SocketAddr,
    /// For UDP: how many datagrams have come from it, or 0 if the mode sees no replies. If the
    /// count rises, the backend is alive.
    pub replies: u64,
}

/// How a data plane tells the control plane about failures, for passive ejection. It never blocks.
#[derive(Clone)]
pub struct Feedback(Arc<dyn Fn(ConnectResult) + Send + Sync>);

/// The outcome of a connect to a backend. For UDP, an ICMP error or a reply.
#[derive(Clone, Debug)]
pub struct ConnectResult {
    pub service: Name,
    pub backend: SocketAddr,
    pub succeeded: bool,
}

impl Feedback {
    pub fn new(deliver: impl Fn(ConnectResult) + Send + Sync + 'static) -> Self {
        Self(Arc::new(deliver))
    }

    /// The backend refused a connect or did not answer it, or a datagram to it caused an ICMP
    /// error. Do not call this for a shortage on this host.
    pub fn connect_failed(&self, service: &Name, backend: SocketAddr) {
        self.0(ConnectResult { service: service.clone(), backend, succeeded: false });
    }

    /// The first connect or reply after a failure.
    pub fn connect_recovered(&self, service: &Name, backend: SocketAddr) {
        self.0(ConnectResult { service: service.clone(), backend, succeeded: true });
    }
}

/// A data plane's counters. Totals never fall while their service or backend exists.
#[derive(Clone, Debug, Default)]
pub struct PlaneTraffic {
    pub services: Vec<ServiceTraffic>,
    /// Drops that belong to no service, by reason.
    pub drops: Drops,
    pub flow_table: Option<FlowTable>,
}

/// Packets dropped or flows refused, by a `snake_case` reason.
pub type Drops = BTreeMap<String, u64>;

pub fn add_drops(sum: &mut Drops, more: &Drops) {
    more.iter().for_each(|(reason, count)| *sum.entry(reason.clone()).or_default() += count);
}

#[derive(Clone, Debug, Default)]
pub struct ServiceTraffic {
    pub name: Name,
    /// Everything so far, including the traffic of backends that are gone.
    pub total: Counters,
    /// In any order, including removed backends that still have flows.
    pub backends: Vec<BackendTraffic>,
    pub drops: Drops,
    /// Connects tried again on another backend.
    pub retries: u64,
    pub connect_latency: Option<Latency>,
    pub chains: Option<Chains>,
}

/// The state of a service's second-chance chains.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chains {
    /// Slots whose chain already includes the new owner, but whose new flows still go to the old
    /// one.
    pub moving_slots: u64,
    /// How often an earlier owner was dropped from a chain because the chain was full.
    pub forgotten_owners: u64,
}

#[derive(Clone, Debug)]
pub struct BackendTraffic {
    pub name: Name,
    pub address: SocketAddr,
    pub counters: Counters,
}

/// "In" is from client to backend and "out" is the way back. What a mode cannot see stays zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub packets_in: u64,
    pub packets_out: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// How many flows have been opened.
    pub flows: u64,
    /// Flows open now, where they are counted.
    pub live_flows: Option<u64>,
    pub connect_failures: u64,
}

impl std::ops::AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        self.packets_in += more.packets_in;
        self.packets_out += more.packets_out;
        self.bytes_in += more.bytes_in;
        self.bytes_out += more.bytes_out;
        self.flows += more.flows;
        self.live_flows = self.live_flows.into_iter().chain(more.live_flows).reduce(|a, b| a + b);
        self.connect_failures += more.connect_failures;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowTable {
    pub used: u64,
    pub capacity: u64,
    /// Packets whose flow did not fit in the flow table. They were sent by the lookup table alone.
    pub untracked_packets: u64,
}

/// A histogram of durations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// Samples by [`Latency::bucket`]; not cumulative.
    pub buckets: [u64; Latency::BOUNDS.len() + 1],
    pub sum: Duration,
}

impl Latency {
    /// Each bucket's upper bound. One more bucket holds the rest.
    pub const BOUNDS: [Duration; 7] = [
        Duration::from_micros(250),
        Duration::from_millis(1),
        Duration::from_millis(5),
        Duration::from_millis(25),
        Duration::from_millis(100),
        Duration::from_millis(500),
        Duration::from_millis(2500),
    ];

    pub fn bucket(sample: Duration) -> usize {
        Self::BOUNDS.partition_point(|&bound| bound < sample)
    }
}
