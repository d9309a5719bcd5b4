//! Counts a backend's failed connects and ICMP errors, and says when to eject it.

use crate::config::{Ejection, Protocol};
use std::time::{Duration, Instant};

/// Failures are forgotten after this long without a new one. That is needed for UDP traffic that
/// gets no replies, because no success ever resets its count.
const FORGET_AFTER: Duration = Duration::from_mins(5);
/// The longest ejection lasts `eject_for`, doubled this many times.
const MAX_DOUBLINGS: u32 = 3;

#[derive(Clone, Copy, Default)]
pub(super) struct Failures {
    in_a_row: u32,
    /// Ejections since the last success. They are counted only for UDP.
    ejections: u32,
    forgotten_at: Option<Instant>,
}

impl Failures {
    /// Counts a failure. Returns how long to eject the backend for, if it has failed enough.
    ///
    /// When a connect fails, a TCP client is sent to another backend, but a datagram is simply
    /// lost. So after an ejection, one failure is enough to eject a UDP backend again, for twice as
    /// long.
    pub fn count(&mut self, rule: Ejection, protocol: Protocol, now: Instant) -> Option<Duration> {
        if self.forgotten_at.is_some_and(|at| at <= now) {
            *self = Self::default();
        }
        self.in_a_row += 1;
        self.forgotten_at = Some(now + FORGET_AFTER);
        if self.in_a_row < rule.failures && self.ejections == 0 {
            return None;
        }
        let period = rule.period * (1 << self.ejections.min(MAX_DOUBLINGS));
        let ejections = self.ejections.saturating_add((protocol == Protocol::Udp).into());
        *self = Self { in_a_row: 0, ejections, forgotten_at: Some(now + period + FORGET_AFTER) };
        Some(period)
    }
}
