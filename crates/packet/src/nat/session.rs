//! One NAT flow: its two tuples, the way back to its client, and how long it has left.

use core::sync::atomic::AtomicU64;

use crate::backend::{Backend, Hop, Id};
use crate::hash::spread;
use crate::tables::{Bits, Map, Root, Row, Word, slack};
use crate::{Address, Tables, Tuple};

/// Timeouts in seconds. The first is capped by the idle timeout.
const OPENING_TIMEOUT: u32 = 30;
/// As long as Linux stays in TIME_WAIT.
const CLOSED_TIMEOUT: u32 = 60;

/// The end of a session that a packet comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Backend,
}

impl Side {
    #[inline(always)]
    pub(super) fn other(self) -> Self {
        if self == Self::Client { Self::Backend } else { Self::Client }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The handshake is not complete; for UDP, one datagram was seen.
    Opening = 0,
    Established = 1,
    /// One side has finished sending.
    Closing = 2,
    /// Only late packets are expected.
    Closed = 3,
}

impl Phase {
    #[inline(always)]
    pub(super) fn timeout(self, idle_timeout: u32) -> u32 {
        match self {
            Self::Opening => idle_timeout.min(OPENING_TIMEOUT),
            Self::Established | Self::Closing => idle_timeout,
            Self::Closed => CLOSED_TIMEOUT,
        }
    }
}

/// The word that says whose a row is. It changes only by exchange, so one core wins any race.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(u64);

impl State {
    pub(super) const EMPTY: Self = Self(0);
    const DEADLINE: Bits = Bits::new(0, 32);
    const PHASE: Bits = Bits::new(32, 2);
    /// Tells a session from the one before it in the row, which may look just the same.
    const GENERATION: Bits = Bits::new(34, 14);
    const BACKEND: Bits = Bits::new(48, 16);

    #[inline(always)]
    fn with(self, backend: Id, phase: Phase, now: u32, timeout: u32) -> Self {
        let word = Self::DEADLINE.put(now + timeout + slack(timeout))
            | Self::PHASE.put(phase as u8)
            | Self::BACKEND.put(backend.0);
        Self(word | Self::GENERATION.put(Self::GENERATION.of(self.0)))
    }

    #[inline(always)]
    pub fn backend(self) -> Id {
        Id(Self::BACKEND.of(self.0) as u16)
    }

    #[inline(always)]
    pub fn phase(self) -> Phase {
        match Self::PHASE.of(self.0) {
            0 => Phase::Opening,
            1 => Phase::Established,
            2 => Phase::Closing,
            _ => Phase::Closed,
        }
    }

    /// The seconds until the session expires; 0 if it has, or if there is none.
    #[inline(always)]
    pub fn left(self, now: u32) -> u32 {
        (Self::DEADLINE.of(self.0) as u32).saturating_sub(now)
    }

    /// Whether the session expired at least so many `seconds` ago, or there is none.
    #[inline(always)]
    pub(super) fn has_rested(self, now: u32, seconds: u32) -> bool {
        self.0 == 0 || self.left(now.saturating_sub(seconds)) == 0
    }
}

#[derive(Clone, Copy)]
pub struct Session<'a>(pub &'a Row<12>);

impl<'a> Session<'a> {
    const STATE: usize = 0;
    const PORTS: usize = 1;
    const CLIENT: usize = 2;
    const SOURCE: usize = 4;
    const WAY_BACK: usize = 6;
    const CLIENT_PROGRESS: usize = 9;
    const BACKEND_PROGRESS: usize = 10;
    const NOTES: usize = 11;

    const CLIENT_PORT: Bits = Bits::new(0, 16);
    const SERVICE_PORT: Bits = Bits::new(16, 16);
    const SOURCE_PORT: Bits = Bits::new(32, 16);
    const HIDES_TIMESTAMPS: Bits = Bits::new(48, 1);
    /// Part of the key under which the index holds the session.
    const INDEX_TAG: Bits = Bits::new(49, 15);

    #[inline(always)]
    pub fn get(tables: &'a impl Tables, row: u32) -> Option<Self> {
        tables.row(Map::Sessions, row).map(Self)
    }

    #[inline(always)]
    pub fn state(self) -> State {
        State(self.0[Self::STATE].get())
    }

    /// Takes the row from whoever had it in state `seen`. Until [`Self::open`] it has no backend,
    /// so it matches no packet, and counts as established, so nobody else takes it.
    #[inline(always)]
    pub(super) fn claim(self, tables: &impl Tables, seen: State, now: u32) -> bool {
        let next = State(State::GENERATION.put(State::GENERATION.of(seen.0) + 1));
        let claimed = next.with(Id::NONE, Phase::Established, now, 1);
        tables.exchange(&self.0[Self::STATE], seen.0, claimed.0)
    }

    /// Fills in a claimed row. `reply` is the tuple that the backend's packets will carry.
    #[inline(always)]
    pub(super) fn describe(self, client: &Tuple, reply: &Tuple, key: u64, hide_timestamps: bool) {
        client.source.store(self.0, Self::CLIENT);
        reply.destination.store(self.0, Self::SOURCE);
        Hop::default().store(self.0, Self::WAY_BACK);
        self.0[Self::PORTS].set(
            Self::CLIENT_PORT.put(client.source_port)
                | Self::SERVICE_PORT.put(client.destination_port)
                | Self::SOURCE_PORT.put(reply.destination_port)
                | Self::HIDES_TIMESTAMPS.put(hide_timestamps)
                | Self::INDEX_TAG.put(key),
        );
    }

