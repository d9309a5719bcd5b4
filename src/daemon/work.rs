//! Keeps one task running for each probe and each DNS name that the control plane wants, and
//! polls for the facts that no event brings.

use super::{Event, planes::Planes};
use crate::{
    config::{EndpointSource, Name},
    control::{Control, Probe, ProbeId},
    dns,
    health::Prober,
    net,
};
use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    net::SocketAddr,
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant},
};
use tokio::{runtime::Runtime, task::JoinHandle};

const POLL: Duration = Duration::from_secs(1);

pub struct Work {
    runtime: Runtime,
    events: Sender<Event>,
    prober: Arc<Prober>,
    probes: Tasks<ProbeId>,
    lookups: Tasks<(EndpointSource, Vec<SocketAddr>)>,
    /// The names whose addresses the state folder was last told to keep.
    stored_hosts: Option<HashSet<Name>>,
    version: u64,
    /// When [`Self::poll`] is next due.
    pub poll_at: Instant,
}

impl Work {
    pub fn new(runtime: Runtime, events: Sender<Event>, prober: Arc<Prober>) -> Self {
        let (probes, lookups) = (Tasks(HashMap::new()), Tasks(HashMap::new()));
        let (stored_hosts, poll_at) = (None, Instant::now());
        Self { runtime, events, prober, probes, lookups, stored_hosts, version: 0, poll_at }
    }

    /// Tells the control plane which removed backends are in use and which addresses the host has,
    /// and has the proxy try its missing listeners again, if that is due.
    /// Returns whether it was time to.
    pub fn poll(&mut self, control: &mut Control, planes: &Planes, now: Instant) -> bool {
        if now < self.poll_at {
            return false;
        }
        self.poll_at = now + POLL;
        control.still_in_use(&planes.removed_backends(), now);
        read_addresses(control);
        if let Err(error) = planes.proxy.retry_listeners() {
            tracing::warn!("{error:#}");
        }
        true
    }

    /// At a start, lets the probes that need no packet path run while that is being loaded. It
    /// comes after the proxy has bound its listeners, since a backend may be one of them.
    pub fn begin(&mut self, control: &Control) {
        if self.version == 0 {
            self.keep_probes(control.probes().filter(|(_, probe)| probe.via.is_none()));
        }
    }

    fn keep_probes<'a>(&mut self, wanted: impl Iterator<Item = (ProbeId, &'a Arc<Probe>)>) {
        self.probes.keep(wanted, |&id, probe| {
            let (prober, probe, events) = (self.prober.clone(), probe.clone(), self.events.clone());
            // A send fails only once the daemon is gone, and its tasks with it.
            let report = move |outcome| drop(events.send(Event::Probed(id, outcome)));
            self.runtime.spawn(async move { prober.watch(&probe, report).await })
        });
    }

    /// Returns whether there was anything to catch up with.
    pub fn follow(&mut self, control: &Control) -> bool {
        if std::mem::replace(&mut self.version, control.work_version()) == self.version {
            return false;
        }
        self.keep_probes(control.probes());
        let config = &control.snapshot().config;
        let stored = dns::SavedAddresses::new(&config.admin.state_dir);
        let servers = &config.name_servers;
        let sources = control.sources().map(|(one, known)| ((one.clone(), servers.clone()), known));
        self.lookups.keep(sources, |key, known| {
            let (EndpointSource::Dns(host), servers) = key.clone();
            let (events, stored) = (self.events.clone(), stored.clone());
            let known = known.iter().map(|endpoint| endpoint.ip).collect();
            self.runtime.spawn(async move {
                let report = |update| drop(events.send(Event::Discovered(update)));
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

/// If the host's addresses cannot be read, the control plane keeps those that it knows.
pub fn read_addresses(control: &mut Control) {
    if let Ok(addresses) = net::own_addresses() {
        control.set_own_addresses(addresses, Instant::now());
    }
}

struct Tasks<K>(HashMap<K, JoinHandle<()>>);

impl<K: Eq + Hash> Tasks<K> {
    /// Starts the wanted tasks that are not running, in order, and ends the rest.
    fn keep<V>(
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
