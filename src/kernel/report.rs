//! What the packet path has carried, and the flows that it holds.

use super::{
    Capacity,
    flow_count::{self, FlowCounter},
    store::{
        Store,
        ids::{self, KnownBackend},
    },
};
use crate::{
    config,
    plane::{BackendTraffic, Chains, Counters, FlowTable, PlaneTraffic, ServiceTraffic},
    snapshot::Snapshot,
};
use maglev_api::FlowStatus;
use maglev_packet::{
    Reason,
    state::{
        Arrays,
        backend::BackendId,
        counters::Counter,
        nat::{SessionPhase, Side},
    },
    wire::Tuple,
};
use std::{collections::HashMap, net::SocketAddr, sync::Arc};

/// Reads the counters and the flows. It has its own copy of the list of backends, so it needs no lock.
#[derive(Clone)]
pub struct TrafficReader {
    flow_counter: Arc<FlowCounter>,
    parts: Vec<ServiceReader>,
    /// How many flows the config asks room for.
    flows: u32,
}

#[derive(Clone)]
struct ServiceReader {
    config: Arc<config::ServiceConfig>,
    /// The traffic of backends that are gone.
    gone: Counters,
    backends: Vec<(BackendId, KnownBackend)>,
    chains: Option<Chains>,
    /// The number under which its drops are counted, or 0.
    number: u16,
}

impl TrafficReader {
    /// Of every service, or `only` of the one with that name.
    pub fn new(
        store: &Store,
        flow_counter: Arc<FlowCounter>,
        snapshot: &Snapshot,
        only: Option<&str>,
    ) -> Self {
        let maps = flow_counter.maps();
        let configs = snapshot.services.iter().map(|service| &service.config);
        let service = |config: &Arc<config::ServiceConfig>| {
            let listener = ids::listener(config);
            let backends = store.backend_ids.of(&listener).map(|(id, known)| (id, known.clone()));
            ServiceReader {
                config: config.clone(),
                gone: store.backend_ids.gone(maps, &listener),
                backends: backends.collect(),
                chains: store.chains(&listener),
                number: store.number(&listener),
            }
        };
        let wanted =
            configs.filter(|c| c.mode().is_packet() && only.is_none_or(|name| name == &*c.name));
        let parts = wanted.map(service).collect();
        Self { flow_counter, parts, flows: snapshot.config.packet.flows }
    }

    pub fn traffic(self) -> PlaneTraffic {
        let maps = self.flow_counter.maps();
        let count = self.flow_counter.current();
        let service = |ServiceReader { config, gone: mut total, backends, chains, number }| {
            // A backend has two ids for a while after its service changes mode.
            let mut by_address = HashMap::new();
            for (id, known) in backends {
                let live_flows = config.counts_flows().then(|| count.live(maps, id));
                let counters = Counters { live_flows, ..ids::traffic(maps, id) };
                total += counters;
                if known.retired.is_none() || live_flows > Some(0) {
                    let (name, address) = (known.name.clone(), known.address());
                    let empty = BackendTraffic { name, address, counters: Counters::default() };
                    by_address.entry(address).or_insert(empty).counters += counters;
                }
            }
            let backends = by_address.into_values().collect();
            let drops = Reason::ALL.iter().filter(|_| number != 0);
            let drops =
                drops.map(|&reason| (reason, Counter::ServiceDropped(number, reason).total(maps)));
            ServiceTraffic {
                drops: drops
                    .filter(|&(_, n)| n > 0)
                    .map(|(reason, n)| (reason.name().into(), n))
                    .collect(),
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
                used: count.total(),
                capacity: Capacity::of(|map| maps.rows(map)).tables.room(self.flows).into(),
                untracked_packets: Counter::Untracked.total(maps),
            }),
        }
    }

    /// The open NAT flows.
    pub fn flows(&self) -> Vec<FlowStatus> {
        let maps = self.flow_counter.maps();
        let backends: HashMap<_, _> = self
            .parts
            .iter()
            .flat_map(|ServiceReader { config, backends, .. }| {
                backends.iter().map(move |(id, m)| (*id, (config, m)))
            })
            .collect();
        let now = maps.now();
        let flows = flow_count::sessions(maps, now).filter_map(|(session, state)| {
            let (config, known) = backends.get(&state.backend())?;
            let name = match state.phase() {
                SessionPhase::Opening => "opening",
                SessionPhase::Established => "established",
                SessionPhase::Closing => "closing",
                SessionPhase::Closed => return None,
            };
            let ends = |side| ends(&session.tuple_from(side, maps.backend(state.backend())));
            let ((client, to), (backend_address, source)) =
                (ends(Side::Client), ends(Side::Backend));
            Some(FlowStatus {
                service: config.name.clone(),
                client,
                to,
                source,
                backend: known.name.clone(),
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
