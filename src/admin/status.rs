//! The status report: the snapshot and the data planes' counters, joined.

use crate::{
    config::{Keyword, Name},
    control::{BackendList, Override},
    daemon::{Handle, Happening, View},
    fleet::Announcements,
    plane::{
        BackendTraffic, Chains, Counters, Drops, Fault, FlowTable, Latency, ServiceTraffic,
        add_drops,
    },
    snapshot::{BackendSnapshot, ServiceSnapshot},
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::UNIX_EPOCH,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatusQuery {
    pub service: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// Seconds since the Unix epoch.
    pub started: u64,
    pub file: Option<PathBuf>,
    pub http: Option<SocketAddr>,
    pub ready: bool,
    /// The installed binary asks the running one, which may be older and lack a field.
    #[serde(default)]
    pub stopping: bool,
    /// Nothing without a `route_table`.
    pub announcements: Option<Announcements>,
    pub generation: u64,
    pub reload_error: Option<String>,
    #[serde(default)]
    pub faults: Vec<Fault>,
    pub services: Vec<ServiceStatus>,
    pub overrides: Vec<OverrideStatus>,
    pub drops: Drops,
    pub flow_table: Option<FlowTable>,
    pub events: Vec<Arc<Happening>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: Name,
    pub listen: String,
    pub protocol: String,
    pub forward: String,
    pub algorithm: String,
    pub table_size: u32,
    /// Sixteen hexadecimal digits, or nothing while no backend serves.
    pub fingerprint: Option<String>,
    pub slots_moved: u64,
    pub second_chance: Option<Chains>,
    pub starting: bool,
    /// Whether live flows are counted, which `drain --wait` needs.
    pub counts_flows: bool,
    pub warnings: Vec<String>,
    pub traffic: Counters,
    pub retries: u64,
    pub connect_latency: Option<Latency>,
    pub drops: Drops,
    pub backends: Vec<BackendStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendStatus {
    pub name: Name,
    pub address: SocketAddr,
    pub state: State,
    pub serving: bool,
    pub draining: bool,
    pub ejected: bool,
    /// Its service has no health check.
    #[serde(default)]
    pub unchecked: bool,
    /// Whether its check passes, once that is known.
    pub healthy: Option<bool>,
    pub failure: Option<Name>,
    pub health_changes: u64,
    pub weight: u32,
    pub backup: bool,
    /// Its fraction of the table.
    pub share: f64,
    pub traffic: Counters,
}

/// The one word that best says how a backend stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Up,
    /// A healthy backup that is not needed.
    Standby,
    Checking,
    Draining,
    Ejected,
    Down,
    /// No longer in the service, but it still has flows.
    Removed,
}

impl State {
    pub(super) fn of(backend: &BackendSnapshot) -> Self {
        let facts = [
            (backend.down, Self::Down),
            (backend.draining, Self::Draining),
            (backend.checking, Self::Checking),
            (backend.ejected, Self::Ejected),
            (backend.serving, Self::Up),
        ];
        facts.into_iter().find(|&(holds, _)| holds).map_or(Self::Standby, |(_, state)| state)
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverrideStatus {
    pub service: Name,
    pub backend: Name,
    #[serde(flatten)]
    pub change: Override,
    /// Whether such a backend exists now. If not, the override waits for its return.
    pub in_effect: bool,
}

impl OverrideStatus {
    pub(super) fn all(view: &View) -> Vec<Self> {
        let services = view.snapshot.services.iter().map(|service| &service.config.name);
        let overridden =
            services.zip(&view.backend_lists).filter(|(s, _)| !view.overrides.of(s).is_empty());
        let present: HashSet<_> = overridden
            .flat_map(|(service, list)| {
                list.entries.iter().filter_map(move |e| Some((service, e.overridden_as.as_ref()?)))
            })
            .collect();
        let status = |(service, backend, change): (&Name, &Name, &Override)| Self {
            service: service.clone(),
            backend: backend.clone(),
            change: change.clone(),
            in_effect: present.contains(&(service, backend)),
        };
        view.overrides.iter().map(status).collect()
    }
}

impl Status {
    /// The whole balancer's status, or with just one service.
    pub fn gather(daemon: &Handle, only: Option<&str>) -> anyhow::Result<Self> {
        let view = daemon.view();
        let only = only.map(|name| super::explain::find(&view.snapshot, name)).transpose()?;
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
            ServiceStatus::new(service, list, &reports)
        });
        Ok(Self {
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
            faults: view.faults.clone(),
            services: services.collect(),
            overrides: OverrideStatus::all(&view)
                .into_iter()
                .filter(|o| wanted(&o.service))
                .collect(),
            drops: traffic.drops.clone(),
            flow_table: traffic.flow_table,
            events: view.history.iter().cloned().collect(),
        })
    }
}

impl ServiceStatus {
    fn new(service: &ServiceSnapshot, list: &BackendList, reports: &[&ServiceTraffic]) -> Self {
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
            let traffic =
                by_address.remove(&backend.address).map_or(zero, |(_, counters)| counters);
            backends.push(BackendStatus::new(backend, service.share(index), unchecked, traffic));
        }
        let leaving = by_address.into_iter().filter(|(_, (_, c))| c.live_flows.unwrap_or(0) > 0);
        backends.extend(
            leaving.map(|(address, (name, c))| BackendStatus::removed(name, address, unchecked, c)),
        );
        Self {
            name: config.name.clone(),
            listen: config.listener.to_string(),
            protocol: config.listener.protocol.word().into(),
            forward: config.mode().word().into(),
            algorithm: config.pool.algorithm.word().into(),
            table_size: config.pool.table_size.get(),
            fingerprint: service
                .table
                .as_ref()
                .map(|table| format!("{:016x}", table.fingerprint())),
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
}

impl BackendStatus {
    fn new(backend: &BackendSnapshot, share: f64, unchecked: bool, traffic: Counters) -> Self {
        Self {
            name: backend.name.clone(),
            address: backend.address,
            state: State::of(backend),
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

    fn removed(name: &Name, address: SocketAddr, unchecked: bool, traffic: Counters) -> Self {
        Self {
            name: name.clone(),
            address,
            state: State::Removed,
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
}
