//! Ends a TCP session from outside, by a reset to each end. The daemon sends them.

use super::session::{NatSession, SessionPhase, SessionState, Side};
use super::tcp_state;
use crate::state::Arrays;
use crate::state::backend::BackendRow;
use crate::wire::header::{ethernet, ipv6, tcp};
use crate::wire::parse::Packet;
use crate::wire::{Buffer, Hop, answer};

/// A frame to send by the interface of `hop`, with its VLAN tag.
pub struct Reset {
    pub hop: Hop,
    memory: [u8; ethernet::LEN + ipv6::LEN + tcp::LEN],
    len: usize,
}

impl Reset {
    pub fn frame(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

/// Closes a session that was `seen` open, and hands `send` the resets for its two ends.
pub fn end(
    arrays: &impl Arrays,
    session: NatSession,
    seen: SessionState,
    mut send: impl FnMut(Reset),
) {
    let Some(backend) = BackendRow::get(arrays, seen.backend()) else { return };
    for (side, hop) in [(Side::Client, session.way_back()), (Side::Backend, backend.hop())] {
        let tuple = session.tuple_from(side, backend);
        let family = tuple.source.family();
        for (sequence, acknowledged, tcp_flags) in
            tcp_state::next_packets(session, side, seen.phase())
        {
            // A reset is the answer to the packet that this side would send next.
            let transport = (ethernet::LEN + family.header_len()) as u32;
            let payload = transport + tcp::LEN as u32;
            let length = payload - ethernet::LEN as u32;
            let packet = Packet {
                tuple,
                family,
                tcp_flags,
                length,
                transport,
                payload,
                sequence,
                acknowledged,
                ..Packet::EMPTY
            };
            let mut reset = Reset { hop, memory: [0; _], len: payload as usize };
            let mut frame = Buffer::new(&mut reset.memory, 0);
            hop.macs.swapped().address(&mut frame, family);
            if answer::reset(&mut frame, &packet).is_some() && hop.interface != 0 {
                send(reset);
            }
        }
    }
    session.enter(arrays, seen, SessionPhase::Closed);
}
