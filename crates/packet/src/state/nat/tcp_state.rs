//! Follows a TCP connection from both sides, far enough to know when its port is free.
//!
//! A FIN or a reset counts only once it agrees with what the *other* side has acknowledged, or
//! with the data that has followed on from there. Someone who forges packets from one side cannot
//! move either.
//!
//! ```text
//!             63             32 31     18  17    16    15    8 7     0
//! each side │       end        │             acknowledged             │
//!     notes │ client timestamp │        │ waits │ has │ backend │ client │
//! ```
//!
//! `tcp_record.rs` says what these fields mean.

use super::session::{NatSession, SessionPhase, Side};
use crate::access::Word;
use crate::state::words::{Bits, HIGH, LOW};
use crate::wire::header::tcp;
use crate::wire::parse::Packet;
use crate::wire::{Frame, timestamps};

/// How far past the data that is known a sequence number is taken to be in the window.
const WINDOW: u32 = 1 << 16;
/// The same while data is on its way, when loss and reordering leave gaps. A connection that is
/// busy soon shows that a forged reset was not meant.
const BUSY_WINDOW: u32 = 1 << 23;
/// The most data that can be on its way (RFC 7323 2.3).
const MAX_IN_FLIGHT: u32 = 1 << 30;

pub(super) const ACKNOWLEDGED: Bits = LOW;
pub(super) const END: Bits = HIGH;

// Both sides write the notes, but only when a connection starts and ends. If one side's write undoes
// the other's, the session only waits longer to expire.
pub(super) const ANSWERED: u64 = 1;
pub(super) const SENT_FIN: u64 = 2;
pub(super) const SENT_RESET: u64 = 4;
pub(super) const FINISHED: u64 = 8;
pub(super) const STRAYED: u64 = 16;
pub(super) const HAS_TIMESTAMP: u64 = 1 << 16;
pub(super) const BACKEND_WAITS: u64 = 1 << 17;
pub(super) const TIMESTAMP: Bits = HIGH;

#[inline(always)]
pub(super) const fn flag(side: Side, flags: u64) -> u64 {
    flags << (8 * side as u32)
}

/// Starts following a connection from its SYN.
#[inline(always)]
pub fn begin(session: NatSession, syn: &Packet) {
    session.progress(Side::Client).set(END.put(syn.sequence));
    session.progress(Side::Backend).set(0);
    session.notes().set(0);
}

#[inline(always)]
pub fn is_same_syn(session: NatSession, syn: &Packet) -> bool {
    END.of(session.progress(Side::Client).get()) == u64::from(syn.sequence)
}

#[inline(always)]
pub fn is_answered(session: NatSession) -> bool {
    session.notes().get() & flag(Side::Backend, ANSWERED) != 0
}

/// Notes a packet from `side`, and returns the phase that the connection is now in.
#[inline(always)]
pub fn observe(
    frame: &mut impl Frame,
    session: NatSession,
    packet: &Packet,
    side: Side,
    phase: SessionPhase,
) -> SessionPhase {
    let (own, other) = (note_ack(session, packet, side), session.progress(side.other()).get());
    let before = session.notes().get();
    if phase == SessionPhase::Opening {
        let answered = is_answered(session);
        match side {
            Side::Backend if packet.has(tcp::RST) => return SessionPhase::Closed,
            Side::Backend if packet.has(tcp::SYN) => {
                session.progress(side).set(END.replace(own, packet.sequence_end()));
                session.notes().set(before | flag(side, ANSWERED));
                return phase;
            }
            Side::Client if packet.has(tcp::RST) => {
                let valid = answered && is_near(ACKNOWLEDGED.of(other), packet.sequence.into());
                return if valid { SessionPhase::Closed } else { phase };
            }
            Side::Client if answered && is_near(END.of(other), ACKNOWLEDGED.of(own)) => {}
            _ => return phase,
        }
    } else if !packet.has(tcp::FIN | tcp::RST) {
        note_data(session, packet, side, (own, other), before);
        if !is_ending(before) {
            return phase;
        }
    }
    track_close(frame, session, packet, side, phase == SessionPhase::Closed)
}

