//! One NAT flow: its two tuples, the way back to its client, and how long it has left.
//!
//! ```text
//!         63     49   48   47     34 33  32 31           16 15           0
//!      0 │    backend    │ generation │ phase │         deadline          │
//!      1 │ index tag │ t │    source port     │ service port │ client port │
//!  2..=3 │                   the client's address                          │
//!  4..=5 │            the source address that the backend sees             │
//!  6..=8 │                 the way back to the client                      │
//! 9..=10 │          the client's progress, then the backend's              │
//!     11 │                       TCP's notes                               │
//! ```
//!
//! `t` is set if the SYN's timestamps are hidden from the backend.

use core::cmp::Ordering;
use core::sync::atomic::AtomicU64;

use crate::access::Word;
use crate::state::backend::{BackendId, BackendRow};
use crate::state::clock::slack;
use crate::state::words::{Bits, Row};
use crate::state::{Arrays, Map};
use crate::wire::{Address, Hop, Tuple};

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
    pub(crate) fn other(self) -> Self {
        if self == Self::Client { Self::Backend } else { Self::Client }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SessionPhase {
    /// The handshake is not complete; for UDP, one datagram was seen.
    Opening = 0,
    Established = 1,
    /// One side has finished sending.
    Closing = 2,
    /// Only late packets are expected.
    Closed = 3,
}

impl SessionPhase {
    #[inline(always)]
    pub(crate) fn timeout(self, idle_timeout: u32) -> u32 {
        match self {
            Self::Opening => idle_timeout.min(OPENING_TIMEOUT),
            Self::Established | Self::Closing => idle_timeout,
            Self::Closed => CLOSED_TIMEOUT,
        }
    }

    /// When a session in this phase expires, if it has a packet `now` and none after.
    #[inline(always)]
    pub(crate) fn deadline(self, now: u32, idle_timeout: u32) -> u32 {
        let timeout = self.timeout(idle_timeout);
        now + timeout + slack(timeout)
    }
}

/// A row's backend, phase and deadline, in one word. It changes only by exchange, so one CPU wins any race.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionState(u64);

impl SessionState {
    pub(crate) const EMPTY: Self = Self(0);
    const DEADLINE: Bits = Bits::new(0, 32);
    const PHASE: Bits = Bits::new(32, 2);
    /// Tells a session from the one before it in the row, which may look just the same.
    const GENERATION: Bits = Bits::new(34, 14);
    const BACKEND: Bits = Bits::new(48, 16);

    #[inline(always)]
    fn with(self, backend: BackendId, phase: SessionPhase, deadline: u32) -> Self {
        let word = Self::DEADLINE.put(deadline)
            | Self::PHASE.put(phase as u8)
            | Self::BACKEND.put(backend.0);
        Self(word | Self::GENERATION.put(Self::GENERATION.of(self.0)))
    }

    #[inline(always)]
    pub fn backend(self) -> BackendId {
        BackendId(Self::BACKEND.of(self.0) as u16)
    }

    #[inline(always)]
    pub fn phase(self) -> SessionPhase {
        match Self::PHASE.of(self.0) {
            0 => SessionPhase::Opening,
            1 => SessionPhase::Established,
            2 => SessionPhase::Closing,
            _ => SessionPhase::Closed,
        }
    }

    /// The seconds until the session expires; 0 if it has, or if there is none.
    #[inline(always)]
    pub fn left(self, now: u32) -> u32 {
        self.deadline().saturating_sub(now)
    }

    #[inline(always)]
    pub(crate) fn deadline(self) -> u32 {
        Self::DEADLINE.of(self.0) as u32
    }

    /// Whether the session expired at least `seconds` ago, or there is none.
    #[inline(always)]
    pub(crate) fn has_been_expired_for(self, now: u32, seconds: u32) -> bool {
        self.0 == 0 || self.left(now.saturating_sub(seconds)) == 0
    }
}

#[derive(Clone, Copy)]
pub struct NatSession<'a>(pub &'a Row<12>);

impl<'a> NatSession<'a> {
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
    pub fn get(arrays: &'a impl Arrays, row: u32) -> Option<Self> {
        arrays.row(Map::Sessions, row).map(Self)
    }

    #[inline(always)]
    pub fn state(self) -> SessionState {
        SessionState(self.0[Self::STATE].get())
    }

    /// Takes the row from whoever had it in state `seen`. Until [`Self::open`] it has no backend,
    /// so it matches no packet, and counts as established, so nobody else takes it.
    #[inline(always)]
    pub(crate) fn claim(self, arrays: &impl Arrays, seen: SessionState, now: u32) -> bool {
        let next =
            SessionState(SessionState::GENERATION.put(SessionState::GENERATION.of(seen.0) + 1));
        let claimed = next.with(BackendId::NONE, SessionPhase::Established, now + 2);
        arrays.exchange(&self.0[Self::STATE], seen.0, claimed.0)
    }

