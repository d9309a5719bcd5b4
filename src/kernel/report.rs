//! What the packet path has carried, and the flows that it holds.

use super::{
    Maps,
    census::{self, Census},
    store::{
        Store,
        roster::{self, Member},
    },
};
use crate::{
    config::{self, Name},
    plane::{BackendTraffic, Chains, Counters, FlowTable, PlaneTraffic, ServiceTraffic},
    snapshot::Snapshot,
};
use maglev_packet::{
    Reason, Tables, Tuple,
    backend::Id,
    counters::Counter,
    nat::{Phase, Side},
};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, net::SocketAddr, sync::Arc};

/// A copy of who the backends are, so that reading the arrays needs no lock.
#[derive(Clone)]
pub struct Cast {
    maps: Arc<Maps>,
    parts: Vec<Part>,
    /// How many flows the flow table is sized for.
    capacity: u32,
}

#[derive(Clone)]
struct Part {
    config: Arc<config::ServiceConfig>,
    /// The traffic of backends that are gone.
    gone: Counters,
    members: Vec<(Id, Member)>,
    chains: Option<Chains>,
}

/// A flow under NAT.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub service: Name,
    pub client: SocketAddr,
    /// What the client connected to.
    pub to: SocketAddr,
    /// What the backend sees as its client.
    pub source: SocketAddr,
    pub backend: Name,
    pub backend_address: SocketAddr,
    pub state: String,
    pub expires_in_seconds: u32,
}

impl Cast {
    /// Of every service, or `only` of the one with that name.
    pub fn new(store: &Store, maps: &Arc<Maps>, snapshot: &Snapshot, only: Option<&str>) -> Self {
        let configs = snapshot.services.iter().map(|service| &service.config);
        let service = |config: &Arc<config::ServiceConfig>| {
            let listener = roster::listener(config);
            let members = store.roster.of(&listener).map(|(id, member)| (id, member.clone()));
            Part {
                config: config.clone(),
                gone: store.roster.gone(maps, &listener),
                members: members.collect(),
                chains: store.chains(&listener),
            }
        };
        let wanted =
            configs.filter(|c| c.mode().is_packet() && only.is_none_or(|name| name == &*c.name));
        let capacity = snapshot.config.packet.flows;
        Self { maps: maps.clone(), parts: wanted.map(service).collect(), capacity }
    }

    pub fn traffic(self) -> PlaneTraffic {
        let maps = &*self.maps;
        let census = Census::take(maps);
        let service = |Part { config, gone: mut total, members, chains }| {
            // A backend has two ids for a while after its service changes mode.
            let mut backends = HashMap::new();
            for (id, member) in members {
                let live_flows = config.counts_flows().then(|| census.live(maps, id));
                let counters = Counters { live_flows, ..roster::traffic(maps, id) };
                total += counters;
                if member.retired.is_none() || live_flows > Some(0) {
                    let (name, address) = (member.name.clone(), member.address());
                    let empty = BackendTraffic { name, address, counters: Counters::default() };
                    backends.entry(address).or_insert(empty).counters += counters;
                }
            }
            let backends = backends.into_values().collect();
            ServiceTraffic {
                name: config.name.clone(),
                total,
                backends,
                chains,
                ..Default::default()
            }
        };
        let drops = Reason::ALL
            .iter()
            .map(|&reason| (reason.name().into(), Counter::Dropped(reason).total(maps)));
        PlaneTraffic {
            services: self.parts.into_iter().map(service).collect(),
            drops: drops.collect(),
            flow_table: Some(FlowTable {
                used: census.total(),
                capacity: self.capacity.into(),
                untracked_packets: Counter::Untracked.total(maps),
            }),
        }
    }

    /// The open NAT flows.
    pub fn flows(&self) -> Vec<Flow> {
        let maps = &*self.maps;
        let members: HashMap<_, _> = self
            .parts
            .iter()
            .flat_map(|Part { config, members, .. }| {
                members.iter().map(move |(id, m)| (*id, (config, m)))
            })
            .collect();
        let now = maps.now();
        let flows = census::sessions(maps, now).filter_map(|(session, state)| {
            let (config, member) = members.get(&state.backend())?;
            let name = match state.phase() {
                Phase::Opening => "opening",
                Phase::Established => "established",
                Phase::Closing => "closing",
                Phase::Closed => return None,
            };
            let ends = |side| ends(&session.tuple_from(side, maps.backend(state.backend())));
            let ((client, to), (backend_address, source)) =
                (ends(Side::Client), ends(Side::Backend));
            Some(Flow {
                service: config.name.clone(),
                client,
                to,
                source,
                backend: member.name.clone(),
                backend_address,
                state: name.into(),
                expires_in_seconds: state.left(now),
            })
        });
        flows.collect()
    }
}

fn ends(tuple: &Tuple) -> (SocketAddr, SocketAddr) {
    let source = SocketAddr::new(tuple.source.into(), tuple.source_port);
    (source, SocketAddr::new(tuple.destination.into(), tuple.destination_port))
}
