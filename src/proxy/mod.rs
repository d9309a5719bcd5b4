//! The proxy: the data plane that needs no privileges.
//!
//! This file applies snapshots: it binds listeners, publishes each service's route and tells the
//! workers. To follow a TCP connection, read `tcp/connection.rs`; for a datagram, `udp.rs`.

mod access_log;
mod counters;
mod descriptors;
mod flow;
mod handover;
mod listener;
mod route;
mod tcp;
mod udp;
mod worker;

use crate::{
    config::{self, Forward, Name, Protocol},
    plane::{Commit, DataPlane, Feedback, RemovedBackend, Traffic},
    snapshot::{self, Snapshot},
};
use access_log::AccessLog;
use anyhow::Context;
use descriptors::Descriptors;
use flow::{End, Flow};
use listener::Endpoint;
use route::{Route, Service};
use socket2::Socket;
use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, Mutex, MutexGuard, OnceLock, atomic::Ordering::Relaxed},
};
use worker::{Shared, Workers};

/// The running proxy. Dropping it resets the connections that are left.
pub struct Proxy {
    shared: Arc<Shared>,
    workers: Workers,
    state: Mutex<State>,
    /// How things stood at a handover. Counting on would show the flows as ended.
    last_traffic: OnceLock<Traffic>,
}

#[derive(Default)]
struct State {
    /// That of the latest snapshot.
    config: Option<Arc<config::Config>>,
    /// Those configured now, and removed ones that still have flows.
    services: HashMap<Name, Arc<Service>>,
    listeners: HashMap<Endpoint, Listener>,
    /// The listeners are still another process's too, and this one may yet fail.
    inheriting: bool,
    stopped: bool,
}

#[derive(Default)]
struct Listener {
    sockets: Vec<Arc<Socket>>,
    /// Whom the workers serve here. Until they do, clients wait in the kernel's queue.
    serving: Option<Name>,
}

/// What the workers must do about a snapshot, beyond reading its routes.
#[derive(Default)]
struct Orders {
    close: Vec<Endpoint>,
    open: Vec<(Endpoint, Vec<Arc<Socket>>, Arc<Service>)>,
    evict: bool,
}

impl State {
    fn service(&mut self, name: &Name) -> Arc<Service> {
        self.services.entry(name.clone()).or_insert_with(|| Service::new(name.clone())).clone()
    }
}

