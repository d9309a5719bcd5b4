//! The packet path as a data plane: it loads the eBPF programs, attaches them, and keeps their
//! arrays in step with the snapshot and the host. The forwarding itself is in `maglev_packet`.

pub mod agent;
mod attach;
mod backend_setup;
mod census;
pub mod check;
mod engine;
mod hops;
mod host;
mod maps;
mod offline;
mod pins;
pub mod programs;
mod report;
mod steering;
mod store;
mod upkeep;

pub use backend_setup::backend_setup;
pub use engine::detach;
pub(crate) use host::netlink::Netlink;
pub use maps::{Capacity, Maps};
pub use offline::Offline;
pub use pins::pin_folder;
pub use report::Flow;
pub use steering::{Steered, Steering};
pub use store::Owners;

use crate::{
    config::{self, Name},
    plane::{Commit, DataPlane, Traffic},
    snapshot::Snapshot,
};
use engine::Engine;
use host::netlink::Monitor;
use maglev_packet::Tuple;
use report::Cast;
use std::{
    net::SocketAddr,
    os::unix::net::UnixDatagram,
    sync::{Arc, Mutex, MutexGuard},
};

/// Something on the host that is not as it should be, and that could not be repaired.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// Whether traffic is lost until it is repaired.
    pub stops_traffic: bool,
    pub text: String,
}

impl Fault {
    fn new(stops_traffic: bool, error: &anyhow::Error) -> Self {
        Self { stops_traffic, text: format!("{error:#}") }
    }
}

/// Does nothing, and needs no privileges, until a snapshot has a service for it.
///
/// Dropping it leaves the programs forwarding; [`DataPlane::stop`] detaches them.
pub struct PacketPath {
    shared: Arc<Shared>,
    /// Wakes the upkeep thread, once there is one.
    bell: Mutex<Option<UnixDatagram>>,
    /// Stands in for the engine during an upgrade and a shutdown. Counters that read zero for a
    /// moment would look to Prometheus like a restart and then a flood.
    last_cast: Mutex<Option<Cast>>,
}

struct Shared {
    engine: Mutex<Option<Engine>>,
    steering: Arc<Steering>,
}

impl Shared {
    fn engine(&self) -> MutexGuard<'_, Option<Engine>> {
        self.engine.lock().expect("no panic under this lock")
    }

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        self.engine().as_mut().map(work)
    }
}

impl Default for PacketPath {
    fn default() -> Self {
        let shared = Shared { engine: Mutex::new(None), steering: Arc::default() };
        Self { shared: Arc::new(shared), bell: Mutex::new(None), last_cast: Mutex::new(None) }
    }
}

impl PacketPath {
    pub fn steering(&self) -> Arc<Steering> {
        self.shared.steering.clone()
    }

    /// The open NAT flows of one service, or of all.
    pub fn flows(&self, service: Option<&str>) -> Vec<Flow> {
        let mut flows = self.cast(service).map_or_else(Vec::new, |cast| cast.flows());
        flows.retain(|flow| service.is_none_or(|name| name == &*flow.service));
        flows
    }

    /// The backend that the kernel holds this flow on, if it holds the flow.
    pub fn locate(
        &self,
        service: &config::Service,
        client: SocketAddr,
        to: SocketAddr,
    ) -> Option<(Name, SocketAddr)> {
        self.shared.with_engine(|engine| {
            let id =
                maglev_packet::locate(&**engine.maps(), &Tuple::new(service.protocol, client, to))?;
            engine.store.roster.get(id).map(|member| (member.name.clone(), member.address()))
        })?
    }

    /// The backends that the packets of a flow with this hash try, if the service has chains.
    pub fn chain(&self, service: &config::Service, hash: u64) -> Vec<Name> {
        self.shared.with_engine(|e| e.store.chain(e.maps(), service, hash)).unwrap_or_default()
    }

    /// Who may hold the flows of each slot, if the service has chains.
    pub fn owners(&self, service: &config::Service) -> Option<Owners> {
        self.shared.with_engine(|engine| engine.store.owners(engine.maps(), service))?
    }

    /// Adds a peer's owners to a service's chains, and returns once packets name them.
    pub fn learn(&self, service: &config::Service, owners: &Owners) -> anyhow::Result<()> {
        let learnt = self.shared.with_engine(|e| e.learn(service, owners, &self.shared.steering));
        learnt.unwrap_or(Ok(()))
    }

    /// It may hold more services than `only`.
    fn cast(&self, only: Option<&str>) -> Option<Cast> {
        let engine = self.shared.engine();
        engine.as_ref().map(|engine| engine.cast(only)).or_else(|| self.last_cast().clone())
    }

    fn last_cast(&self) -> MutexGuard<'_, Option<Cast>> {
        self.last_cast.lock().expect("no panic under this lock")
    }

    /// Takes the engine out, and keeps the means to read its counters.
    fn let_go(&self) -> Option<Engine> {
        let mut running = self.shared.engine();
        let engine = running.take()?;
        *self.last_cast() = Some(engine.cast(None));
        Some(engine)
    }

    /// Starts the upkeep thread if need be, and wakes it.
    fn ring(&self) -> anyhow::Result<()> {
        let mut bell = self.bell.lock().expect("no panic under this lock");
        if bell.is_none() {
            let ((ours, theirs), monitor) = (UnixDatagram::pair()?, Monitor::open()?);
            [&ours, &theirs].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
            let shared = Arc::downgrade(&self.shared);
            let thread = std::thread::Builder::new().name("maglev-upkeep".into());
            thread.spawn(move || upkeep::run(&shared, &monitor, &theirs))?;
            *bell = Some(ours);
        }
        // A full queue means that it has been rung already.
        drop(bell.as_ref().map(|bell| bell.send(&[0])));
        Ok(())
    }
}

impl DataPlane for PacketPath {
    fn prepare<'a>(&'a self, next: &Arc<Snapshot>) -> anyhow::Result<Commit<'a>> {
        if !next.services.iter().any(|service| service.config.forward.is_packet()) {
            return Ok(Box::new(|| {
                self.last_cast().take();
                self.shared.engine().take().map_or(Ok(()), Engine::stop)
            }));
        }
        let mut running = self.shared.engine();
        // A new engine waits here until the commit, so that a refused change leaves none.
        let mut fresh = None;
        let engine = match &mut *running {
            Some(engine) => engine,
            // The monitor opens first, so that no change on the host falls between the two.
            None => fresh.insert(self.ring().and_then(|()| Engine::start(next))?),
        };
        engine.check(next)?;
        let next = next.clone();
        Ok(Box::new(move || {
            let engine = running.take().or(fresh).expect("one was there or was made");
            running.insert(engine).apply(&next, &self.shared.steering)?;
            self.last_cast().take();
            self.ring()
        }))
    }

    fn traffic(&self, only: Option<&str>) -> Traffic {
        self.cast(only).map_or_else(Traffic::default, Cast::traffic)
    }

    /// The kernel goes on forwarding, and the next snapshot adopts its state again.
    fn lend(&self) {
        self.let_go();
    }

    fn stop(&self) {
        self.shared.steering.set(None);
        if let Some(Err(error)) = self.let_go().map(Engine::stop) {
            tracing::error!("{error:#}");
        }
    }
}
