//! Follows a UDP flow, far enough to know when its port is safe to give to another client.
//!
//! UDP has no sequence numbers, so a late reply goes to whoever has the port by then. A port is
//! therefore never taken from a flow, and it stays out of use while the backend may still send to it.

use super::session::{NatSession, SessionPhase, Side};
use crate::access::Word;

/// How many seconds after its flow has expired a port still waits for a missing reply.
pub const LATE_REPLY_WAIT: u32 = 30;

/// The phase after one more datagram. A closed flow is one whose client has moved to another
/// backend: it only holds the port, until the old backend falls silent.
#[inline(always)]
pub fn observe(phase: SessionPhase) -> SessionPhase {
    if phase == SessionPhase::Closed { phase } else { SessionPhase::Established }
}

/// Counts a datagram that was passed on from `side`.
#[inline(always)]
pub fn count(session: NatSession, side: Side) {
    session.progress(side).set(session.progress(side).get().wrapping_add(1));
}

/// Whether the client has sent more datagrams than it has had back.
#[inline(always)]
pub fn awaits_reply(session: NatSession) -> bool {
    session.progress(Side::Client).get() > session.progress(Side::Backend).get()
}
