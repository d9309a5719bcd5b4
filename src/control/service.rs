//! One service's state, and the rules for which backends take new flows and which flows must end.

use super::{
    backend_list::BackendList,
    failures::Failures,
    loops::Loops,
    member::PoolMember,
    probes::{Probe, ProbeId, Probes},
    removed::RemovedState,
    sources::{SourceState, Sources},
};
use crate::{
    config::{Protocol, ServiceConfig},
    snapshot::{BackendSnapshot, ServiceSnapshot, TableRequest},
};
use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

/// After a backend's first result, the service waits this long for those of its other backends. So
/// a new pool builds one table instead of many.
const FIRST_RESULTS_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct ServiceState {
    pub config: Arc<ServiceConfig>,
    pub list: Arc<BackendList>,
    /// In the snapshot's order.
    pub members: Vec<PoolMember>,
    by_address: HashMap<SocketAddr, usize>,
    pub removed: BTreeMap<SocketAddr, RemovedState>,
    pub loops: Loops,
    /// At some time, all its sources had reported and all its backends had a verdict.
    pub started: bool,
    /// How many of its backends have no verdict yet.
    undecided: usize,
    /// When [`Self::decide`] must next be called.
    pub due: Option<Instant>,
    pub published: Option<Arc<ServiceSnapshot>>,
    pub slots_moved: u64,
}

impl ServiceState {
    pub fn new(config: Arc<ServiceConfig>) -> Self {
        Self {
            config,
            list: Arc::default(),
            members: Vec::new(),
            by_address: HashMap::new(),
            removed: BTreeMap::new(),
            loops: Loops::new(),
            started: false,
            undecided: 0,
            due: None,
            published: None,
            slots_moved: 0,
        }
    }

