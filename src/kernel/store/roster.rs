//! Which backend each id stands for, and when an id may be used again.

use crate::{
    config::{ForwardMode, Keyword, Name},
    kernel::{Maps, census::Census},
    plane::Counters,
    snapshot::ServiceSnapshot,
};
use anyhow::Context;
use maglev_packet::{
    Address, Protocol, Tables,
    backend::{Id, Identity, Keeps},
    counters::{self, Counter, Traffic},
    history,
    service::Listener,
    tunnel::Mode,
};
use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
};

/// How long after its removal a slot's history or a recent SYN can still name a backend.
const QUARANTINE: u32 = history::WINDOW + 10;

#[derive(Clone, Debug)]
pub struct Member {
    pub identity: Identity,
    pub name: Name,
    /// When it left the snapshot.
    pub retired: Option<u32>,
    /// Which flows it keeps. Its record says so once the table that goes with that is published.
    pub keeps: Keeps,
}

impl Member {
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.identity.address.into(), self.identity.port)
    }

    pub fn forward(&self) -> ForwardMode {
        let is_ours = |forward: &ForwardMode| mode(*forward) == Some(self.identity.mode);
        ForwardMode::WORDS
            .iter()
            .map(|&(_, forward)| forward)
            .find(is_ours)
            .expect("each has a mode")
    }

    pub fn is_udp(&self) -> bool {
        self.identity.service.protocol == Protocol::Udp as u8
    }
}

#[derive(Default)]
pub struct Roster {
    members: BTreeMap<Id, Member>,
    ids: HashMap<Listener, HashMap<Identity, Id>>,
    /// Ids are given out in turn, so that a freed one rests as long as it can.
    last: Id,
    /// For each service that has lost backends, the id that keeps their traffic. Its record has no
    /// address. Being pinned like the others, it keeps the service's totals whole for any successor.
    ledgers: HashMap<Listener, Id>,
    /// Whether NAT starts each backend's source ports at a random one.
    pub random_ports: bool,
    /// A backend under NAT has been evicted, and its connections are still to be reset.
    pub has_connections_to_end: bool,
}

impl Roster {
    /// The backends that `maps` already holds. Each counts as retired until a snapshot has it.
    pub fn adopt(maps: &Maps) -> Self {
        let (mut roster, now) = (Self::default(), maps.now());
        for id in all_ids() {
            match maps.backend(id).identity() {
                Some(Identity { service, address, .. }) if address == Address::default() => {
                    roster.ledgers.insert(service, id);
                }
                Some(identity) => roster.insert(maps, id, identity, now),
                None => {}
            }
        }
        roster
    }

    fn insert(&mut self, maps: &Maps, id: Id, identity: Identity, now: u32) {
        let keeps = maps.backend(id).keeps();
        let mut member = Member { identity, name: Name::default(), retired: Some(now), keeps };
        member.name = member.address().to_string().into();
        self.members.insert(id, member);
        self.ids.entry(identity.service).or_default().insert(identity, id);
        self.last = id;
    }

    /// The id of a backend, new if need be. A new one is retired until [`Self::follow`].
    pub fn enlist(&mut self, maps: &Maps, identity: Identity, now: u32) -> anyhow::Result<Id> {
        if let Some(&id) = self.ids.get(&identity.service).and_then(|ids| ids.get(&identity)) {
            return Ok(id);
        }
        let in_turn = (self.last.0 + 1..Id::COUNT as u16).map(Id).chain(all_ids());
        let mut free =
            in_turn.filter(|id| *id >= Id::FIRST && maps.backend(*id).identity().is_none());
        let id = free.next().with_context(|| {
            let most = all_ids().count();
            format!(
                "the packet path holds {most} backends at most, counting removed ones until their \
                 flows have ended and {QUARANTINE} s have passed"
            )
        })?;
        counters::reset(maps, id);
        maps.backend(id).assign(&identity);
        // After a reboot, a backend may still be sending to the ports that were given out first.
        maps.backend(id).set_first_port(if self.random_ports { fastrand::u16(..) } else { 0 });
        self.insert(maps, id, identity, now);
        Ok(id)
    }

    /// Brings a service's backends, present (`ids`) and past, up to date, short of ending flows.
    pub fn follow(
        &mut self,
        maps: &Maps,
        listener: &Listener,
        service: &ServiceSnapshot,
        ids: &[Id],
        now: u32,
    ) {
        let present: HashMap<_, _> = ids.iter().zip(&service.backends).collect();
        for id in self.ids.get(listener).into_iter().flat_map(HashMap::values) {
            let member = self.members.get_mut(id).expect("both maps hold every id");
            let (record, backend) = (maps.backend(*id), present.get(id));
            member.retired = if backend.is_some() { None } else { member.retired.or(Some(now)) };
            if let Some(backend) = backend {
                member.name = backend.name.clone();
            }
            // The snapshot forgets a removed backend's eviction in time; the record does not.
            let evicted = service.evicts(member.address());
            member.keeps = match backend {
                _ if evicted && member.is_udp() => Keeps::Connections,
                _ if evicted => Keeps::Nothing,
                Some(backend) if backend.serving || !backend.down => Keeps::All,
                None if member.is_udp() || member.keeps == Keeps::Nothing => member.keeps,
                _ => Keeps::Connections,
            };
            record.set_keeps(member.keeps.min(record.keeps()));
            record.set_silent(service.is_silent(member.address()));
            record.set_idle_timeout(service.config.idle_timeout.as_secs() as u32);
        }
    }

