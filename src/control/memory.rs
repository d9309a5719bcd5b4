//! What one process's control plane hands to its successor's, so that nothing is learnt twice.

use super::{
    Answer, Control,
    lookup::Lookups,
    probes::Verdict,
    succession::{self, Listener},
};
use crate::config::Name;
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

/// Verdicts, ejections, DNS answers and drain deadlines. Overrides travel through their own file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    lookups: Lookups,
    services: BTreeMap<Name, ServiceMemory>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct ServiceMemory {
    listener: Option<Listener>,
    started: bool,
    slots_moved: u64,
    backends: BTreeMap<SocketAddr, BackendMemory>,
    /// Removed backends, and how long their flows have left.
    leaving: BTreeMap<SocketAddr, Duration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct BackendMemory {
    verdict: Verdict,
    silent: bool,
    health_changes: u64,
    serving: bool,
    serving_for: Option<Duration>,
    draining_for: Option<Duration>,
    ejection_left: Option<Duration>,
}

impl Control {
    pub fn memory(&self, now: Instant) -> Memory {
        let services = self.services.iter().map(|service| {
            let backends = service.members.iter().map(|member| {
                let memory = BackendMemory {
                    verdict: self.probes.verdict(member.probe).clone(),
                    silent: self.probes.is_silent(member.probe),
                    health_changes: member.backend.health_changes,
                    serving: member.backend.serving,
                    serving_for: member.backend.serving_since.map(|since| now - since),
                    draining_for: member.draining_since.map(|since| now - since),
                    ejection_left: member.ejected_until.map(|until| until - now),
                };
                (member.backend.address, memory)
            });
            let memory = ServiceMemory {
                listener: Some(succession::listener(&service.config)),
                started: service.started,
                slots_moved: service.slots_moved,
                backends: backends.collect(),
                leaving: (service.removed.iter())
                    .filter_map(|(&address, removed)| Some((address, removed.end? - now)))
                    .collect(),
            };
            (service.config.name.clone(), memory)
        });
        Memory { lookups: self.lookups.clone(), services: services.collect() }
    }

    /// Takes over what a predecessor knew. Call it before the first `publish`.
    pub fn recall(&mut self, memory: Memory, now: Instant) {
        for (host, lookup) in memory.lookups.into_iter().filter(|(_, l)| !l.addresses.is_empty()) {
            self.resolved(&host, Answer::of(&lookup.addresses.into_iter().collect()), now);
        }
        let earlier =
            memory.services.into_iter().map(|(name, known)| (name, known.listener, known));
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
                    && known.verdict != Verdict::Unknown
                {
                    (watch.verdict, watch.silent) = (known.verdict, known.silent);
                }
            }
        }
    }
}