    pub fn wake(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub fn member_mut(&mut self, address: SocketAddr) -> Option<&mut PoolMember> {
        self.by_address.get(&address).map(|&index| &mut self.members[index])
    }

    /// Applies a new backend list. A backend keeps its state if its address stays the same.
    pub fn set_backends(&mut self, list: BackendList, probes: &mut Probes, now: Instant) {
        let mut before: HashMap<_, _> =
            self.members.drain(..).map(|member| (member.backend.address, member)).collect();
        for entry in &list.entries {
            let Some(address) = entry.member() else { continue };
            let old = before.remove(&address);
            let known = old.as_ref().map(|old| probes.verdict(old.probe).clone());
            let source = list.source_of(entry).and_then(|source| source.backend.target.source());
            let mut member = old.unwrap_or_else(|| PoolMember::new(&entry.backend, address));
            let probe = Probe::new(&self.config, address, source);
            member.probe = Some(probes.watch(probe, known.unwrap_or_default()));
            member.configure(entry, now);
            self.removed.remove(&address);
            self.members.push(member);
        }
        for (address, member) in before {
            let check = member.probe.and_then(|id| probes.probe(id)).expect("it was a member");
            let removed =
                RemovedState::new(Probe::clone(check), self.end_of_removed(&member, now), now);
            self.removed.insert(address, removed);
        }
        for removed in self.removed.values_mut() {
            removed.watch(&self.config, probes, now);
        }
        self.members.sort_by_cached_key(|m| (m.backend.backup, m.backend.name.clone()));
        self.by_address = self.members.iter().map(|m| m.backend.address).zip(0..).collect();
        self.list = Arc::new(list);
        self.wake(now);
    }

    fn end_of_removed(&self, member: &PoolMember, now: Instant) -> Option<Instant> {
        if self.loses_flows(&member.backend) || self.loops.contains_key(&member.backend.address) {
            return Some(now);
        }
        let deadline =
            self.config.pool.drain_timeout.map(|t| member.draining_since.unwrap_or(now) + t);
        deadline.map(|end| end.max(now))
    }

    /// Whether a backend has failed in a way that ends its flows.
    fn loses_flows(&self, backend: &BackendSnapshot) -> bool {
        let down = backend.down && self.config.evicts_when_down();
        let ejected = backend.ejected && self.config.listener.protocol == Protocol::Udp;
        (down || ejected) && !backend.serving
    }

    /// Starts to track a removed backend that only an earlier process knew.
    pub fn adopt_removed(&mut self, address: SocketAddr, end: Option<Instant>, now: Instant) {
        if !self.by_address.contains_key(&address) && !self.removed.contains_key(&address) {
            let check = Probe::new(&self.config, address, self.list.sources().next());
            self.removed.insert(address, RemovedState::new(check, end, now));
            self.wake(now);
        }
    }

    /// Takes the removed backends that are still in use, each with its count of replies. Returns
    /// whether the service's set of probes has changed.
    pub fn follow_removed(
        &mut self,
        in_use: &HashMap<SocketAddr, u64>,
        probes: &mut Probes,
        now: Instant,
    ) -> bool {
        in_use.keys().for_each(|&address| self.adopt_removed(address, None, now));
        let (mut reprobe, mut changed) = (false, false);
        for (address, removed) in &mut self.removed {
            let before = (removed.in_use, removed.end);
            removed.report(in_use.get(address).copied(), &self.config, probes, now);
            reprobe |= removed.watch(&self.config, probes, now);
            changed |= before != (removed.in_use, removed.end);
        }
        if reprobe || changed {
            self.wake(now);
        }
        reprobe
    }

    /// The probes of its backends, listed and removed.
    pub fn probes(&self) -> impl Iterator<Item = ProbeId> {
        let listed = self.members.iter().map(|member| member.probe);
        listed.chain(self.removed.values().map(|removed| removed.probe)).flatten()
    }

    fn awaits_sources(&self, sources: &Sources) -> bool {
        self.list.sources().any(|source| sources.get(source).is_none_or(SourceState::is_pending))
    }

    /// Notes that one of its backends has its first verdict.
    pub fn first_result(&mut self, now: Instant) {
        self.undecided = self.undecided.saturating_sub(1);
        self.wake(if self.undecided > 0 { now + FIRST_RESULTS_DELAY } else { now });
    }

    /// Counts a connect or an ICMP error. Returns whether that ejected the backend.
    pub fn connect(&mut self, address: SocketAddr, succeeded: bool, now: Instant) -> bool {
        let Some(ejection) = self.config.pool.ejection else { return false };
        let protocol = self.config.listener.protocol;
        // An ejected backend serves only if all are ejected. If it then replies, the errors probably
        // came from this host's own network, and must not cost the backends their flows later.
        let is_last_resort =
            |member: &mut PoolMember| member.backend.ejected && member.backend.serving;
        if succeeded
            && protocol == Protocol::Udp
            && self.member_mut(address).is_some_and(is_last_resort)
        {
            self.members.iter_mut().for_each(|member| member.ejected_until = None);
            self.wake(now);
        }
        let count = |failures: &mut Failures, is_out: bool| {
            if succeeded {
                *failures = Failures::default();
            }
            (!succeeded && !is_out).then(|| failures.count(ejection, protocol, now)).flatten()
        };
        if let Some(removed) = self.removed.get_mut(&address) {
            let is_out = protocol == Protocol::Tcp || removed.is_evicted(now);
            let Some(_) = count(&mut removed.failures, is_out) else { return false };
            removed.evict(now);
        } else {
            let Some(member) = self.member_mut(address) else { return false };
            let period = count(&mut member.failures, member.ejected_until.is_some());
            let Some(period) = period.filter(|_| self.may_eject_another()) else { return false };
            self.members[self.by_address[&address]].ejected_until = Some(now + period);
        }
        self.wake(now);
        true
    }

    /// At most half of the healthy TCP backends are ejected. Overload also makes connects fail, and
    /// ejecting more would make it worse. Overload causes no ICMP errors, so UDP has no limit.
    fn may_eject_another(&self) -> bool {
        let healthy = self.members.iter().filter(|member| is_healthy(&member.backend));
        let ejected = healthy.clone().filter(|member| member.ejected_until.is_some()).count();
        self.config.listener.protocol == Protocol::Udp || (ejected + 1) * 2 <= healthy.count()
    }

    /// Updates every backend's state. Returns the service's snapshot without its table, and the
    /// request for that table.
    pub fn decide(
        &mut self,
        probes: &Probes,
        sources: &Sources,
        now: Instant,
    ) -> (ServiceSnapshot, Option<TableRequest>) {
        for member in &mut self.members {
            member.observe(probes.verdict(member.probe), now);
        }
        self.removed.retain(|_, removed| {
            removed.observe(&self.config, probes, now);
            removed.in_use || removed.forgotten_at(&self.config).is_some_and(|at| now < at)
        });
        let was_started = self.started;
        self.undecided = self.members.iter().filter(|member| member.backend.checking).count();
        self.started |= self.undecided == 0 && !self.awaits_sources(sources);

        let rule = self.serving_rule();
        for PoolMember { backend, .. } in &mut self.members {
            let serving = rule.is_some_and(|(backup, ok)| backend.backup == backup && ok(backend));
            if serving != backend.serving {
                backend.serving = serving;
                backend.serving_since = (serving && was_started).then_some(now);
            }
        }
        let backends: Vec<_> = self.members.iter().map(|member| member.backend.clone()).collect();
        // A new backend enters the table only with its first verdict, so that its slots move only
        // once.
        let request = rule.and_then(|(backup, _)| {
            TableRequest::new(&self.config.pool, &backends, |backend| {
                backend.backup == backup && (!backend.checking || backend.serving || !self.started)
            })
        });
        let service = ServiceSnapshot {
            config: self.config.clone(),
            backends,
            table: None,
            starting: !self.started,
            evicted: self.evicted(now),
            silent: self.silent(probes),
            slots_moved: self.slots_moved,
            last_moves: self.published.as_ref().and_then(|old| old.last_moves.clone()),
        };
        self.due = self.next_deadline(now);
        (service, request)
    }

    /// Decides which backends serve. It tries the filters from strict to loose, each on the
    /// primaries and then on the backups, and stops at the first that leaves any backend. Returns
    /// whether that was among the backups, and the filter.
    fn serving_rule(&self) -> Option<(bool, BackendFilter)> {
        let backends = || self.members.iter().map(|member| &member.backend);
        let primaries_unknown = !self.started && backends().any(|b| !b.backup && b.checking);
        let tests: [(bool, BackendFilter); 4] = [
            (true, |backend| is_healthy(backend) && !backend.ejected),
            (true, is_healthy),
            // When a reload replaces every backend, trying the unchecked ones is better than
            // refusing flows.
            (self.started, |backend| backend.checking && !backend.draining),
            (self.started && self.config.pool.fail_open, |backend| !backend.draining),
        ];
        let allowed = tests.into_iter().filter(|&(allowed, _)| allowed);
        allowed
            .flat_map(|(_, test)| [(false, test), (true, test)])
            .filter(|&(backup, _)| !(backup && primaries_unknown))
            .find(|&(backup, test)| backends().any(|b| b.backup == backup && test(b)))
    }

    fn evicted(&self, now: Instant) -> Vec<SocketAddr> {
        self.addresses_where(
            |member| {
                self.loses_flows(&member.backend)
                    || self.drain_deadline(member).is_some_and(|deadline| deadline <= now)
            },
            |removed| removed.is_evicted(now),
        )
    }

    fn silent(&self, probes: &Probes) -> Vec<SocketAddr> {
        self.addresses_where(|one| probes.is_silent(one.probe), |one| probes.is_silent(one.probe))
    }

    /// The addresses of the listed and the removed backends that pass their test, sorted.
    fn addresses_where(
        &self,
        listed: impl Fn(&PoolMember) -> bool,
        removed: impl Fn(&RemovedState) -> bool,
    ) -> Vec<SocketAddr> {
        let listed = self.members.iter().filter(|one| listed(one)).map(|one| one.backend.address);
        let removed = self.removed.iter().filter(|(_, one)| removed(one)).map(|(&at, _)| at);
        let mut addresses: Vec<_> = listed.chain(removed).collect();
        addresses.sort_unstable();
        addresses
    }

    fn drain_deadline(&self, member: &PoolMember) -> Option<Instant> {
        Some(member.draining_since? + self.config.pool.drain_timeout?)
    }

    fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let members = self.members.iter().flat_map(|m| [m.ejected_until, self.drain_deadline(m)]);
        let removed = self.removed.values().flat_map(|r| [r.end, r.forgotten_at(&self.config)]);
        members.chain(removed).flatten().filter(|&at| at > now).min()
    }
}

type BackendFilter = fn(&BackendSnapshot) -> bool;

fn is_healthy(backend: &BackendSnapshot) -> bool {
    !backend.draining && !backend.down && !backend.checking
}