/// Notes a packet of an established connection, unless it needs more than that. It makes no call.
#[inline(always)]
pub fn observe_plain(session: NatSession, packet: &Packet, side: Side) -> Option<()> {
    let notes = session.notes().get();
    (!packet.has(tcp::SYN | tcp::FIN | tcp::RST) && !is_ending(notes)).then(|| {
        let words = (note_ack(session, packet, side), session.progress(side.other()).get());
        note_data(session, packet, side, words, notes);
    })
}

#[inline(always)]
fn is_ending(notes: u64) -> bool {
    notes & !flag(Side::Backend, ANSWERED) != 0
}

/// Returns the word of `side`, with what the packet acknowledges.
#[inline(always)]
fn note_ack(session: NatSession, packet: &Packet, side: Side) -> u64 {
    let mut own = session.progress(side).get();
    if packet.has(tcp::ACK) && !packet.has(tcp::RST) {
        own = ACKNOWLEDGED.replace(own, packet.acknowledged);
        session.progress(side).set(own);
    }
    own
}

/// Moves the end of the data from `side` on, if the packet lies in the window.
#[inline(always)]
fn note_data(
    session: NatSession,
    packet: &Packet,
    side: Side,
    (own, other): (u64, u64),
    notes: u64,
) {
    let (start, known) = (ACKNOWLEDGED.of(other) as u32, in_flight(own, other, notes, side));
    let has_ended = notes & flag(side, SENT_FIN | SENT_RESET) != 0;
    let reach = packet.sequence_end().wrapping_sub(start);
    if !has_ended && packet.sequence.wrapping_sub(start) < window(known) && reach > known {
        session.progress(side).set(END.replace(own, packet.sequence_end()));
    }
}

/// Follows the end of a connection.
#[inline(never)]
fn track_close(
    frame: &mut impl Frame,
    session: NatSession,
    packet: &Packet,
    side: Side,
    closed: bool,
) -> SessionPhase {
    let (mut own, other) = (session.progress(side).get(), session.progress(side.other()).get());
    let before = session.notes().get();
    let has = |notes: u64, side, flags| notes & flag(side, flags) != 0;
    let has_data = packet.length != packet.headers_len();
    let behind = (END.of(own) as u32).wrapping_sub(packet.sequence_end());
    // The reset has overtaken this data.
    if closed && has(before, side, SENT_RESET) && has_data && behind < BUSY_WINDOW {
        return SessionPhase::Closed;
    }
    // If this side sends more after a reset, the reset was forged or stale. Forget it.
    let mut notes = before & !flag(side, SENT_RESET);
    if has(notes, side.other(), SENT_FIN) && ACKNOWLEDGED.of(own) == END.of(other) {
        notes |= flag(side.other(), FINISHED);
    }
    let ahead = packet.sequence.wrapping_sub(ACKNOWLEDGED.of(other) as u32);
    let fits = ahead < window(in_flight(own, other, before, side));
    if packet.has(tcp::FIN | tcp::RST) {
        notes = notes & !flag(side, STRAYED) | if fits { 0 } else { flag(side, STRAYED) };
    }
    if packet.has(tcp::RST) {
        own = END.replace(own, packet.sequence);
        notes |= flag(side, SENT_RESET);
    } else if packet.has(tcp::FIN) && !has(notes, side, FINISHED) {
        own = END.replace(own, packet.sequence_end());
        notes |= flag(side, SENT_FIN);
        // The two FINs may cross, and then both sides wait.
        if side == Side::Backend && !has(notes, Side::Client, FINISHED) {
            notes |= BACKEND_WAITS;
        }
    }
    if side == Side::Client
        && notes & (flag(side, SENT_FIN) | BACKEND_WAITS) != 0
        && let Some(timestamp) = timestamps::read(frame, packet)
    {
        notes = TIMESTAMP.replace(notes | HAS_TIMESTAMP, timestamp);
    }
    session.progress(side).set(own);
    if notes != before {
        session.notes().set(notes);
    }

    let reset = packet.has(tcp::RST) && fits
        || has(notes, side.other(), SENT_RESET) && is_near(ACKNOWLEDGED.of(own), END.of(other));
    // Only the side that seemed to reset can show that it is still there.
    let revived = has(before, side, SENT_RESET) && !packet.has(tcp::RST);
    match (has(notes, side, FINISHED), has(notes, side.other(), FINISHED)) {
        _ if reset || closed && !revived => SessionPhase::Closed,
        (true, true) => SessionPhase::Closed,
        (false, false) => SessionPhase::Established,
        _ => SessionPhase::Closing,
    }
}

