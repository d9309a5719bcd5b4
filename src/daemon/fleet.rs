//! The daemon's part in a fleet: it asks its peers about second-chance services, and announces
//! routes.

use super::{DaemonEvent, Handle, StateDir, view::ViewWriter};
use crate::{
    config::{Config, Name},
    fleet::{
        self, peers,
        routes::{self, AnnouncedRoutes},
    },
    plane::Fault,
    snapshot::{ServiceSnapshot, Snapshot},
};
use anyhow::ensure;
use maglev_api::Announcements;
use std::{
    collections::{BTreeMap, HashSet},
    mem,
    net::SocketAddr,
    sync::mpsc::Sender,
};
use tokio::runtime;

pub type PeerResults = Vec<(SocketAddr, anyhow::Result<()>)>;

pub struct FleetMember {
    /// `None` unless the config has a `route_table`.
    routes: Option<AnnouncedRoutes>,
    withdrawn: bool,
    /// Why the routes could not be updated.
    fault: Option<Fault>,
    /// The services about which the peers have been asked.
    asked: HashSet<Name>,
    /// The services about which they are being asked now.
    asking: Vec<Name>,
    runtime: runtime::Handle,
}

impl FleetMember {
    pub fn new(
        config: &Config,
        state_dir: &StateDir,
        events: Sender<DaemonEvent>,
        runtime: runtime::Handle,
    ) -> anyhow::Result<Self> {
        let routes = config.fleet.route_table.map(AnnouncedRoutes::open).transpose()?;
        let withdrawn = routes.is_some() && state_dir.is_withdrawn()?;
        if routes.is_some() {
            routes::watch(move || events.send(DaemonEvent::HostChanged).is_ok())?;
        }
        let (asked, asking) = Default::default();
        Ok(Self { routes, withdrawn, fault: None, asked, asking, runtime })
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Whether a service has its table and, under second chance, the peers have been asked about
    /// it.
    fn is_prepared(&self, snapshot: &Snapshot, service: &ServiceSnapshot) -> bool {
        let needs_peers =
            !snapshot.config.fleet.peers.is_empty() && service.config.has_second_chance();
        !service.starting && (!needs_peers || self.asked.contains(&service.config.name))
    }

    pub fn are_all_prepared(&self, snapshot: &Snapshot) -> bool {
        snapshot.services.iter().all(|service| self.is_prepared(snapshot, service))
    }

    pub fn is_asking_peers(&self) -> bool {
        !self.asking.is_empty()
    }

    /// A service that loses second chance, and later gets it back, needs the peers' answers again.
    pub fn forget_removed_services(&mut self, snapshot: &Snapshot) {
        let services = snapshot.services.iter().filter(|s| s.config.has_second_chance());
        let names: HashSet<_> = services.map(|service| &service.config.name).collect();
        self.asked.retain(|name| names.contains(name));
    }

    /// Starts asking the peers about the services that are waiting for that. The results come back
    /// as an event.
    pub fn ask_peers(&mut self, snapshot: &Snapshot, daemon: &Handle) {
        let waiting =
            snapshot.services.iter().filter(|s| !s.starting && !self.is_prepared(snapshot, s));
        let waiting: Vec<_> = waiting.map(|service| service.config.clone()).collect();
        if waiting.is_empty() || self.is_asking_peers() {
            return;
        }
        self.asking = waiting.iter().map(|service| service.name.clone()).collect();
        let (path, events) = (daemon.planes.packet_path.clone(), daemon.events.clone());
        let results =
            peers::ask(snapshot.config.fleet.peers.clone(), waiting, move |s, o| path.learn(s, o));
        self.runtime
            .spawn(async move { drop(events.send(DaemonEvent::PeersAnswered(results.await))) });
    }

    /// A peer that did not answer is not asked again, since the first balancer of a fleet must be
    /// able to start alone.
    pub fn peers_answered(&mut self, results: PeerResults, view: &mut ViewWriter) {
        self.asked.extend(self.asking.drain(..));
        // The daemon may be ready now, and checks that only when the view has changed.
        view.edit();
        for (peer, result) in results {
            match result {
                Ok(()) => view.info(format!("read the slots' earlier owners from {peer}")),
                Err(error) => view.warn(format!("peer {peer}: {error:#}")),
            }
        }
    }

    /// The change is saved first, so that a reboot in the middle of maintenance announces nothing.
    pub fn set_withdrawn(&mut self, withdrawn: bool, state_dir: &StateDir) -> anyhow::Result<()> {
        ensure!(
            self.routes.is_some(),
            "this balancer announces nothing: set `route_table` under [fleet]"
        );
        state_dir.save_withdrawn(withdrawn)?;
        if mem::replace(&mut self.withdrawn, withdrawn) && !withdrawn {
            // The peers may have had changes that this balancer missed during its maintenance.
            self.asked.clear();
        }
        Ok(())
    }

    /// Adds and removes routes to match the view, and records the result in it.
    pub fn update_routes(&mut self, view: &mut ViewWriter) -> anyhow::Result<()> {
        let is_prepared = |s: &ServiceSnapshot| view.ready && self.is_prepared(&view.snapshot, s);
        let wanted = if self.withdrawn || view.stopping {
            BTreeMap::new()
        } else {
            fleet::wanted_routes(&view.snapshot, is_prepared, view.outage().is_none())
        };
        let Some(routes) = &mut self.routes else { return Ok(()) };
        let result = routes.update(&wanted);
        let addresses = routes.addresses().collect();
        view.set_announcements(Announcements { withdrawn: self.withdrawn, addresses });
        result
    }

    /// As [`Self::update_routes`]. An error becomes a fault, until a later call succeeds.
    pub fn repair_routes(&mut self, view: &mut ViewWriter) {
        self.fault = self.update_routes(view).err().map(|error| Fault::warning(&error));
    }
}