    /// Notes that a service is gone. Its flows end, unless its traffic `goes_on` under another.
    pub fn retire(&mut self, listener: &Listener, goes_on: bool, now: u32) {
        for id in self.ids.get(listener).into_iter().flat_map(HashMap::values) {
            let member = self.members.get_mut(id).expect("both maps hold every id");
            member.retired.get_or_insert(now);
            if !goes_on {
                member.keeps = if member.is_udp() { Keeps::Connections } else { Keeps::Nothing };
            }
        }
    }

    /// Ends the flows that a service's backends no longer keep.
    pub fn evict(&mut self, maps: &Maps, listener: &Listener) {
        let mut ends_connections = false;
        for (id, member) in self.of(listener).filter(|(id, m)| m.keeps != maps.backend(*id).keeps())
        {
            maps.backend(id).set_keeps(member.keeps);
            ends_connections |= member.keeps == Keeps::Nothing && member.identity.mode == Mode::Nat;
        }
        self.has_connections_to_end |= ends_connections;
    }

    /// Whether any backend has been sent a packet that `listener` would take.
    pub fn has_carried_part_of(&self, maps: &Maps, listener: &Listener) -> bool {
        let mut others = self.ids.keys().filter(|other| overlap(other, listener));
        others.any(|other| {
            let ids = self.of(other).map(|(id, _)| id).chain(self.ledgers.get(other).copied());
            ids.into_iter().any(|id| Counter::Backend(id, Traffic::PacketsIn).total(maps) > 0)
        })
    }

    /// Frees the ids that nothing can refer to any more, and that are not `held`.
    pub fn collect(&mut self, maps: &Maps, census: &Census, held: impl Fn(Id, &Member) -> bool) {
        let is_free = |&id: &Id, member: &mut Member| {
            let has_rested = member.retired.is_some_and(|at| at + QUARANTINE < census.began);
            has_rested && !census.refers_to(id) && !held(id, member)
        };
        for (id, Member { identity, .. }) in self.members.extract_if(.., is_free) {
            let ledger = *self.ledgers.entry(identity.service).or_insert(id);
            if ledger == id {
                maps.backend(id).assign(&Identity { address: Address::default(), ..identity });
            } else {
                counters::merge(maps, id, ledger);
                maps.backend(id).release();
            }
            self.ids.get_mut(&identity.service).map(|ids| ids.remove(&identity));
        }
        self.ids.retain(|_, ids| !ids.is_empty());
        for (_, id) in self.ledgers.extract_if(|listener, _| !self.ids.contains_key(listener)) {
            maps.backend(id).release();
        }
    }

    pub fn members(&self) -> impl Iterator<Item = (Id, &Member)> {
        self.members.iter().map(|(&id, member)| (id, member))
    }

    pub fn get(&self, id: Id) -> Option<&Member> {
        self.members.get(&id)
    }

    pub fn of(&self, listener: &Listener) -> impl Iterator<Item = (Id, &Member)> {
        let ids = self.ids.get(listener).into_iter().flat_map(HashMap::values);
        ids.map(|id| (*id, &self.members[id]))
    }

    /// The traffic of a service's backends whose ids were freed.
    pub fn gone(&self, maps: &Maps, listener: &Listener) -> Counters {
        self.ledgers.get(listener).map(|&id| traffic(maps, id)).unwrap_or_default()
    }
}

fn all_ids() -> impl Iterator<Item = Id> {
    (Id::FIRST.0..Id::COUNT as u16).map(Id)
}

pub fn listener(service: &crate::config::ServiceConfig) -> Listener {
    listener_at(service.listener.address, service.listener.protocol)
}

pub fn listener_at(listen: SocketAddr, protocol: Protocol) -> Listener {
    Listener { address: listen.ip().into(), port: listen.port(), protocol: protocol as u8 }
}

/// Whether some packets could belong to either.
pub fn overlap(a: &Listener, b: &Listener) -> bool {
    (a.address, a.protocol) == (b.address, b.protocol)
        && (a.port == b.port || a.port == 0 || b.port == 0)
}

pub fn mode(forward: ForwardMode) -> Option<Mode> {
    match forward {
        ForwardMode::Proxy => None,
        ForwardMode::Nat => Some(Mode::Nat),
        ForwardMode::L2 => Some(Mode::L2),
        ForwardMode::Ipip => Some(Mode::Ipip),
        ForwardMode::Gre => Some(Mode::Gre),
        ForwardMode::Gue => Some(Mode::Gue),
    }
}

/// What the packet path has counted under `id`.
pub fn traffic(maps: &Maps, id: Id) -> Counters {
    let total = |traffic| Counter::Backend(id, traffic).total(maps);
    Counters {
        packets_in: total(Traffic::PacketsIn),
        packets_out: total(Traffic::PacketsOut),
        bytes_in: total(Traffic::BytesIn),
        bytes_out: total(Traffic::BytesOut),
        flows: total(Traffic::Flows),
        ..Counters::default()
    }
}
