//! Which backend each id stands for, and when an id may be used again.

use crate::{
    config::{ForwardMode, Keyword, Name},
    kernel::{Maps, flow_count::FlowCount},
    plane::Counters,
    snapshot::ServiceSnapshot,
};
use anyhow::Context;
use maglev_packet::{
    Protocol,
    state::{
        Arrays, ServiceAddress,
        backend::{BackendId, BackendIdentity, KeptFlows},
        counters::{self, BackendCounter, Counter},
        history,
    },
    wire::{Address, BackendMode},
};
use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
};

/// How long after its removal a slot's history or a recent SYN can still name a backend.
const REUSE_DELAY: u32 = history::WINDOW + 10;

#[derive(Clone, Debug)]
pub struct KnownBackend {
    pub identity: BackendIdentity,
    pub name: Name,
    /// When it left the snapshot.
    pub retired: Option<u32>,
    /// Which flows it keeps. Its record says so once the table that goes with that is published.
    pub kept_flows: KeptFlows,
}

impl KnownBackend {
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
pub struct BackendIds {
    backends: BTreeMap<BackendId, KnownBackend>,
    ids: HashMap<ServiceAddress, HashMap<BackendIdentity, BackendId>>,
    /// Ids are given out in turn, so that a freed one stays unused for as long as possible.
    last: BackendId,
    /// For each service that has lost backends, an id whose counters hold their total traffic. Its
    /// record has no address. It is pinned like the others, so the totals survive a restart.
    totals: HashMap<ServiceAddress, BackendId>,
    /// Whether NAT starts each backend's source ports at a random one.
    pub random_ports: bool,
    /// A backend under NAT has been evicted, and its connections are still to be reset.
    pub has_connections_to_end: bool,
}

impl BackendIds {
    /// The backends that `maps` already holds. Each counts as retired until a snapshot has it.
    pub fn adopt(maps: &Maps) -> Self {
        let (mut backend_ids, now) = (Self::default(), maps.now());
        for id in all_ids() {
            match maps.backend(id).identity() {
                Some(BackendIdentity { service, address, .. }) if address == Address::default() => {
                    backend_ids.totals.insert(service, id);
                }
                Some(identity) => backend_ids.insert(maps, id, identity, now),
                None => {}
            }
        }
        backend_ids
    }

    fn insert(&mut self, maps: &Maps, id: BackendId, identity: BackendIdentity, now: u32) {
        let kept_flows = maps.backend(id).kept_flows();
        let mut known =
            KnownBackend { identity, name: Name::default(), retired: Some(now), kept_flows };
        known.name = known.address().to_string().into();
        self.backends.insert(id, known);
        self.ids.entry(identity.service).or_default().insert(identity, id);
        self.last = id;
    }

    /// The id of a backend, new if need be. A new one is retired until [`Self::update`].
    pub fn id_for(
        &mut self,
        maps: &Maps,
        identity: BackendIdentity,
        now: u32,
    ) -> anyhow::Result<BackendId> {
        if let Some(&id) = self.ids.get(&identity.service).and_then(|ids| ids.get(&identity)) {
            return Ok(id);
        }
        let in_turn = (self.last.0 + 1..BackendId::COUNT as u16).map(BackendId).chain(all_ids());
        let mut free =
            in_turn.filter(|id| *id >= BackendId::FIRST && maps.backend(*id).identity().is_none());
        let id = free.next().with_context(|| {
            let most = all_ids().count();
            format!(
                "the packet path holds {most} backends at most, counting removed ones until their \
                 flows have ended and {REUSE_DELAY} s have passed"
            )
        })?;
        counters::reset(maps, id);
        maps.backend(id).assign(&identity);
        // After a reboot, a backend may still be sending to the ports that were given out first.
        maps.backend(id).set_first_port(if self.random_ports { fastrand::u16(..) } else { 0 });
        self.insert(maps, id, identity, now);
        Ok(id)
    }

    /// Updates the records of a service's backends, both present (`ids`) and removed. It ends no
    /// flows: [`Self::evict`] does that.
    pub fn update(
        &mut self,
        maps: &Maps,
        listener: &ServiceAddress,
        service: &ServiceSnapshot,
        ids: &[BackendId],
        now: u32,
    ) {
        let present: HashMap<_, _> = ids.iter().zip(&service.backends).collect();
        for id in self.ids.get(listener).into_iter().flat_map(HashMap::values) {
            let known = self.backends.get_mut(id).expect("both maps hold every id");
            let (record, backend) = (maps.backend(*id), present.get(id));
            known.retired = if backend.is_some() { None } else { known.retired.or(Some(now)) };
            if let Some(backend) = backend {
                known.name = backend.name.clone();
            }
            // The snapshot forgets a removed backend's eviction in time; the record does not.
            let evicted = service.evicts(known.address());
            known.kept_flows = match backend {
                _ if evicted && known.is_udp() => KeptFlows::Connections,
                _ if evicted => KeptFlows::Nothing,
                Some(backend) if backend.serving || !backend.down => KeptFlows::All,
                None if known.is_udp() || known.kept_flows == KeptFlows::Nothing => {
                    known.kept_flows
                }
                _ => KeptFlows::Connections,
            };
            record.set_kept_flows(known.kept_flows.min(record.kept_flows()));
            record.set_silent(service.is_silent(known.address()));
            record.set_replies(service.config.forwarding.replies().unwrap_or(0));
            record.set_idle_timeout(service.config.idle_timeout.as_secs() as u32);
        }
    }

