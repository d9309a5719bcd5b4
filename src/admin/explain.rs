//! Where one client's flow goes, and why.

use super::State;
use crate::{
    config::{HashOn, Keyword, Name, PoolAlgorithm, normal},
    daemon::Handle,
    proxy::RefusalReason,
    snapshot::{ServiceSnapshot, Snapshot},
};
use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// How many of the backends after the chosen one are named.
const FALLBACKS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExplainQuery {
    pub service: String,
    pub client: SocketAddr,
    /// The address that the client connects to, if `listen` leaves that open.
    pub to: Option<SocketAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub service: Name,
    pub client: SocketAddr,
    pub to: SocketAddr,
    pub hash_on: String,
    /// Sixteen hexadecimal digits.
    pub hash: String,
    pub slot: Option<usize>,
    pub table_size: u32,
    /// Backends earlier on the slot's walk, which take no new flows.
    pub passed_over: Vec<Stop>,
    /// Nothing if the flow is refused.
    pub backend: Option<Stop>,
    /// Where it would go next, in order.
    pub fallbacks: Vec<Stop>,
    /// Whatever else bears on the choice.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stop {
    pub name: Name,
    pub address: SocketAddr,
    pub state: State,
}

pub(super) fn find<'a>(snapshot: &'a Snapshot, name: &str) -> anyhow::Result<&'a ServiceSnapshot> {
    Ok(snapshot.service(&normal(name)).with_context(|| format!("no service is named {name:?}"))?)
}

impl Explanation {
    pub(super) fn new(daemon: &Handle, query: &ExplainQuery) -> anyhow::Result<Self> {
        let (snapshot, packet_path) = (&daemon.view().snapshot, daemon.packet_path());
        let service = find(snapshot, &query.service)?;
        let (config, client) = (&service.config, query.client);
        let mut notes = Vec::new();
        let to = destination(service, query, &mut notes)?;
        if let Some((name, address)) = packet_path.locate(config, client, to) {
            notes.push(format!("this flow is open, and stays on {name:?} at {address}"));
        }
        let hash = service.hash(client, to);
        if let chain @ [_, ..] = &packet_path.chain(config, hash)[..] {
            notes.push(format!("by second chance, an open flow's packets try {chain:?} in turn"));
        }
        let stop = |index: usize| {
            let backend = &service.backends[index];
            Stop { name: backend.name.clone(), address: backend.address, state: State::of(backend) }
        };
        let walk = service.table.iter().flat_map(|table| table.walk(hash));
        let passed_over = walk.take_while(|&index| !service.backends[index].serving).map(stop);
        let allowed = config.allows(client.ip().to_canonical());
        let mut candidates: Vec<_> = service.candidates(client, to).filter(|_| allowed).collect();
        let proxy = config.forwarding.proxy_options();
        let is_proxied = allowed && proxy.is_some();
        let predicted = is_proxied.then(|| daemon.proxy().predict(&config.name, client, to));
        if let Some(predicted) = predicted.flatten() {
            notes.extend(apply_loads(service, &mut candidates, predicted));
        }
        let mut candidates = candidates.into_iter().map(stop);
        let remarks = [
            (!allowed, "the client is not in the service's `allow` list"),
            (service.table.is_none(), "no backend is taking new flows"),
            (
                config.pool.algorithm == PoolAlgorithm::LeastConnections,
                "least-connections takes the least loaded backend; this order only breaks ties",
            ),
            (
                proxy.is_some_and(|proxy| proxy.load_bound.is_some())
                    || service.backends.iter().any(|backend| backend.max_connections.is_some()),
                "a backend that is full passes the flow to the next",
            ),
            (
                proxy.is_some_and(|proxy| proxy.slow_start.is_some()),
                "a backend in slow start passes some of its flows to the next",
            ),
        ];
        notes.extend(remarks.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into()));
        Ok(Self {
            service: config.name.clone(),
            client,
            to,
            hash_on: config.pool.hash_on.word().into(),
            hash: format!("{hash:016x}"),
            slot: service.table.as_ref().and_then(|table| table.slot(hash)),
            table_size: config.pool.table_size.get(),
            passed_over: passed_over.collect(),
            backend: candidates.next(),
            fallbacks: candidates.take(FALLBACKS).collect(),
            notes,
        })
    }
}

/// Puts the proxy's real choice first among `candidates`, or removes them all if it would refuse
/// the flow. Returns a note if that changes anything.
fn apply_loads(
    service: &ServiceSnapshot,
    candidates: &mut Vec<usize>,
    predicted: Result<SocketAddr, RefusalReason>,
) -> Option<String> {
    let first = &service.backends[*candidates.first()?];
    let whose = match predicted {
        Ok(chosen) => {
            let place = candidates.iter().position(|&i| service.backends[i].address == chosen)?;
            candidates[..=place].rotate_right(1);
            let note = || format!("{:?} comes first, but passes this flow on for now", first.name);
            return (place > 0).then(note);
        }
        Err(RefusalReason::ServiceFull) => "the service",
        Err(RefusalReason::BackendsFull) => "every backend",
        Err(_) => return None,
    };
    candidates.clear();
    Some(format!("{whose} is full: it has as many flows as its `max_connections` allows"))
}

/// The address that the client connects to, which is part of a 5-tuple.
fn destination(
    service: &ServiceSnapshot,
    query: &ExplainQuery,
    notes: &mut Vec<String>,
) -> anyhow::Result<SocketAddr> {
    let (listen, text) = (service.config.listener.address, service.config.listener.to_string());
    if let Some(to) = query.to {
        let ip_fits = listen.ip().is_unspecified() || listen.ip() == to.ip().to_canonical();
        let port_fits = [0, to.port()].contains(&listen.port());
        ensure!(ip_fits && port_fits, "the service listens on {text}, not on {to}");
        return Ok(to);
    }
    if service.config.pool.hash_on == HashOn::Source {
        return Ok(listen);
    }
    if listen.port() == 0 {
        bail!("the service listens on {text}: say which port the client connects to (--to)");
    }
    if !listen.ip().is_unspecified() {
        return Ok(listen);
    }
    let ip = crate::net::source_towards(query.client).with_context(|| {
        format!("the service listens on {text}: say which address the client connects to (--to)")
    })?;
    notes.push(format!("supposing that the client connects to {ip}; --to names another address"));
    Ok(SocketAddr::new(ip, listen.port()))
}
