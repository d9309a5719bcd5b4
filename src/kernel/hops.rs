//! Keeps each backend's next hop as the host's routes and neighbours have it.

use super::{
    Maps,
    store::ids::{self, BackendIds},
};
use crate::{
    config,
    host::{
        Interfaces,
        netlink::Netlink,
        routes::{self, Neighbour, NoRoute, Route, RouteQuery},
    },
    snapshot::Snapshot,
};
use maglev_packet::{
    state::backend::BackendId,
    wire::{BackendMode, Hop, Macs},
};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

/// The longest that a change waits for its new backends' neighbours to answer.
const PATIENCE: Duration = Duration::from_millis(300);

pub type Surveyed = (IpAddr, Result<Route, NoRoute>);

#[derive(Default)]
pub struct Hops {
    ways: HashMap<BackendId, RouteQuery>,
    routes: HashMap<RouteQuery, Result<Route, NoRoute>>,
    /// The routes of a coming change's new backends, kept from its check until it is made.
    candidates: HashMap<RouteQuery, Result<Route, NoRoute>>,
    /// The last Ethernet address of each next hop. It stays when the host forgets it, since a
    /// missed answer must not cut flows off.
    macs: HashMap<Neighbour, [u8; 6]>,
    /// The next hops that the host has no fresh answer from.
    doubtful: Vec<Neighbour>,
}

impl Hops {
    /// Looks up the route of every backend, or only of those that are new. Returns the new
    /// next hops.
    pub fn route(
        &mut self,
        netlink: &Netlink,
        interfaces: &Interfaces,
        backend_ids: &BackendIds,
        snapshot: &Snapshot,
        all: bool,
    ) -> Vec<Neighbour> {
        let before: HashSet<_> = self.next_hops().collect();
        let mut old = std::mem::take(&mut self.routes);
        let mut candidates = std::mem::take(&mut self.candidates);
        self.ways.clear();
        let configs = snapshot.services.iter().map(|service| &service.config);
        let sources: HashMap<_, _> =
            configs.map(|c| (ids::listener(c), c.forwarding.source_addresses())).collect();
        for (id, known) in backend_ids.backends() {
            let sources = sources.get(&known.identity.service).copied().unwrap_or_default();
            let way = RouteQuery::all(interfaces, sources, known.address().ip())[0];
            self.ways.insert(id, way);
            self.routes.entry(way).or_insert_with(|| {
                let known = old.remove(&way);
                if let Some(known) = known.clone().filter(|_| !all) {
                    return known;
                }
                let surveyed = candidates.remove(&way).filter(|_| !all);
                let route = surveyed.unwrap_or_else(|| Route::of(netlink, interfaces, way));
                if let Err(why) = &route
                    && known.as_ref() != Some(&route)
                {
                    tracing::warn!("backend {}: {why}", way.to);
                }
                route
            });
        }
        let now: HashSet<_> = self.next_hops().collect();
        self.macs.retain(|hop, _| now.contains(hop));
        now.difference(&before).copied().collect()
    }

    /// The route of each backend that `service` lists by address, from each of its sources. The
    /// kernel is asked about each once.
    pub fn survey(
        &mut self,
        netlink: &Netlink,
        interfaces: &Interfaces,
        service: &config::ServiceConfig,
    ) -> Vec<Surveyed> {
        let route = |way: RouteQuery| {
            let ask = || Route::of(netlink, interfaces, way);
            let known = self.routes.get(&way);
            let route = known.unwrap_or_else(|| self.candidates.entry(way).or_insert_with(ask));
            (way.to, route.clone())
        };
        let ways = |to| RouteQuery::all(interfaces, service.forwarding.source_addresses(), to);
        service.pool.listed_hosts().flat_map(ways).map(route).collect()
    }

    /// Drops what was surveyed for a change that was never made.
    pub fn forget_candidates(&mut self) {
        self.candidates = HashMap::new();
    }

    fn next_hops(&self) -> impl Iterator<Item = Neighbour> {
        self.routes.values().flatten().map(|route| route.via)
    }

    /// Reads the host's neighbours again.
    pub fn read_neighbours(&mut self, netlink: &Netlink) -> io::Result<()> {
        let known = routes::neighbours(netlink)?;
        let hops: HashSet<_> = self.next_hops().collect();
        self.macs.extend(hops.iter().filter_map(|hop| Some((*hop, known.get(hop)?.mac))));
        self.doubtful =
            hops.into_iter().filter(|hop| known.get(hop).is_none_or(|k| !k.is_fresh)).collect();
        Ok(())
    }

    /// Makes the host confirm the next hops whose entries are stale or missing.
    pub fn solicit(&self, netlink: &Netlink) {
        // A failure means that the interface is down or gone, and the kernel will report that.
        self.doubtful.iter().for_each(|hop| drop(hop.solicit(netlink)));
    }

    /// Waits a short while for `hops` to be resolved.
    pub fn resolve(&mut self, netlink: &Netlink, hops: &[Neighbour]) -> io::Result<()> {
        self.read_neighbours(netlink)?;
        self.solicit(netlink);
        let start = Instant::now();
        while hops.iter().any(|hop| !self.macs.contains_key(hop)) && start.elapsed() < PATIENCE {
            std::thread::sleep(start.elapsed().max(Duration::from_millis(1)) / 2);
            self.read_neighbours(netlink)?;
        }
        Ok(())
    }

    /// The interfaces by which backends are reached.
    pub fn exits(&self, exit: impl Fn(u32) -> (u32, u16)) -> BTreeSet<u32> {
        self.next_hops().map(|hop| exit(hop.interface).0).collect()
    }

    /// Writes every backend's hop. `exit` gives the interface and the tag for a route's interface.
    pub fn write(
        &self,
        maps: &Maps,
        interfaces: &Interfaces,
        backend_ids: &BackendIds,
        exit: impl Fn(u32) -> (u32, u16),
    ) {
        for (id, known) in backend_ids.backends() {
            let (record, address) = (maps.backend(id), known.address().ip());
            let route = self.ways.get(&id).and_then(|way| self.routes.get(way)?.as_ref().ok());
            // A router would send an unwrapped packet back to the service's address, which is here.
            let route = route.filter(|route| {
                known.identity.mode != BackendMode::L2 || route.via.address == address
            });
            let Some(route) = route else {
                record.set_hop(&Hop { interface: 0, ..record.hop() });
                continue;
            };
            record.set_source(route.source.into());
            let own = interfaces.get(route.via.interface).and_then(|interface| interface.mac);
            let (interface, vlan) = exit(route.via.interface);
            if let (Some(&next), Some(own)) = (self.macs.get(&route.via), own) {
                let macs = Macs::new(next, own);
                record.set_hop(&Hop {
                    macs,
                    interface,
                    vlan,
                    mtu: route.mtu.min(u16::MAX.into()) as u16,
                });
            }
        }
    }
}