    #[inline(always)]
    pub(super) fn open(self, tables: &impl Tables, backend: Id, now: u32, idle_timeout: u32) {
        let claimed = self.state();
        let open = claimed.with(backend, Phase::Opening, now, Phase::Opening.timeout(idle_timeout));
        // An exchange, since it is the only write that eBPF orders after those before it.
        tables.exchange(&self.0[Self::STATE], claimed.0, open.0);
    }

    /// Moves from state `seen` to `phase`, and keeps the session from expiring.
    #[inline(always)]
    pub(super) fn enter(self, tables: &impl Tables, seen: State, phase: Phase) {
        let Some(backend) = Backend::get(tables, seen.backend()) else { return };
        let (now, timeout) = (tables.now(), phase.timeout(backend.idle_timeout()));
        if seen.backend() == Id::NONE || phase == seen.phase() && seen.left(now) > timeout {
            return;
        }
        let place = &self.0[Self::STATE];
        let next = seen.with(seen.backend(), phase, now, timeout);
        if !tables.exchange(place, seen.0, next.0) && phase != seen.phase() {
            // If the other side only moved the deadline, the new phase still stands.
            let moved = place.get();
            if State::DEADLINE.replace(moved, 0_u32) == State::DEADLINE.replace(seen.0, 0_u32) {
                tables.exchange(place, moved, next.0);
            }
        }
        if phase == Phase::Closed {
            super::note_closed(backend);
        }
    }

    /// Expires now, unless the session has moved on from state `seen`.
    #[inline(always)]
    pub(super) fn abandon(self, tables: &impl Tables, seen: State) {
        tables.exchange(&self.0[Self::STATE], seen.0, State::DEADLINE.replace(seen.0, 0_u32));
    }

    /// The tuple that packets from `side` carry when they arrive.
    #[inline(always)]
    pub fn tuple_from(self, side: Side, backend: Backend) -> Tuple {
        let (ports, service) = (self.0[Self::PORTS].get(), backend.service());
        let service_port = Self::SERVICE_PORT.of(ports) as u16;
        match side {
            Side::Client => Tuple {
                source: Address::load(self.0, Self::CLIENT),
                destination: service.address,
                source_port: Self::CLIENT_PORT.of(ports) as u16,
                destination_port: service_port,
                protocol: service.protocol,
            },
            Side::Backend => Tuple {
                source: backend.address(),
                destination: Address::load(self.0, Self::SOURCE),
                source_port: backend_port(backend, service_port),
                destination_port: Self::SOURCE_PORT.of(ports) as u16,
                protocol: service.protocol,
            },
        }
    }

    /// Whether the index may hold this session under a key that ends in `tag`.
    #[inline(always)]
    pub(super) fn may_have_tag(self, tag: u64) -> bool {
        Self::INDEX_TAG.of(self.0[Self::PORTS].get() ^ Self::INDEX_TAG.put(tag)) == 0
    }

    #[inline(always)]
    pub(super) fn hides_timestamps(self) -> bool {
        Self::HIDES_TIMESTAMPS.of(self.0[Self::PORTS].get()) != 0
    }

    #[inline(always)]
    pub(super) fn way_back(self) -> Hop {
        Hop::load(self.0, Self::WAY_BACK)
    }

    #[inline(always)]
    pub(super) fn set_way_back(self, hop: &Hop) {
        hop.store(self.0, Self::WAY_BACK);
    }

    /// How far one side has got: TCP's numbers, or a count of datagrams. Only that side's packets
    /// write it.
    #[inline(always)]
    pub(super) fn progress(self, side: Side) -> &'a AtomicU64 {
        if side == Side::Client {
            &self.0[Self::CLIENT_PROGRESS]
        } else {
            &self.0[Self::BACKEND_PROGRESS]
        }
    }

    /// What TCP knows of the connection as a whole.
    #[inline(always)]
    pub(super) fn notes(self) -> &'a AtomicU64 {
        &self.0[Self::NOTES]
    }
}

/// The port on `backend` for a client that asked for `service_port`.
#[inline(always)]
pub(super) fn backend_port(backend: Backend, service_port: u16) -> u16 {
    if backend.port() == 0 { service_port } else { backend.port() }
}

/// The row of the session whose replies have the tuple with this key.
#[inline(always)]
pub(super) fn row_of(root: Root, key: u64) -> u32 {
    spread(key, root.sizes().sessions)
}

/// Whether `row` holds a session, not expired, whose packets from `side` have `tuple`.
#[inline(never)]
pub(super) fn carries(tables: &impl Tables, row: u32, side: Side, tuple: &Tuple) -> bool {
    let Some(session) = Session::get(tables, row) else { return false };
    let state = session.state();
    state.left(tables.now()) > 0
        && Backend::get(tables, state.backend())
            .is_some_and(|b| session.tuple_from(side, b) == *tuple)
}
