//! Gives a new flow a source address and port.
//!
//! Each backend has a cursor that goes round its ports, so the first that it meets are those
//! that were used longest ago. A port that nobody holds is taken at once. Otherwise the best of
//! a few closed or half-open TCP connections gives way. A live connection never does, and neither
//! does any UDP flow.

use super::index::{self, NONE};
use super::session::{self, Phase, Session, Side, State};
use super::tcp::{self, Reuse, Syn};
use super::udp;
use crate::backend::{Backend, Id};
use crate::choose::Flow;
use crate::service::{self, Flags};
use crate::tables::Word;
use crate::{Address, Frame, Protocol, Tables, Tuple};

/// The lowest source port.
pub const FIRST_PORT: u16 = 1024;
const PORTS: u32 = (1 << 16) - FIRST_PORT as u32;
/// How many ports that could be taken are compared.
const CANDIDATES: u32 = 16;

/// After so many ports in a row whose rows other flows hold, the table is taken to be full. That
/// bounds what each SYN costs then, however many backends there are.
const CROWDED: u32 = 256;

/// What taking a port would mean, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// A live flow holds it, or it is not ours to take.
    Held,
    HalfOpen,
    /// The backend would make the client try again.
    InTimeWait,
    /// Its row held a closed flow of another port, so nothing is known about it.
    Unknown,
    WithoutTimestamps,
    Closed,
    Free,
}

/// A search for a port. A position counts through the source addresses, then through the ports.
pub(crate) struct Search {
    /// The tuple of replies at the position last looked at, and the row that goes with it.
    reply: Tuple,
    row: u32,
    syn: Syn,
    now: u32,
    sources: u32,
    /// The first and last port that are left to the host.
    host_ports: (u32, u32),
    /// The client's own port comes first, and will do unless it makes trouble.
    preserve: bool,
    next: u32,
    candidates: u32,
    /// How many ports in a row have met other ports' flows.
    collisions: u32,
    last: Candidate,
    best: Candidate,
    claimed: bool,
}

#[derive(Clone, Copy)]
struct Candidate {
    class: Class,
    state: State,
    position: u32,
}

impl Candidate {
    const NONE: Self = Self { class: Class::Held, state: State::EMPTY, position: 0 };
}

/// Opens a session on backend `id` for the packet of `flow`, and returns its row.
#[inline(never)]
pub fn open(
    frame: &mut impl Frame,
    tables: &impl Tables,
    flow: &Flow,
    id: Id,
    search: &mut Search,
) -> u32 {
    let Some(backend) = Backend::get(tables, id) else { return NONE };
    search.begin(frame, tables, flow, backend);
    // A search that fails looks at every port. Do that once a second at most.
    let this_second = u64::from(search.now) + 1;
    if backend.exhausted().get() == this_second {
        return NONE;
    }
    tables.repeat(PORTS * search.sources, &mut || search.step(tables, flow, backend));
    if !search.claimed && !search.claim(tables, flow) {
        if search.collisions >= CROWDED {
            backend.port_cursor().set(search.next.into());
        } else if !search.preserve {
            backend.exhausted().set(this_second);
        }
        return NONE;
    }
    if search.fill(tables, flow, backend, id) { search.row } else { NONE }
}

impl Search {
    pub(crate) const EMPTY: Self = Self {
        reply: Tuple::EMPTY,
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

    #[inline(never)]
    fn begin(
        &mut self,
        frame: &mut impl Frame,
        tables: &impl Tables,
        flow: &Flow,
        backend: Backend,
    ) {
        let (client, flags) = (&flow.packet.tuple, flow.service.flags());
        self.syn.read(frame, flow.packet);
        self.now = tables.now();
        self.sources = flow.service.source_count(flow.packet.family).max(1);
        self.preserve = flags.has(Flags::PRESERVE_CLIENT);
        let apart = self.preserve || flags.has(Flags::OWN_SOURCES);
        self.host_ports = if apart { (1, 0) } else { flow.root.host_ports() };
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
    fn step(&mut self, tables: &impl Tables, flow: &Flow, backend: Backend) -> bool {
        self.last.position = self.next;
        self.advance();
        self.look_at(tables, flow, self.last.position);
        self.judge(tables);
        if self.last.class == Class::Held || self.is_reserved(tables) {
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
        class < enough && self.candidates < CANDIDATES || !self.claim(tables, flow)
    }

    /// Tries to take the best port so far. If another core was quicker, the search goes on.
    #[inline(always)]
    fn claim(&mut self, tables: &impl Tables, flow: &Flow) -> bool {
        self.look_at(tables, flow, self.best.position);
        self.claimed = self.best.class != Class::Held
            && Session::get(tables, self.row)
                .is_some_and(|s| s.claim(tables, self.best.state, self.now));
        if !self.claimed {
            (self.best.class, self.candidates) = (Class::Held, 0);
        }
        self.claimed
    }

    /// Makes the claimed row the flow's session.
    #[inline(never)]
    fn fill(&self, tables: &impl Tables, flow: &Flow, backend: Backend, id: Id) -> bool {
        let Some(session) = Session::get(tables, self.row) else { return false };
        let hide_timestamps = self.best.class == Class::WithoutTimestamps;
        session.describe(&flow.packet.tuple, &self.reply, flow.key, hide_timestamps);
        tcp::begin(session, flow.packet);
        session.open(tables, id, self.now, backend.idle_timeout());
        index::insert(tables, flow.root, flow.key, self.row)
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
    fn look_at(&mut self, tables: &impl Tables, flow: &Flow, position: u32) {
        let family = flow.packet.family;
        if let Some(source) = flow.service.source(tables, family, position) {
            self.reply.destination = Address::load(source, 0);
        }
        let port = (position / self.sources.max(1)) as u16;
        self.reply.destination_port = port.wrapping_add(FIRST_PORT);
        self.row = session::row_of(flow.root, self.reply.key(flow.root.secret(), family));
    }

    /// Whether replies to `self.reply` would be taken for the host's, or for a service's.
    #[inline(always)]
    fn is_reserved(&self, tables: &impl Tables) -> bool {
        let (first, last) = self.host_ports;
        (first..=last).contains(&self.reply.destination_port.into())
            || service::find(tables, &self.reply).is_some()
    }

    /// Classes the port last looked at.
    #[inline(never)]
    fn judge(&mut self, tables: &impl Tables) {
        self.last.class = Class::Held;
        let is_same_port = session::carries(tables, self.row, Side::Backend, &self.reply);
        let Some(session) = Session::get(tables, self.row) else { return };
        let state = session.state();
        self.last.state = state;
        let is_udp = || {
            let backend = Backend::get(tables, state.backend());
            backend.is_some_and(|backend| backend.service().protocol == Protocol::Udp as u8)
        };
        let is_expired = state.left(self.now) == 0;
        self.last.class = match state.phase() {
            _ if state.has_rested(self.now, udp::REST) => Class::Free,
            _ if (!is_expired || udp::awaits_reply(session)) && is_udp() => Class::Held,
            _ if is_expired => Class::Free,
            Phase::Established | Phase::Closing => Class::Held,
            Phase::Opening => Class::HalfOpen,
            Phase::Closed if !is_same_port => Class::Unknown,
            Phase::Closed => match self.syn.reuse(session) {
                Reuse::Refused => Class::InTimeWait,
                Reuse::WithoutTimestamps => Class::WithoutTimestamps,
                Reuse::Accepted => Class::Closed,
            },
        };
        let collides = self.last.class == Class::Held && !is_same_port;
        self.collisions = if collides { self.collisions + 1 } else { 0 };
    }
}
