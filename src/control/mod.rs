//! The control plane: a state machine that is handed events and the time, and does no I/O.

mod backend_list;
mod failures;
mod loops;
mod member;
mod overrides;
mod plan;
mod probes;
mod publish;
mod removed;
mod saved;
mod service;
mod sources;
mod succession;
#[cfg(test)]
mod tests;

pub use backend_list::BackendList;
pub use overrides::Overrides;
pub use probes::{Probe, ProbeId, ProbeResult, replacements};
pub use saved::SavedControl;
pub use sources::{Endpoint, EndpointState, SourceUpdate};

use crate::{
    config::{BackendTarget, Config, EndpointSource, Name, Protocol},
    plane::{ConnectResult, RemovedBackend},
    snapshot::{Snapshot, TableCache},
};
use ipnet::IpNet;
use maglev_api::{Action, BackendCommand};
use probes::{CheckVerdict, Probes, VerdictChange};
use service::ServiceState;
use sources::{SourceState, Sources};
use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

/// When a backend that is down fails for another reason, the new reason is published after this
/// delay. So reasons that keep changing do not cause a snapshot each.
const NEW_REASON_DELAY: Duration = Duration::from_secs(1);

/// Owns everything that decides where flows go.
///
/// The caller runs the [`probes`](Self::probes), follows the [`sources`](Self::sources), and
/// reports what it finds. After each batch of events, and at
/// [`next_deadline`](Self::next_deadline), it calls [`publish`](Self::publish). A change that can
/// be refused returns a new `Control` and does not touch this one. The caller keeps the one that
/// the data planes accepted.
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
    /// A backend list has changed since [`Self::reconcile`] last ran.
    needs_reconcile: bool,
    work_version: u64,
    notices: Vec<Notice>,
}

/// A message for the operator's log.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub text: String,
}

impl Control {
    pub fn new(config: Config, overrides: Overrides, now: Instant) -> Result<Self, String> {
        Self { overrides: Arc::new(overrides), ..Self::default() }.reloaded(config, Vec::new(), now)
    }

