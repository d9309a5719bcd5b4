//! Finds the NAT session of a packet from either side, and keeps that session's state up to date.

use super::flow::PacketFlow;
use super::target::PacketTarget;
use crate::state::backend::{BackendId, BackendRow, KeptFlows};
use crate::state::nat::{NatSession, SessionPhase, Side, index, tcp_state, udp_state};
use crate::state::service::Flags;
use crate::state::{Arrays, Map, allow};
use crate::verdict::Reason;
use crate::wire::header::{Header, icmp};
use crate::wire::parse::{Packet, PacketKind};
use crate::wire::{Frame, Hop, Macs};

/// Finds the session of a packet for a NAT service, or the backend on which to open one.
#[inline(never)]
pub(super) fn from_client<F: Frame>(
    frame: &mut F,
    arrays: &impl Arrays,
    flow: &PacketFlow,
) -> PacketTarget {
    let packet = flow.packet;
    let row = index::by_client(arrays, &packet.tuple, flow.key);
    if packet.kind == PacketKind::Error {
        return if row == index::NONE {
            PacketTarget::HOST
        } else {
            PacketTarget::session(Side::Client, row)
        };
    }
    if row == index::NONE || is_superseded(arrays, packet, row) {
        return if F::IS_XDP { PacketTarget::HOST } else { without_session(arrays, flow) };
    }
    if !F::IS_XDP {
        learn_way_back(frame, arrays, row);
    } else if !NatSession::get(arrays, row).is_some_and(|session| knows_way_back(frame, session)) {
        return PacketTarget::HOST;
    }
    advance(frame, arrays, packet, row, Side::Client);
    PacketTarget::session(Side::Client, row)
}

#[inline(always)]
fn without_session(arrays: &impl Arrays, flow: &PacketFlow) -> PacketTarget {
    let (packet, flags) = (flow.packet, flow.service.flags());
    let is_stray = packet.tuple.is_tcp() && !packet.is_syn();
    // The host may have the connection, from the proxy. If not, it sends the reset.
    if is_stray && flags.has(Flags::LOCAL) || flags.has(Flags::STOPPED) {
        return PacketTarget::HOST;
    }
    if !allow::allows(arrays, flow.service, &packet.tuple.source) {
        return PacketTarget::refuse(Reason::NotAllowed);
    }
    match flow.slot(arrays).owner {
        _ if is_stray => PacketTarget::refuse(Reason::UnknownFlow),
        BackendId::NONE => PacketTarget::refuse(Reason::NoBackend),
        id => PacketTarget::new_session(id),
    }
}

/// Finds the session, if any, of a packet that is for no service and so may be a reply.
#[inline(never)]
pub(super) fn from_backend(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    packet: &Packet,
    key: u64,
) -> PacketTarget {
    let row = if arrays.has(Map::Sessions) {
        index::by_reply(arrays, &packet.tuple, key)
    } else {
        index::NONE
    };
    if row == index::NONE {
        return PacketTarget::HOST;
    }
    if packet.kind == PacketKind::Error {
        count_error(frame, arrays, packet, row);
    } else {
        advance(frame, arrays, packet, row, Side::Backend);
    }
    let is_closed =
        NatSession::get(arrays, row).is_none_or(|s| s.state().phase() == SessionPhase::Closed);
    if is_closed && !packet.tuple.is_tcp() {
        return PacketTarget::refuse(Reason::UnknownFlow);
    }
    PacketTarget::session(Side::Backend, row)
}

/// Counts an ICMP error against a session's backend, if it says that nothing gets there.
#[inline(never)]
fn count_error(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    packet: &Packet,
    row: u32,
) -> Option<()> {
    let kind = frame.bytes::<{ icmp::LEN }>(packet.transport as usize)?.get(icmp::TYPE_AND_CODE);
    if kind >> 8 == packet.family.pick(3, 1) && kind != icmp::too_big(packet.family) {
        BackendRow::get(arrays, NatSession::get(arrays, row)?.state().backend())?
            .count_unreachable();
    }
    Some(())
}

/// Whether a client's packet needs a new session in place of this one. If so, this one is ended at
/// once, so that its backend no longer reaches the client.
#[inline(never)]
fn is_superseded(arrays: &impl Arrays, packet: &Packet, row: u32) -> bool {
    let Some(session) = NatSession::get(arrays, row) else { return true };
    let state = session.state();
    let kept =
        BackendRow::get(arrays, state.backend()).map_or(KeptFlows::Nothing, BackendRow::kept_flows);
    let superseded = match state.phase() {
        SessionPhase::Closed if !packet.tuple.is_tcp() => return true,
        _ if !packet.tuple.is_tcp() => kept != KeptFlows::All,
        _ if !packet.is_syn() => kept == KeptFlows::Nothing,
        SessionPhase::Closed => return true,
        // A SYN that is resent stays, unless its backend is gone and never answered.
        SessionPhase::Opening => {
            !tcp_state::is_same_syn(session, packet)
                || kept != KeptFlows::All && !tcp_state::is_answered(session)
        }
        // A forged SYN must not end a flow. If the client really has started again, the
        // backend's answer makes it reset the old connection (RFC 5961 4.2).
        _ => kept != KeptFlows::All,
    };
    if superseded && packet.tuple.is_tcp() {
        session.abandon(arrays, state);
    } else if superseded {
        session.enter(arrays, state, SessionPhase::Closed);
    }
    superseded
}

/// Moves a session on by one packet from `side`.
#[inline(never)]
fn advance(frame: &mut impl Frame, arrays: &impl Arrays, packet: &Packet, row: u32, side: Side) {
    let Some(session) = NatSession::get(arrays, row) else { return };
    let state = session.state();
    if packet.tuple.is_tcp() {
        session.enter(
            arrays,
            state,
            tcp_state::observe(frame, session, packet, side, state.phase()),
        );
    } else {
        udp_state::observe(arrays, session, state);
    }
}

/// Whether the frame came by the session's way back. XDP leaves it to TC to open sessions and to
/// learn that way, since only TC sees a tag that the card has stripped.
#[inline(always)]
pub(super) fn knows_way_back<F: Frame>(frame: &mut F, session: NatSession) -> bool {
    let known = session.way_back();
    known.interface == frame.interface()
        && Macs::read(frame) == Some(known.macs.swapped())
        && (F::IS_XDP || known.vlan == frame.tag())
}

/// Replies go back the way that the client's packets come, so they need no route.
#[inline(never)]
pub(super) fn learn_way_back(frame: &mut impl Frame, arrays: &impl Arrays, row: u32) -> Option<()> {
    let session = NatSession::get(arrays, row)?;
    let known = session.way_back();
    let (macs, interface, vlan) = (Macs::read(frame)?.swapped(), frame.interface(), frame.tag());
    let hop = Hop { macs, interface, vlan, ..known };
    if hop != known {
        session.set_way_back(&Hop { mtu: frame.mtu(), ..hop });
    }
    Some(())
}
