//! Gives a NAT session's packet the addresses and ports of the other side, and sends it there.

use super::context::{Context, Outcome};
use super::target::TargetKind;
use crate::state::backend::BackendRow;
use crate::state::nat::{NatSession, Side, udp_state};
use crate::state::{Arrays, counters, fragments};
use crate::verdict::{Reason, Verdict};
use crate::wire::header::{Field, Header, ethernet, ipv4};
use crate::wire::parse::{Packet, PacketKind};
use crate::wire::{Family, Frame, Tuple, rewrite, timestamps};

#[inline(always)]
pub(super) fn run(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    context: &mut Context,
) -> Option<Verdict> {
    let Context { packet, target, new, .. } = context;
    let side = if target.kind == TargetKind::FromClient { Side::Client } else { Side::Backend };
    let outcome = translate(frame, arrays, packet, (target.row, side), new);
    context.conclude(outcome)
}

#[inline(always)]
fn translate(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    packet: &Packet,
    (row, side): (u32, Side),
    new: &mut Tuple,
) -> Outcome {
    const FAILED: Outcome = Outcome::Done(Verdict::FAILED);
    let Some(session) = NatSession::get(arrays, row) else { return FAILED };
    let id = session.state().backend();
    let Some(backend) = BackendRow::get(arrays, id) else { return FAILED };
    let hop = || if side == Side::Client { backend.hop() } else { session.way_back() };
    if hop().interface == 0 {
        return Outcome::Done(Verdict::Drop(Reason::NoNextHop));
    }
    if !hop().suits(frame) {
        return Outcome::Done(Verdict::Pass);
    }
    if packet.wire_length(frame) > hop().mtu.into() {
        return Outcome::TooBig { room: hop().mtu };
    }
    if packet.is_syn() && session.hides_timestamps() {
        timestamps::hide(frame, packet);
    }
    *new = session.tuple_from(side.other(), backend).reversed();
    if rewrite::tuple(frame, packet, new).and_then(|()| renumber(frame, arrays, packet)).is_none() {
        return FAILED;
    }
    counters::carried(arrays, id, side, packet.length, false);
    if !packet.tuple.is_tcp()
        && matches!(packet.kind, PacketKind::Whole | PacketKind::FirstFragment)
    {
        udp_state::count(session, side);
    }
    hop().send(frame, packet.family).map_or(FAILED, Outcome::Done)
}

/// Gives a packet that is or may become fragments an id that no other sender behind the same
/// address is using.
#[inline(always)]
fn renumber(frame: &mut impl Frame, arrays: &impl Arrays, packet: &Packet) -> Option<()> {
    let id = match packet.kind {
        PacketKind::FirstFragment | PacketKind::LaterFragment => fragments::new_id(arrays, packet),
        _ if packet.whole_only => return Some(()),
        _ => fragments::fresh_id(arrays).into(),
    };
    match packet.family {
        Family::V4 => rewrite::set_ipv4(frame.bytes(ethernet::LEN)?, ipv4::ID, id as u16),
        Family::V6 => frame.bytes::<4>(packet.id_at as usize)?.set(Field::<_, 0>::AT, id),
    }
    Some(())
}
