//! Gives a new flow a source address and port.
//!
//! Each backend has a cursor that goes round its ports, so it first meets the ports that were used
//! longest ago. A free port is taken at once. Otherwise a few flows that can give way are compared,
//! and the best one loses its port. Those are closed or half-open TCP connections, and UDP flows
//! that have had their one answer. A live connection never loses its port.

use super::flow::PacketFlow;
use crate::access::Word;
use crate::state::backend::{BackendId, BackendRow, FIRST_PORT};
use crate::state::nat::tcp_state::{Reuse, Syn};
use crate::state::nat::{
    NatSession, SessionPhase, SessionState, Side, index, session, tcp_state, udp_state,
};
use crate::state::service::Flags;
use crate::state::{Arrays, Map, directory, in_use};
use crate::wire::{Address, Frame, Protocol, Tuple};

const PORTS: u32 = (1 << 16) - FIRST_PORT as u32;
/// How many ports that could be taken are compared.
const CANDIDATES: u32 = 16;

/// If this many ports in a row have home rows that other flows hold, the table is taken to be full.
/// That limits the work for each SYN, however many backends there are.
const CROWDED: u32 = 256;

/// What taking a port would mean, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// A live flow holds it, or it is not ours to take.
    Held,
    HalfOpen,
    /// A UDP flow that has had its one answer, and has been quiet since.
    Answered,
    /// The backend would make the client try again.
    InTimeWait,
    /// Its row held a closed flow of another port, so nothing is known about it.
    Unknown,
    WithoutTimestamps,
    Closed,
    Free,
}

/// A search for a port. A position counts through the source addresses, then through the ports.
pub(super) struct PortSearch {
    /// The tuple of replies at the position last looked at, its key, and its home row.
    reply: Tuple,
    key: u64,
    row: u32,
    syn: Syn,
    now: u32,
    sources: u32,
    /// The first and last port that are left to the host.
    host_ports: (u32, u32),
    /// The client's own port is tried first, and is taken unless the backend would refuse it.
    preserve: bool,
    next: u32,
    candidates: u32,
    /// How many ports in a row had a home row that another port's flow holds.
    collisions: u32,
    last: Candidate,
    best: Candidate,
    claimed: bool,
}

#[derive(Clone, Copy)]
struct Candidate {
    class: Class,
    state: SessionState,
    position: u32,
}

impl Candidate {
    const NONE: Self = Self { class: Class::Held, state: SessionState::EMPTY, position: 0 };
}

impl PortSearch {
    pub(super) const EMPTY: Self = Self {
        reply: Tuple::EMPTY,
        key: 0,
        row: 0,
        syn: Syn::EMPTY,
        now: 0,
        sources: 0,
        host_ports: (0, 0),
        preserve: false,
        next: 0,
        candidates: 0,
        collisions: 0,
        last: Candidate::NONE,
        best: Candidate::NONE,
        claimed: false,
    };

    /// Opens a session on `backend` for the packet of `flow`, and returns its row.
    #[inline(always)]
    pub fn open(
        &mut self,
        frame: &mut impl Frame,
        arrays: &impl Arrays,
        flow: &PacketFlow,
        backend: BackendRow,
        id: BackendId,
    ) -> u32 {
        self.begin(frame, arrays, flow, backend);
        // A search that fails looks at every port. Do that once a second at most.
        let this_second = u64::from(self.now) + 1;
        if backend.exhausted().get() == this_second {
            return index::NONE;
        }
        arrays.repeat(PORTS * self.sources, &mut || self.step(arrays, flow, backend));
        if !self.claimed && !self.claim(arrays, flow) {
            if self.collisions >= CROWDED {
                backend.port_cursor().set(self.next.into());
            } else if !self.preserve {
                backend.exhausted().set(this_second);
            }
            return index::NONE;
        }
        if self.fill(arrays, flow, backend, id) { self.row } else { index::NONE }
    }

    #[inline(never)]
    fn begin(
        &mut self,
        frame: &mut impl Frame,
        arrays: &impl Arrays,
        flow: &PacketFlow,
        backend: BackendRow,
    ) {
        let (client, flags) = (&flow.packet.tuple, flow.service.flags());
        self.syn.read(frame, flow.packet);
        self.now = arrays.now();
        self.sources = flow.service.source_count(flow.packet.family).max(1);
        self.preserve = flags.has(Flags::PRESERVE_CLIENT);
        let takes_all = self.preserve || flags.has(Flags::OWN_SOURCES);
        self.host_ports = if takes_all { (1, 0) } else { flow.root.host_ports() };
        self.reply.protocol = client.protocol;
        self.reply.source = backend.address();
        self.reply.source_port = session::backend_port(backend, client.destination_port);
        (self.reply.destination, self.next) = match self.preserve {
            true => (client.source, client.source_port.wrapping_sub(FIRST_PORT).into()),
            false => (Address::load(backend.source(), 0), backend.port_cursor().get() as u32),
        };
        self.collisions = 0;
        (self.best.class, self.candidates, self.claimed) = (Class::Held, 0, false);
    }

