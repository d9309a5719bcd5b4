//! Builds the replies that describe the balancer, from the daemon's view and the data planes'
//! counters.

use crate::{
    config::{Keyword, Name, normal},
    control::BackendList,
    daemon::{Handle, View},
    plane::{BackendTraffic, Fault, ServiceTraffic, add_drops},
    snapshot::{BackendSnapshot, ServiceSnapshot, Snapshot},
};
use anyhow::Context;
use maglev_api::{
    BackendChanged, BackendState, BackendStatus, Counters, Drops, FaultStatus, Override,
    OverrideStatus, Reloaded, ServiceStatus, Status,
};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    time::UNIX_EPOCH,
};

pub fn find_service<'a>(snapshot: &'a Snapshot, name: &str) -> anyhow::Result<&'a ServiceSnapshot> {
    Ok(snapshot.service(&normal(name)).with_context(|| format!("no service is named {name:?}"))?)
}

/// The whole balancer's status, or with just one service.
pub fn status(daemon: &Handle, only: Option<&str>) -> anyhow::Result<Status> {
    let view = daemon.view();
    let only = only.map(|name| find_service(&view.snapshot, name)).transpose()?;
    let wanted = |name: &Name| only.is_none_or(|only| only.config.name == *name);
    let traffic = daemon.traffic(only.map(|only| &*only.config.name));
    // A service that has changed its forward mode has flows in both planes for a while.
    let mut by_service: HashMap<_, Vec<_>> = HashMap::new();
    for report in &traffic.services {
        by_service.entry(&report.name).or_default().push(report);
    }
    let services = view.snapshot.services.iter().zip(&view.backend_lists);
    let services = services.filter(|(s, _)| wanted(&s.config.name)).map(|(service, list)| {
        let reports = by_service.remove(&service.config.name).unwrap_or_default();
        service_status(service, list, &reports)
    });
    Ok(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        started: daemon.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        file: daemon.file.clone(),
        http: daemon.http,
        ready: view.ready,
        stopping: view.stopping,
        announcements: view.announcements.clone(),
        generation: view.snapshot.generation,
        reload_error: view.reload_error.clone(),
        faults: view.faults.iter().map(fault_status).collect(),
        services: services.collect(),
        overrides: overrides(&view).into_iter().filter(|o| wanted(&o.service)).collect(),
        drops: traffic.drops.clone(),
        flow_table: traffic.flow_table,
        events: view.history.iter().cloned().collect(),
    })
}

fn fault_status(fault: &Fault) -> FaultStatus {
    FaultStatus { text: fault.text.clone(), stops_traffic: fault.stops_traffic }
}

fn service_status(
    service: &ServiceSnapshot,
    list: &BackendList,
    reports: &[&ServiceTraffic],
) -> ServiceStatus {
    let config = &service.config;
    let (counts_flows, unchecked) = (config.counts_flows(), config.pool.health.is_none());
    let zero = Counters { live_flows: counts_flows.then_some(0), ..Counters::default() };
    let (mut traffic, mut drops) = (zero, Drops::new());
    let mut by_address = BTreeMap::new();
    for report in reports {
        traffic += report.total;
        add_drops(&mut drops, &report.drops);
        for BackendTraffic { name, address, counters } in &report.backends {
            by_address.entry(*address).or_insert((name, zero)).1 += *counters;
        }
    }
    let mut backends = Vec::with_capacity(service.backends.len());
    for (index, backend) in service.backends.iter().enumerate() {
        let traffic = by_address.remove(&backend.address).map_or(zero, |(_, counters)| counters);
        backends.push(backend_status(backend, service.share(index), unchecked, traffic));
    }
    let leaving = by_address.into_iter().filter(|(_, (_, c))| c.live_flows.unwrap_or(0) > 0);
    backends.extend(
        leaving.map(|(address, (name, c))| removed_backend_status(name, address, unchecked, c)),
    );
    ServiceStatus {
        name: config.name.clone(),
        listen: config.listener.to_string(),
        protocol: config.listener.protocol.word().into(),
        forward: config.mode().word().into(),
        algorithm: config.pool.algorithm.word().into(),
        table_size: config.pool.table_size.get(),
        fingerprint: service.table.as_ref().map(|table| format!("{:016x}", table.fingerprint())),
        slots_moved: service.slots_moved,
        second_chance: reports.iter().find_map(|report| report.chains),
        starting: service.starting,
        counts_flows,
        warnings: list.warnings.clone(),
        traffic,
        retries: reports.iter().map(|report| report.retries).sum(),
        connect_latency: reports.iter().find_map(|report| report.connect_latency),
        drops,
        backends,
    }
}

fn backend_status(
    backend: &BackendSnapshot,
    share: f64,
    unchecked: bool,
    traffic: Counters,
) -> BackendStatus {
    BackendStatus {
        name: backend.name.clone(),
        address: backend.address,
        state: backend_state(backend),
        serving: backend.serving,
        draining: backend.draining,
        ejected: backend.ejected,
        unchecked,
        healthy: (!backend.checking).then_some(!backend.down),
        failure: backend.failure.clone(),
        health_changes: backend.health_changes,
        weight: backend.weight,
        backup: backend.backup,
        share,
        traffic,
    }
}

fn removed_backend_status(
    name: &Name,
    address: SocketAddr,
    unchecked: bool,
    traffic: Counters,
) -> BackendStatus {
    BackendStatus {
        name: name.clone(),
        address,
        state: BackendState::Removed,
        serving: false,
        draining: false,
        ejected: false,
        unchecked,
        healthy: None,
        failure: None,
        health_changes: 0,
        weight: 0,
        backup: false,
        share: 0.0,
        traffic,
    }
}

pub fn backend_state(backend: &BackendSnapshot) -> BackendState {
    let facts = [
        (backend.down, BackendState::Down),
        (backend.draining, BackendState::Draining),
        (backend.checking, BackendState::Checking),
        (backend.ejected, BackendState::Ejected),
        (backend.serving, BackendState::Up),
    ];
    facts.into_iter().find(|&(holds, _)| holds).map_or(BackendState::Standby, |(_, state)| state)
}

fn overrides(view: &View) -> Vec<OverrideStatus> {
    let services = view.snapshot.services.iter().map(|service| &service.config.name);
    let overridden =
        services.zip(&view.backend_lists).filter(|(s, _)| !view.overrides.of(s).is_empty());
    let present: HashSet<_> = overridden
        .flat_map(|(service, list)| {
            list.entries.iter().filter_map(move |e| Some((service, e.overridden_as.as_ref()?)))
        })
        .collect();
    let status = |(service, backend, change): (&Name, &Name, &Override)| OverrideStatus {
        service: service.clone(),
        backend: backend.clone(),
        change: change.clone(),
        in_effect: present.contains(&(service, backend)),
    };
    view.overrides.iter().map(status).collect()
}

pub fn reloaded(view: &View) -> Reloaded {
    let Snapshot { generation, services, .. } = &*view.snapshot;
    Reloaded { generation: *generation, services: services.len(), overrides: overrides(view) }
}

pub fn backend_changed(view: &View, service: &str, backend: Name) -> BackendChanged {
    let mut services = view.snapshot.services.iter().zip(&view.backend_lists);
    let found = services.find(|(found, _)| &*found.config.name == service);
    BackendChanged {
        addresses: found.map_or(Vec::new(), |(_, list)| list.addresses_of(&backend)),
        change: view.overrides.of(service).get(&backend).cloned(),
        serving: found.map_or(0, |(s, _)| s.backends.iter().filter(|b| b.serving).count()),
        backend,
    }
}
