//! Keeps one task running for each health check and each DNS name that the control plane wants.

use super::DaemonEvent;
use crate::{
    config::{EndpointSource, Name},
    control::{Control, Probe, ProbeId},
    dns,
    health::Prober,
};
use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    net::SocketAddr,
    sync::{Arc, mpsc::Sender},
};
use tokio::{runtime::Runtime, task::JoinHandle};

pub struct Tasks {
    runtime: Runtime,
    events: Sender<DaemonEvent>,
    prober: Arc<Prober>,
    probes: TaskSet<ProbeId>,
    lookups: TaskSet<(EndpointSource, Vec<SocketAddr>)>,
    /// The names whose addresses the state folder was last told to keep.
    stored_hosts: Option<HashSet<Name>>,
    /// The control plane's `work_version` when the tasks were last updated.
    version: u64,
}

impl Tasks {
    pub fn new(runtime: Runtime, events: Sender<DaemonEvent>, prober: Arc<Prober>) -> Self {
        let (probes, lookups) = (TaskSet(HashMap::new()), TaskSet(HashMap::new()));
        Self { runtime, events, prober, probes, lookups, stored_hosts: None, version: 0 }
    }

    /// Starts the probes that do not need the packet path, so that they run while it is being
    /// loaded. Call it after the proxy has bound its listeners, since a backend may be one of them.
    /// It does nothing after the daemon's start.
    pub fn start_early_probes(&mut self, control: &Control) {
        if self.version == 0 {
            self.update_probes(control.probes().filter(|(_, probe)| probe.via.is_none()));
        }
    }

    fn update_probes<'a>(&mut self, wanted: impl Iterator<Item = (ProbeId, &'a Arc<Probe>)>) {
        self.probes.update(wanted, |&id, probe| {
            let (prober, probe, events) = (self.prober.clone(), probe.clone(), self.events.clone());
            // A send fails only when the daemon has ended, which ends this task too.
            let report = move |outcome| drop(events.send(DaemonEvent::Probed(id, outcome)));
            self.runtime.spawn(async move { prober.watch(&probe, report).await })
        });
    }

    /// Starts and ends tasks to match `control`. Returns false if `control` had no change for them.
    pub fn follow(&mut self, control: &Control) -> bool {
        if std::mem::replace(&mut self.version, control.work_version()) == self.version {
            return false;
        }
        self.update_probes(control.probes());
        let config = &control.snapshot().config;
        let stored = dns::SavedAddresses::new(&config.admin.state_dir);
        let servers = &config.name_servers;
        let sources = control.sources().map(|(one, known)| ((one.clone(), servers.clone()), known));
        self.lookups.update(sources, |key, known| {
            let (EndpointSource::Dns(host), servers) = key.clone();
            let (events, stored) = (self.events.clone(), stored.clone());
            let known = known.iter().map(|endpoint| endpoint.ip).collect();
            self.runtime.spawn(async move {
                let report = |update| drop(events.send(DaemonEvent::Discovered(update)));
                dns::follow(&host, &servers, &stored, known, report).await;
            })
        });
        let hosts: HashSet<_> = control.sources().map(|(one, _)| one.host_name().clone()).collect();
        if self.stored_hosts.replace(hosts.clone()).as_ref() != Some(&hosts) {
            self.runtime.spawn_blocking(move || stored.keep_only(&hosts));
        }
        true
    }
}

struct TaskSet<K>(HashMap<K, JoinHandle<()>>);

impl<K: Eq + Hash> TaskSet<K> {
    /// Starts the wanted tasks that are not running, in order, and ends the rest.
    fn update<V>(
        &mut self,
        wanted: impl Iterator<Item = (K, V)>,
        start: impl Fn(&K, V) -> JoinHandle<()>,
    ) {
        let mut old = std::mem::take(&mut self.0);
        for (key, value) in wanted {
            self.0
                .entry(key)
                .or_insert_with_key(|k| old.remove(k).unwrap_or_else(|| start(k, value)));
        }
        old.values().for_each(JoinHandle::abort);
    }
}