    /// Returns a copy of this state that uses another config. Old and new services are matched by
    /// listener first, and then by name.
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
            next.rebuild_backend_list(index, now)?;
        }
        next.config = Arc::new(config);
        next.reconcile(now);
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
        self.needs_reconcile |=
            mem::replace(&mut self.own_addresses, addresses) != self.own_addresses;
        if self.needs_reconcile {
            self.reconcile(now);
        }
    }

    /// Returns a copy of this state with an operator's command applied, and the name of the backend
    /// that the command was about.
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
        index.map_or(Ok(()), |index| next.rebuild_backend_list(index, now))?;
        next.reconcile(now);
        let known: HashSet<_> = self.loop_warnings().collect();
        let new_loop = next.loop_warnings().find(|why| !known.contains(why));
        new_loop.map_or(Ok((next, name)), Err)
    }

    /// Takes one result of a probe.
    pub fn probed(&mut self, id: ProbeId, outcome: ProbeResult, now: Instant) {
        let Some(watch) = self.probes.get_mut(id) else { return };
        let was_silent = watch.silent;
        let Some(change) = watch.record(outcome) else { return };
        let (address, verdict) =
            (BackendTarget::Address(watch.probe.address).name(), watch.verdict.clone());
        let users = watch.users.clone();
        let VerdictChange::Verdict(old) = change else {
            let due = if watch.silent == was_silent { now + NEW_REASON_DELAY } else { now };
            return users.iter().for_each(|&index| self.services[index].wake(due));
        };
        for &index in &users {
            match old {
                CheckVerdict::Unknown => self.services[index].first_result(now),
                _ => self.services[index].wake(now),
            }
        }
        let whose = || match users[..] {
            [only] => format!("service {:?}", self.services[only].config.name),
            _ => format!("{} services", users.len()),
        };
        match (old, verdict) {
            (_, CheckVerdict::Down(why)) => {
                self.warn(format!("{}: {address} is down: {why}", whose()))
            }
            (CheckVerdict::Down(_), _) => self.inform(format!("{}: {address} is up", whose())),
            _ => {}
        }
    }

    /// Counts a check that passed before the probe was added as the probe's first result.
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
            self.inform(format!("{source} resolves to [{}]", endpoints.join(", ")));
        }
        for index in 0..self.services.len() {
            if self.services[index].list.sources().any(|used| *used == source) {
                self.rebuild_backend_list(index, now)
                    .expect("endpoints that do not fit are left out");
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

    /// Takes the list of removed backends that a data plane may still send to. Call it about once a
    /// second. The list may include backends that only an earlier process knew.
    pub fn still_in_use(&mut self, backends: &[RemovedBackend], now: Instant) {
        let mut in_use = vec![HashMap::new(); self.services.len()];
        for RemovedBackend { service, address, replies } in backends {
            if let Some(&index) = self.by_name.get(service) {
                *in_use[index].entry(*address).or_default() += replies;
            }
        }
        for (service, in_use) in self.services.iter_mut().zip(in_use) {
            self.needs_reconcile |= service.follow_removed(&in_use, &mut self.probes, now);
        }
    }

    /// The next time at which [`publish`](Self::publish) must be called, even if no event comes.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.services.iter().filter_map(|service| service.due).min()
    }

    /// Whether every source has reported, and every backend has had its first check.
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

    /// Each service's backend list, in the snapshot's order.
    pub fn backend_lists(&self) -> Vec<Arc<BackendList>> {
        self.services.iter().map(|service| service.list.clone()).collect()
    }

    /// The probes to run. A probe that several services share appears once for each of them.
    pub fn probes(&self) -> impl Iterator<Item = (ProbeId, &Arc<Probe>)> {
        let ids = self.services.iter().flat_map(ServiceState::probes);
        ids.filter_map(|id| Some((id, self.probes.probe(id)?)))
    }

    /// The sources to follow, each with the endpoints that it last reported.
    pub fn sources(&self) -> impl Iterator<Item = (&EndpointSource, &[Endpoint])> {
        self.sources.iter().map(|(source, state)| (source, state.endpoints()))
    }

    /// A number that changes whenever the probes or the sources may have changed.
    pub fn work_version(&self) -> u64 {
        self.work_version
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        mem::take(&mut self.notices)
    }

    /// Builds a service's backend list again, from its config, its overrides and its sources.
    fn rebuild_backend_list(&mut self, index: usize, now: Instant) -> Result<(), String> {
        let service = &mut self.services[index];
        let about = |text: &String| format!("service {:?}: {text}", service.config.name);
        let overrides = self.overrides.of(&service.config.name);
        let mut list = BackendList::new(&service.config, overrides, &self.sources)
            .map_err(|why| about(&format!("with its overrides, {why}")))?;
        list.leave_out(&service.loops);
        let new = list.warnings.iter().filter(|text| !service.list.warnings.contains(text));
        self.notices.extend(new.map(|text| Notice { warning: true, text: about(text) }));
        service.set_backends(list, &mut self.probes, now);
        if mem::take(&mut self.probes.verdict_was_inherited) {
            self.services.iter_mut().for_each(|service| service.wake(now));
        }
        self.needs_reconcile = true;
        Ok(())
    }

    /// Does the work that spans services: leaves out the backends that would cause loops, and drops
    /// the probes and sources that no service needs.
    fn reconcile(&mut self, now: Instant) {
        let loops = loops::find(&self.services, &self.own_addresses);
        for (index, loops) in loops.into_iter().enumerate() {
            if mem::replace(&mut self.services[index].loops, loops) != self.services[index].loops {
                self.rebuild_backend_list(index, now).expect("the same list was accepted before");
            }
        }
        let services = self.services.iter().enumerate();
        self.probes.set_users(
            services.flat_map(|(index, service)| service.probes().map(move |id| (index, id))),
        );
        let used = self.services.iter().flat_map(|service| service.list.sources());
        let known = |source| self.sources.get(source).cloned().unwrap_or_default();
        self.sources = used.map(|source| (source.clone(), known(source))).collect();
        self.needs_reconcile = false;
        self.work_version += 1;
    }

    fn inform(&mut self, text: String) {
        self.notices.push(Notice { warning: false, text });
    }

    fn warn(&mut self, text: String) {
        self.notices.push(Notice { warning: true, text });
    }
}
