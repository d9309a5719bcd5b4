//! The control plane: a state machine that is handed events and the time, and does no I/O.

mod backend_list;
mod failures;
mod loops;
mod overrides;
mod plan;
mod probes;
mod removed;
mod saved;
mod service;
mod sources;
mod succession;
#[cfg(test)]
mod tests;

pub use backend_list::BackendList;
pub use overrides::{Action, BackendCommand, Override, Overrides};
pub use plan::{Plan, PlannedMove, ServiceChange, ServicePlan, ShareChange};
pub use probes::{Probe, ProbeId, ProbeResult, replacements};
pub use saved::SavedControl;
pub use sources::{Endpoint, EndpointState, SourceUpdate};

use crate::{
    config::{BackendTarget, Config, EndpointSource, Name, Protocol},
    plane::{ConnectResult, RemovedBackend},
    snapshot::{self, SlotMoves, Snapshot, TableCache},
};
use backend_list::ListedBackend;
use ipnet::IpNet;
use probes::{CheckStatus, Probes, StatusChange};
use rayon::prelude::*;
use service::ServiceState;
use sources::{SourceState, Sources};
use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

/// How long a new reason for a failure waits, so that reasons which keep changing cost little.
const NEW_REASON: Duration = Duration::from_secs(1);

/// Owns everything that decides where flows go.
///
/// The caller runs the [`probes`](Self::probes), follows the [`sources`](Self::sources), and reports
/// what it finds. After each batch of events, and at [`next_deadline`](Self::next_deadline), it
/// calls [`publish`](Self::publish). Changes that can be refused return a new `Control` and leave
/// this one alone, so the caller keeps whichever one the data planes accepted.
#[derive(Clone, Default)]
pub struct Control {
    config: Arc<Config>,
    overrides: Arc<Overrides>,
    services: Vec<ServiceState>,
    by_name: HashMap<Name, usize>,
    probes: Probes,
    sources: Sources,
    /// The addresses of this host, on which a wildcard listener takes traffic.
    own_addresses: Vec<IpNet>,
    tables: TableCache,
    snapshot: Arc<Snapshot>,
    /// Whether rosters changed since the probes were assigned to their services.
    reassign: bool,
    work_version: u64,
    notices: Vec<Notice>,
}

/// Something that an operator would want to hear of.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub text: String,
}

impl Control {
    pub fn new(config: Config, overrides: Overrides, now: Instant) -> Result<Self, String> {
        Self { overrides: Arc::new(overrides), ..Self::default() }.reloaded(config, Vec::new(), now)
    }

    /// This state under another config. Services are matched by listener, and else by name.
    ///
    /// `updates` are for the sources that are new in `config`. Without them, a service would have
    /// no backends until its new source reports.
    pub fn reloaded(
        &self,
        config: Config,
        updates: Vec<SourceUpdate>,
        now: Instant,
    ) -> Result<Self, String> {
        let mut next = self.clone();
        for SourceUpdate { source, endpoints } in updates {
            next.sources.entry(source).or_insert_with(|| SourceState::default().updated(endpoints));
        }
        let before = next
            .services
            .drain(..)
            .map(|service| (service.config.name.clone(), Some(service.config.listener), service));
        let kept = succession::inherit(before, &config.services).into_iter().zip(&config.services);
        next.services = kept
            .map(|(kept, config)| kept.unwrap_or_else(|| ServiceState::new(config.clone())))
            .collect();
        next.by_name = config.services.iter().map(|s| s.name.clone()).zip(0..).collect();
        let mut in_service = Vec::new();
        for (index, config) in config.services.iter().enumerate() {
            let service = &mut next.services[index];
            if service.published.is_some() && service.config == *config {
                continue;
            }
            in_service.extend((!service.members.is_empty()).then_some(index));
            service.config = config.clone();
            next.enrol(index, now)?;
        }
        next.config = Arc::new(config);
        next.assign(now);
        next.check_loops()?;
        for ServiceState { config, members, list, .. } in
            in_service.iter().map(|&i| &next.services[i])
        {
            if let Some(why) = list.warnings.first().filter(|_| members.is_empty()) {
                return Err(format!("service {:?} would have no backends: {why}", config.name));
            }
        }
        Ok(next)
    }

