//! What a TCP connection and a UDP session have in common: admission, dialling, counting, the end.

use super::{
    counters::Direction,
    route::{Chooser, Lease, ProxiedService},
    worker::Worker,
};
use crate::{
    config::{self, Listener, Name, Protocol},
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
    /// The refusal for the shortage that `error` tells of, if any.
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
    /// The address of ours that was used.
    pub local: SocketAddr,
    pub backend: Option<Lease>,
    pub started: Instant,
    /// When something last happened.
    pub active: Instant,
    pub idle_timeout: Duration,
    /// By [`Direction`].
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

/// The service at each endpoint.
pub type ServiceByListener = HashMap<Listener, Arc<ProxiedService>>;

/// `address` with an IPv4 client of a dual-stack listener shown as IPv4.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

impl ProxyFlow {
    /// A new flow, and whether its service has room for it.
    pub fn begin(
        service: &Arc<ProxiedService>,
        route: &Chooser,
        client: SocketAddr,
        local: SocketAddr,
    ) -> (Self, Result<(), RefusalReason>) {
        let config = route.config();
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
        (flow, if others < route.flow_limit() { Ok(()) } else { Err(RefusalReason::ServiceFull) })
    }

    pub fn check_allowed(&self, config: &config::ServiceConfig) -> Result<(), RefusalReason> {
        if config.allows(self.client.ip()) { Ok(()) } else { Err(RefusalReason::NotAllowed) }
    }

    /// Starts a connect to the best backend not yet `tried`, going on to the next while connects
    /// fail at once and retries are left. `set_up` gets each socket before it connects.
    pub fn dial(
        &mut self,
        worker: &Worker,
        route: &Chooser,
        tried: &mut Vec<SocketAddr>,
        set_up: impl Fn(&Socket) -> io::Result<()>,
    ) -> Result<Socket, RefusalReason> {
        let mut failure = RefusalReason::ConnectFailed;
        while tried.len() <= route.options.retries as usize {
            let backend = match route.choose(self, tried) {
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
                RefusalReason::ConnectFailed => self.blame_backend(worker),
                // TCP source ports are counted for each destination.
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
    pub fn blame_backend(&self, worker: &Worker) {
        let Some(backend) = &self.backend else { return };
        backend.connect_failures.fetch_add(1, Relaxed);
        backend.failing.store(true, Relaxed);
        worker.shared.feedback.connect_failed(&self.service.name, backend.address);
    }

    /// Tells the control plane that the backend answers, if that is news.
    pub fn clear_backend(&self, worker: &Worker) {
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

    pub fn count_traffic(&mut self, worker: &Worker, way: Direction, packets: u64, bytes: u64) {
        self.bytes[way as usize] += bytes;
        if let Some(backend) = &self.backend {
            backend.count_traffic(worker.index, way, packets, bytes);
        }
    }

    pub fn idle_deadline(&self) -> Instant {
        self.active + self.idle_timeout
    }

    /// Whether the control plane wants the flows of this one's backend ended.
    pub fn is_evicted(&self) -> bool {
        let route = self.service.route.load();
        (route.as_ref().zip(self.backend.as_ref()))
            .is_some_and(|(route, backend)| route.snapshot.evicts(backend.address))
    }

    /// Moves to the service that now listens where this flow came in, as after a change of name.
    pub fn follow_listener(&mut self, owners: &ServiceByListener, workers: usize) {
        let owners =
            || Listener::covering(self.protocol, self.local).filter_map(|at| owners.get(&at));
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
        of: usize,
    ) -> Self {
        service.counters.live.fetch_add(1, Relaxed);
        let backend = saved.backend.map(|(name, at)| service.counters.backend(&name, at, of));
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
