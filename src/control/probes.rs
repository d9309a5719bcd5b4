//! The probes that backends need, and their verdicts. A probe is a check of one backend that runs
//! again and again. Its verdict (up or down) changes after `rise` or `fall` results in a row.

use crate::{
    config::{
        self, Check, Config, EndpointSource, ForwardMode, Forwarding, Health, Name, ProxyProtocol,
    },
    snapshot::Snapshot,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{HashMap, HashSet},
    hash::{Hash, Hasher},
    mem,
    net::{IpAddr, SocketAddr},
    sync::{Arc, LazyLock},
    time::Duration,
};

/// One recurring check. Services that need an equal probe share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The backend, on the check's port.
    pub address: SocketAddr,
    pub health: Arc<Health>,
    /// The DNS name that the backend came from. An HTTP check asks for it, unless it has its own
    /// `host`.
    pub host: Option<Name>,
    pub send_proxy: Option<ProxyProtocol>,
    /// For direct return: the mode and the service's address. The probe takes the same path as that
    /// service's traffic.
    pub via: Option<(ForwardMode, SocketAddr)>,
    /// For NAT: the service's source addresses. The route to the backend may depend on them.
    pub sources: Vec<IpAddr>,
    /// It checks a removed backend, and so starts with the verdict "up". This field keeps a listed
    /// backend from sharing that verdict.
    removed: bool,
}

/// A check that runs once a second, where one result is enough to change the verdict.
fn quick(check: Check) -> Arc<Health> {
    let interval = Duration::from_secs(1);
    let (timeout, jitter) = (interval, interval / 10);
    let (port, send_proxy) = (None, None);
    Arc::new(Health { check, port, interval, timeout, jitter, rise: 1, fall: 1, send_proxy })
}

static NEIGHBOUR: LazyLock<Arc<Health>> = LazyLock::new(|| quick(Check::Neighbour));
static CONNECT: LazyLock<Arc<Health>> = LazyLock::new(|| quick(Check::CONNECT));

impl Probe {
    /// The service's check of `address`, or the neighbour probe if it has none.
    pub(super) fn new(
        service: &config::ServiceConfig,
        mut address: SocketAddr,
        source: Option<&EndpointSource>,
    ) -> Self {
        let Some(health) = service.pool.health.clone() else {
            address.set_port(0);
            return Self::plain(address, &NEIGHBOUR);
        };
        // The traffic port expects a PROXY header before any bytes; another port usually does not.
        let same_port = health.port.is_none_or(|port| port == address.port());
        let expects_header = same_port && health.check != Check::CONNECT;
        let is_http = matches!(health.check, Check::Http(_));
        let send_proxy = service.forwarding.proxy_options().and_then(|proxy| proxy.send_proxy);
        let over_tcp = !matches!(health.check, Check::Udp { .. });
        address.set_port(health.port.unwrap_or(address.port()));
        Self {
            host: source.filter(|_| is_http).map(|source| source.host_name().clone()),
            send_proxy: send_proxy
                .filter(|_| over_tcp && health.send_proxy.unwrap_or(expects_header)),
            via: via(service),
            sources: sources(service),
            ..Self::plain(address, &health)
        }
    }

    fn plain(address: SocketAddr, health: &Arc<Health>) -> Self {
        let health = health.clone();
        Self {
            address,
            health,
            host: None,
            send_proxy: None,
            via: None,
            sources: Vec::new(),
            removed: false,
        }
    }

    /// The probe to use after the backend is removed. Second chance needs to know only whether the
    /// host answers, but needs to know quickly.
    pub(super) fn after_removal(&self, service: &config::ServiceConfig) -> Self {
        let probe = match self.is_neighbour() {
            true => return self.clone(),
            false if service.has_second_chance() => Self::plain(self.address, &CONNECT),
            false => self.clone(),
        };
        Self { via: via(service), removed: true, ..probe }
    }

    pub fn is_neighbour(&self) -> bool {
        self.health.check == Check::Neighbour
    }
}

/// The addresses that a NAT service's probes may come from. An announced service address is left
/// out, because the packet path lets only the service's own traffic through to it.
fn sources(service: &config::ServiceConfig) -> Vec<IpAddr> {
    let Forwarding::Nat(nat) = &service.forwarding else { return Vec::new() };
    let is_announced = |source| nat.announce_address && service.listener.ip() == source;
    let sources = service.forwarding.source_addresses().iter().copied();
    sources.filter(|&source| !is_announced(source)).collect()
}

fn via(service: &config::ServiceConfig) -> Option<(ForwardMode, SocketAddr)> {
    service.mode().is_direct_return().then_some((service.mode(), service.listener.address))
}

/// The probes of the backends that `next` adds to a service from which it also removes some. If
/// they pass before the reload, the service's table changes once instead of twice. Probes that need
/// the packet path are left out.
pub fn replacements(current: &Snapshot, next: &Config) -> HashSet<Probe> {
    let running: HashMap<_, _> = current.services.iter().map(|s| (&s.config.name, s)).collect();
    let listed = |service: &config::ServiceConfig| -> HashSet<_> {
        service.pool.backends.iter().filter_map(|backend| backend.target.address()).collect()
    };
    let mut probes = HashSet::new();
    for new in next.services.iter().filter(|service| !service.mode().is_direct_return()) {
        let Some(old) = running.get(&new.name).filter(|old| old.config != *new) else { continue };
        let (before, after) = (listed(&old.config), listed(new));
        if new.pool.health.is_some() && !before.is_subset(&after) {
            probes.extend(after.difference(&before).map(|&at| Probe::new(new, at, None)));
        }
    }
    probes
}

