//! Sends a packet to a backend that answers the client itself.

use crate::backend::{Backend, Id, Keeps, Macs};
use crate::balance::Outcome;
use crate::chain::Chain;
use crate::choose::Flow;
use crate::counters;
use crate::nat::Side;
use crate::parse::Packet;
use crate::service::Service;
use crate::tunnel::{self, Outer};
use crate::{Frame, Reason, Tables, Verdict};

/// What a packet's flow adds to the wrapping that its backend asks for.
pub(crate) struct Wrapping<'a> {
    /// For its source addresses.
    pub service: Option<Service<'a>>,
    /// Differs between flows, so that links and receive queues share them out.
    pub entropy: u32,
    pub chain: Chain<'a>,
}

impl<'a> Wrapping<'a> {
    pub const PLAIN: Self = Self { service: None, entropy: 0, chain: Chain::EMPTY };

    #[inline(always)]
    pub fn of(tables: &'a impl Tables, flow: &Flow<'a>, slot: u32) -> Self {
        let chain = match flow.service.chains() {
            start @ 1.. if !flow.packet.is_syn() => Chain::of(tables, start, slot),
            _ => Chain::EMPTY,
        };
        Self { service: Some(flow.service), entropy: flow.packet.tuple.digest() as u32, chain }
    }
}

#[inline(always)]
pub(crate) fn deliver<F: Frame>(
    frame: &mut F,
    tables: &impl Tables,
    packet: &Packet,
    id: Id,
    wrapping: &Wrapping,
) -> Outcome {
    let Some(backend) = Backend::get(tables, id) else { return Outcome::Done(Verdict::FAILED) };
    if backend.keeps() == Keeps::Nothing {
        // Only a table that is being replaced sends a SYN here. It will be resent.
        if packet.is_syn() {
            return Outcome::Done(Verdict::Drop(Reason::NoBackend));
        }
        return Outcome::Refuse(Reason::UnknownFlow);
    }
    let hop = backend.hop();
    if hop.interface == 0 {
        return Outcome::Done(Verdict::Drop(Reason::NoNextHop));
    }
    if !hop.suits(frame) {
        return Outcome::Done(Verdict::Pass);
    }
    // Two balancers on one switch would otherwise pass such a frame to each other for ever.
    if Macs::read(frame).is_none_or(|macs| macs.destination == hop.macs.destination) {
        return Outcome::Done(Verdict::Drop(Reason::Flooded));
    }
    let outer = Outer::new(backend, wrapping);
    let room = hop.mtu.saturating_sub(outer.overhead as u16);
    if packet.wire_length(frame) > room.into() {
        return Outcome::TooBig { room };
    }
    // Only making room can fail at XDP, and that leaves the frame as it came.
    let Some(verdict) = tunnel::send(frame, tables, packet, &outer) else {
        return Outcome::Done(if F::IS_XDP { Verdict::Pass } else { Verdict::FAILED });
    };
    counters::carried(tables, id, Side::Client, packet.length, packet.is_syn());
    Outcome::Done(verdict)
}
