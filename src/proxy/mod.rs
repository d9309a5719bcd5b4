//! The proxy: the data plane that needs no privileges.
//!
//! This file applies snapshots: it binds listeners, gives each service a new `Chooser`, and tells
//! the workers. To follow a TCP connection, read `tcp/connection.rs`. For a datagram, read
//! `udp.rs`.

mod access_log;
mod chooser;
mod counters;
mod descriptors;
mod flow;
mod handover;
mod listener;
mod tcp;
mod udp;
mod worker;

pub use flow::RefusalReason;

use crate::{
    config::{Listener, Name, Protocol, ProxyDuty, ProxySettings},
    plane::{Commit, DataPlane, Feedback, PlaneTraffic, RemovedBackend},
    snapshot::{ServiceSnapshot, Snapshot},
};
use access_log::AccessLog;
use anyhow::{Context, anyhow};
use chooser::{Chooser, ProxiedService};
use descriptors::Descriptors;
use flow::{End, ProxyFlow, ServiceByListener, canonical};
use socket2::Socket;
use std::{
    collections::{HashMap, HashSet},
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, OnceLock, atomic::Ordering::Relaxed},
};
use worker::{WorkerContext, Workers};

/// The running proxy. Dropping it resets the connections that are left.
pub struct Proxy {
    shared: Arc<WorkerContext>,
    workers: Workers,
    state: Mutex<ProxyState>,
    /// The counters at the moment of a handover. Later values would show the flows as ended.
    last_traffic: OnceLock<PlaneTraffic>,
}

#[derive(Default)]
struct ProxyState {
    snapshot: Option<Arc<Snapshot>>,
    /// The configured services, and removed ones that still have flows.
    services: HashMap<Name, Arc<ProxiedService>>,
    listeners: HashMap<Listener, BoundListener>,
    /// An upgrade is in progress: the old process still has the listeners too, and this one may
    /// still fail.
    inheriting: bool,
    stopped: bool,
}

#[derive(Default)]
struct BoundListener {
    sockets: Vec<Arc<Socket>>,
    /// The service that the workers accept clients for. While it is `None`, clients wait in the
    /// kernel's queue.
    serving: Option<Name>,
}

/// A service that the proxy has to serve, and how.
struct Assignment {
    snapshot: Arc<ServiceSnapshot>,
    duty: ProxyDuty,
}

impl Assignment {
    fn all(snapshot: &Snapshot) -> impl Iterator<Item = Self> {
        snapshot.services.iter().filter_map(|service| {
            Some(Self { duty: service.config.proxy_duty()?, snapshot: service.clone() })
        })
    }

    fn listener(&self) -> Listener {
        self.snapshot.config.listener
    }
}

/// What the workers must be told about a snapshot. They find new choosers by themselves.
#[derive(Default)]
struct WorkerChanges {
    close: Vec<Listener>,
    open: Vec<(Listener, Vec<Arc<Socket>>, Arc<ProxiedService>)>,
    evict: bool,
}

impl ProxyState {
    fn service(&mut self, name: &Name) -> Arc<ProxiedService> {
        self.services
            .entry(name.clone())
            .or_insert_with(|| ProxiedService::new(name.clone()))
            .clone()
    }

    fn service_by_listener(&self) -> ServiceByListener {
        let owner =
            |listener: &BoundListener| self.services.get(listener.serving.as_ref()?).cloned();
        self.listeners.iter().filter_map(|(&at, listener)| Some((at, owner(listener)?))).collect()
    }
}

impl Proxy {
    pub fn start(config: &ProxySettings, feedback: Feedback) -> anyhow::Result<Self> {
        let shared = Arc::new(WorkerContext {
            workers: config.threads,
            feedback,
            descriptors: Descriptors::claim().context("cannot raise the limit on open files")?,
            access_log: config.access_log.as_deref().map(AccessLog::open).transpose()?,
            offers: udp::OfferedSessions::default(),
            last_warning: Mutex::default(),
        });
        let workers = Workers::start(&shared).context("cannot start the proxy's threads")?;
        Ok(Self { shared, workers, state: Mutex::default(), last_traffic: OnceLock::new() })
    }