/// How far the data of `side`, whose word is `own`, is known to reach beyond what was acknowledged.
#[inline(always)]
fn in_flight(own: u64, other: u64, notes: u64, side: Side) -> u32 {
    let ahead = (END.of(own) as u32).wrapping_sub(ACKNOWLEDGED.of(other) as u32);
    if ahead < MAX_IN_FLIGHT && notes & flag(side, STRAYED) == 0 { ahead } else { 0 }
}

/// How far beyond the last acknowledgement a packet may start, with so much data on its way.
#[inline(always)]
fn window(in_flight: u32) -> u32 {
    if in_flight == 0 { WINDOW } else { in_flight + BUSY_WINDOW }
}

/// The sequence number, acknowledgement and flags that the next packet from `side` may have. It
/// may or may not have received the data that it has not acknowledged, and takes only a reset with
/// exactly the right number (RFC 5961 3.2).
pub fn next_packets(
    session: NatSession,
    side: Side,
    phase: SessionPhase,
) -> impl Iterator<Item = (u32, u32, u8)> {
    let (own, other) = (session.progress(side).get(), session.progress(side.other()).get());
    let (seen, syn) =
        (ACKNOWLEDGED.of(own) as u32, END.of(session.progress(Side::Client).get()) as u32);
    let more = in_flight(other, own, session.notes().get(), side.other());
    let packets = match (phase, side) {
        (SessionPhase::Opening, Side::Client) => [Some((syn, 0, tcp::SYN)), None],
        (SessionPhase::Opening, Side::Backend) => [Some((0, syn.wrapping_add(1), tcp::ACK)), None],
        _ => {
            [Some((0, seen, tcp::ACK)), (more > 0).then(|| (0, seen.wrapping_add(more), tcp::ACK))]
        }
    };
    packets.into_iter().flatten()
}

/// Whether `number` is `start` or a little after it.
#[inline(always)]
pub(super) fn is_near(start: u64, number: u64) -> bool {
    (number as u32).wrapping_sub(start as u32) < WINDOW
}

/// What a backend would make of a SYN on the port of a closed connection.
pub enum Reuse {
    Accepted,
    WithoutTimestamps,
    Refused,
}

/// What decides whether a backend in TIME_WAIT takes a SYN.
pub struct Syn {
    sequence: u32,
    timestamp: u32,
    has_timestamp: bool,
}

impl Syn {
    pub const EMPTY: Self = Self { sequence: 0, timestamp: 0, has_timestamp: false };

    #[inline(always)]
    pub fn read(&mut self, frame: &mut impl Frame, packet: &Packet) {
        let timestamp = timestamps::read(frame, packet);
        self.sequence = packet.sequence;
        (self.has_timestamp, self.timestamp) = (timestamp.is_some(), timestamp.unwrap_or(0));
    }

    /// RFC 6191 2: where both connections have timestamps the new one must be later, and
    /// otherwise the sequence number must. Two clients' clocks have nothing in common, but
    /// sequence numbers are random, so among a few ports there is one that suits.
    #[inline(always)]
    pub fn reuse(&self, closed: NatSession) -> Reuse {
        let notes = closed.notes().get();
        let is_later = |new: u32, old: u64| new.wrapping_sub(old as u32).cast_signed() > 0;
        let later_sequence =
            is_later(self.sequence, ACKNOWLEDGED.of(closed.progress(Side::Backend).get()));
        let by_timestamps = self.has_timestamp && notes & HAS_TIMESTAMP != 0;
        if notes & BACKEND_WAITS == 0
            || by_timestamps && is_later(self.timestamp, TIMESTAMP.of(notes))
        {
            Reuse::Accepted
        } else if !later_sequence {
            Reuse::Refused
        } else if by_timestamps {
            Reuse::WithoutTimestamps
        } else {
            Reuse::Accepted
        }
    }
}