    /// Takes the addresses that this host has now. A backend that has become one of this
    /// balancer's own listeners is left out, if flows would loop.
    pub fn set_own_addresses(&mut self, addresses: Vec<IpNet>, now: Instant) {
        self.reassign |= mem::replace(&mut self.own_addresses, addresses) != self.own_addresses;
        if self.reassign {
            self.assign(now);
        }
    }

    /// Fails if a backend that the file lists by address would make flows loop.
    pub fn check_loops(&self) -> Result<(), String> {
        let mut listed =
            self.loops().filter(|(entry, _)| !entry.by_command && !entry.is_discovered());
        listed.next().map_or(Ok(()), |(_, why)| Err(why))
    }

    /// Why each backend that would make flows loop is left out.
    pub fn loop_warnings(&self) -> impl Iterator<Item = String> {
        self.loops().map(|(_, why)| why)
    }

    fn loops(&self) -> impl Iterator<Item = (&ListedBackend, String)> {
        self.services.iter().filter(|service| !service.loops.is_empty()).flat_map(|service| {
            service.list.entries.iter().filter_map(|entry| {
                let why = service.loops.get(&entry.backend.target.address()?)?;
                Some((entry, format!("service {:?}: {why}", service.config.name)))
            })
        })
    }

    /// This state after an operator's command, and the name of the backend concerned.
    pub fn commanded(
        &self,
        command: &BackendCommand,
        now: Instant,
    ) -> Result<(Self, Name), String> {
        let mut next = self.clone();
        let overrides = Arc::make_mut(&mut next.overrides);
        let index = self.by_name.get(command.service.as_str()).copied();
        // An override can outlive its backend and its service, and must still be removable.
        let name = if command.action == Action::Reset
            && overrides.reset(&command.service, &command.backend)
        {
            command.backend.as_str().into()
        } else {
            let index =
                index.ok_or_else(|| format!("no service is named {:?}", command.service))?;
            let service = &self.services[index];
            overrides.apply(command, &service.config, &service.list)?
        };
        index.map_or(Ok(()), |index| next.enrol(index, now))?;
        next.assign(now);
        let known: HashSet<_> = self.loop_warnings().collect();
        let new_loop = next.loop_warnings().find(|why| !known.contains(why));
        new_loop.map_or(Ok((next, name)), Err)
    }

    /// Takes one result of a probe.
    pub fn probed(&mut self, id: ProbeId, outcome: ProbeResult, now: Instant) {
        let Some(watch) = self.probes.get_mut(id) else { return };
        let was_silent = watch.silent;
        let Some(news) = watch.record(outcome) else { return };
        let (address, verdict) =
            (BackendTarget::Address(watch.probe.address).name(), watch.verdict.clone());
        let users = watch.users.clone();
        let StatusChange::Status(old) = news else {
            let due = if watch.silent == was_silent { now + NEW_REASON } else { now };
            return users.iter().for_each(|&index| self.services[index].wake(due));
        };
        for &index in &users {
            match old {
                CheckStatus::Unknown => self.services[index].first_result(now),
                _ => self.services[index].wake(now),
            }
        }
        let whose = || match users[..] {
            [only] => format!("service {:?}", self.services[only].config.name),
            _ => format!("{} services", users.len()),
        };
        match (old, verdict) {
            (_, CheckStatus::Down(why)) => {
                self.warn(format!("{}: {address} is down: {why}", whose()))
            }
            (CheckStatus::Down(_), _) => self.tell(format!("{}: {address} is up", whose())),
            _ => {}
        }
    }

    /// Takes a pass from before the probe was watched as its first result.
    pub fn passed_already(&mut self, probe: &Probe, now: Instant) {
        if let Some(id) = self.probes.awaiting(probe) {
            self.probed(id, ProbeResult::Passed, now);
        }
    }

