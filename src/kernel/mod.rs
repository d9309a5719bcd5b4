//! The packet path as a data plane: it loads the eBPF programs, attaches them, and keeps their
//! arrays in step with the snapshot and the host. The forwarding itself is in `maglev_packet`.

pub mod agent;
mod attach;
mod backend_setup;
pub mod check;
mod engine;
mod flow_count;
mod hops;
mod maps;
mod offline;
mod pinned;
mod pins;
pub mod programs;
mod report;
mod session_move;
mod sessions;
mod steering;
mod store;
mod upkeep;

pub use backend_setup::backend_setup;
pub use engine::detach;
pub use maps::{Capacity, Maps, TableSizes};
pub use offline::Offline;
pub use pins::pin_folder;
pub use session_move::SessionMove;
pub use steering::{Steered, Steering};
pub use store::SharedOwners;

use crate::{
    config::{
        self, Name,
        affinity::{FlowNeeds, Usage},
    },
    host::netlink::Monitor,
    plane::{Commit, DataPlane, Fault, Feedback, PlaneTraffic, RemovedBackend},
    snapshot::Snapshot,
};
use engine::Engine;
use flow_count::FlowCount;
use maglev_packet::wire::Tuple;
use report::TrafficReader;
use std::{
    net::SocketAddr,
    os::unix::net::UnixDatagram,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use store::ids::KnownBackend;

/// Does nothing, and needs no privileges, until a snapshot has a service for it.
///
/// Dropping it leaves the programs forwarding; [`DataPlane::stop`] stops them.
pub struct PacketPath {
    shared: Arc<Shared>,
    /// Wakes the upkeep thread, once there is one.
    waker: Mutex<Option<UnixDatagram>>,
    /// Reads the counters while there is no engine, during an upgrade and a shutdown. If they read
    /// zero for a moment, Prometheus would see a restart and then a burst of traffic.
    last_reader: Mutex<Option<TrafficReader>>,
    /// Whether a snapshot has been prepared. Only the first can find what another run left.
    has_begun: AtomicBool,
    is_on_trial: AtomicBool,
}

struct Shared {
    engine: Mutex<Option<Engine>>,
    steering: Arc<Steering>,
    feedback: Feedback,
}

impl Shared {
    fn engine(&self) -> MutexGuard<'_, Option<Engine>> {
        self.engine.lock().expect("no panic under this lock")
    }

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        self.engine().as_mut().map(work)
    }
}

impl PacketPath {
    pub fn new(feedback: Feedback) -> Self {
        let shared =
            Arc::new(Shared { engine: Mutex::new(None), steering: Arc::default(), feedback });
        Self {
            shared,
            waker: Mutex::new(None),
            last_reader: Mutex::new(None),
            has_begun: false.into(),
            is_on_trial: false.into(),
        }
    }

    /// While an upgrade can still fail, the maps must stay as the old process can read them.
    pub fn set_on_trial(&self, is_on_trial: bool) {
        self.is_on_trial.store(is_on_trial, Relaxed);
    }

    /// Whether a service has flows here.
    pub fn usage(&self, service: &config::ServiceConfig) -> Usage {
        let maps = self.shared.with_engine(|engine| engine.maps().clone());
        let usage = |count| self.shared.with_engine(|e| e.usage(&count, &FlowNeeds::of(service)));
        maps.map(|maps| FlowCount::of_all_rows(&maps)).and_then(usage).unwrap_or(Usage::Idle)
    }

    pub fn steering(&self) -> Arc<Steering> {
        self.shared.steering.clone()
    }

    /// The open NAT flows of one service, or of all.
    pub fn flows(&self, service: Option<&str>) -> Vec<maglev_api::FlowStatus> {
        let mut flows = self.reader(service).map_or_else(Vec::new, |reader| reader.flows());
        flows.retain(|flow| service.is_none_or(|name| name == &*flow.service));
        flows
    }

    /// The backend that the kernel holds this flow on, if it holds the flow.
    pub fn locate(
        &self,
        service: &config::ServiceConfig,
        client: SocketAddr,
        to: SocketAddr,
    ) -> Option<(Name, SocketAddr)> {
        self.shared.with_engine(|engine| {
            let id = maglev_packet::stages::locate(
                &**engine.maps(),
                &Tuple::new(service.listener.protocol, client, to),
            )?;
            engine.store.backend_ids.get(id).map(|known| (known.name.clone(), known.address()))
        })?
    }

    /// The backends that the packets of a flow with this hash try, if the service has chains.
    pub fn chain(&self, service: &config::ServiceConfig, hash: u64) -> Vec<Name> {
        self.shared.with_engine(|e| e.store.chain(e.maps(), service, hash)).unwrap_or_default()
    }

    /// Who may hold the flows of each slot, if the service has chains.
    pub fn owners(&self, service: &config::ServiceConfig) -> Option<SharedOwners> {
        self.shared.with_engine(|engine| engine.store.owners(engine.maps(), service))?
    }

