//! Which backend each id stands for, and when an id may be used again.

use crate::{
    config::{Forward, Name},
    kernel::{Maps, census::Census},
    plane::Counters,
    snapshot::Service,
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
}

impl Member {
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.identity.address.into(), self.identity.port)
    }

    fn is_udp(&self) -> bool {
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
                Some(identity) => roster.insert(id, identity, now),
                None => {}
            }
        }
        roster
    }

    fn insert(&mut self, id: Id, identity: Identity, now: u32) {
        let mut member = Member { identity, name: Name::default(), retired: Some(now) };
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
        self.insert(id, identity, now);
        Ok(id)
    }

    /// Brings the records of a service's backends, present (`ids`) and past, up to date.
    pub fn follow(
        &mut self,
        maps: &Maps,
        listener: &Listener,
        service: Option<(&Service, &[Id])>,
        now: u32,
    ) {
        let present: HashMap<_, _> =
            service.iter().flat_map(|(service, ids)| ids.iter().zip(&service.backends)).collect();
        for id in self.ids.get(listener).into_iter().flat_map(HashMap::values) {
            let member = self.members.get_mut(id).expect("both maps hold every id");
            let (record, backend) = (maps.backend(*id), present.get(id));
            member.retired = if backend.is_some() { None } else { member.retired.or(Some(now)) };
            let Some((service, _)) = service else { continue };
            if let Some(backend) = backend {
                member.name = backend.name.clone();
            }
            // The snapshot forgets a removed backend's eviction in time; the record does not.
            let evicted = service.evicts(member.address());
            let keeps = match backend {
                _ if evicted && member.is_udp() => Keeps::Connections,
                _ if evicted => Keeps::Nothing,
                Some(backend) if backend.serving || !backend.down => Keeps::All,
                None if member.is_udp() || record.keeps() == Keeps::Nothing => record.keeps(),
                _ => Keeps::Connections,
            };
            record.set_keeps(keeps);
            record.set_idle_timeout(service.config.idle_timeout.as_secs() as u32);
        }
    }

    /// Frees the ids that nothing can refer to any more, and that are not `held`.
    pub fn collect(&mut self, maps: &Maps, census: &Census, held: impl Fn(Id, &Member) -> bool) {
        let rested =
            |member: &Member, time| member.retired.is_some_and(|at| at + time < census.began);
        for (&id, member) in self.members.iter().filter(|(_, member)| member.is_udp()) {
            // Nobody checks a removed backend, so a steady stream must not stay on it for ever.
            if rested(member, maps.backend(id).idle_timeout()) {
                maps.backend(id).set_keeps(Keeps::Connections);
            }
        }
        let is_free = |&id: &Id, member: &mut Member| {
            rested(member, QUARANTINE) && !census.refers_to(id) && !held(id, member)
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

pub fn listener(service: &crate::config::Service) -> Listener {
    let (listen, protocol) = (service.listen, service.protocol as u8);
    Listener { address: listen.ip().into(), port: listen.port(), protocol }
}

pub fn mode(forward: Forward) -> Option<Mode> {
    match forward {
        Forward::Proxy => None,
        Forward::Nat => Some(Mode::Nat),
        Forward::L2 => Some(Mode::L2),
        Forward::Ipip => Some(Mode::Ipip),
        Forward::Gre => Some(Mode::Gre),
        Forward::Gue => Some(Mode::Gue),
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
