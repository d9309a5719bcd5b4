//! Row 0 of the arena, from which everything else is found.
//!
//! ```text
//!    63                      32 31                       0
//! 0 │            1, once the arena is set up              │
//! 1 │  the directory's rows    │  its first row           │
//! 2 │        the secret that keys the flow tables         │
//! 3 │  owner                   │  not to be used          │
//! 4 │                   not to be used                    │
//! 5 │  the host's last port    │  its first port          │
//! 6 │                the next fragment id                 │
//! 7 │  pauses at               │  swept at                │
//! ```
//!
//! The unused parts are read by release 0.1.0's programs, which run until an upgrade replaces them.

use core::sync::atomic::AtomicU64;

use super::words::{HIGH, LOW, Row};
use crate::access::Word;

#[derive(Clone, Copy)]
pub struct Root<'a>(pub(super) &'a Row<8>);

impl<'a> Root<'a> {
    const IS_SET_UP: usize = 0;
    const DIRECTORY: usize = 1;
    const SECRET: usize = 2;
    const OWNER: usize = 3;
    const HOST_PORTS: usize = 5;
    const FRAGMENT_ID: usize = 6;
    const TIMES: usize = 7;

    pub fn initialise(self, secret: u64) {
        self.0[Self::SECRET].set(secret);
        self.0[Self::IS_SET_UP].set(1);
    }

    #[inline(always)]
    pub(crate) fn secret(self) -> u64 {
        self.0[Self::SECRET].get()
    }

    /// The first and last port that the host gives to its own connections.
    #[inline(always)]
    pub(crate) fn host_ports(self) -> (u32, u32) {
        let word = self.0[Self::HOST_PORTS].get();
        (LOW.of(word) as u32, HIGH.of(word) as u32)
    }

    pub fn set_host_ports(self, first: u16, last: u16) {
        self.0[Self::HOST_PORTS].set(LOW.put(first) | HIGH.put(last));
    }

    /// Identifies the balancer that last ran this packet path. 0 if unknown.
    pub fn owner(self) -> u32 {
        HIGH.of(self.0[Self::OWNER].get()) as u32
    }

    pub fn set_owner(self, owner: u32) {
        self.0[Self::OWNER].set(HIGH.replace(self.0[Self::OWNER].get(), owner));
    }

    /// The last second in which a daemon cleared expired entries. 0 if unknown.
    pub fn swept_at(self) -> u32 {
        LOW.of(self.0[Self::TIMES].get()) as u32
    }

    pub fn set_swept_at(self, now: u32) {
        self.0[Self::TIMES].set(LOW.replace(self.0[Self::TIMES].get(), now));
    }

    /// After a clean exit, the second from which open flows are no longer forwarded.
    #[inline(always)]
    pub fn pauses_at(self) -> Option<u32> {
        Some(HIGH.of(self.0[Self::TIMES].get()) as u32).filter(|&at| at != 0)
    }

    pub fn set_pauses_at(self, second: Option<u32>) {
        self.0[Self::TIMES].set(HIGH.replace(self.0[Self::TIMES].get(), second.unwrap_or(0)));
    }

    #[inline(always)]
    pub(crate) fn is_paused(self, now: u32) -> bool {
        self.pauses_at().is_some_and(|at| at <= now)
    }

    /// The one word whose change publishes a whole snapshot.
    #[inline(always)]
    pub(crate) fn directory(self) -> &'a AtomicU64 {
        &self.0[Self::DIRECTORY]
    }

    #[inline(always)]
    pub(crate) fn fragment_id(self) -> &'a AtomicU64 {
        &self.0[Self::FRAGMENT_ID]
    }
}
