//! Explains where one client's flow goes, and why.

use super::status::{backend_state, find_service};
use crate::{
    config::{HashOn, Keyword, PoolAlgorithm},
    daemon::Handle,
    proxy::RefusalReason,
    snapshot::ServiceSnapshot,
};
use anyhow::{Context, bail, ensure};
use maglev_api::{ExplainQuery, ExplainedBackend, Explanation};
use std::net::SocketAddr;

/// How many of the backends after the chosen one are named.
const FALLBACKS: usize = 3;

pub fn explain(daemon: &Handle, query: &ExplainQuery) -> anyhow::Result<Explanation> {
    let (snapshot, packet_path) = (&daemon.view().snapshot, daemon.packet_path());
    let service = find_service(snapshot, &query.service)?;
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
    let candidate = |index: usize| {
        let backend = &service.backends[index];
        ExplainedBackend {
            name: backend.name.clone(),
            address: backend.address,
            state: backend_state(backend),
        }
    };
    let walk = service.table.iter().flat_map(|table| table.walk(hash));
    let passed_over = walk.take_while(|&index| !service.backends[index].serving).map(candidate);
    let allowed = config.allows(client.ip().to_canonical());
    let mut candidates: Vec<_> = service.candidates(client, to).filter(|_| allowed).collect();
    let proxy = config.forwarding.proxy_options();
    let is_proxied = allowed && proxy.is_some();
    let predicted = is_proxied.then(|| daemon.proxy().predict(&config.name, client, to));
    if let Some(predicted) = predicted.flatten() {
        notes.extend(apply_loads(service, &mut candidates, predicted));
    }
    let mut candidates = candidates.into_iter().map(candidate);
    let remarks = [
        (!allowed, "the service's `allow` or `deny` keeps the client out"),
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
    Ok(Explanation {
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
