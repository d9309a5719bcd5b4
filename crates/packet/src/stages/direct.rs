//! Sends a packet to a backend that answers the client itself.

use super::context::{Context, Outcome};
use super::flow::PacketFlow;
use crate::state::backend::{BackendId, BackendRow, KeptFlows};
use crate::state::chain::Chain;
use crate::state::nat::Side;
use crate::state::service::ServiceRow;
use crate::state::{Arrays, counters};
use crate::verdict::{Reason, Verdict};
use crate::wire::header::ethernet;
use crate::wire::parse::Packet;
use crate::wire::tunnel::Outer;
use crate::wire::{Address, BackendMode, Family, Frame, Macs, Room};

#[inline(always)]
pub(super) fn run(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    context: &mut Context,
) -> Option<Verdict> {
    let wrapping = match &PacketFlow::at(arrays, &context.packet, context.service, context.key) {
        Some(flow) => Wrapping::of(arrays, flow, || flow.slot(arrays).index),
        None => Wrapping::PLAIN,
    };
    let outcome = deliver(frame, arrays, &context.packet, context.target.backend, &wrapping);
    context.conclude(outcome)
}

/// What a packet's flow adds to the wrapping that its backend asks for.
pub(super) struct Wrapping<'a> {
    /// For its source addresses.
    pub service: Option<ServiceRow<'a>>,
    /// Differs between flows, so that links and receive queues share them out.
    pub entropy: u32,
    pub chain: Chain<'a>,
}

impl<'a> Wrapping<'a> {
    pub const PLAIN: Self = Self { service: None, entropy: 0, chain: Chain::EMPTY };

    #[inline(always)]
    pub fn of(arrays: &'a impl Arrays, flow: &PacketFlow<'a>, slot: impl FnOnce() -> u32) -> Self {
        let chain = match flow.service.chains() {
            start @ 1.. if !flow.packet.is_syn() => Chain::of(arrays, start, slot()),
            _ => Chain::EMPTY,
        };
        Self { service: Some(flow.service), entropy: flow.packet.tuple.digest() as u32, chain }
    }
}

#[inline(always)]
pub(super) fn deliver<F: Frame>(
    frame: &mut F,
    arrays: &impl Arrays,
    packet: &Packet,
    id: BackendId,
    wrapping: &Wrapping,
) -> Outcome {
    let Some(backend) = BackendRow::get(arrays, id) else { return Outcome::Done(Verdict::FAILED) };
    if backend.kept_flows() == KeptFlows::Nothing {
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
    let delivery = Delivery::new(backend, wrapping);
    let room = hop.mtu.saturating_sub(delivery.overhead as u16);
    if packet.wire_length(frame) > room.into() {
        return Outcome::TooBig { room };
    }
    // Only making room can fail at XDP, and that leaves the frame as it came.
    let Some(verdict) = delivery.send(frame, arrays, packet) else {
        return Outcome::Done(if F::IS_XDP { Verdict::Pass } else { Verdict::FAILED });
    };
    counters::carried(arrays, id, Side::Client, packet.length, packet.is_syn());
    Outcome::Done(verdict)
}

/// How one packet is wrapped for one backend.
pub(super) struct Delivery<'a> {
    backend: BackendRow<'a>,
    wrapping: &'a Wrapping<'a>,
    mode: BackendMode,
    family: Family,
    /// The bytes that are added to the packet.
    overhead: usize,
}

impl<'a> Delivery<'a> {
    #[inline(always)]
    pub fn new(backend: BackendRow<'a>, wrapping: &'a Wrapping) -> Self {
        let (mode, family) = (backend.mode(), backend.family());
        let chain = if mode == BackendMode::Gue { wrapping.chain.wire_len(family) } else { 0 };
        Self { backend, wrapping, mode, family, overhead: mode.overhead(family) + chain }
    }

    /// Wraps `packet` and addresses it to the next hop.
    #[inline(always)]
    pub fn send(
        &self,
        frame: &mut impl Frame,
        arrays: &impl Arrays,
        packet: &Packet,
    ) -> Option<Verdict> {
        let &Self { backend, wrapping, mode, family, overhead: len } = self;
        if matches!(mode, BackendMode::L2 | BackendMode::Nat) {
            return backend.hop().send(frame, packet.family);
        }
        frame.grow(len, Room::Tunnel(mode, family))?;
        let entropy = wrapping.entropy;
        let listed = wrapping.service.and_then(|service| service.source(arrays, family, entropy));
        let source = Address::load(listed.unwrap_or(backend.source()), 0);
        Outer { mode, family, source, destination: backend.address(), entropy, len }
            .write(frame, packet)?;
        if mode == BackendMode::Gue {
            wrapping.chain.write(frame, arrays, ethernet::LEN + mode.overhead(family), family)?;
        }
        backend.hop().send(frame, family)
    }
}