    /// Looks at one more position, and says whether to go on.
    #[inline(always)]
    fn step(&mut self, arrays: &impl Arrays, flow: &PacketFlow, backend: BackendRow) -> bool {
        self.last.position = self.next;
        self.advance();
        self.look_at(arrays, flow, self.last.position);
        self.judge(arrays);
        if self.last.class == Class::Held || self.is_reserved(arrays) {
            return self.collisions < CROWDED;
        }
        if self.candidates == 0 {
            backend.port_cursor().set(self.next.into());
        }
        self.candidates += 1;
        let Candidate { class, state, .. } = self.last;
        let older = state.left(self.now) < self.best.state.left(self.now);
        if class > self.best.class || class == self.best.class && older {
            self.best = self.last;
        }
        let enough = if self.preserve { Class::Unknown } else { Class::Free };
        class < enough && self.candidates < CANDIDATES || !self.claim(arrays, flow)
    }

    /// Tries to take the best port so far. If another CPU was quicker, the search goes on.
    #[inline(always)]
    fn claim(&mut self, arrays: &impl Arrays, flow: &PacketFlow) -> bool {
        self.look_at(arrays, flow, self.best.position);
        self.claimed = self.best.class != Class::Held
            && index::displaced(arrays, &self.reply, self.key) == index::NONE
            && NatSession::get(arrays, self.row)
                .is_some_and(|s| s.claim(arrays, self.best.state, self.now));
        if !self.claimed {
            (self.best.class, self.candidates) = (Class::Held, 0);
        }
        self.claimed
    }

    /// Makes the claimed row the flow's session.
    #[inline(never)]
    fn fill(
        &self,
        arrays: &impl Arrays,
        flow: &PacketFlow,
        backend: BackendRow,
        id: BackendId,
    ) -> bool {
        let Some(session) = NatSession::get(arrays, self.row) else { return false };
        let hide_timestamps = self.best.class == Class::WithoutTimestamps;
        session.describe(&flow.packet.tuple, &self.reply, flow.key, hide_timestamps);
        tcp_state::begin(session, flow.packet);
        let deadline = SessionPhase::Opening.deadline(self.now, backend.idle_timeout());
        let is_open = session.open(arrays, id, SessionPhase::Opening, deadline);
        in_use::mark(arrays, Map::Sessions, self.row);
        is_open && index::insert(arrays, Side::Client, flow.key, self.row)
    }

    /// Moves to the next position, leaving out the ports of the host's own connections.
    #[inline(always)]
    fn advance(&mut self) {
        let (first, last) = self.host_ports;
        let mut next = self.next.wrapping_add(1);
        if (first..=last).contains(&(next / self.sources.max(1) + u32::from(FIRST_PORT))) {
            next = (last + 1).wrapping_sub(FIRST_PORT.into()).wrapping_mul(self.sources);
        }
        self.next = if next < PORTS * self.sources { next } else { 0 };
    }

    #[inline(never)]
    fn look_at(&mut self, arrays: &impl Arrays, flow: &PacketFlow, position: u32) {
        let family = flow.packet.family;
        if let Some(source) = flow.service.source(arrays, family, position) {
            self.reply.destination = Address::load(source, 0);
        }
        let port = (position / self.sources.max(1)) as u16;
        self.reply.destination_port = port.wrapping_add(FIRST_PORT);
        self.key = self.reply.key(flow.root.secret(), family);
        self.row = index::home_row(arrays, self.key);
    }

    /// Whether replies to `self.reply` would be taken for the host's, or for a service's.
    #[inline(always)]
    fn is_reserved(&self, arrays: &impl Arrays) -> bool {
        let (first, last) = self.host_ports;
        (first..=last).contains(&self.reply.destination_port.into())
            || directory::service_row(arrays, &self.reply) != 0
    }

    /// Finds the class of the port that was last looked at.
    #[inline(never)]
    fn judge(&mut self, arrays: &impl Arrays) {
        self.last.class = Class::Held;
        let is_same_port = session::carries(arrays, self.row, Side::Backend, &self.reply, self.now);
        let Some(session) = NatSession::get(arrays, self.row) else { return };
        let state = session.state();
        self.last.state = state;
        let udp_backend = || {
            let backend = BackendRow::get(arrays, state.backend());
            backend.filter(|backend| backend.service().protocol == Protocol::Udp as u8)
        };
        let is_expired = state.left(self.now) == 0;
        self.last.class = match state.phase() {
            _ if state.has_been_expired_for(self.now, udp_state::LATE_REPLY_WAIT) => Class::Free,
            _ if let Some(backend) = udp_backend() => match is_expired {
                true if !udp_state::awaits_reply(session, backend) => Class::Free,
                false if udp_state::can_give_way(session, state, backend, self.now) => {
                    Class::Answered
                }
                _ => Class::Held,
            },
            _ if is_expired => Class::Free,
            SessionPhase::Established | SessionPhase::Closing => Class::Held,
            SessionPhase::Opening => Class::HalfOpen,
            SessionPhase::Closed if !is_same_port => Class::Unknown,
            SessionPhase::Closed => match self.syn.reuse(session) {
                Reuse::Refused => Class::InTimeWait,
                Reuse::WithoutTimestamps => Class::WithoutTimestamps,
                Reuse::Accepted => Class::Closed,
            },
        };
        let collides = self.last.class == Class::Held && !is_same_port;
        self.collisions = if collides { self.collisions + 1 } else { 0 };
    }
}
