//! A TCP connection's state as named fields, for moving it between tables.

use super::session::{NatSession, SessionPhase, Side};
use super::tcp_state::{
    ACKNOWLEDGED, ANSWERED, BACKEND_WAITS, END, FINISHED, HAS_TIMESTAMP, SENT_FIN, SENT_RESET,
    STRAYED, TIMESTAMP, flag, is_answered, is_near,
};
use crate::access::Word;

/// What is known about a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpState {
    pub client: TcpSide,
    pub backend: TcpSide,
    /// The backend has answered the SYN.
    pub is_answered: bool,
    /// The backend closed first, so it is the one in TIME_WAIT.
    pub backend_waits: bool,
    /// The client's last timestamp, once the connection is ending.
    pub timestamp: Option<u32>,
    /// The SYN's timestamps are hidden from the backend.
    pub hides_timestamps: bool,
}

/// What is known about one side of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpSide {
    /// The last number that it acknowledged.
    pub acknowledged: u32,
    /// The number after the furthest data that it sent, or after its FIN or its reset.
    pub end: u32,
    pub sent_fin: bool,
    pub sent_reset: bool,
    /// The other side has acknowledged its FIN.
    pub is_finished: bool,
    /// Its FIN or its reset lay outside the window, so `end` may be forged.
    pub has_strayed: bool,
}

impl TcpState {
    pub(super) fn read(session: NatSession) -> Self {
        let notes = session.notes().get();
        let side = |side| {
            let (word, has) =
                (session.progress(side).get(), |flags| notes & flag(side, flags) != 0);
            TcpSide {
                acknowledged: ACKNOWLEDGED.of(word) as u32,
                end: END.of(word) as u32,
                sent_fin: has(SENT_FIN),
                sent_reset: has(SENT_RESET),
                is_finished: has(FINISHED),
                has_strayed: has(STRAYED),
            }
        };
        Self {
            client: side(Side::Client),
            backend: side(Side::Backend),
            is_answered: is_answered(session),
            backend_waits: notes & BACKEND_WAITS != 0,
            timestamp: (notes & HAS_TIMESTAMP != 0).then_some(TIMESTAMP.of(notes) as u32),
            hides_timestamps: session.hides_timestamps(),
        }
    }

    pub(super) fn write(&self, session: NatSession) {
        let when = |is_set, flags| if is_set { flags } else { 0 };
        let mut notes = when(self.is_answered, flag(Side::Backend, ANSWERED))
            | when(self.backend_waits, BACKEND_WAITS)
            | self.timestamp.map_or(0, |timestamp| HAS_TIMESTAMP | TIMESTAMP.put(timestamp));
        for (side, known) in [(Side::Client, self.client), (Side::Backend, self.backend)] {
            session.progress(side).set(ACKNOWLEDGED.put(known.acknowledged) | END.put(known.end));
            let flags = when(known.sent_fin, SENT_FIN)
                | when(known.sent_reset, SENT_RESET)
                | when(known.is_finished, FINISHED)
                | when(known.has_strayed, STRAYED);
            notes |= flag(side, flags);
        }
        session.notes().set(notes);
    }

    /// Joins what two tables know, where each has seen some of the connection's packets.
    pub(super) fn merged(self, other: Self) -> Self {
        // 0 is what a side has before its first packet.
        let later = |a: u32, b: u32| {
            if a == 0 || b != 0 && b.wrapping_sub(a).cast_signed() > 0 { b } else { a }
        };
        let side = |a: TcpSide, b: TcpSide| TcpSide {
            acknowledged: later(a.acknowledged, b.acknowledged),
            end: later(a.end, b.end),
            sent_fin: a.sent_fin || b.sent_fin,
            sent_reset: a.sent_reset || b.sent_reset,
            is_finished: a.is_finished || b.is_finished,
            has_strayed: a.has_strayed || b.has_strayed,
        };
        Self {
            client: side(self.client, other.client),
            backend: side(self.backend, other.backend),
            is_answered: self.is_answered || other.is_answered,
            backend_waits: self.backend_waits || other.backend_waits,
            timestamp: self.timestamp.or(other.timestamp),
            ..self
        }
    }

    /// The phase that these numbers prove the connection to have reached.
    pub(super) fn least_phase(&self) -> SessionPhase {
        let Self { client, backend, .. } = self;
        let is_finished = |side: &TcpSide, other: &TcpSide| {
            side.is_finished || side.sent_fin && other.acknowledged == side.end
        };
        match (is_finished(client, backend), is_finished(backend, client)) {
            (true, true) => SessionPhase::Closed,
            (true, _) | (_, true) => SessionPhase::Closing,
            _ if self.is_answered && is_near(backend.end.into(), client.acknowledged.into()) => {
                SessionPhase::Established
            }
            _ => SessionPhase::Opening,
        }
    }
}
