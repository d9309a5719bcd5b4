//! The state that the control plane passes to the new process in an upgrade.
//!
//! A new process must read what earlier releases wrote, so the serialized names must not change.

use super::{Control, Endpoint, SourceUpdate, probes::CheckVerdict, succession};
use crate::config::{Listener, Name, Protocol};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

/// Verdicts, ejections, endpoints and drain deadlines. Overrides are not here: they have their own
/// file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedControl {
    #[serde(rename = "lookups")]
    sources: BTreeMap<String, SavedSource>,
    services: BTreeMap<Name, SavedService>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedSource {
    addresses: Vec<SavedEndpoint>,
}

/// An endpoint that has nothing but an address is written as that address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum SavedEndpoint {
    Address(IpAddr),
    Full(Endpoint),
}

impl SavedSource {
    fn new(endpoints: &[Endpoint]) -> Self {
        let save = |&endpoint: &Endpoint| match endpoint == endpoint.ip.into() {
            true => SavedEndpoint::Address(endpoint.ip),
            false => SavedEndpoint::Full(endpoint),
        };
        Self { addresses: endpoints.iter().map(save).collect() }
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        let restore = |saved: &SavedEndpoint| match *saved {
            SavedEndpoint::Address(ip) => ip.into(),
            SavedEndpoint::Full(endpoint) => endpoint,
        };
        self.addresses.iter().map(restore).collect()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedService {
    /// The IP protocol's number, and the address.
    listener: Option<(u8, SocketAddr)>,
    started: bool,
    slots_moved: u64,
    backends: BTreeMap<SocketAddr, SavedBackend>,
    /// Removed backends, and how long their flows have left.
    leaving: BTreeMap<SocketAddr, Duration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedBackend {
    verdict: CheckVerdict,
    silent: bool,
    health_changes: u64,
    serving: bool,
    serving_for: Option<Duration>,
    draining_for: Option<Duration>,
    ejection_left: Option<Duration>,
}

impl Control {
    pub fn save(&self, now: Instant) -> SavedControl {
        let services = self.services.iter().map(|service| {
            let backends = service.members.iter().map(|member| {
                let saved = SavedBackend {
                    verdict: self.probes.verdict(member.probe).clone(),
                    silent: self.probes.is_silent(member.probe),
                    health_changes: member.backend.health_changes,
                    serving: member.backend.serving,
                    serving_for: member.backend.serving_since.map(|since| now - since),
                    draining_for: member.draining_since.map(|since| now - since),
                    ejection_left: member.ejected_until.map(|until| until - now),
                };
                (member.backend.address, saved)
            });
            let Listener { protocol, address } = service.config.listener;
            let saved = SavedService {
                listener: Some((protocol as u8, address)),
                started: service.started,
                slots_moved: service.slots_moved,
                backends: backends.collect(),
                leaving: (service.removed.iter())
                    .filter_map(|(&address, removed)| Some((address, removed.end? - now)))
                    .collect(),
            };
            (service.config.name.clone(), saved)
        });
        let sources =
            self.sources().map(|(source, all)| (source.to_string(), SavedSource::new(all)));
        SavedControl { sources: sources.collect(), services: services.collect() }
    }

    /// Takes over the old process's state. Call it before the first `publish`.
    pub fn restore(&mut self, saved: SavedControl, now: Instant) {
        for source in Vec::from_iter(self.sources.keys().cloned()) {
            let endpoints = saved.sources.get(&source.to_string()).map(SavedSource::endpoints);
            if let Some(endpoints) = endpoints.filter(|all| !all.is_empty()) {
                self.discovered(SourceUpdate { source, endpoints: Ok(endpoints) }, now);
            }
        }
        let listener = |(number, address)| {
            let is_tcp = number == Protocol::Tcp as u8;
            Listener { protocol: if is_tcp { Protocol::Tcp } else { Protocol::Udp }, address }
        };
        let earlier = saved.services.into_iter();
        let earlier = earlier.map(|(name, known)| (name, known.listener.map(listener), known));
        let inherited = succession::inherit(earlier, &self.config.services);
        for (service, known) in self.services.iter_mut().zip(inherited) {
            let Some(known) = known else { continue };
            service.started = known.started;
            service.slots_moved = known.slots_moved;
            for (address, left) in known.leaving {
                service.adopt_removed(address, Some(now + left), now);
            }
            for (address, known) in known.backends {
                let Some(member) = service.member_mut(address) else { continue };
                let ago = |time: Option<Duration>| now.checked_sub(time?);
                member.backend.health_changes = known.health_changes;
                member.backend.serving = known.serving;
                member.backend.serving_since = ago(known.serving_for);
                member.ejected_until = known.ejection_left.map(|left| now + left);
                member.draining_since =
                    member.draining_since.map(|since| ago(known.draining_for).unwrap_or(since));
                if let Some(watch) = member.probe.and_then(|id| self.probes.get_mut(id))
                    && known.verdict != CheckVerdict::Unknown
                {
                    (watch.verdict, watch.silent) = (known.verdict, known.silent);
                }
            }
        }
    }
}