impl Proxy {
    pub fn start(config: &config::Proxy, feedback: Feedback) -> anyhow::Result<Self> {
        let shared = Arc::new(Shared {
            workers: config.threads,
            feedback,
            descriptors: Descriptors::claim().context("cannot raise the limit on open files")?,
            access_log: config.access_log.as_deref().map(AccessLog::open).transpose()?,
            last_warning: Mutex::default(),
        });
        let workers = Workers::start(&shared).context("cannot start the proxy's threads")?;
        Ok(Self { shared, workers, state: Mutex::default(), last_traffic: OnceLock::new() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Binds the sockets that `services` need and that we do not have.
    fn bind(
        &self,
        services: &[Arc<snapshot::Service>],
    ) -> anyhow::Result<HashMap<Endpoint, Vec<Arc<Socket>>>> {
        let state = self.state();
        let mut bound = HashMap::new();
        for service in services.iter().filter(|_| !state.stopped) {
            let endpoint = Endpoint::of(&service.config);
            let have = state.listeners.get(&endpoint).map_or(0, |listener| listener.sockets.len());
            // An upgrade to more threads adds sockets once it is certain, since a failure would
            // reset their queues. On a UDP port they would take clients away from their sessions.
            let fixed = state.inheriting || endpoint.protocol == Protocol::Udp;
            if have >= self.shared.workers || (have > 0 && fixed) {
                continue;
            }
            let ours = state.listeners.keys().chain(bound.keys()).any(|&e| endpoint.overlaps(e));
            bound.insert(
                endpoint,
                listener::bind(&service.config, self.shared.workers - have, ours)?,
            );
        }
        Ok(bound)
    }

    /// A NAT service whose address was not to be had is tried again only at a reload.
    fn worth_binding_for_nat<'a>(&self, next: &'a Snapshot) -> Vec<&'a Arc<snapshot::Service>> {
        let state = self.state();
        let is_reload = state.config.as_ref().is_none_or(|old| !Arc::ptr_eq(old, &next.config));
        let is_worth_it = |config: &config::Service| {
            let is_bound = || state.listeners.contains_key(&Endpoint::of(config));
            config.forward == Forward::Nat && config.listen.port() != 0 && (is_reload || is_bound())
        };
        next.services.iter().filter(|service| is_worth_it(&service.config)).collect()
    }

    fn commit(
        &self,
        services: &[Arc<snapshot::Service>],
        mut bound: HashMap<Endpoint, Vec<Arc<Socket>>>,
    ) -> io::Result<()> {
        let mut orders = Orders::default();
        let mut state = self.state();
        let mut previous = std::mem::take(&mut state.listeners);
        for snapshot in services {
            let service = state.service(&snapshot.config.name);
            let (route, reconfigured) = self.publish(&service, snapshot, &mut orders);
            let endpoint = Endpoint::of(&snapshot.config);
            let mut listener = previous.remove(&endpoint).unwrap_or_default();
            let grown = bound.remove(&endpoint).map(|new| listener.sockets.extend(new)).is_some();
            if reconfigured && endpoint.protocol == Protocol::Tcp {
                listener
                    .sockets
                    .iter()
                    .for_each(|socket| listener::refresh(socket, route.config()));
            }
            if listener.serving.take_if(|name| grown || *name != service.name).is_some() {
                orders.close.push(endpoint);
            }
            if listener.serving.is_none() && !route.is_undecided() {
                listener.serving = Some(service.name.clone());
                orders.open.push((endpoint, listener.sockets.clone(), service));
            }
            state.listeners.insert(endpoint, listener);
        }
        orders.close.extend(previous.into_keys());
        let configured: HashSet<_> = services.iter().map(|service| &service.config.name).collect();
        (state.services)
            .retain(|name, service| configured.contains(name) || Arc::strong_count(service) > 1);
        drop(state);
        self.carry_out(orders)
    }

    /// Makes `snapshot` the service's route, and says whether its config is another one.
    fn publish(
        &self,
        service: &Service,
        snapshot: &Arc<snapshot::Service>,
        orders: &mut Orders,
    ) -> (Arc<Route>, bool) {
        let old = service.route.load_full();
        if let Some(old) = old.as_ref().filter(|old| Arc::ptr_eq(&old.snapshot, snapshot)) {
            return (old.clone(), false);
        }
        let route = Arc::new(Route::new(snapshot.clone(), service, self.shared.workers));
        service.route.store(Some(route.clone()));
        let old = old.map(|old| old.snapshot.clone());
        service.counters.retire_unused();
        let newly_evicted = |&backend| old.as_ref().is_none_or(|old| !old.evicts(backend));
        orders.evict |= snapshot.evicted.iter().any(newly_evicted);
        (route, old.is_none_or(|old| !Arc::ptr_eq(&old.config, &snapshot.config)))
    }

    fn carry_out(&self, Orders { close, open, evict }: Orders) -> io::Result<()> {
        // A job of its own, since a socket must be let go before it can be served for another.
        if !close.is_empty() {
            self.workers.each(move |worker| close.iter().for_each(|&at| worker.stop_listening(at)));
        }
        if evict {
            self.workers.each(|worker| worker.end_where(End::Evicted, Flow::is_evicted));
        }
        if open.is_empty() {
            return Ok(());
        }
        let opened = self.workers.each(move |worker| {
            open.iter().try_for_each(|(at, sockets, service)| worker.listen(*at, sockets, service))
        });
        opened.into_iter().collect()
    }

    fn services(&self) -> Vec<Arc<Service>> {
        self.state().services.values().cloned().collect()
    }
}

impl DataPlane for Proxy {
    fn prepare<'a>(&'a self, next: &Arc<Snapshot>) -> anyhow::Result<Commit<'a>> {
        let proxied = next.services.iter().filter(|one| one.config.forward == Forward::Proxy);
        let mut services: Vec<_> = proxied.cloned().collect();
        let mut bound = self.bind(&services)?;
        // Clients on this host never pass the packet path, so they are proxied if the address
        // is the host's and the port is free.
        for service in self.worth_binding_for_nat(next) {
            if let Ok(sockets) = self.bind(std::slice::from_ref(service)) {
                bound.extend(sockets);
                services.push(service.clone());
            }
        }
        let config = next.config.clone();
        Ok(Box::new(move || {
            self.state().config = Some(config);
            self.commit(&services, bound).context("cannot serve a listener")
        }))
    }

    fn traffic(&self, only: Option<&str>) -> Traffic {
        let mut services = self.services();
        services.retain(|service| only.is_none_or(|name| name == &*service.name));
        let lost = self.shared.access_log.iter().map(|log| ("access_log_line".into(), log.lost()));
        let traffic = Traffic {
            services: services.iter().map(|service| service.counters.read(&service.name)).collect(),
            drops: lost.collect(),
            ..Traffic::default()
        };
        self.last_traffic.get().cloned().unwrap_or(traffic)
    }

    fn removed_backends(&self) -> Vec<RemovedBackend> {
        let mut removed = Vec::new();
        for service in self.services() {
            let Some(route) = service.route.load_full() else { continue };
            for (address, replies) in service.counters.unlisted(&route.snapshot.backends) {
                removed.push(RemovedBackend { service: service.name.clone(), address, replies });
            }
        }
        removed
    }

    fn stop(&self) {
        let mut state = self.state();
        state.stopped = true;
        let close = state.listeners.drain().map(|(endpoint, _)| endpoint).collect();
        drop(state);
        self.carry_out(Orders { close, ..Orders::default() }).expect("only opening can fail");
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