/// Only the addresses are hashed. That is enough to spread probes out, and a check may hold
/// kilobytes of certificates.
impl Hash for Probe {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.address, self.via).hash(state);
    }
}

/// An id is never reused, so a late result cannot be counted for another probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProbeId(u64);

/// What one run of a probe found.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeResult {
    Passed,
    /// There is no sign that the backend is down, but also no proof that it is alive.
    Presumed,
    /// Its host answered, but the answer was wrong.
    Failed(String),
    /// Its host did not answer at all.
    Silent(String),
    /// This host lacked a resource, such as a free port. That says nothing about the backend.
    NotRun(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum CheckVerdict {
    #[default]
    Unknown,
    Up,
    Down(Name),
}

#[derive(Clone)]
pub(super) struct ProbeState {
    pub probe: Arc<Probe>,
    pub verdict: CheckVerdict,
    /// The latest result was [`ProbeResult::Silent`].
    pub silent: bool,
    /// The latest result was [`ProbeResult::Presumed`], or there has been no result yet.
    presumed: bool,
    /// Results in a row that disagree with the verdict.
    streak: u32,
    /// The services that rely on it, by index.
    pub users: Vec<usize>,
}

/// What a result has changed.
pub(super) enum VerdictChange {
    /// The verdict has changed. This is the old one.
    Verdict(CheckVerdict),
    /// The backend is still down, for another reason.
    Reason,
}

impl ProbeState {
    /// Counts a result.
    pub fn record(&mut self, outcome: ProbeResult) -> Option<VerdictChange> {
        if matches!(outcome, ProbeResult::NotRun(_)) && self.verdict != CheckVerdict::Unknown {
            return None;
        }
        self.silent = matches!(outcome, ProbeResult::Silent(_));
        self.presumed = outcome == ProbeResult::Presumed;
        let next = match outcome {
            ProbeResult::Passed | ProbeResult::Presumed => CheckVerdict::Up,
            ProbeResult::Failed(why) | ProbeResult::Silent(why) | ProbeResult::NotRun(why) => {
                CheckVerdict::Down(why.into())
            }
        };
        let needed = match (&self.verdict, &next) {
            (CheckVerdict::Unknown, _) => 1,
            (CheckVerdict::Up, CheckVerdict::Down(_)) => self.probe.health.fall,
            (CheckVerdict::Down(_), CheckVerdict::Up) => self.probe.health.rise,
            _ => {
                self.streak = 0;
                return (mem::replace(&mut self.verdict, next) != self.verdict)
                    .then_some(VerdictChange::Reason);
            }
        };
        self.streak += 1;
        (self.streak >= needed).then(|| {
            self.streak = 0;
            VerdictChange::Verdict(mem::replace(&mut self.verdict, next))
        })
    }
}

#[derive(Clone, Default)]
pub(super) struct Probes {
    ids: HashMap<Arc<Probe>, ProbeId>,
    watches: HashMap<ProbeId, ProbeState>,
    issued: u64,
    /// A probe that other services were waiting for has inherited a verdict, so those services must
    /// be updated.
    pub verdict_was_inherited: bool,
}

impl Probes {
    /// Adds a probe, or finds an equal one. If it has no verdict yet, it inherits `known`. So
    /// editing a check neither stops a healthy backend nor brings back a dead one.
    pub fn watch(&mut self, probe: Probe, known: CheckVerdict) -> ProbeId {
        // A backend with no check is up from the first moment.
        let known = if probe.is_neighbour() { CheckVerdict::Up } else { known };
        let probe = Arc::new(probe);
        let id = *self.ids.entry(probe.clone()).or_insert_with(|| {
            self.issued += 1;
            ProbeId(self.issued)
        });
        let fresh = || ProbeState {
            probe,
            verdict: CheckVerdict::Unknown,
            silent: false,
            presumed: true,
            streak: 0,
            users: Vec::new(),
        };
        let watch = self.watches.entry(id).or_insert_with(fresh);
        if watch.verdict == CheckVerdict::Unknown && known != CheckVerdict::Unknown {
            watch.verdict = known;
            self.verdict_was_inherited |= !watch.users.is_empty();
        }
        id
    }

    /// Records which services use each probe, and drops the probes that no service uses.
    pub fn set_users(&mut self, uses: impl Iterator<Item = (usize, ProbeId)>) {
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
        self.ids.get(probe).copied().filter(|&id| *self.verdict(Some(id)) == CheckVerdict::Unknown)
    }

    pub fn get_mut(&mut self, id: ProbeId) -> Option<&mut ProbeState> {
        self.watches.get_mut(&id)
    }

    /// A backend with no probe is up.
    pub fn verdict(&self, id: Option<ProbeId>) -> &CheckVerdict {
        self.get(id).map_or(&CheckVerdict::Up, |watch| &watch.verdict)
    }

    /// Whether the backend is down, and its host does not answer at all.
    pub fn is_silent(&self, id: Option<ProbeId>) -> bool {
        self.get(id)
            .is_some_and(|watch| watch.silent && matches!(watch.verdict, CheckVerdict::Down(_)))
    }

    /// Whether the backend is up, and the latest result was more than a presumption.
    pub fn confirms(&self, id: Option<ProbeId>) -> bool {
        self.get(id).is_some_and(|watch| watch.verdict == CheckVerdict::Up && !watch.presumed)
    }

    fn get(&self, id: Option<ProbeId>) -> Option<&ProbeState> {
        self.watches.get(&id?)
    }

    pub fn probe(&self, id: ProbeId) -> Option<&Arc<Probe>> {
        self.watches.get(&id).map(|watch| &watch.probe)
    }

    pub fn any_unknown(&self) -> bool {
        self.watches.values().any(|watch| watch.verdict == CheckVerdict::Unknown)
    }
}
