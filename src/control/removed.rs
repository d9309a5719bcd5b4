//! The state of a backend that was removed from its service, kept while traffic may still go to it.

use super::{
    failures::Failures,
    probes::{CheckVerdict, Probe, ProbeId, Probes},
};
use crate::config::{Protocol, ServiceConfig};
use std::time::Instant;

#[derive(Clone)]
pub(super) struct RemovedState {
    /// When its flows end.
    pub end: Option<Instant>,
    /// The probe runs only while traffic goes to the backend, and only if its verdict would have an
    /// effect.
    pub probe: Option<ProbeId>,
    pub failures: Failures,
    /// The check that it had when it was removed. A newer check may ask for something that only the
    /// new backends have.
    check: Probe,
    /// A data plane may still send to it.
    pub in_use: bool,
    replies: u64,
    /// The last time that a probe or a reply showed it to be alive.
    alive_at: Instant,
}

impl RemovedState {
    pub fn new(check: Probe, end: Option<Instant>, now: Instant) -> Self {
        let failures = Failures::default();
        Self { end, probe: None, failures, check, in_use: true, replies: 0, alive_at: now }
    }

    pub fn is_evicted(&self, now: Instant) -> bool {
        self.end.is_some_and(|end| end <= now)
    }

    pub fn evict(&mut self, now: Instant) {
        self.end = Some(self.end.map_or(now, |end| end.min(now)));
    }

    /// Takes a data plane's report: how many replies the backend has sent, or `None` if no traffic
    /// goes to it any more.
    pub fn report(
        &mut self,
        replies: Option<u64>,
        service: &ServiceConfig,
        probes: &Probes,
        now: Instant,
    ) {
        self.in_use = replies.is_some();
        let Some(replies) = replies else { return };
        if std::mem::replace(&mut self.replies, replies) < replies || probes.confirms(self.probe) {
            self.alive_at = now;
        }
        // Without a check, a dead host behind a router looks the same as a host that never replies.
        // A UDP flow that never goes idle would stay on it for ever, so it is evicted.
        if service.listener.protocol == Protocol::Udp
            && self.end.is_none()
            && self.alive_at + service.idle_timeout <= now
        {
            self.evict(now);
        }
    }

    /// Starts or stops its probe. Returns whether that changed anything.
    pub fn watch(&mut self, service: &ServiceConfig, probes: &mut Probes, now: Instant) -> bool {
        self.end = self.end.or(service.pool.drain_timeout.map(|timeout| now + timeout));
        let matters = service.evicts_when_down() || service.has_second_chance();
        let wanted = (matters && self.in_use && !self.is_evicted(now))
            .then(|| probes.watch(self.check.after_removal(service), CheckVerdict::Up));
        std::mem::replace(&mut self.probe, wanted) != wanted
    }

    /// Evicts the backend if its probe says that it is down. Under second chance it is not evicted:
    /// the verdict only changes its place in the chains.
    pub fn observe(&mut self, service: &ServiceConfig, probes: &Probes, now: Instant) {
        if matches!(probes.verdict(self.probe), CheckVerdict::Down(_))
            && !service.has_second_chance()
        {
            self.evict(now);
        }
    }

    /// When this state can be dropped. One idle timeout after the eviction, no flow can be left.
    pub fn forgotten_at(&self, service: &ServiceConfig) -> Option<Instant> {
        self.end.map(|end| end + service.idle_timeout)
    }
}
