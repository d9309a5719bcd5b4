//! Ends a TCP session from outside, by a reset to each end. The daemon sends them.

use super::session::{Phase, Session, Side, State};
use super::tcp;
use crate::backend::{Backend, Hop};
use crate::parse::Packet;
use crate::wire::{ethernet, ipv6, tcp as header};
use crate::{Buffer, Tables, reply};

/// A frame to send by the interface of `hop`, with its VLAN tag.
pub struct Reset {
    pub hop: Hop,
    memory: [u8; ethernet::LEN + ipv6::LEN + header::LEN],
    len: usize,
}

impl Reset {
    pub fn frame(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

/// Closes a session that was `seen` open, and hands `send` the resets for its two ends.
pub fn end(tables: &impl Tables, session: Session, seen: State, mut send: impl FnMut(Reset)) {
    let Some(backend) = Backend::get(tables, seen.backend()) else { return };
    for (side, hop) in [(Side::Client, session.way_back()), (Side::Backend, backend.hop())] {
        let tuple = session.tuple_from(side, backend);
        let family = tuple.source.family();
        for (sequence, acknowledged, tcp_flags) in tcp::next_packets(session, side, seen.phase()) {
            // A reset is the answer to the packet that this side would send next.
            let transport = (ethernet::LEN + family.header_len()) as u32;
            let payload = transport + header::LEN as u32;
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
            if reply::reset(&mut frame, &packet).is_some() && hop.interface != 0 {
                send(reset);
            }
        }
    }
    session.enter(tables, seen, Phase::Closed);
}