    /// Notes that a service is gone. Its flows end, unless its traffic `goes_on` under another.
    pub fn retire(&mut self, listener: &ServiceAddress, goes_on: bool, now: u32) {
        for id in self.ids.get(listener).into_iter().flat_map(HashMap::values) {
            let known = self.backends.get_mut(id).expect("both maps hold every id");
            known.retired.get_or_insert(now);
            if !goes_on {
                known.kept_flows =
                    if known.is_udp() { KeptFlows::Connections } else { KeptFlows::Nothing };
            }
        }
    }

    /// Ends the flows that a service's backends no longer keep.
    pub fn evict(&mut self, maps: &Maps, listener: &ServiceAddress) {
        let mut ends_connections = false;
        for (id, known) in
            self.of(listener).filter(|(id, m)| m.kept_flows != maps.backend(*id).kept_flows())
        {
            maps.backend(id).set_kept_flows(known.kept_flows);
            ends_connections |=
                known.kept_flows == KeptFlows::Nothing && known.identity.mode == BackendMode::Nat;
        }
        self.has_connections_to_end |= ends_connections;
    }

    /// Whether any backend has been sent a packet that `listener` would take.
    pub fn has_forwarded_traffic_for(&self, maps: &Maps, listener: &ServiceAddress) -> bool {
        let mut others = self.ids.keys().filter(|other| overlap(other, listener));
        others.any(|other| {
            let ids = self.of(other).map(|(id, _)| id).chain(self.totals.get(other).copied());
            ids.into_iter()
                .any(|id| Counter::Backend(id, BackendCounter::PacketsIn).total(maps) > 0)
        })
    }

    /// Frees the ids that nothing can refer to any more, and that are not `held`.
    pub fn collect(
        &mut self,
        maps: &Maps,
        count: &FlowCount,
        held: impl Fn(BackendId, &KnownBackend) -> bool,
    ) {
        let is_free = |&id: &BackendId, known: &mut KnownBackend| {
            let has_waited = known.retired.is_some_and(|at| at + REUSE_DELAY < count.began);
            has_waited && !count.refers_to(id) && !held(id, known)
        };
        for (id, KnownBackend { identity, .. }) in self.backends.extract_if(.., is_free) {
            let total = *self.totals.entry(identity.service).or_insert(id);
            if total == id {
                maps.backend(id)
                    .assign(&BackendIdentity { address: Address::default(), ..identity });
            } else {
                counters::merge(maps, id, total);
                maps.backend(id).release();
            }
            self.ids.get_mut(&identity.service).map(|ids| ids.remove(&identity));
        }
        self.ids.retain(|_, ids| !ids.is_empty());
        for (_, id) in self.totals.extract_if(|listener, _| !self.ids.contains_key(listener)) {
            maps.backend(id).release();
        }
    }

    pub fn backends(&self) -> impl Iterator<Item = (BackendId, &KnownBackend)> {
        self.backends.iter().map(|(&id, known)| (id, known))
    }

    pub fn get(&self, id: BackendId) -> Option<&KnownBackend> {
        self.backends.get(&id)
    }

    pub fn of(
        &self,
        listener: &ServiceAddress,
    ) -> impl Iterator<Item = (BackendId, &KnownBackend)> {
        let ids = self.ids.get(listener).into_iter().flat_map(HashMap::values);
        ids.map(|id| (*id, &self.backends[id]))
    }

    /// The traffic of a service's backends whose ids were freed.
    pub fn gone(&self, maps: &Maps, listener: &ServiceAddress) -> Counters {
        self.totals.get(listener).map(|&id| traffic(maps, id)).unwrap_or_default()
    }
}

fn all_ids() -> impl Iterator<Item = BackendId> {
    (BackendId::FIRST.0..BackendId::COUNT as u16).map(BackendId)
}

pub fn listener(service: &crate::config::ServiceConfig) -> ServiceAddress {
    listener_at(service.listener.address, service.listener.protocol)
}

pub fn listener_at(listen: SocketAddr, protocol: Protocol) -> ServiceAddress {
    ServiceAddress { address: listen.ip().into(), port: listen.port(), protocol: protocol as u8 }
}

/// Whether some packets could belong to either.
pub fn overlap(a: &ServiceAddress, b: &ServiceAddress) -> bool {
    (a.address, a.protocol) == (b.address, b.protocol)
        && (a.port == b.port || a.port == 0 || b.port == 0)
}

pub fn mode(forward: ForwardMode) -> Option<BackendMode> {
    match forward {
        ForwardMode::Proxy => None,
        ForwardMode::Nat => Some(BackendMode::Nat),
        ForwardMode::L2 => Some(BackendMode::L2),
        ForwardMode::Ipip => Some(BackendMode::Ipip),
        ForwardMode::Gre => Some(BackendMode::Gre),
        ForwardMode::Gue => Some(BackendMode::Gue),
    }
}

/// What the packet path has counted under `id`.
pub fn traffic(maps: &Maps, id: BackendId) -> Counters {
    let total = |traffic| Counter::Backend(id, traffic).total(maps);
    Counters {
        packets_in: total(BackendCounter::PacketsIn),
        packets_out: total(BackendCounter::PacketsOut),
        bytes_in: total(BackendCounter::BytesIn),
        bytes_out: total(BackendCounter::BytesOut),
        flows: total(BackendCounter::Flows),
        ..Counters::default()
    }
}
