//! Reads any frame, and finds out where it belongs: to a backend, to a NAT session or to the host.

use super::context::{Context, Stage};
use super::flow::PacketFlow;
use super::target::{PacketTarget, TargetKind};
use super::{nat_lookup, probe};
use crate::state::backend::BackendId;
use crate::state::flows::Bucket;
use crate::state::nat::{NatSession, SessionPhase, index};
use crate::state::service::{Flags, ServiceRow};
use crate::state::{Arrays, Map, ServiceAddress, counters, directory, fragments};
use crate::verdict::{Reason, Verdict};
use crate::wire::header::ethernet;
use crate::wire::parse::{Packet, PacketKind};
use crate::wire::{Frame, Tuple};

#[inline(always)]
pub(super) fn run<F: Frame>(
    frame: &mut F,
    arrays: &impl Arrays,
    context: &mut Context,
) -> Option<Verdict> {
    (context.service, context.target) = (0, PacketTarget::HOST);
    let is_read = context.packet.read(frame, ethernet::LEN);
    let target = match context.packet.kind {
        PacketKind::Whole if F::IS_XDP && is_read => find_target(frame, arrays, context),
        _ if F::IS_XDP => return Some(Verdict::Pass),
        _ if !is_read => return Some(unparsed(frame, arrays, &mut context.packet)),
        PacketKind::Ping if answers_ping(arrays, &context.packet) => {
            return context.go_to(Stage::Reply);
        }
        PacketKind::Ping => return Some(Verdict::Pass),
        PacketKind::LaterFragment => later_fragment(arrays, &context.packet),
        _ => find_target(frame, arrays, context),
    };
    match context.send_to::<F>(arrays, target) {
        Some(Verdict::Pass) if !F::IS_XDP => {
            Some(probe::receive(frame, arrays, &context.packet, &mut context.new))
        }
        verdict => verdict,
    }
}

#[inline(always)]
fn find_target(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    context: &mut Context,
) -> PacketTarget {
    let Context { packet, service, key, .. } = context;
    let Some(root) = arrays.root() else { return PacketTarget::HOST };
    *service = directory::service_row(arrays, &packet.tuple);
    *key = packet.tuple.key(root.secret(), packet.family);
    let Some(flow) = &PacketFlow::at(arrays, packet, *service, *key) else {
        return match nat_lookup::from_backend(frame, arrays, packet, *key) {
            PacketTarget { kind: TargetKind::Host, .. }
                if may_open(packet) && is_announced(arrays, packet) =>
            {
                PacketTarget::refuse(Reason::NoService)
            }
            target => target,
        };
    };
    match flow.service.flags() {
        flags if flags.has(Flags::HOST) => PacketTarget::HOST,
        flags if arrays.has(Map::Sessions) && flags.has(Flags::NAT) => {
            nat_lookup::from_client(frame, arrays, flow)
        }
        flags if flags.has(Flags::STOPPED) && !flow.was_open(arrays) => PacketTarget::HOST,
        _ if !flow.is_allowed(arrays) => PacketTarget::refuse(Reason::NotAllowed),
        _ => match flow.backend(arrays) {
            BackendId::NONE => PacketTarget::refuse(Reason::NoBackend),
            id => PacketTarget::backend(id),
        },
    }
}

/// The flags of the address that `packet` is sent to, if a running balancer has a service there.
#[inline(always)]
fn service_address(arrays: &impl Arrays, packet: &Packet) -> Option<Flags> {
    let listener = ServiceAddress::of_address(packet.tuple.destination);
    let entry = directory::entry(arrays, &listener.key());
    entry.map(ServiceRow::flags).filter(|flags| !flags.has(Flags::STOPPED))
}

/// Whether a server on the host could take this packet as the start of a flow.
#[inline(always)]
fn may_open(packet: &Packet) -> bool {
    packet.kind != PacketKind::Error && (packet.is_syn() || !packet.tuple.is_tcp())
}

#[inline(never)]
fn is_announced(arrays: &impl Arrays, packet: &Packet) -> bool {
    service_address(arrays, packet).is_some_and(|flags| flags.has(Flags::ANNOUNCED))
}

/// What the parser cannot read goes to the host. At an announced address only ICMP does, which
/// neighbour discovery needs.
#[inline(never)]
fn unparsed(frame: &mut impl Frame, arrays: &impl Arrays, packet: &mut Packet) -> Verdict {
    // The addresses are read even where the rest of the header is not.
    let is_icmp =
        packet.read_ip(frame, ethernet::LEN) && packet.tuple.protocol == packet.family.icmp();
    if !is_icmp && is_announced(arrays, packet) {
        Verdict::Drop(Reason::NoService)
    } else {
        Verdict::Pass
    }
}

/// The host answers pings to the addresses that it holds.
#[inline(never)]
fn answers_ping(arrays: &impl Arrays, packet: &Packet) -> bool {
    packet.tuple.source.is_unicast()
        && service_address(arrays, packet).is_some_and(|flags| !flags.has(Flags::LOCAL))
}

#[inline(never)]
fn later_fragment(arrays: &impl Arrays, packet: &Packet) -> PacketTarget {
    fragments::recall(arrays, packet).map_or_else(
        || {
            // It may belong to the host's own traffic, so it is counted but left to the host.
            if service_address(arrays, packet).is_some() {
                counters::dropped(arrays, 0, Reason::FragmentOutOfOrder);
            }
            PacketTarget::HOST
        },
        PacketTarget::unpack,
    )
}

/// The backend of the live flow whose client sends `tuple`, if the maps hold that flow.
pub fn locate(arrays: &impl Arrays, tuple: &Tuple) -> Option<BackendId> {
    let key = tuple.key(arrays.root()?.secret(), tuple.source.family());
    let service = ServiceRow::at(arrays, directory::service_row(arrays, tuple))?;
    if service.flags().has(Flags::NAT) {
        let state = NatSession::get(arrays, index::by_client(arrays, tuple, key))?.state();
        return (state.phase() != SessionPhase::Closed).then(|| state.backend());
    }
    let (_, entry) = Bucket::of(arrays, key)?.find()?;
    entry.is_live(arrays.now(), service.idle_timeout()).then(|| entry.backend())
}
