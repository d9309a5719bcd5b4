//! The daemon's life cycle: a state machine that is handed events and the time, and does no I/O.
//!
//! ```text
//! Starting ──► Serving ──► Withdrawing ──────► Draining ──────► Ended
//!      Prepared        Stop         withdraw_delay      PlanesIdle, or shutdown_timeout
//! ```
//!
//! `Stop` also works while `Starting`. A second `Stop` goes straight to `Ended`, and so does
//! `HandedOver`, which ends an upgrade.

#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The longest that a reply waits for the first DNS lookups and health checks of new backends.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a snapshot that a data plane refused is offered again.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How often the host is checked for changes that no event reports.
const HOST_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How often a draining daemon checks whether its last flow has ended.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunState {
    /// Some service still waits for its first table.
    #[default]
    Starting,
    /// The daemon never goes back to `Starting`, since a service that is added later must not take
    /// the whole host out of use.
    Serving,
    /// The routes are withdrawn. New flows are still taken, until routers have had time to act.
    Withdrawing,
    /// No new flow is taken, and the open ones have time to end.
    Draining,
    Ended,
}

impl RunState {
    /// A daemon that is stopping refuses reloads, commands and upgrades.
    pub fn is_stopping(self) -> bool {
        self >= Self::Withdrawing
    }

    /// Whether the data planes are still told of changes in health.
    pub fn publishes(self) -> bool {
        self < Self::Draining
    }
}

/// What the daemon tells its [`Lifecycle`]. `R` is a reply that waits to be sent.
#[derive(Clone, Debug, PartialEq)]
pub enum LifecycleEvent<R> {
    /// Time has passed.
    Tick,
    /// Every service has its table, and has learned what it must from the peers.
    Prepared,
    /// Every data plane took the latest snapshot.
    SnapshotAccepted,
    SnapshotRefused,
    /// An upgrade has ended, well or badly, and this process serves. The data planes need the
    /// snapshot again, to finish setting up.
    PlanesResumed,
    /// A requested change is live. Its reply waits for `Settled`.
    ChangeApplied(R),
    /// No backend waits for its first lookup or check, and no peer is being asked.
    Settled,
    /// A signal asks for a shutdown. `withdraw_delay` is zero if no route is announced.
    Stop {
        withdraw_delay: Duration,
        shutdown_timeout: Duration,
    },
    /// The process could exit now without breaking a flow.
    PlanesIdle,
    /// A new process has taken over.
    HandedOver,
}

/// What a [`Lifecycle`] asks the daemon to do.
#[derive(Clone, Debug, PartialEq)]
pub enum LifecycleAction<R> {
    /// Tell the service manager and the log that the daemon is ready.
    ReportReady,
    /// Give the data planes the latest snapshot again, and report whether they took it.
    OfferSnapshot,
    /// Read the host's addresses and the data planes' faults, and repair the routes.
    CheckHost,
    SendReply(R),
    /// Withdraw the routes, and tell the service manager that the daemon is stopping.
    BeginShutdown,
    /// Take no new flows. The open ones have this long to end.
    StopPlanes(Duration),
    /// Report `PlanesIdle` if no flow is left.
    CheckIdle,
}

/// Decides when the daemon is ready, when it replies and retries, and how it ends.
///
/// The caller passes each event to [`handle`](Self::handle), and performs the returned actions in
/// order. It may pass further events while it does so. It passes `Tick` after each batch of
/// requests and at [`next_deadline`](Self::next_deadline), and exits once the
/// [`state`](Self::state) is `Ended`. The time that it passes must never go back.
///
/// `Prepared` and `Settled` describe the present, and are not remembered. The caller repeats them
/// while they hold. Every reply comes back exactly once, in order, by the time of `Ended`.
pub struct Lifecycle<R> {
    state: RunState,
    /// When `Withdrawing` or `Draining` ends.
    state_ends_at: Option<Instant>,
    shutdown_timeout: Duration,
    /// When the host is next checked, or, while `Draining`, the data planes.
    check_at: Instant,
    /// When the snapshot is offered again. It is `None` while the data planes have the latest.
    retry_at: Option<Instant>,
    /// Oldest first, each with the time at which it is sent even if nothing has settled.
    replies: VecDeque<(Instant, R)>,
}