    fn state(&self) -> MutexGuard<'_, ProxyState> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Binds the sockets that `services` need and that we do not have.
    fn bind(&self, services: &[Assignment]) -> anyhow::Result<HashMap<Listener, Vec<Arc<Socket>>>> {
        let state = self.state();
        let mut bound = HashMap::new();
        for service in services.iter().filter(|_| !state.stopped) {
            let listen = service.listener();
            let have = state.listeners.get(&listen).map_or(0, |listener| listener.sockets.len());
            // After an upgrade to more threads, TCP sockets are added only once the upgrade has
            // succeeded, because a failure would reset the clients in their queues. UDP sockets are
            // never added, because clients would then reach a socket that does not have their
            // session.
            let fixed = state.inheriting || listen.protocol == Protocol::Udp;
            if have >= self.shared.workers || (have > 0 && fixed) {
                continue;
            }
            let ours =
                state.listeners.keys().chain(bound.keys()).any(|&e| listener::overlap(listen, e));
            let sockets =
                listener::bind(listen, &service.duty.options, self.shared.workers - have, ours);
            let name = &service.snapshot.config.name;
            bound.insert(listen, sockets.map_err(|error| anyhow!("service {name:?} {error}"))?);
        }
        Ok(bound)
    }

    /// Binds what `next` needs. An optional listener that is missing is tried only with `retry`.
    fn prepare_with(&self, next: &Arc<Snapshot>, retry: bool) -> anyhow::Result<Commit<'_>> {
        let (optional, mut services): (Vec<_>, Vec<_>) =
            Assignment::all(next).partition(|service| service.duty.is_optional);
        let mut bound = self.bind(&services)?;
        for service in optional {
            if (retry || self.is_bound(service.listener()))
                && let Ok(sockets) = self.bind(std::slice::from_ref(&service))
            {
                bound.extend(sockets);
                services.push(service);
            }
        }
        let next = next.clone();
        Ok(Box::new(move || {
            self.state().snapshot = Some(next);
            self.commit(&services, bound).context("cannot serve a listener")
        }))
    }

    fn is_bound(&self, listener: Listener) -> bool {
        self.state().listeners.contains_key(&listener)
    }

    /// Tries again to bind the optional listeners that are missing. Since the last try, the host
    /// may have gained the address, or the port may have become free.
    pub fn retry_listeners(&self) -> anyhow::Result<()> {
        let Some(snapshot) = self.state().snapshot.clone() else { return Ok(()) };
        let is_missing = |one: Assignment| one.duty.is_optional && !self.is_bound(one.listener());
        if Assignment::all(&snapshot).any(is_missing) {
            self.prepare_with(&snapshot, true)?()?;
        }
        Ok(())
    }

    fn commit(
        &self,
        services: &[Assignment],
        mut bound: HashMap<Listener, Vec<Arc<Socket>>>,
    ) -> io::Result<()> {
        let mut changes = WorkerChanges::default();
        let mut state = self.state();
        let mut previous = std::mem::take(&mut state.listeners);
        for assignment in services {
            let service = state.service(&assignment.snapshot.config.name);
            let (chooser, reconfigured) = self.publish(&service, assignment, &mut changes);
            let listen = assignment.listener();
            let mut listener = previous.remove(&listen).unwrap_or_default();
            let grown = bound.remove(&listen).map(|new| listener.sockets.extend(new)).is_some();
            if reconfigured && listen.protocol == Protocol::Tcp {
                listener
                    .sockets
                    .iter()
                    .for_each(|socket| listener::refresh(socket, &chooser.options));
            }
            // Inherited UDP sockets must be served at once, since their sessions come next.
            let has_sessions = state.inheriting && listen.protocol == Protocol::Udp;
            let opens = match &listener.serving {
                Some(name) => grown || *name != service.name,
                None => has_sessions || !chooser.awaits_first_checks(),
            };
            if opens {
                listener.serving = Some(service.name.clone());
                changes.open.push((listen, listener.sockets.clone(), service));
            }
            state.listeners.insert(listen, listener);
        }
        changes.close.extend(previous.into_keys());
        let configured: HashSet<_> = services.iter().map(|one| &one.snapshot.config.name).collect();
        (state.services)
            .retain(|name, service| configured.contains(name) || Arc::strong_count(service) > 1);
        drop(state);
        self.tell_workers(changes)
    }

    /// Gives the service a chooser for the new snapshot. Returns it, and whether the config has
    /// changed.
    fn publish(
        &self,
        service: &ProxiedService,
        Assignment { snapshot, duty }: &Assignment,
        changes: &mut WorkerChanges,
    ) -> (Arc<Chooser>, bool) {
        let old = service.chooser.load_full();
        if let Some(old) = old.as_ref().filter(|old| Arc::ptr_eq(&old.snapshot, snapshot)) {
            return (old.clone(), false);
        }
        let chooser = Arc::new(Chooser::new(
            snapshot.clone(),
            duty.options.clone(),
            service,
            self.shared.workers,
        ));
        service.chooser.store(Some(chooser.clone()));
        let old = old.map(|old| old.snapshot.clone());
        service.counters.retire_unused();
        let newly_evicted = |&backend| old.as_ref().is_none_or(|old| !old.evicts(backend));
        changes.evict |= snapshot.evicted.iter().any(newly_evicted);
        (chooser, old.is_none_or(|old| !Arc::ptr_eq(&old.config, &snapshot.config)))
    }

    fn tell_workers(&self, WorkerChanges { close, open, evict }: WorkerChanges) -> io::Result<()> {
        let relisten = !open.is_empty() || !close.is_empty();
        if !relisten && !evict {
            return Ok(());
        }
        // This is a separate job, so that every session is on offer before a new listener gets a
        // datagram.
        if !open.is_empty() && !close.is_empty() {
            let closing = close.clone();
            self.workers.each(move |worker| worker.offer_sessions(&closing));
        }
        let by_listener = relisten.then(|| self.state().service_by_listener());
        let opened = self.workers.each(move |worker| {
            let opened = (open.iter())
                .try_for_each(|(at, sockets, service)| worker.listen(*at, sockets, service));
            close.iter().for_each(|&at| worker.stop_listening(at));
            by_listener.iter().for_each(|by_listener| worker.follow_listeners(by_listener));
            worker.end_where(End::Evicted, ProxyFlow::is_evicted);
            opened
        });
        opened.into_iter().collect()
    }

    /// The backend that a new flow of the service `name` would get, with the present loads and
    /// limits.
    pub fn predict(
        &self,
        name: &Name,
        client: SocketAddr,
        local: SocketAddr,
    ) -> Option<Result<SocketAddr, RefusalReason>> {
        let service = self.state().services.get(name)?.clone();
        let chooser = service.chooser.load_full()?;
        Some(chooser.predict(&service, canonical(client), canonical(local)))
    }

    fn services(&self) -> Vec<Arc<ProxiedService>> {
        self.state().services.values().cloned().collect()
    }
}

