//! A running packet path: its programs, its store and the host round them, kept in step.

use super::{
    Capacity, Maps, Steering,
    attach::{self, Attachments, Site},
    census::Census,
    check,
    hops::Hops,
    host::{
        self, Interfaces, announce,
        netlink::{Netlink, News},
    },
    maps,
    pins::Pins,
    programs::{self, Pinned, Programs},
    report::Cast,
    store::{self, Store},
};
use crate::{
    config::{self, Hook},
    snapshot::Snapshot,
};
use anyhow::bail;
use maglev_packet::{
    Tables,
    tables::{Map, Sizes},
};
use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

/// Spare rows of the arena, 4 MiB: enough for the first changes of a few services.
const SPARE_ROWS: u32 = 1 << 16;

pub struct Engine {
    pub config: config::Packet,
    pub programs: Programs,
    pub store: Store,
    /// What is being served.
    pub snapshot: Arc<Snapshot>,
    pub attachments: Attachments,
    /// Whether the current programs were last attached with the one for checks, if they ever were.
    has_probes: Option<bool>,
    capacity: Capacity,
    pins: Pins,
    netlink: Netlink,
    interfaces: Interfaces,
    hops: Hops,
    announced: Option<BTreeSet<IpAddr>>,
    /// What forwards is an earlier run's: no snapshot of ours has been applied in full.
    is_inherited: bool,
}

impl Engine {
    /// Takes over whatever an earlier run left. Nothing is attached until [`Self::apply`].
    pub fn start(snapshot: &Snapshot) -> anyhow::Result<Self> {
        programs::check_privileges()?;
        let config = snapshot.config.packet.clone();
        let netlink = Netlink::open()?;
        let interfaces = Interfaces::read(&netlink)?;
        check::interfaces(&config, &interfaces)?;
        let pins = Pins::open(config.pin_dir.as_deref())?;
        pins.clear_abandoned();
        let site = Site { netlink: &netlink, interfaces: &interfaces, pins: &pins };
        let (attached, attachments) =
            (attach::find_attached(&site), Attachments::choose(&site, &config));
        if let Some(program) = attached.as_ref().filter(|_| !pins.path(Map::Arena.name()).exists())
        {
            pins.recover(program)?;
        }

        let pinned = Pinned::open(&pins)?;
        let rows = |map| pinned.rows(map).filter(|&rows| rows > 1).unwrap_or(0);
        let tables = Sizes {
            flows: rows(Map::Flows),
            sessions: rows(Map::Sessions),
            session_index: rows(Map::SessionIndex),
        };
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        let capacity = Capacity { arena_rows: rows(Map::Arena).max(1), tables, cpus };
        let programs = Programs::load(&capacity, Some(&pins))?;
        // The checks of an earlier run are over, and so is its last change.
        maps::fill(programs.maps.words(Map::Probes), std::iter::repeat(0));
        if capacity.arena_rows > 1 {
            programs.barrier.wait()?;
        }
        let mut engine = Self {
            store: Store::adopt(&programs.maps),
            snapshot: Arc::default(),
            attachments,
            has_probes: None,
            hops: Hops::default(),
            announced: None,
            is_inherited: attached.is_some(),
            config,
            programs,
            capacity,
            pins,
            netlink,
            interfaces,
        };
        engine.store.roster.random_ports = true;
        engine.resize_if_empty()?;
        Ok(engine)
    }

    pub fn maps(&self) -> &Arc<Maps> {
        &self.programs.maps
    }

    pub fn cast(&self, only: Option<&str>) -> Cast {
        Cast::new(&self.store, self.maps(), &self.snapshot, only)
    }

    /// Entries do not say enough to be moved to a table of another size, so a new `flows` waits
    /// for a start at which no flow would be lost.
    fn resize_if_empty(&mut self) -> anyhow::Result<()> {
        let has = self.capacity.tables;
        if has == Capacity::tables(self.config.flows, has.flows > 0, has.sessions > 0) {
            return Ok(());
        }
        match Census::take(self.maps()).total() {
            0 => self.load(Capacity { tables: Capacity::tables(0, false, false), ..self.capacity }),
            flows => {
                tracing::warn!(
                    "the flow table keeps its earlier size, since it holds {flows} flows: \
                     `maglev detach` between runs drops them"
                );
                Ok(())
            }
        }
    }

