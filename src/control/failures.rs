//! Counts a backend's failed connects and ICMP errors, and says when to eject it.

use crate::config::{Ejection, Protocol};
use std::time::{Duration, Instant};

/// Failures are forgotten after this long without one. One-way UDP has no success to clear them.
const MEMORY: Duration = Duration::from_mins(5);
/// The longest ejection lasts `eject_for`, doubled this many times.
const MOST_DOUBLINGS: u32 = 3;

#[derive(Clone, Copy, Default)]
pub(super) struct Failures {
    in_a_row: u32,
    /// Ejections since the backend last seemed well. Only UDP counts them.
    ejections: u32,
    forgotten_at: Option<Instant>,
}

impl Failures {
    /// Counts a failure. Returns how long to eject the backend for, if it has failed enough.
    ///
    /// A TCP client is sent on to another backend, but a datagram is lost. So a UDP backend that
    /// comes back from an ejection gets one try, and then stays out for twice as long.
    pub fn count(&mut self, rule: Ejection, protocol: Protocol, now: Instant) -> Option<Duration> {
        if self.forgotten_at.is_some_and(|at| at <= now) {
            *self = Self::default();
        }
        self.in_a_row += 1;
        self.forgotten_at = Some(now + MEMORY);
        if self.in_a_row < rule.failures && self.ejections == 0 {
            return None;
        }
        let period = rule.period * (1 << self.ejections.min(MOST_DOUBLINGS));
        let ejections = self.ejections.saturating_add((protocol == Protocol::Udp).into());
        *self = Self { in_a_row: 0, ejections, forgotten_at: Some(now + period + MEMORY) };
        Some(period)
    }
}