    /// Takes the endpoints that a source has now. A source that no pool uses is ignored.
    pub fn discovered(&mut self, SourceUpdate { source, endpoints }: SourceUpdate, now: Instant) {
        let Some(state) = self.sources.get_mut(&source) else { return };
        let next = state.updated(endpoints);
        if mem::replace(state, next) == *state {
            return;
        }
        if state.failure.is_none() {
            let endpoints: Vec<_> = state.endpoints().iter().map(Endpoint::to_string).collect();
            self.tell(format!("{source} resolves to [{}]", endpoints.join(", ")));
        }
        for index in 0..self.services.len() {
            if self.services[index].list.sources().any(|used| *used == source) {
                self.enrol(index, now).expect("endpoints that do not fit are left out");
            }
        }
    }

    /// Takes the outcome of a connect, or for UDP an ICMP error or a reply.
    pub fn connected(&mut self, connect: &ConnectResult, now: Instant) {
        let ConnectResult { service, backend, succeeded } = connect;
        if let Some(&index) = self.by_name.get(service)
            && self.services[index].connect(*backend, *succeeded, now)
        {
            let cause = match self.services[index].config.listener.protocol {
                Protocol::Tcp => "failed connects",
                Protocol::Udp => "ICMP errors",
            };
            self.warn(format!("service {service:?}: {backend} is ejected after {cause}"));
        }
    }

    /// Takes every removed backend that a data plane may still send to. Call it about once a
    /// second. A backend need not be one that this control plane has known.
    pub fn still_in_use(&mut self, backends: &[RemovedBackend], now: Instant) {
        let mut in_use = vec![HashMap::new(); self.services.len()];
        for RemovedBackend { service, address, replies } in backends {
            if let Some(&index) = self.by_name.get(service) {
                *in_use[index].entry(*address).or_default() += replies;
            }
        }
        for (service, in_use) in self.services.iter_mut().zip(in_use) {
            self.reassign |= service.follow_removed(&in_use, &mut self.probes, now);
        }
    }

    /// The next snapshot, if anything that it holds has changed.
    pub fn publish(&mut self, now: Instant) -> Option<Arc<Snapshot>> {
        if self.reassign {
            self.assign(now);
        }
        let (mut drafts, mut selections) = (Vec::new(), Vec::new());
        for service in self.services.iter_mut().filter(|s| s.due.is_some_and(|due| due <= now)) {
            let (draft, selection) = service.decide(&self.probes, &self.sources, now);
            drafts.push((service, draft, selection.is_some()));
            selections.extend(selection);
        }
        if !selections.is_empty() {
            let tables = self.tables.get(selections);
            let serving = drafts.iter_mut().filter(|(.., serves)| *serves);
            serving.zip(tables).for_each(|((_, draft, _), table)| draft.table = Some(table));
        }
        drafts.retain(|(service, draft, _)| service.published.as_deref() != Some(draft));
        if drafts.is_empty() && Arc::ptr_eq(&self.config, &self.snapshot.config) {
            return None;
        }

        let changes =
            drafts.iter().map(|(service, draft, _)| (service.published.as_deref(), draft));
        let shifts = shifts(changes, now);
        for ((service, mut draft, _), shift) in drafts.into_iter().zip(shifts) {
            let refusing =
                |service: &snapshot::ServiceSnapshot| service.table.is_none() && !service.starting;
            if refusing(&draft) && !service.published.as_deref().is_some_and(refusing) {
                let text = format!("service {:?} has no backend for new flows", draft.config.name);
                self.notices.push(Notice { warning: true, text });
            }
            let moved = shift.as_deref().map(SlotMoves::slots_moved);
            if moved != Some(0) {
                draft.last_moves = shift;
            }
            service.slots_moved += moved.unwrap_or(0);
            draft.slots_moved = service.slots_moved;
            service.published = Some(Arc::new(draft));
        }
        self.snapshot = Arc::new(Snapshot {
            generation: self.snapshot.generation + 1,
            config: self.config.clone(),
            services: self.services.iter().filter_map(|s| s.published.clone()).collect(),
        });
        Some(self.snapshot.clone())
    }