    fn load(&mut self, capacity: Capacity) -> anyhow::Result<()> {
        self.programs = Programs::load(&capacity, Some(&self.pins))?;
        self.capacity = capacity;
        self.has_probes = None;
        Ok(())
    }

    /// Fails if this host cannot serve the services that `next` changes.
    pub fn check(&mut self, next: &Snapshot) -> anyhow::Result<()> {
        let current: HashSet<_> =
            self.snapshot.services.iter().map(|s| Arc::as_ptr(&s.config)).collect();
        let changed = next.services.iter().filter(|s| !current.contains(&Arc::as_ptr(&s.config)));
        self.hops.forget_candidates();
        for service in changed.map(|s| &s.config).filter(|config| config.forward.is_packet()) {
            let routes = self.hops.survey(&self.netlink, &self.interfaces, service);
            if let Some(problem) = check::obstacles(service, &routes, &self.interfaces).first() {
                bail!("service {:?}: {problem}", service.name);
            }
        }
        Ok(())
    }

    /// Makes `next` live. After a failure, applying the previous snapshot puts everything back.
    pub fn apply(&mut self, next: &Arc<Snapshot>, steering: &Steering) -> anyhow::Result<()> {
        let configs = || next.services.iter().map(|s| &*s.config).filter(|c| c.forward.is_packet());
        let announced: BTreeSet<_> =
            configs().filter(|c| c.announce_address).map(|c| c.listen.ip()).collect();
        let mut local = self.interfaces.local_addresses().clone();
        local.extend(&announced);
        let staged = self.store.stage(&self.programs.maps, next, &local)?;
        let has_other_backends = staged.has_other_backends;

        let needs = Capacity::tables_for(next);
        let (has, rows) = (self.capacity.tables, self.capacity.arena_rows);
        let or_else = |has: u32, needs: u32| if has > 0 { has } else { needs };
        let tables = Sizes {
            flows: or_else(has.flows, needs.flows),
            sessions: or_else(has.sessions, needs.sessions),
            session_index: or_else(has.session_index, needs.session_index),
        };
        // Growing means passing the verifier again, so it is done once for all that is coming.
        let ample = || (staged.rows() + staged.awaited_rows()) * 2 + SPARE_ROWS;
        let arena_rows = if staged.rows() > rows { ample() } else { rows };
        let capacity = Capacity { arena_rows, tables, ..self.capacity };
        let is_reloaded = capacity != self.capacity;
        if is_reloaded {
            self.load(capacity)?;
        }
        self.maps().head().set_sizes(tables);
        if needs.sessions > 0 {
            self.read_host_ports()?;
        }

        if has_other_backends || self.has_probes.is_none() {
            self.route_new_members()?;
        }
        self.attach(next, false)?;
        self.store.publish(&self.programs.maps, staged);
        self.snapshot = next.clone();
        if has_other_backends || is_reloaded {
            let direct =
                self.store.backends().filter(|(s, ..)| s.config.forward.is_direct_return());
            let ways = direct.map(|(s, backend, id)| {
                ((s.config.forward, s.config.listen.ip(), backend.address.ip()), id)
            });
            steering.set(Some((self.maps().clone(), ways.collect())));
        }
        if self.announced.as_ref() != Some(&announced) {
            announce::keep(&self.netlink, &Interfaces::read(&self.netlink)?, &announced)?;
            self.announced = Some(announced);
        }
        self.is_inherited = false;
        Ok(())
    }

    /// Adds a peer's owners to a service's chains.
    pub fn learn(
        &mut self,
        service: &config::Service,
        owners: &store::Owners,
        steering: &Steering,
    ) -> anyhow::Result<()> {
        self.store.learn(&self.programs.maps, service, owners)?;
        self.route_new_members()?;
        self.apply(&self.snapshot.clone(), steering)
    }