impl DataPlane for Proxy {
    fn prepare<'a>(&'a self, next: &Arc<Snapshot>) -> anyhow::Result<Commit<'a>> {
        let is_same = |old: &Arc<Snapshot>| Arc::ptr_eq(&old.config, &next.config);
        let is_reload = !self.state().snapshot.as_ref().is_some_and(is_same);
        self.prepare_with(next, is_reload)
    }

    fn traffic(&self, only: Option<&str>) -> PlaneTraffic {
        let mut services = self.services();
        services.retain(|service| only.is_none_or(|name| name == &*service.name));
        let lost = self.shared.access_log.iter().map(|log| ("access_log_line".into(), log.lost()));
        let traffic = PlaneTraffic {
            services: services.iter().map(|service| service.counters.read(&service.name)).collect(),
            drops: lost.collect(),
            ..PlaneTraffic::default()
        };
        self.last_traffic.get().cloned().unwrap_or(traffic)
    }

    fn removed_backends(&self) -> Vec<RemovedBackend> {
        let mut removed = Vec::new();
        for service in self.services() {
            let Some(chooser) = service.chooser.load_full() else { continue };
            for (address, replies) in service.counters.unlisted(&chooser.snapshot.backends) {
                removed.push(RemovedBackend { service: service.name.clone(), address, replies });
            }
        }
        removed
    }

    fn stop(&self) {
        let mut state = self.state();
        state.stopped = true;
        let close = state.listeners.drain().map(|(listen, _)| listen).collect();
        drop(state);
        self.tell_workers(WorkerChanges { close, ..WorkerChanges::default() })
            .expect("only opening can fail");
    }

    fn reclaim(&self) {
        self.thaw();
    }

    fn is_idle(&self) -> bool {
        self.services().iter().all(|service| service.counters.live.load(Relaxed) == 0)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.workers.each(|worker| {
            // A frozen worker's connections may be another process's too.
            if !worker.frozen.get() {
                worker.end_where(End::Shutdown, |_| true);
            }
        });
        self.shared.access_log.iter().for_each(AccessLog::flush);
    }
}
