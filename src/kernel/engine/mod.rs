//! A running packet path: its programs, its store, and what they need from the host.
//!
//! This file applies snapshots. `life.rs` starts and stops the packet path, `resize.rs` changes the
//! size of its flow tables, and `repair.rs` keeps the host as it should be.

mod life;
mod repair;
mod resize;

pub use life::detach;

use super::{
    Capacity, Maps, Steering, TableSizes,
    attach::{self, Attachments},
    check,
    flow_count::{FlowCount, FlowCounter},
    hops::Hops,
    pins::Pins,
    programs::{self, Programs},
    report::TrafficReader,
    sessions::IcmpErrors,
    store::{self, HostAddresses, Store},
};
use crate::{
    config::{self, Hook, affinity},
    host::{Interfaces, announce::Announcer, netlink::Netlink},
    plane::Fault,
    snapshot::Snapshot,
};
use anyhow::bail;
use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

/// Spare rows of the arena, 4 MiB: enough for the first changes of a few services.
const SPARE_ROWS: u32 = 1 << 16;

pub struct Engine {
    pub programs: Programs,
    pub store: Store,
    pub flow_counter: Arc<FlowCounter>,
    /// What is being served.
    pub snapshot: Arc<Snapshot>,
    /// What the latest comparison with the host could not repair.
    pub faults: Vec<Fault>,
    pub errors: IcmpErrors,
    config: config::PacketSettings,
    steering: Arc<Steering>,
    capacity: Capacity,
    /// The config for which the tables were last resized, or found not to need it.
    sized_for: std::sync::Weak<config::Config>,
    pins: Pins,
    netlink: Netlink,
    interfaces: Interfaces,
    hops: Hops,
    attachments: Attachments,
    announcer: Announcer,
    /// What the host was last compared with, unless the programs have been loaded since.
    compared_with: Option<HostNeeds>,
    /// The host's addresses, as the directory has them.
    addresses: HostAddresses,
    /// An earlier run's tables are forwarding: this one has published no snapshot yet.
    is_inherited: bool,
}

/// What a snapshot asks of the host.
#[derive(Clone, PartialEq)]
struct HostNeeds {
    /// The interfaces by which backends are reached.
    exits: BTreeSet<u32>,
    /// Whether checks need the program at egress.
    probes: bool,
    announced: BTreeSet<IpAddr>,
}

fn announced(snapshot: &Snapshot) -> BTreeSet<IpAddr> {
    let configs = snapshot.services.iter().map(|service| &service.config);
    configs
        .filter(|config| config.forwarding.announces_address())
        .map(|config| config.listener.ip())
        .collect()
}

impl Engine {
    pub fn maps(&self) -> &Arc<Maps> {
        &self.programs.maps
    }

    pub fn reader(&self, only: Option<&str>) -> TrafficReader {
        TrafficReader::new(&self.store, self.flow_counter.clone(), &self.snapshot, only)
    }

    /// Loads the programs again, over the maps that `capacity` lets them keep.
    fn load(&mut self, capacity: &Capacity) -> anyhow::Result<Programs> {
        // The loader finds those maps by their pins.
        self.pins.repair()?;
        self.programs.pin_maps(&self.pins)?;
        Programs::load(capacity, &self.pins)
    }

    /// Makes `programs` the ones that the next comparison with the host pins and attaches, and
    /// returns the old ones.
    fn switch_to(&mut self, programs: Programs, capacity: Capacity) -> Programs {
        self.flow_counter = FlowCounter::new(programs.maps.clone(), false).into();
        (self.capacity, self.compared_with) = (capacity, None);
        std::mem::replace(&mut self.programs, programs)
    }

    /// Whether `service` has flows here.
    pub fn usage(&self, count: &FlowCount, service: &affinity::FlowNeeds) -> affinity::Usage {
        self.store.usage(self.maps(), count, service)
    }

    /// Fails if this host cannot serve the services that `next` changes.
    pub fn check(&mut self, next: &Snapshot) -> anyhow::Result<()> {
        if self.snapshot.services.is_empty() {
            check::interfaces(&self.config, &self.interfaces).or_else(|error| {
                // A card that has lost its address for now is still served.
                let is_served = self.interfaces.iter().any(|i| self.attachments.serves(i.index));
                if is_served && self.config.interfaces.is_none() { Ok(()) } else { Err(error) }
            })?;
        }
        let current: HashSet<_> =
            self.snapshot.services.iter().map(|s| Arc::as_ptr(&s.config)).collect();
        let changed = next.services.iter().filter(|s| !current.contains(&Arc::as_ptr(&s.config)));
        self.hops.forget_candidates();
        for service in changed.map(|s| &s.config).filter(|config| config.mode().is_packet()) {
            let routes = self.hops.survey(&self.netlink, &self.interfaces, service);
            if let Some(problem) = check::obstacles(service, &routes, &self.interfaces).first() {
                bail!("service {:?}: {problem}", service.name);
            }
        }
        Ok(())
    }

