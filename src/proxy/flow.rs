//! What TCP connections and UDP sessions have in common: limits, connecting to a backend, counters
//! and the access log.

use super::{
    chooser::{Chooser, Lease, ProxiedService},
    counters::Direction,
    worker::Worker,
};
use crate::{
    config::{Listener, Name, Protocol, ServiceConfig},
    net::{self, Shortage},
};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};
use strum::{EnumCount, IntoStaticStr, VariantNames};

/// Why a flow was not served, or a datagram not passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum RefusalReason {
    NotAllowed,
    BadProxyHeader,
    ServiceFull,
    NoBackend,
    BackendsFull,
    ConnectFailed,
    OutOfDescriptors,
    OutOfPorts,
    OutOfMemory,
    SendFailed,
}

impl RefusalReason {
    /// The reason to give if `error` means that this host has run out of something.
    pub fn shortage(error: &io::Error) -> Option<Self> {
        Some(match Shortage::of(error)? {
            Shortage::Descriptors => Self::OutOfDescriptors,
            Shortage::Ports => Self::OutOfPorts,
            Shortage::Memory => Self::OutOfMemory,
        })
    }
}

/// Why a flow ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum End {
    /// Both sides finished, or a UDP session had all its replies.
    Closed,
    ClientReset,
    BackendReset,
    IdleTimeout,
    Evicted,
    /// A UDP session had had its answer, and a new client needed the room.
    GaveWay,
    Shutdown,
    /// It goes on in another process, or on another worker.
    HandedOver,
    Refused(RefusalReason),
}

impl End {
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused(refusal) => refusal.into(),
            end => end.into(),
        }
    }
}

/// One flow. It counts among its service's live flows until it is dropped.
pub struct ProxyFlow {
    pub service: Arc<ProxiedService>,
    pub protocol: Protocol,
    /// The real client, where a PROXY header names one.
    pub client: SocketAddr,
    /// The local address that the client connected to.
    pub local: SocketAddr,
    pub backend: Option<Lease>,
    pub started: Instant,
    /// When something last happened.
    pub active: Instant,
    pub idle_timeout: Duration,
    /// Indexed by [`Direction`].
    pub bytes: [u64; 2],
    pub retries: u32,
}

/// A flow, as one process hands it to the next.
#[derive(Serialize, Deserialize)]
pub struct SavedFlow {
    pub service: Name,
    client: SocketAddr,
    local: SocketAddr,
    backend: Option<(Name, SocketAddr)>,
    age: Duration,
    idle: Duration,
    idle_timeout: Duration,
    bytes: [u64; 2],
    retries: u32,
}

/// A flow's client, and the address that the client connected to.
pub type Ends = (SocketAddr, SocketAddr);

/// The service that each listener belongs to.
pub type ServiceByListener = HashMap<Listener, Arc<ProxiedService>>;

/// Turns an IPv4-mapped IPv6 address, as a dual-stack listener reports it, into an IPv4 address.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

impl ProxyFlow {
    /// A new flow, and whether its service has room for it.
    pub fn begin(
        service: &Arc<ProxiedService>,
        chooser: &Chooser,
        client: SocketAddr,
        local: SocketAddr,
    ) -> (Self, Result<(), RefusalReason>) {
        let config = chooser.config();
        let others = service.counters.live.fetch_add(1, Relaxed);
        let now = Instant::now();
        let flow = Self {
            service: service.clone(),
            protocol: config.listener.protocol,
            client: canonical(client),
            local: canonical(local),
            backend: None,
            started: now,
            active: now,
            idle_timeout: config.idle_timeout,
            bytes: [0; 2],
            retries: 0,
        };
        (flow, if others < chooser.flow_limit() { Ok(()) } else { Err(RefusalReason::ServiceFull) })
    }

    pub fn check_allowed(&self, config: &ServiceConfig) -> Result<(), RefusalReason> {
        if config.allows(self.client.ip()) { Ok(()) } else { Err(RefusalReason::NotAllowed) }
    }

    /// Starts a connect to the best backend that is not in `tried`. If that fails at once, it tries
    /// the next, until no retries are left. `set_up` is called on each socket before it connects.
    pub fn dial(
        &mut self,
        worker: &Worker,
        chooser: &Chooser,
        tried: &mut Vec<SocketAddr>,
        set_up: impl Fn(&Socket) -> io::Result<()>,
    ) -> Result<Socket, RefusalReason> {
        let mut failure = RefusalReason::ConnectFailed;
        while tried.len() <= chooser.options.retries as usize {
            let backend = match chooser.choose(self, tried) {
                Ok(backend) => self.backend.insert(backend).address,
                Err(refusal) if tried.is_empty() => return Err(refusal),
                Err(_) => break,
            };
            if !tried.is_empty() {
                self.retries += 1;
                self.service.counters.retries.fetch_add(1, Relaxed);
            }
            let error = match self.connect(worker, backend, &set_up) {
                Ok(socket) => return Ok(socket),
                Err(error) => error,
            };
            failure = RefusalReason::shortage(&error).unwrap_or(RefusalReason::ConnectFailed);
            match failure {
                // A UDP connect sends nothing, so it fails only if this host has no route. Ejecting
                // the backend for that would end the sessions that it has.
                RefusalReason::ConnectFailed if self.protocol == Protocol::Udp => {}
                RefusalReason::ConnectFailed => self.report_failure(worker),
                // TCP has a separate set of source ports for each destination, so another backend
                // may work.
                RefusalReason::OutOfPorts if self.protocol == Protocol::Tcp => {}
                _ => break,
            }
            tried.push(backend);
        }
        Err(failure)
    }