    fn route_new_members(&mut self) -> anyhow::Result<()> {
        let new = self.hops.route(&self.netlink, &self.interfaces, &self.store.roster, false);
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
        self.hops.write(self.maps(), &self.interfaces, &self.store.roster, self.exit());
    }

    fn attach(&mut self, snapshot: &Snapshot, look: bool) -> anyhow::Result<()> {
        let exits = self.hops.exits(self.exit());
        let mut configs = snapshot.services.iter().map(|service| &service.config);
        let with_probes = configs.any(|c| c.forward.is_direct_return() && c.health.is_some());
        let is_same = self.has_probes == Some(with_probes);
        if is_same && !look && exits.iter().all(|&exit| self.attachments.serves(exit)) {
            return Ok(());
        }
        let interfaces = Interfaces::read(&self.netlink)?;
        let site = Site { netlink: &self.netlink, interfaces: &interfaces, pins: &self.pins };
        let faults = self.attachments.keep(&site, &mut self.programs, &exits, with_probes);
        if let Some(fault) = faults.first() {
            bail!("{}", fault.text);
        }
        self.has_probes = Some(with_probes);
        if is_same { Ok(()) } else { self.attachments.prune(&site, with_probes) }
    }

    fn read_host_ports(&self) -> anyhow::Result<()> {
        let (first, last) = host::own_ports()?;
        self.maps().head().set_host_ports(first, last);
        Ok(())
    }

    /// Catches up with a change on the host.
    pub fn follow_host(&mut self, news: News, steering: &Steering) -> anyhow::Result<()> {
        let addresses = self.interfaces.local_addresses().clone();
        if news == News::Anything {
            self.interfaces = Interfaces::read(&self.netlink)?;
            self.hops.route(&self.netlink, &self.interfaces, &self.store.roster, true);
        }
        self.hops.read_neighbours(&self.netlink)?;
        self.write_hops();
        if news == News::Anything {
            self.hops.solicit(&self.netlink);
            let snapshot = self.snapshot.clone();
            self.attach(&snapshot, true)?;
            if *self.interfaces.local_addresses() != addresses {
                self.announced = None;
                self.apply(&snapshot, steering)?;
            }
        }
        Ok(())
    }

    /// Does what is due each second.
    pub fn tick(&mut self, steering: &Steering) -> anyhow::Result<()> {
        self.hops.solicit(&self.netlink);
        if self.capacity.tables.sessions > 0 {
            self.read_host_ports()?;
        }
        if self.store.is_due(self.maps().now()) {
            self.apply(&self.snapshot.clone(), steering)?;
        }
        Ok(())
    }

    /// Stops forwarding. If there may be flows, the maps stay pinned for a later start to resume.
    pub fn stop(self) -> anyhow::Result<()> {
        // A start that fails must not end the forwarding that it found.
        if self.is_inherited {
            return Ok(());
        }
        withdraw(&self.netlink, &self.pins)?;
        let has_chains = self.snapshot.services.iter().any(|s| s.config.has_second_chance());
        if has_chains || Census::take(self.maps()).total() > 0 { Ok(()) } else { self.pins.clear() }
    }
}

/// Takes our addresses and programs off the host.
fn withdraw(netlink: &Netlink, pins: &Pins) -> anyhow::Result<()> {
    let interfaces = &Interfaces::read(netlink)?;
    announce::keep(netlink, interfaces, &BTreeSet::new())?;
    attach::detach(&Site { netlink, interfaces, pins }, |_, _| false)
}

/// Clears all that a balancer or an agent has left in this network namespace.
pub fn detach(pin_dir: Option<&std::path::Path>) -> anyhow::Result<()> {
    programs::check_privileges()?;
    let (netlink, pins) = (Netlink::open()?, Pins::open(pin_dir)?);
    withdraw(&netlink, &pins)?;
    super::agent::detach(&netlink, &Interfaces::read(&netlink)?)?;
    pins.clear()
}
