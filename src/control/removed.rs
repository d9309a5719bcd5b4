//! A backend that has left its service, for as long as traffic may still go to it.

use super::{
    failures::Failures,
    probes::{CheckStatus, Probe, ProbeId, Probes},
};
use crate::config::{self, Protocol};
use std::time::Instant;

#[derive(Clone)]
pub(super) struct RemovedState {
    /// When its flows end.
    pub end: Option<Instant>,
    /// Runs only while traffic goes to it, and only where the verdict changes something.
    pub probe: Option<ProbeId>,
    pub failures: Failures,
    /// The check that it had. A later one may ask for something that only its successors have.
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

    /// Takes a data plane's report: the backend's replies so far, or `None` if it is out of use.
    pub fn report(
        &mut self,
        replies: Option<u64>,
        service: &config::ServiceConfig,
        probes: &Probes,
        now: Instant,
    ) {
        self.in_use = replies.is_some();
        let Some(replies) = replies else { return };
        if std::mem::replace(&mut self.replies, replies) < replies || probes.confirms(self.probe) {
            self.alive_at = now;
        }
        // With no check, a dead host behind a router looks like one that only listens. A steady
        // stream would never leave it.
        if service.listener.protocol == Protocol::Udp
            && self.end.is_none()
            && self.alive_at + service.idle_timeout <= now
        {
            self.evict(now);
        }
    }

    /// Starts or stops its probe. Returns whether that changed anything.
    pub fn watch(
        &mut self,
        service: &config::ServiceConfig,
        probes: &mut Probes,
        now: Instant,
    ) -> bool {
        self.end = self.end.or(service.pool.drain_timeout.map(|timeout| now + timeout));
        let matters = service.evicts_when_down() || service.has_second_chance();
        let wanted = (matters && self.in_use && !self.is_evicted(now))
            .then(|| probes.watch(self.check.after_removal(service), CheckStatus::Up));
        std::mem::replace(&mut self.probe, wanted) != wanted
    }

    /// Acts on its probe's verdict. Under second chance the verdict only orders the chains.
    pub fn observe(&mut self, service: &config::ServiceConfig, probes: &Probes, now: Instant) {
        if matches!(probes.verdict(self.probe), CheckStatus::Down(_))
            && !service.has_second_chance()
        {
            self.evict(now);
        }
    }

    /// When it can be forgotten. No flow outlasts an eviction by more than the idle timeout.
    pub fn forgotten_at(&self, service: &config::ServiceConfig) -> Option<Instant> {
        self.end.map(|end| end + service.idle_timeout)
    }
}