    /// When [`publish`](Self::publish) may have news even if nothing else happens.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.services.iter().filter_map(|service| service.due).min()
    }

    /// Whether every backend has had its first lookup and its first check.
    pub fn is_settled(&self) -> bool {
        !self.sources.values().any(SourceState::is_pending) && !self.probes.any_unknown()
    }

    /// The last snapshot published.
    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    pub fn overrides(&self) -> &Arc<Overrides> {
        &self.overrides
    }

    /// Each service's roster, in the snapshot's order.
    pub fn backend_lists(&self) -> Vec<Arc<BackendList>> {
        self.services.iter().map(|service| service.list.clone()).collect()
    }

    /// The probes to run, service by service. A shared one comes once for each service.
    pub fn probes(&self) -> impl Iterator<Item = (ProbeId, &Arc<Probe>)> {
        let ids = self.services.iter().flat_map(ServiceState::probes);
        ids.filter_map(|id| Some((id, self.probes.probe(id)?)))
    }

    /// The sources to follow, each with the endpoints that it last reported.
    pub fn sources(&self) -> impl Iterator<Item = (&EndpointSource, &[Endpoint])> {
        self.sources.iter().map(|(source, state)| (source, state.endpoints()))
    }

    /// Changes whenever the probes or the hosts may have.
    pub fn work_version(&self) -> u64 {
        self.work_version
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        mem::take(&mut self.notices)
    }

    /// Works out again who a service's backends are.
    fn enrol(&mut self, index: usize, now: Instant) -> Result<(), String> {
        let service = &mut self.services[index];
        let about = |text: &String| format!("service {:?}: {text}", service.config.name);
        let overrides = self.overrides.of(&service.config.name);
        let mut list = BackendList::new(&service.config, overrides, &self.sources)
            .map_err(|why| about(&format!("with its overrides, {why}")))?;
        list.leave_out(&service.loops);
        let new = list.warnings.iter().filter(|text| !service.list.warnings.contains(text));
        self.notices.extend(new.map(|text| Notice { warning: true, text: about(text) }));
        service.enrol(list, &mut self.probes, now);
        if mem::take(&mut self.probes.overtaken) {
            self.services.iter_mut().for_each(|service| service.wake(now));
        }
        self.reassign = true;
        Ok(())
    }

    /// Leaves out the backends that would loop, and keeps just the probes and lookups that some
    /// service needs.
    fn assign(&mut self, now: Instant) {
        let loops = loops::find(&self.services, &self.own_addresses);
        for (index, loops) in loops.into_iter().enumerate() {
            if mem::replace(&mut self.services[index].loops, loops) != self.services[index].loops {
                self.enrol(index, now).expect("the same roster was accepted before");
            }
        }
        let services = self.services.iter().enumerate();
        self.probes.assign(
            services.flat_map(|(index, service)| service.probes().map(move |id| (index, id))),
        );
        let used = self.services.iter().flat_map(|service| service.list.sources());
        let known = |source| self.sources.get(source).cloned().unwrap_or_default();
        self.sources = used.map(|source| (source.clone(), known(source))).collect();
        self.reassign = false;
        self.work_version += 1;
    }

    fn tell(&mut self, text: String) {
        self.notices.push(Notice { warning: false, text });
    }

    fn warn(&mut self, text: String) {
        self.notices.push(Notice { warning: true, text });
    }
}

/// Which slots each change gives to another backend. Services that share a pool share the answer.
fn shifts<'a>(
    changes: impl Iterator<
        Item = (Option<&'a snapshot::ServiceSnapshot>, &'a snapshot::ServiceSnapshot),
    >,
    now: Instant,
) -> Vec<Option<Arc<SlotMoves>>> {
    let table =
        |service: &snapshot::ServiceSnapshot| service.table.as_ref().map(|t| Arc::as_ptr(t).addr());
    let mut distinct = HashMap::new();
    let keys: Vec<_> = changes
        .map(|(old, new)| {
            let old = old.filter(|old| !old.starting)?;
            let key = (table(old)?, table(new)?);
            distinct.insert(key, (old, new));
            Some(key)
        })
        .collect();
    let shifts: HashMap<_, _> = distinct
        .into_par_iter()
        .map(|(key, (old, new))| (key, Arc::new(SlotMoves::between(old, new, now))))
        .collect();
    keys.iter().map(|key| key.map(|key| shifts[&key].clone())).collect()
}