    /// Fills in a claimed row. `reply` is the tuple that the backend's packets will carry.
    #[inline(always)]
    pub(crate) fn describe(self, client: &Tuple, reply: &Tuple, key: u64, hide_timestamps: bool) {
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

    /// Lets packets find a row that was claimed and filled in.
    #[inline(always)]
    pub(crate) fn open(
        self,
        arrays: &impl Arrays,
        backend: BackendId,
        phase: SessionPhase,
        deadline: u32,
    ) -> bool {
        let claimed = self.state();
        let open = claimed.with(backend, phase, deadline);
        // An exchange, since it is the only write that eBPF orders after those before it.
        arrays.exchange(&self.0[Self::STATE], claimed.0, open.0)
    }

    /// Moves from state `seen` to `phase`, and keeps the session from expiring.
    #[inline(always)]
    pub(crate) fn enter(self, arrays: &impl Arrays, seen: SessionState, phase: SessionPhase) {
        let Some(backend) = BackendRow::get(arrays, seen.backend()) else { return };
        let (now, timeout) = (arrays.now(), phase.timeout(backend.idle_timeout()));
        if seen.backend() != BackendId::NONE && (phase != seen.phase() || seen.left(now) <= timeout)
        {
            self.move_to(arrays, seen, phase, now + timeout + slack(timeout));
            if phase == SessionPhase::Closed {
                backend.note_closed_flow();
            }
        }
    }

    /// Gives a session in state `seen` this phase and deadline.
    #[inline(always)]
    pub(crate) fn move_to(
        self,
        arrays: &impl Arrays,
        seen: SessionState,
        phase: SessionPhase,
        deadline: u32,
    ) {
        let (place, next) = (&self.0[Self::STATE], seen.with(seen.backend(), phase, deadline));
        if !arrays.exchange(place, seen.0, next.0) && phase != seen.phase() {
            // If the other side only moved the deadline, the new phase still stands.
            let moved = place.get();
            if SessionState::DEADLINE.replace(moved, 0_u32)
                == SessionState::DEADLINE.replace(seen.0, 0_u32)
            {
                arrays.exchange(place, moved, next.0);
            }
        }
    }

    /// Moves on to `phase` and to `deadline`, where those are later than what the session has.
    pub(crate) fn catch_up(self, arrays: &impl Arrays, phase: SessionPhase, deadline: u32) {
        loop {
            let seen = self.state();
            let deadline = match seen.phase().cmp(&phase) {
                Ordering::Less => deadline,
                Ordering::Equal => deadline.max(seen.deadline()),
                Ordering::Greater => return,
            };
            if arrays.exchange(
                &self.0[Self::STATE],
                seen.0,
                seen.with(seen.backend(), phase, deadline).0,
            ) {
                return;
            }
        }
    }

    /// Expires now, unless the session has moved on from state `seen`.
    #[inline(always)]
    pub(crate) fn abandon(self, arrays: &impl Arrays, seen: SessionState) {
        arrays.exchange(
            &self.0[Self::STATE],
            seen.0,
            SessionState::DEADLINE.replace(seen.0, 0_u32),
        );
    }

    /// The tuple that packets from `side` carry when they arrive.
    #[inline(always)]
    pub fn tuple_from(self, side: Side, backend: BackendRow) -> Tuple {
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
    pub(crate) fn may_have_tag(self, tag: u64) -> bool {
        Self::INDEX_TAG.of(self.0[Self::PORTS].get() ^ Self::INDEX_TAG.put(tag)) == 0
    }

    #[inline(always)]
    pub(crate) fn hides_timestamps(self) -> bool {
        Self::HIDES_TIMESTAMPS.of(self.0[Self::PORTS].get()) != 0
    }

    #[inline(always)]
    pub(crate) fn way_back(self) -> Hop {
        Hop::load(self.0, Self::WAY_BACK)
    }

    #[inline(always)]
    pub(crate) fn set_way_back(self, hop: &Hop) {
        hop.store(self.0, Self::WAY_BACK);
    }

    /// How far one side has got: TCP's numbers, or a count of datagrams. Only that side's packets
    /// write it.
    #[inline(always)]
    pub(crate) fn progress(self, side: Side) -> &'a AtomicU64 {
        if side == Side::Client {
            &self.0[Self::CLIENT_PROGRESS]
        } else {
            &self.0[Self::BACKEND_PROGRESS]
        }
    }

    /// What TCP knows of the connection as a whole.
    #[inline(always)]
    pub(crate) fn notes(self) -> &'a AtomicU64 {
        &self.0[Self::NOTES]
    }
}

/// The port on `backend` for a client that asked for `service_port`.
#[inline(always)]
pub(crate) fn backend_port(backend: BackendRow, service_port: u16) -> u16 {
    if backend.port() == 0 { service_port } else { backend.port() }
}

/// Whether `row` holds a session whose packets from `side` have `tuple`, and that had not expired
/// at second `time`.
#[inline(never)]
pub(crate) fn carries(
    arrays: &impl Arrays,
    row: u32,
    side: Side,
    tuple: &Tuple,
    time: u32,
) -> bool {
    let Some(session) = NatSession::get(arrays, row) else { return false };
    let state = session.state();
    state.left(time) > 0
        && BackendRow::get(arrays, state.backend())
            .is_some_and(|b| session.tuple_from(side, b) == *tuple)
}