impl<R> Lifecycle<R> {
    /// After an upgrade, `is_ready` says whether the old process was ready.
    pub fn new(is_ready: bool, now: Instant) -> Self {
        Self {
            state: if is_ready { RunState::Serving } else { RunState::Starting },
            state_ends_at: None,
            shutdown_timeout: Duration::ZERO,
            check_at: now,
            retry_at: None,
            replies: VecDeque::new(),
        }
    }

    pub fn state(&self) -> RunState {
        self.state
    }

    /// Whether the data planes may lack the latest snapshot.
    pub fn is_retrying(&self) -> bool {
        self.retry_at.is_some()
    }

    pub fn has_waiting_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// When the next `Tick` is due, if nothing else happens before then.
    pub fn next_deadline(&self) -> Instant {
        let reply_at = self.replies.front().map(|&(at, _)| at);
        let retry_at = self.retry_at.filter(|_| self.state.publishes());
        [self.state_ends_at, retry_at, reply_at].into_iter().flatten().fold(self.check_at, Ord::min)
    }

    #[must_use]
    pub fn handle(&mut self, event: LifecycleEvent<R>, now: Instant) -> Vec<LifecycleAction<R>> {
        use {LifecycleAction::*, LifecycleEvent::*, RunState::*};
        let mut actions = Vec::new();
        let (is_tick, is_settled) = (matches!(event, Tick), matches!(event, Settled));
        match (event, self.state) {
            (ChangeApplied(reply), _) => self.replies.push_back((now + REPLY_TIMEOUT, reply)),
            (Tick, _) => self.tick(now, &mut actions),
            (Prepared, Starting) if !self.is_retrying() => {
                self.state = Serving;
                actions.push(ReportReady);
            }
            (SnapshotAccepted, _) => self.retry_at = None,
            (SnapshotRefused, _) => self.retry_at = Some(now + RETRY_DELAY),
            (PlanesResumed, _) => self.retry_at = Some(now),
            (Stop { withdraw_delay, shutdown_timeout }, Starting | Serving) => {
                self.state = Withdrawing;
                self.state_ends_at = Some(now + withdraw_delay);
                self.shutdown_timeout = shutdown_timeout;
                actions.push(BeginShutdown);
            }
            (Stop { .. }, Withdrawing) => {
                self.state = Ended;
                actions.push(StopPlanes(self.shutdown_timeout));
            }
            (Stop { .. } | PlanesIdle, Draining) | (HandedOver, _) => self.state = Ended,
            (Prepared | Settled | Stop { .. } | PlanesIdle, _) => {}
        }
        let sends_all = is_settled || self.state == Ended;
        let is_due = |&mut (at, _): &mut (Instant, R)| sends_all || is_tick && at <= now;
        while let Some((_, reply)) = self.replies.pop_front_if(is_due) {
            actions.push(SendReply(reply));
        }
        actions
    }

    fn tick(&mut self, now: Instant, actions: &mut Vec<LifecycleAction<R>>) {
        use {LifecycleAction::*, RunState::*};
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        if self.state == Withdrawing && is_due(self.state_ends_at) {
            self.state = Draining;
            self.state_ends_at = Some(now + self.shutdown_timeout);
            actions.push(StopPlanes(self.shutdown_timeout));
        }
        match self.state {
            Starting | Serving | Withdrawing => {
                if is_due(self.retry_at) {
                    actions.push(OfferSnapshot);
                }
                if self.check_at <= now {
                    self.check_at = now + HOST_CHECK_INTERVAL;
                    actions.push(CheckHost);
                }
            }
            Draining if is_due(self.state_ends_at) => self.state = Ended,
            Draining => {
                self.check_at = now + IDLE_CHECK_INTERVAL;
                actions.push(CheckIdle);
            }
            Ended => {}
        }
    }
}
