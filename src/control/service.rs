//! One service's state, and the policy that says which of its backends serve and whose flows end.

use super::{
    lookup::{Lookup, Lookups},
    probes::{Probe, ProbeId, Probes, Verdict},
    roster::Roster,
};
use crate::{
    config::{self, OnDown, Protocol},
    snapshot::{self, Backend, Selection},
};
use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

/// How long first results wait for one another, so that a new pool makes one table and not many.
const GATHER: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Member {
    pub backend: Backend,
    pub probe: Option<ProbeId>,
    pub draining_since: Option<Instant>,
    failed_connects: u32,
    pub ejected_until: Option<Instant>,
}

#[derive(Clone)]
pub(super) struct Service {
    pub config: Arc<config::Service>,
    pub roster: Arc<Roster>,
    /// In the snapshot's order.
    pub members: Vec<Member>,
    by_address: HashMap<SocketAddr, usize>,
    /// Removed backends, and when their flows end.
    pub leaving: BTreeMap<SocketAddr, Instant>,
    /// Its first lookups and checks have all been in at some time.
    pub started: bool,
    /// How many of its backends have no verdict yet.
    unchecked: usize,
    /// When it next needs to be looked at.
    pub due: Option<Instant>,
    pub published: Option<Arc<snapshot::Service>>,
    pub slots_moved: u64,
}

impl Service {
    pub fn new(config: Arc<config::Service>) -> Self {
        Self {
            config,
            roster: Arc::default(),
            members: Vec::new(),
            by_address: HashMap::new(),
            leaving: BTreeMap::new(),
            started: false,
            unchecked: 0,
            due: None,
            published: None,
            slots_moved: 0,
        }
    }

    pub fn wake(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub fn member_mut(&mut self, address: SocketAddr) -> Option<&mut Member> {
        self.by_address.get(&address).map(|&index| &mut self.members[index])
    }

    /// Takes on a new roster. What is known about a backend follows its address.
    pub fn enrol(&mut self, roster: Roster, probes: &mut Probes, now: Instant) {
        let mut before: HashMap<_, _> =
            self.members.drain(..).map(|member| (member.backend.address, member)).collect();
        for entry in &roster.entries {
            let Some(address) = entry.member() else { continue };
            let old = before.remove(&address);
            let known = old.as_ref().map(|old| probes.verdict(old.probe).clone());
            let host = roster.source_of(entry).and_then(|source| source.backend.target.host());
            let mut member = old.unwrap_or_else(|| Member::new(&entry.backend, address));
            member.probe = Probe::new(&self.config, address, host)
                .map(|probe| probes.watch(probe, known.unwrap_or_default()));
            member.configure(&entry.backend, entry.drained, now);
            self.leaving.remove(&address);
            self.members.push(member);
        }
        for (address, member) in before {
            self.leaving.extend(self.end_of_removed(&member, now).map(|end| (address, end)));
        }
        self.members.sort_by_cached_key(|m| (m.backend.backup, m.backend.name.clone()));
        self.by_address = self.members.iter().map(|m| m.backend.address).zip(0..).collect();
        self.roster = Arc::new(roster);
        self.wake(now);
    }

    fn end_of_removed(&self, member: &Member, now: Instant) -> Option<Instant> {
        if self.leaves_when_down(&member.backend) {
            return Some(now);
        }
        // Nothing checks a removed backend, so a steady UDP stream would never leave a dead one.
        let udp_limit = (self.config.protocol == Protocol::Udp).then_some(self.config.idle_timeout);
        let deadline = self.config.drain_timeout.map(|t| member.draining_since.unwrap_or(now) + t);
        deadline.or(udp_limit.map(|limit| now + limit)).map(|end| end.max(now))
    }

    fn leaves_when_down(&self, backend: &Backend) -> bool {
        let closes = self.config.protocol == Protocol::Udp || self.config.on_down == OnDown::Close;
        closes && backend.down && !backend.serving
    }

    fn awaits_lookups(&self, lookups: &Lookups) -> bool {
        self.roster.hosts().any(|host| lookups.get(host).is_none_or(Lookup::is_pending))
    }

    /// Notes that one of its backends has its first verdict.
    pub fn first_result(&mut self, now: Instant) {
        self.unchecked = self.unchecked.saturating_sub(1);
        self.wake(if self.unchecked > 0 { now + GATHER } else { now });
    }

    /// Counts a connect. Returns whether that ejected the backend.
    pub fn connect(&mut self, address: SocketAddr, succeeded: bool, now: Instant) -> bool {
        let Some(passive) = self.config.passive else { return false };
        let Some(member) = self.member_mut(address).filter(|m| m.ejected_until.is_none()) else {
            return false;
        };
        member.failed_connects = if succeeded { 0 } else { member.failed_connects + 1 };
        if member.failed_connects < passive.failures {
            return false;
        }
        member.failed_connects = 0;
        // Overload makes connects fail too, and ejecting more than half would only deepen it.
        let healthy = self.members.iter().filter(|member| is_healthy(&member.backend));
        let ejected = healthy.clone().filter(|member| member.ejected_until.is_some()).count();
        if (ejected + 1) * 2 > healthy.count() {
            return false;
        }
        self.members[self.by_address[&address]].ejected_until = Some(now + passive.period);
        self.wake(now);
        true
    }

    /// Brings every backend's facts up to date. Returns the service as it stands, less its table,
    /// and what that table must be built from.
    pub fn decide(
        &mut self,
        probes: &Probes,
        lookups: &Lookups,
        now: Instant,
    ) -> (snapshot::Service, Option<Selection>) {
        for member in &mut self.members {
            member.observe(probes.verdict(member.probe), now);
        }
        let was_started = self.started;
        self.unchecked = self.members.iter().filter(|member| member.backend.checking).count();
        self.started |= self.unchecked == 0 && !self.awaits_lookups(lookups);

        let rule = self.rule();
        for Member { backend, .. } in &mut self.members {
            let serving = rule.is_some_and(|(backup, ok)| backend.backup == backup && ok(backend));
            if serving != backend.serving {
                backend.serving = serving;
                backend.serving_since = (serving && was_started).then_some(now);
            }
        }
        let backends: Vec<_> = self.members.iter().map(|member| member.backend.clone()).collect();
        // A newcomer joins the pool with its first verdict, so that its slots move only once.
        let selection = rule.and_then(|(backup, _)| {
            Selection::new(&self.config, &backends, |backend| {
                backend.backup == backup && (!backend.checking || backend.serving || !self.started)
            })
        });
        let service = snapshot::Service {
            config: self.config.clone(),
            backends,
            table: None,
            starting: !self.started,
            evicted: self.evicted(now),
            slots_moved: self.slots_moved,
            last_shift: self.published.as_ref().and_then(|old| old.last_shift.clone()),
        };
        self.due = self.next_deadline(now);
        (service, selection)
    }

    /// The first rule under which anyone serves: whether backups do, and which of them.
    fn rule(&self) -> Option<(bool, Test)> {
        let backends = || self.members.iter().map(|member| &member.backend);
        let primaries_unknown = !self.started && backends().any(|b| !b.backup && b.checking);
        let tests: [(bool, Test); 4] = [
            (true, |backend| is_healthy(backend) && !backend.ejected),
            (true, is_healthy),
            // When a reload replaces every backend, trying the new ones beats refusing.
            (self.started, |backend| backend.checking && !backend.draining),
            (self.started && self.config.fail_open, |backend| !backend.draining),
        ];
        let allowed = tests.into_iter().filter(|&(allowed, _)| allowed);
        allowed
            .flat_map(|(_, test)| [(false, test), (true, test)])
            .filter(|&(backup, _)| !(backup && primaries_unknown))
            .find(|&(backup, test)| backends().any(|b| b.backup == backup && test(b)))
    }

    fn evicted(&mut self, now: Instant) -> Vec<SocketAddr> {
        // No flow outlasts its backend's eviction by more than the idle timeout.
        self.leaving.retain(|_, end| now < *end + self.config.idle_timeout);
        let removed = self.leaving.iter().filter(|(_, end)| **end <= now);
        let present = self.members.iter().filter(|member| {
            self.leaves_when_down(&member.backend)
                || self.drain_deadline(member).is_some_and(|deadline| deadline <= now)
        });
        let mut evicted: Vec<_> = present
            .map(|m| m.backend.address)
            .chain(removed.map(|(&address, _)| address))
            .collect();
        evicted.sort_unstable();
        evicted
    }

    fn drain_deadline(&self, member: &Member) -> Option<Instant> {
        Some(member.draining_since? + self.config.drain_timeout?)
    }

    fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let members = self.members.iter().flat_map(|m| [m.ejected_until, self.drain_deadline(m)]);
        let leaving = self.leaving.values().flat_map(|&end| [end, end + self.config.idle_timeout]);
        members.flatten().chain(leaving).filter(|&at| at > now).min()
    }
}