    /// Adds a peer's owners to a service's chains, and returns once packets name them.
    pub fn learn(
        &self,
        service: &config::ServiceConfig,
        owners: &SharedOwners,
    ) -> anyhow::Result<()> {
        let learnt = self.shared.with_engine(|e| e.learn(service, owners));
        learnt.unwrap_or(Ok(()))
    }

    /// The reader may have more services than the one that `only` names.
    fn reader(&self, only: Option<&str>) -> Option<TrafficReader> {
        let engine = self.shared.engine();
        engine.as_ref().map(|engine| engine.reader(only)).or_else(|| self.last_reader().clone())
    }

    fn last_reader(&self) -> MutexGuard<'_, Option<TrafficReader>> {
        self.last_reader.lock().expect("no panic under this lock")
    }

    /// Takes the engine out, and keeps the means to read its counters.
    fn take_engine(&self) -> Option<Engine> {
        let mut running = self.shared.engine();
        let engine = running.take()?;
        *self.last_reader() = Some(engine.reader(None));
        Some(engine)
    }

    /// Starts the upkeep thread if need be, and wakes it.
    fn wake(&self) -> anyhow::Result<()> {
        let mut waker = self.waker.lock().expect("no panic under this lock");
        if waker.is_none() {
            let ((ours, theirs), monitor) = (UnixDatagram::pair()?, Monitor::open()?);
            [&ours, &theirs].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
            let shared = Arc::downgrade(&self.shared);
            let thread = std::thread::Builder::new().name("maglev-upkeep".into());
            thread.spawn(move || upkeep::run(&shared, &monitor, &theirs))?;
            *waker = Some(ours);
        }
        // A full queue means that it has been woken already.
        drop(waker.as_ref().map(|waker| waker.send(&[0])));
        Ok(())
    }
}

impl DataPlane for PacketPath {
    fn prepare<'a>(&'a self, next: &Arc<Snapshot>) -> anyhow::Result<Commit<'a>> {
        let is_needed = next.services.iter().any(|service| service.config.mode().is_packet());
        let is_first = !self.has_begun.swap(true, Relaxed);
        let mut running = self.shared.engine();
        // A new engine waits here until the commit, so that a refused change leaves none.
        let mut fresh = match *running {
            Some(_) => None,
            // The monitor opens first, so that no change on the host falls between the two.
            None if is_needed => {
                Some(self.wake().and_then(|()| Engine::start(&next.config, self.steering()))?)
            }
            None if is_first => Engine::leftover(&next.config, self.steering())?,
            None => None,
        };
        if let Some(engine) = fresh.as_ref().filter(|_| is_first) {
            engine.check_inheritance(&next.config)?;
        }
        if let Some(engine) = running.as_mut().or(fresh.as_mut()).filter(|_| is_needed) {
            engine.check(next)?;
        }
        let next = next.clone();
        Ok(Box::new(move || {
            let outcome = match running.take().or(fresh) {
                Some(engine) if is_needed => {
                    let engine = running.insert(engine);
                    let applied = engine.apply(&next);
                    if applied.is_ok() && !self.is_on_trial.load(Relaxed) {
                        engine.resize_tables();
                    }
                    applied.and(self.wake())
                }
                // No config is empty, so this undoes a start that failed.
                Some(engine) if next.services.is_empty() => engine.stop(),
                engine => engine.map_or(Ok(()), Engine::retire),
            };
            outcome.map(|()| drop(self.last_reader().take()))
        }))
    }

    fn removed_backends(&self) -> Vec<RemovedBackend> {
        let removed = |engine: &mut Engine| {
            let retired = engine.store.backends().take_while(|(_, m, _)| m.retired.is_some());
            let report =
                |(id, known, service): (_, &KnownBackend, Option<&config::ServiceConfig>)| {
                    let (address, replies) =
                        (known.address(), sessions::replies(engine.maps(), id));
                    Some(RemovedBackend { service: service?.name.clone(), address, replies })
                };
            retired.filter_map(report).collect()
        };
        self.shared.with_engine(removed).unwrap_or_default()
    }

    fn faults(&self) -> Vec<Fault> {
        self.shared.with_engine(|engine| engine.faults.clone()).unwrap_or_default()
    }

    fn traffic(&self, only: Option<&str>) -> PlaneTraffic {
        self.reader(only).map_or_else(PlaneTraffic::default, TrafficReader::traffic)
    }

    /// The kernel goes on forwarding, and the next snapshot adopts its state again.
    fn lend(&self) {
        self.take_engine();
    }

    fn stop(&self) {
        self.shared.steering.set(None);
        if let Some(Err(error)) = self.take_engine().map(Engine::stop) {
            tracing::error!("{error:#}");
        }
    }
}
