//! What the daemon asks of a data plane, and what a data plane reports back.

pub use maglev_api::{Chains, Counters, Drops, FlowTable, Latency};

use crate::{config::Name, snapshot::Snapshot};
use std::{net::SocketAddr, sync::Arc};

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
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub text: String,
    /// Traffic is lost meanwhile, so the balancer is not ready.
    pub stops_traffic: bool,
    /// If it is found while the balancer starts, the start fails.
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

#[derive(Clone, Debug)]
pub struct BackendTraffic {
    pub name: Name,
    pub address: SocketAddr,
    pub counters: Counters,
}
