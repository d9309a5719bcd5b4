//! Follows a UDP flow, far enough to know when its port is safe to give to another client.
//!
//! UDP has no sequence numbers, so a late reply goes to whoever has the port by then. So when ports
//! run short, only one kind of flow gives its port up: one that was a single request, has had its
//! reply, and has been quiet since. That is what a DNS query looks like. Any other flow keeps its
//! port, which stays out of use for as long as the backend may still send to it.

use super::session::{NatSession, SessionPhase, SessionState, Side};
use crate::access::Word;
use crate::state::{Arrays, backend::BackendRow};

/// How many seconds after its flow has expired a port still waits for a missing reply.
pub const LATE_REPLY_WAIT: u32 = 30;

/// How many seconds an answered flow must be quiet before it can lose its port. With `replies`, it
/// ends then.
const QUIET: u32 = 2;

/// Notes a datagram, from either side. A closed flow is one whose client has moved to another
/// backend: it only holds the port, until the old backend falls silent.
#[inline(always)]
pub fn observe(arrays: &impl Arrays, session: NatSession, state: SessionState) {
    let Some(backend) = BackendRow::get(arrays, state.backend()) else { return };
    match state.phase() {
        SessionPhase::Closed => session.enter(arrays, state, SessionPhase::Closed),
        // Its deadline must tell exactly how long it has been quiet. Writing the state also makes
        // any other CPU fail that is about to take the port.
        _ if is_short(session, backend) => {
            let deadline = SessionPhase::Established.deadline(arrays.now(), backend.idle_timeout());
            session.move_to(arrays, state, SessionPhase::Established, deadline);
        }
        _ => session.enter(arrays, state, SessionPhase::Established),
    }
}

/// Counts a datagram that was passed on from `side`. With `replies`, the last reply ends the flow.
#[inline(always)]
pub fn count(arrays: &impl Arrays, session: NatSession, backend: BackendRow, side: Side) {
    session.progress(side).set(session.progress(side).get().wrapping_add(1));
    if side == Side::Backend && backend.replies() != 0 && !awaits_reply(session, backend) {
        // It lingers, since another request may be passing on another CPU.
        let state = session.state();
        session.move_to(arrays, state, state.phase(), arrays.now() + QUIET);
    }
}

#[inline(always)]
fn requests_and_replies(session: NatSession) -> (u64, u64) {
    (session.progress(Side::Client).get(), session.progress(Side::Backend).get())
}

/// Whether the flow has been one request and no more than its replies.
#[inline(always)]
pub fn is_short(session: NatSession, backend: BackendRow) -> bool {
    let (requests, replies) = requests_and_replies(session);
    requests == 1 && replies <= backend.replies().max(1)
}

/// Whether some request is still without its reply, or without all its `replies`.
#[inline(always)]
pub fn awaits_reply(session: NatSession, backend: BackendRow) -> bool {
    let (requests, replies) = requests_and_replies(session);
    requests.wrapping_mul(backend.replies().max(1)) > replies
}

/// Whether the flow, seen in `state`, may lose its port to a new one.
#[inline(always)]
pub fn can_give_way(
    session: NatSession,
    state: SessionState,
    backend: BackendRow,
    now: u32,
) -> bool {
    let last_heard = state
        .deadline()
        .saturating_sub(SessionPhase::Established.deadline(0, backend.idle_timeout()));
    state.phase() == SessionPhase::Established
        && is_short(session, backend)
        && !awaits_reply(session, backend)
        // The clock counts whole seconds.
        && now > last_heard + QUIET
}