    fn connect(
        &self,
        worker: &Worker,
        backend: SocketAddr,
        set_up: impl Fn(&Socket) -> io::Result<()>,
    ) -> io::Result<Socket> {
        let socket = net::socket(backend, self.protocol)?;
        worker.shared.descriptors.check(&socket)?;
        set_up(&socket)?;
        match socket.connect(&backend.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    /// Tells the control plane that this flow could not reach its backend.
    pub fn report_failure(&self, worker: &Worker) {
        let Some(backend) = &self.backend else { return };
        backend.connect_failures.fetch_add(1, Relaxed);
        backend.failing.store(true, Relaxed);
        worker.shared.feedback.connect_failed(&self.service.name, backend.address);
    }

    /// Tells the control plane that the backend answers, if its last connect had failed.
    pub fn report_success(&self, worker: &Worker) {
        let Some(backend) = &self.backend else { return };
        if backend.failing.load(Relaxed) && backend.failing.swap(false, Relaxed) {
            worker.shared.feedback.connect_recovered(&self.service.name, backend.address);
        }
    }

    pub fn count_begun(&self, worker: &Worker) {
        if let Some(backend) = &self.backend {
            backend.count_flow(worker.index);
        }
    }

    pub fn count_traffic(
        &mut self,
        worker: &Worker,
        direction: Direction,
        packets: u64,
        bytes: u64,
    ) {
        self.bytes[direction as usize] += bytes;
        if let Some(backend) = &self.backend {
            backend.count_traffic(worker.index, direction, packets, bytes);
        }
    }

    pub fn idle_deadline(&self) -> Instant {
        self.active + self.idle_timeout
    }

    /// Whether the control plane has evicted this flow's backend, so that the flow must end.
    pub fn is_evicted(&self) -> bool {
        let chooser = self.service.chooser.load();
        (chooser.as_ref().zip(self.backend.as_ref()))
            .is_some_and(|(chooser, backend)| chooser.snapshot.evicts(backend.address))
    }

    /// Moves the flow to the service that now has its listener, for example after a rename.
    pub fn follow_listener(&mut self, by_listener: &ServiceByListener, workers: usize) {
        let owners =
            || Listener::covering(self.protocol, self.local).filter_map(|at| by_listener.get(&at));
        let stays = owners().any(|owner| Arc::ptr_eq(owner, &self.service));
        let Some(service) = owners().next().filter(|_| !stays) else { return };
        service.counters.live.fetch_add(1, Relaxed);
        let counters = |old: Lease| service.counters.backend(&old.name, old.address, workers);
        self.backend = self.backend.take().map(counters).map(Lease::resume);
        std::mem::replace(&mut self.service, service.clone()).counters.live.fetch_sub(1, Relaxed);
    }

    /// Counts and logs the flow's end.
    pub fn record(&self, worker: &Worker, end: End) {
        if let End::Refused(refusal) = end {
            worker.refuse(&self.service, refusal, 1);
        }
        if let Some(log) = &worker.shared.access_log
            && end != End::HandedOver
        {
            log.record(self, end);
        }
    }

    pub fn save(&self) -> SavedFlow {
        SavedFlow {
            service: self.service.name.clone(),
            client: self.client,
            local: self.local,
            backend: self.backend.as_ref().map(|backend| (backend.name.clone(), backend.address)),
            age: self.started.elapsed(),
            idle: self.active.elapsed(),
            idle_timeout: self.idle_timeout,
            bytes: self.bytes,
            retries: self.retries,
        }
    }

    pub fn restore(
        saved: SavedFlow,
        protocol: Protocol,
        service: Arc<ProxiedService>,
        workers: usize,
    ) -> Self {
        service.counters.live.fetch_add(1, Relaxed);
        let backend = saved.backend.map(|(name, at)| service.counters.backend(&name, at, workers));
        let now = Instant::now();
        Self {
            service,
            protocol,
            client: saved.client,
            local: saved.local,
            backend: backend.map(Lease::resume),
            started: now - saved.age,
            active: now - saved.idle,
            idle_timeout: saved.idle_timeout,
            bytes: saved.bytes,
            retries: saved.retries,
        }
    }
}

impl Drop for ProxyFlow {
    fn drop(&mut self) {
        self.service.counters.live.fetch_sub(1, Relaxed);
    }
}
