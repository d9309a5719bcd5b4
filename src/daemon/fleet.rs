//! The daemon's part in a fleet: it consults its peers, and keeps its routes in step.

use super::{Daemon, Event, Reply, state};
use crate::{
    config::{Config, Name},
    fleet::{
        self, peers,
        routes::{self, Routes},
    },
    plane::Fault,
    snapshot::{ServiceSnapshot, Snapshot},
};
use anyhow::ensure;
use maglev_api::Announcements;
use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    sync::mpsc::Sender,
};

pub(super) type Consulted = Vec<(SocketAddr, anyhow::Result<()>)>;

pub(super) struct Membership {
    routes: Option<Routes>,
    withdrawn: bool,
    /// Why the routes are not as they should be.
    pub fault: Option<Fault>,
    /// The services about which the peers have been asked.
    consulted: HashSet<Name>,
    /// Those about which they are being asked now.
    consulting: Option<Vec<Name>>,
}

impl Membership {
    pub fn new(config: &Config, events: Sender<Event>) -> anyhow::Result<Self> {
        let routes = config.fleet.route_table.map(Routes::open).transpose()?;
        let withdrawn = routes.is_some() && state::is_withdrawn(&config.admin.state_dir)?;
        if routes.is_some() {
            routes::watch(move || events.send(Event::HostChanged).is_ok())?;
        }
        Ok(Self { routes, withdrawn, fault: None, consulted: HashSet::new(), consulting: None })
    }

    /// Whether a service's table is built, and knows all that the peers do.
    pub fn is_prepared(&self, snapshot: &Snapshot, service: &ServiceSnapshot) -> bool {
        let alone = snapshot.config.fleet.peers.is_empty() || !service.config.has_second_chance();
        !service.starting && (alone || self.consulted.contains(&service.config.name))
    }

    pub fn is_consulting(&self) -> bool {
        self.consulting.is_some()
    }
}

impl Daemon {
    /// Starts asking the peers about the services that wait for that.
    pub(super) fn consult_peers(&mut self) {
        let (snapshot, fleet) = (self.control.snapshot(), &mut self.fleet);
        let chained = snapshot.services.iter().filter(|s| s.config.has_second_chance());
        let names: HashSet<_> = chained.clone().map(|s| &s.config.name).collect();
        fleet.consulted.retain(|name| names.contains(name));
        let waiting = chained.filter(|s| !s.starting && !fleet.is_prepared(snapshot, s));
        let waiting: Vec<_> = waiting.map(|service| service.config.clone()).collect();
        if waiting.is_empty() || fleet.is_consulting() || self.retry_at.is_some() {
            return;
        }
        fleet.consulting = Some(waiting.iter().map(|service| service.name.clone()).collect());
        let (path, events) = (self.handle.planes.packet_path.clone(), self.handle.events.clone());
        let asking =
            peers::ask(snapshot.config.fleet.peers.clone(), waiting, move |s, o| path.learn(s, o));
        self.runtime.spawn(async move { drop(events.send(Event::Consulted(asking.await))) });
    }

    /// A peer that fails holds nothing up: the first balancer of a fleet has nobody to ask.
    pub(super) fn consulted(&mut self, outcomes: Consulted) {
        self.fleet.consulted.extend(self.fleet.consulting.take().into_iter().flatten());
        self.view_changed = true;
        for (peer, outcome) in outcomes {
            match outcome {
                Ok(()) => self.note(false, format!("read the slots' earlier owners from {peer}")),
                Err(error) => self.note(true, format!("peer {peer}: {error:#}")),
            }
        }
    }

    /// Makes the routes say what the view does.
    pub(super) fn keep_routes(&mut self) -> anyhow::Result<()> {
        let (view, fleet) = (&self.view, &mut self.fleet);
        let prepared = |s: &ServiceSnapshot| view.ready && fleet.is_prepared(&view.snapshot, s);
        let is_out = fleet.withdrawn || view.stopping;
        let wanted = if is_out {
            BTreeMap::new()
        } else {
            fleet::wanted(&view.snapshot, prepared, view.outage().is_none())
        };
        let Some(routes) = &mut fleet.routes else { return Ok(()) };
        let result = routes.keep(&wanted);
        let now =
            Announcements { withdrawn: fleet.withdrawn, addresses: routes.addresses().collect() };
        let before = self.view.announcements.replace(now.clone()).unwrap_or_default();
        self.view_changed |= before != now;
        for address in before.addresses.symmetric_difference(&now.addresses) {
            let verb = if now.addresses.contains(address) { "announcing" } else { "withdrew" };
            self.note(false, format!("{verb} {address}"));
        }
        result
    }

    /// As [`Self::keep_routes`], with a failure shown until a later call succeeds.
    pub(super) fn follow_routes(&mut self) {
        self.fleet.fault = self.keep_routes().err().map(|error| Fault::warning(&error));
    }

    pub(super) fn set_withdrawn(&mut self, withdrawn: bool, reply: Reply<()>) {
        let result = self.try_set_withdrawn(withdrawn);
        self.answer(reply, result);
    }

    /// Saved first, so that a reboot in the middle of maintenance announces nothing.
    fn try_set_withdrawn(&mut self, withdrawn: bool) -> anyhow::Result<()> {
        ensure!(!self.view.stopping, "the balancer is shutting down");
        ensure!(
            self.fleet.routes.is_some(),
            "this balancer announces nothing: set `route_table` under [fleet]"
        );
        state::set_withdrawn(&self.control.snapshot().config.admin.state_dir, withdrawn)?;
        if std::mem::replace(&mut self.fleet.withdrawn, withdrawn) && !withdrawn {
            // It may have been left out of changes meanwhile.
            self.fleet.consulted.clear();
            self.consult_peers();
        }
        self.keep_routes()
    }
}