type Test = fn(&Backend) -> bool;

fn is_healthy(backend: &Backend) -> bool {
    !backend.draining && !backend.down && !backend.checking
}

impl Member {
    fn new(listed: &config::Backend, address: SocketAddr) -> Self {
        let backend = Backend {
            name: listed.name.clone(),
            address,
            weight: listed.weight,
            backup: listed.backup,
            max_connections: listed.max_connections,
            draining: false,
            down: false,
            checking: true,
            ejected: false,
            serving: false,
            serving_since: None,
            failure: None,
            health_changes: 0,
        };
        Self { backend, probe: None, draining_since: None, failed_connects: 0, ejected_until: None }
    }

    fn configure(&mut self, listed: &config::Backend, drained: bool, now: Instant) {
        let backend = &mut self.backend;
        backend.name = listed.name.clone();
        backend.weight = listed.weight;
        backend.backup = listed.backup;
        backend.max_connections = listed.max_connections;
        backend.draining = drained || listed.weight == 0;
        self.draining_since = backend.draining.then(|| self.draining_since.unwrap_or(now));
    }

    fn observe(&mut self, verdict: &Verdict, now: Instant) {
        let backend = &mut self.backend;
        backend.failure = if let Verdict::Down(why) = verdict { Some(why.clone()) } else { None };
        let down = backend.failure.is_some();
        backend.health_changes += u64::from(!backend.checking && down != backend.down);
        backend.down = down;
        backend.checking = *verdict == Verdict::Unknown;
        // Once the check has noticed too, the check alone decides when it is back.
        self.ejected_until = self.ejected_until.filter(|&until| until > now && !down);
        backend.ejected = self.ejected_until.is_some();
    }
}