    /// Makes `next` live. After a failure, applying the previous snapshot puts everything back.
    pub fn apply(&mut self, next: &Arc<Snapshot>) -> anyhow::Result<()> {
        let addresses = self.addresses_under(next);
        let staged = self.store.stage(&self.programs.maps, next, &addresses)?;
        let has_other_backends = staged.has_other_backends;

        // A table that exists keeps its size until `resize_tables`.
        let needs = TableSizes::needed_by(next);
        let (has, rows) = (self.capacity.tables, self.capacity.arena_rows);
        let or_else = |has: u32, needs: u32| if has > 0 { has } else { needs };
        let tables = TableSizes {
            flows: or_else(has.flows, needs.flows),
            sessions: or_else(has.sessions, needs.sessions),
        };
        // Growing the arena means verifying the programs again, so leave room for later tables too.
        let ample = || (staged.rows() + staged.awaited_rows()) * 2 + SPARE_ROWS;
        let arena_rows = if staged.rows() > rows { ample() } else { rows };
        let cpus = self.capacity.cpus.max(programs::cpus()?);
        let capacity = Capacity { arena_rows, tables, cpus };
        if capacity != self.capacity {
            let programs = self.load(&capacity)?;
            self.switch_to(programs, capacity);
        }
        let (is_first, is_reloaded) =
            (self.snapshot.services.is_empty(), self.compared_with.is_none());
        if has_other_backends || is_first {
            self.route_new_backends(next)?;
        }

        // The programs come first, and addresses only once their packets will be served. Later
        // faults are for the repair loop, since they must not keep a dead backend in the table.
        let wanted = self.wanted(next);
        let is_compared = self.compared_with.as_ref() == Some(&wanted);
        let mut faults = if is_compared { Vec::new() } else { self.keep_programs(&wanted)? };
        if let Some(fault) = faults.iter().find(|fault| is_first && fault.refuses_start) {
            bail!("{}", fault.text);
        }
        self.store.publish(&self.programs.maps, staged);
        (self.snapshot, self.addresses, self.is_inherited) = (next.clone(), addresses, false);
        if is_first {
            self.claim(&next.config);
        }
        if has_other_backends || is_reloaded {
            self.steer();
        }
        if !is_compared {
            faults.extend(self.keep_addresses(&wanted));
            self.settle(wanted, faults);
        }
        Ok(())
    }

    fn addresses_under(&self, snapshot: &Snapshot) -> HostAddresses {
        let announced = announced(snapshot).into_iter();
        let announced: HashSet<_> =
            announced.filter(|&a| !self.interfaces.is_hosts_own(a)).collect();
        HostAddresses { all: self.interfaces.local_addresses() | &announced, announced }
    }

    fn wanted(&self, snapshot: &Snapshot) -> HostNeeds {
        let mut configs = snapshot.services.iter().map(|service| &service.config);
        HostNeeds {
            exits: self.hops.exits(self.exit()),
            probes: configs.any(|c| c.mode().is_direct_return() && c.pool.health.is_some()),
            announced: announced(snapshot),
        }
    }

    /// Lets checks find the way to each backend of direct return, removed ones included.
    fn steer(&self) {
        let ways = self.store.backends().filter_map(|(id, known, service)| {
            let service = service.filter(|service| service.mode().is_direct_return())?;
            let way = (service.mode(), service.listener.ip(), known.address().ip());
            known.forward().is_direct_return().then_some((way, id))
        });
        self.steering.set(Some((self.maps().clone(), ways.collect())));
    }

    /// Adds a peer's owners to a service's chains.
    pub fn learn(
        &mut self,
        service: &config::ServiceConfig,
        owners: &store::SharedOwners,
    ) -> anyhow::Result<()> {
        self.store.learn(&self.programs.maps, service, owners)?;
        let snapshot = self.snapshot.clone();
        self.route_new_backends(&snapshot)?;
        self.steer();
        self.apply(&snapshot)
    }

    fn route_new_backends(&mut self, next: &Snapshot) -> anyhow::Result<()> {
        let new =
            self.hops.route(&self.netlink, &self.interfaces, &self.store.backend_ids, next, false);
        self.hops.resolve(&self.netlink, &new)?;
        self.write_hops();
        Ok(())
    }

    /// The interface and the tag with which to send by a route's interface. A VLAN's frames are
    /// tagged by hand where the program runs on the card under it.
    fn exit(&self) -> impl Fn(u32) -> (u32, u16) + use<'_> {
        let client_side = attach::client_side(&self.config, &self.interfaces);
        move |index| {
            let vlan = self.interfaces.get(index).and_then(|interface| interface.vlan);
            let by_card = |(card, _): &(u32, u16)| {
                self.config.hook == Hook::Xdp
                    || client_side.contains(card)
                    || self.attachments.serves(*card)
            };
            vlan.filter(by_card).unwrap_or((index, 0))
        }
    }

    fn write_hops(&self) {
        self.hops.write(self.maps(), &self.interfaces, &self.store.backend_ids, self.exit());
    }
}
