//! The probes that backends need, and the verdict that each one's results add up to.

use crate::{
    config::{self, Check, Config, Forward, Health, Name, ProxyProtocol},
    snapshot::Snapshot,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{HashMap, HashSet},
    hash::{Hash, Hasher},
    net::SocketAddr,
    sync::Arc,
};

/// One recurring check. Services that need an equal probe share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The backend, on the check's port.
    pub address: SocketAddr,
    pub health: Arc<Health>,
    /// The DNS name that led here, which an HTTP check asks for unless it has its own `host`.
    pub host: Option<Name>,
    pub send_proxy: Option<ProxyProtocol>,
    /// For direct return, the mode and the service's address: each has its own path to test.
    pub via: Option<(Forward, SocketAddr)>,
}

impl Probe {
    pub(super) fn new(
        service: &config::Service,
        mut address: SocketAddr,
        host: Option<&Name>,
    ) -> Option<Self> {
        let health = service.health.clone()?;
        // The traffic port expects a PROXY header; another port usually does not.
        let same_port = health.port.is_none_or(|port| port == address.port());
        let over_tcp = !matches!(health.check, Check::Udp { .. });
        address.set_port(health.port.unwrap_or(address.port()));
        Some(Self {
            address,
            host: host.filter(|_| matches!(health.check, Check::Http(_))).cloned(),
            send_proxy: service
                .proxy
                .send_proxy
                .filter(|_| over_tcp && health.send_proxy.unwrap_or(same_port)),
            via: service.forward.is_direct_return().then_some((service.forward, service.listen)),
            health,
        })
    }
}

/// The probes of the backends that replace others in going from `current` to `next`, less those
/// that need the packet path. If they pass beforehand, each table changes once and not twice.
pub fn replacements(current: &Snapshot, next: &Config) -> HashSet<Probe> {
    let running: HashMap<_, _> = current.services.iter().map(|s| (&s.config.name, s)).collect();
    let listed = |service: &config::Service| -> HashSet<_> {
        service.backends.iter().filter_map(|backend| backend.target.address()).collect()
    };
    let mut probes = HashSet::new();
    for new in next.services.iter().filter(|service| !service.forward.is_direct_return()) {
        let Some(old) = running.get(&new.name).filter(|old| old.config != *new) else { continue };
        let (before, after) = (listed(&old.config), listed(new));
        if !before.is_subset(&after) {
            probes.extend(after.difference(&before).filter_map(|&at| Probe::new(new, at, None)));
        }
    }
    probes
}

/// The addresses tell probes apart well enough, and a check may hold kilobytes of certificates.
impl Hash for Probe {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.address, self.via).hash(state);
    }
}

/// Never reused, so a late result cannot be taken for another probe's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProbeId(u64);

/// What one run of a probe found.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed(String),
    /// This host ran short of something, which says nothing about the backend.
    NotRun(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    #[default]
    Unknown,
    Up,
    Down(Name),
}

#[derive(Clone)]
pub(super) struct Watch {
    pub probe: Arc<Probe>,
    pub verdict: Verdict,
    /// Results in a row that disagree with the verdict.
    streak: u32,
    /// The services that rely on it, by index.
    pub users: Vec<usize>,
}

impl Watch {
    /// Counts a result. Returns the old verdict if there is a new one.
    pub fn record(&mut self, outcome: Outcome) -> Option<Verdict> {
        let health = &self.probe.health;
        let (next, needed) = match (&self.verdict, outcome) {
            (Verdict::Unknown, Outcome::Passed) => (Verdict::Up, 1),
            (Verdict::Unknown, Outcome::Failed(why) | Outcome::NotRun(why)) => {
                (Verdict::Down(why.into()), 1)
            }
            (Verdict::Up, Outcome::Failed(why)) => (Verdict::Down(why.into()), health.fall),
            (Verdict::Down(_), Outcome::Passed) => (Verdict::Up, health.rise),
            (_, Outcome::NotRun(_)) => return None,
            (Verdict::Up, Outcome::Passed) | (Verdict::Down(_), Outcome::Failed(_)) => {
                self.streak = 0;
                return None;
            }
        };
        self.streak += 1;
        (self.streak >= needed).then(|| {
            self.streak = 0;
            std::mem::replace(&mut self.verdict, next)
        })
    }
}

#[derive(Clone, Default)]
pub(super) struct Probes {
    ids: HashMap<Arc<Probe>, ProbeId>,
    watches: HashMap<ProbeId, Watch>,
    issued: u64,
    /// A probe that other services were waiting on has taken over a verdict.
    pub overtaken: bool,
}

impl Probes {
    /// Starts or joins a probe. One that has no verdict yet takes over `known`, so that editing a
    /// check neither interrupts a healthy backend nor revives a dead one.
    pub fn watch(&mut self, probe: Probe, known: Verdict) -> ProbeId {
        let probe = Arc::new(probe);
        let id = *self.ids.entry(probe.clone()).or_insert_with(|| {
            self.issued += 1;
            ProbeId(self.issued)
        });
        let fresh = || Watch { probe, verdict: Verdict::Unknown, streak: 0, users: Vec::new() };
        let watch = self.watches.entry(id).or_insert_with(fresh);
        if watch.verdict == Verdict::Unknown && known != Verdict::Unknown {
            watch.verdict = known;
            self.overtaken |= !watch.users.is_empty();
        }
        id
    }

    /// Records which service uses which probe, and forgets the probes that none does.
    pub fn assign(&mut self, uses: impl Iterator<Item = (usize, ProbeId)>) {
        self.watches.values_mut().for_each(|watch| watch.users.clear());
        for (service, id) in uses {
            self.get_mut(id).into_iter().for_each(|watch| watch.users.push(service));
        }
        self.watches.retain(|_, watch| {
            if watch.users.is_empty() {
                self.ids.remove(&watch.probe);
            }
            !watch.users.is_empty()
        });
    }

    /// The id of `probe`, if it is watched and has no verdict yet.
    pub fn awaiting(&self, probe: &Probe) -> Option<ProbeId> {
        self.ids.get(probe).copied().filter(|&id| *self.verdict(Some(id)) == Verdict::Unknown)
    }

    pub fn get_mut(&mut self, id: ProbeId) -> Option<&mut Watch> {
        self.watches.get_mut(&id)
    }

    /// A backend with no probe is up.
    pub fn verdict(&self, id: Option<ProbeId>) -> &Verdict {
        id.and_then(|id| self.watches.get(&id)).map_or(&Verdict::Up, |watch| &watch.verdict)
    }

    pub fn probe(&self, id: ProbeId) -> Option<&Arc<Probe>> {
        self.watches.get(&id).map(|watch| &watch.probe)
    }

    pub fn any_unknown(&self) -> bool {
        self.watches.values().any(|watch| watch.verdict == Verdict::Unknown)
    }
}
