//! Exports and imports NAT flows, in a form that depends on no table's size or layout.

use super::session::{NatSession, SessionPhase, Side};
use super::tcp_record::TcpState;
use super::{index, session, udp_state};
use crate::access::Word;
use crate::state::backend::{BackendId, BackendIdentity, BackendRow};
use crate::state::{Arrays, Map, Root, in_use};
use crate::wire::{Hop, Tuple};

/// How many rows after its home row are tried for a session whose home row is taken.
const FURTHEST_FROM_HOME: u32 = 4096;

/// One NAT flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NatFlow {
    pub backend: BackendIdentity,
    /// The tuple of the client's packets as they arrive.
    pub client: Tuple,
    /// The tuple of the backend's packets as they arrive.
    pub reply: Tuple,
    pub phase: SessionPhase,
    /// Negative for a flow that has just expired, and whose port must still wait for late replies.
    pub seconds_left: i32,
    /// The client has moved on to another flow. This one only holds its port.
    pub is_superseded: bool,
    pub way_back: Hop,
    pub progress: FlowProgress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowProgress {
    Tcp(TcpState),
    Udp { requests: u64, replies: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportError {
    /// The table has no free row near the flow's home row.
    Full,
    /// Another flow has its source port, or its place in the index.
    Clash,
}

impl NatSession<'_> {
    /// Whether [`export`] would find a flow here.
    pub fn holds_a_port(self, now: u32) -> bool {
        !self.state().has_been_expired_for(now, udp_state::LATE_REPLY_WAIT)
    }
}

/// The flow in `row`, if there is one.
pub fn export(arrays: &impl Arrays, row: u32) -> Option<NatFlow> {
    let (session, now) = (NatSession::get(arrays, row)?, arrays.now());
    let state = Some(session.state())
        .filter(|state| !state.has_been_expired_for(now, udp_state::LATE_REPLY_WAIT))?;
    let backend = BackendRow::get(arrays, state.backend())?;
    let client = session.tuple_from(Side::Client, backend);
    Some(NatFlow {
        backend: backend.identity()?,
        client,
        reply: session.tuple_from(Side::Backend, backend),
        phase: state.phase(),
        seconds_left: state.deadline().wrapping_sub(now).cast_signed(),
        is_superseded: index::by_client(arrays, &client, key(arrays, &client)) != row,
        way_back: session.way_back(),
        progress: FlowProgress::read(session, &client),
    })
}

/// Adds `flow` to the table, under the `id` that its backend has there, and returns its row. If the
/// table has that flow already, it keeps the later of what each knows.
pub fn import(arrays: &impl Arrays, flow: &NatFlow, id: BackendId) -> Result<u32, ImportError> {
    let (now, reply_key) = (arrays.now(), key(arrays, &flow.reply));
    let (home, deadline) =
        (index::home_row(arrays, reply_key), now.saturating_add_signed(flow.seconds_left));
    let is_home = session::carries(
        arrays,
        home,
        Side::Backend,
        &flow.reply,
        now.saturating_sub(udp_state::LATE_REPLY_WAIT),
    );
    let holder = if is_home { home } else { index::displaced(arrays, &flow.reply, reply_key) };
    if let Some(session) = NatSession::get(arrays, holder) {
        if !session::carries(arrays, holder, Side::Client, &flow.client, 0) {
            return Err(ImportError::Clash);
        }
        merge(arrays, session, flow, deadline);
        return Ok(holder);
    }

    let rows = arrays.rows(Map::Sessions);
    let claim = |row| {
        let session = NatSession::get(arrays, row)?;
        let state = session.state();
        (state.has_been_expired_for(now, udp_state::LATE_REPLY_WAIT)
            && session.claim(arrays, state, now))
        .then_some((row, session))
    };
    let mut nearby = (0..rows.min(FURTHEST_FROM_HOME)).map(|n| (home + n) % rows);
    let (row, session) = nearby.find_map(claim).ok_or(ImportError::Full)?;
    let client_key = key(arrays, &flow.client);
    let hides_timestamps = matches!(flow.progress, FlowProgress::Tcp(tcp) if tcp.hides_timestamps);
    session.describe(&flow.client, &flow.reply, client_key, hides_timestamps);
    session.set_way_back(&flow.way_back);
    flow.progress.write(session);
    session.open(arrays, id, flow.phase, deadline);
    in_use::mark(arrays, Map::Sessions, row);
    if !add_to_index(arrays, flow, row) {
        forget(arrays, row);
        return Err(ImportError::Clash);
    }
    Ok(row)
}

/// Lets packets find `flow`, which lies in `row`.
fn add_to_index(arrays: &impl Arrays, flow: &NatFlow, row: u32) -> bool {
    let (client_key, reply_key) = (key(arrays, &flow.client), key(arrays, &flow.reply));
    (row == index::home_row(arrays, reply_key)
        || index::insert(arrays, Side::Backend, reply_key, row))
        && (flow.is_superseded || index::insert(arrays, Side::Client, client_key, row))
}

/// Fills an empty index from the sessions. A closed session gives way to an open one of its client.
pub fn rebuild_index(arrays: &impl Arrays) {
    for row in 0..arrays.rows(Map::Sessions) {
        export(arrays, row)
            .map(|flow| add_to_index(arrays, &NatFlow { is_superseded: false, ..flow }, row));
    }
}

/// Removes the flow in `row` at once.
pub fn forget(arrays: &impl Arrays, row: u32) {
    NatSession::get(arrays, row).inspect(|session| session.abandon(arrays, session.state()));
}

fn merge(arrays: &impl Arrays, session: NatSession, flow: &NatFlow, deadline: u32) {
    let progress = FlowProgress::read(session, &flow.client).merged(flow.progress);
    progress.write(session);
    if session.way_back().interface == 0 {
        session.set_way_back(&flow.way_back);
    }
    session.catch_up(arrays, flow.phase, deadline);
    // Each table may have seen half of a handshake, or of a close.
    if let (FlowProgress::Tcp(tcp), state) = (progress, session.state())
        && tcp.least_phase() > state.phase()
    {
        session.enter(arrays, state, tcp.least_phase());
    }
}

fn key(arrays: &impl Arrays, tuple: &Tuple) -> u64 {
    tuple.key(arrays.root().map_or(0, Root::secret), tuple.source.family())
}

impl FlowProgress {
    fn read(session: NatSession, client: &Tuple) -> Self {
        let count = |side| session.progress(side).get();
        match client.is_tcp() {
            true => Self::Tcp(TcpState::read(session)),
            false => Self::Udp { requests: count(Side::Client), replies: count(Side::Backend) },
        }
    }

    fn write(self, session: NatSession) {
        match self {
            Self::Tcp(tcp) => tcp.write(session),
            Self::Udp { requests, replies } => {
                session.progress(Side::Client).set(requests);
                session.progress(Side::Backend).set(replies);
            }
        }
    }

    fn merged(self, other: Self) -> Self {
        match (self, other) {
            (Self::Tcp(ours), Self::Tcp(theirs)) => Self::Tcp(ours.merged(theirs)),
            (Self::Udp { requests, replies }, Self::Udp { requests: asked, replies: answered }) => {
                Self::Udp { requests: requests.max(asked), replies: replies.max(answered) }
            }
            _ => self,
        }
    }
}
