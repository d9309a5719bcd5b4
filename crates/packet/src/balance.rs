//! One frame through the balancer, from top to bottom.

use crate::backend::Id;
use crate::choose::Flow;
use crate::counters::Counter;
use crate::direct::{self, Wrapping};
use crate::nat::Side;
use crate::parse::{self, Kind, Packet};
use crate::service::{Directory, Flags, Listener, Service};
use crate::wire::ethernet;
use crate::{Family, Frame, Reason, Tables, Tuple, Verdict, fragments, nat, probe, reply};

/// Where a packet belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Host,
    Backend(Id),
    /// A NAT session, by its row.
    FromClient(u32),
    FromBackend(u32),
    Refuse(Reason),
}

/// How sending a packet to its target went. Unless it is done, the frame is as it came.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Outcome {
    Done(Verdict),
    Refuse(Reason),
    TooBig { room: u16 },
}

/// Working memory for one packet, which eBPF keeps off its small stack. Zeros are a valid one.
pub struct Scratch {
    pub(crate) packet: Packet,
    pub(crate) outer: Packet,
    search: nat::Search,
    /// The tuple that a packet is being given.
    new: Tuple,
}

impl Scratch {
    pub const EMPTY: Self = Self {
        packet: Packet::EMPTY,
        outer: Packet::EMPTY,
        search: nat::Search::EMPTY,
        new: Tuple::EMPTY,
    };
}

/// Decides what becomes of a frame that arrives at the balancer, and rewrites it to suit.
///
/// It has two stages, and neither calls the other, so each has the whole of eBPF's small stack.
/// XDP joins them by a tail call. Here they are functions, whose calls cost little beside the
/// work that the kernel has done by TC.
#[inline(always)]
pub fn balance(frame: &mut impl Frame, tables: &impl Tables) -> Verdict {
    #[inline(never)]
    fn first(frame: &mut impl Frame, tables: &impl Tables) -> Option<Verdict> {
        first_stage(frame, tables)
    }
    first(frame, tables).unwrap_or_else(|| second_stage(frame, tables))
}

/// Handles the common case, or leaves the frame for [`second_stage`].
#[inline(always)]
pub fn first_stage(frame: &mut impl Frame, tables: &impl Tables) -> Option<Verdict> {
    // Each family has its own copy, which never tests the family again.
    match parse::family(frame)? {
        Family::V4 => common_case(frame, tables, Family::V4),
        Family::V6 => common_case(frame, tables, Family::V6),
    }
}

/// Handles any frame.
#[inline(always)]
pub fn second_stage(frame: &mut impl Frame, tables: &impl Tables) -> Verdict {
    let verdict = any_case(frame, tables);
    if let Verdict::Drop(reason) = verdict {
        Counter::Dropped(reason).add_one(tables);
    }
    verdict
}

/// A plain packet for a direct-return service, whose flow needs no bookkeeping.
///
/// This makes no function call, since with the kernel's defences against speculation each would
/// cost as much as the rest together. If it gives up, it has changed nothing that matters.
#[inline(always)]
fn common_case(frame: &mut impl Frame, tables: &impl Tables, family: Family) -> Option<Verdict> {
    let packet = Packet::plain(frame, family)?;
    let flow = Flow::of(tables, &packet).filter(|flow| !flow.service.flags().has(Flags::NAT))?;
    if flow.service.flags().has(Flags::ALLOW) && !flow.needs_entry() {
        return None;
    }
    let slot = flow.settled(tables).filter(|slot| slot.owner != Id::NONE)?;
    let wrapping = Wrapping::of(tables, &flow, slot.index);
    match direct::deliver(frame, tables, &packet, slot.owner, &wrapping) {
        Outcome::Done(Verdict::Drop(reason)) => {
            Counter::Dropped(reason).add_one(tables);
            Some(Verdict::Drop(reason))
        }
        Outcome::Done(verdict) => Some(verdict),
        _ => None,
    }
}

/// Working from scratch memory also hides from the verifier how the common case ended, so that
/// it checks all this only once.
#[inline(never)]
fn any_case<F: Frame>(frame: &mut F, tables: &impl Tables) -> Verdict {
    tables.with_scratch(|scratch| {
        let packet = &mut scratch.packet;
        if !packet.read(frame, ethernet::LEN) || F::IS_XDP && packet.kind != Kind::Whole {
            return Verdict::Pass;
        }
        handle(frame, tables, scratch)
    })
}

#[inline(always)]
fn handle<F: Frame>(frame: &mut F, tables: &impl Tables, scratch: &mut Scratch) -> Verdict {
    let Scratch { packet, search, new, .. } = scratch;
    let target = match packet.kind {
        _ if F::IS_XDP => target(frame, tables, packet, search),
        Kind::Ping => return ping(frame, tables, packet),
        Kind::LaterFragment => later_fragment(tables, packet),
        _ => target(frame, tables, packet, search),
    };
    if !F::IS_XDP && packet.kind == Kind::FirstFragment {
        fragments::remember(tables, packet, target);
    }
    let sent = match target {
        Target::Backend(id) => deliver(frame, tables, packet, id),
        Target::FromClient(row) => nat::translate(frame, tables, packet, (row, Side::Client), new),
        Target::FromBackend(row) => {
            nat::translate(frame, tables, packet, (row, Side::Backend), new)
        }
        Target::Refuse(reason) => Outcome::Refuse(reason),
        Target::Host if F::IS_XDP => return Verdict::Pass,
        Target::Host => return probe::receive(frame, tables, packet, new),
    };
    match sent {
        Outcome::Done(verdict) => verdict,
        Outcome::Refuse(Reason::NotAllowed) => Verdict::Drop(Reason::NotAllowed),
        // An answer must leave with the frame's VLAN tag.
        _ if F::IS_XDP => Verdict::Pass,
        Outcome::Refuse(reason) => reply::refuse(frame, tables, packet, reason),
        Outcome::TooBig { room } => reply::too_big(frame, tables, packet, room.into()),
    }
}

#[inline(always)]
fn target(
    frame: &mut impl Frame,
    tables: &impl Tables,
    packet: &Packet,
    search: &mut nat::Search,
) -> Target {
    match &Flow::apart(tables, packet) {
        None => nat::from_backend(frame, tables, packet),
        Some(flow) if flow.service.flags().has(Flags::NAT) => {
            nat::from_client(frame, tables, flow, search)
        }
        Some(flow) if !flow.is_allowed(tables) => Target::Refuse(Reason::NotAllowed),
        Some(flow) => match flow.backend(tables) {
            Id::NONE => match earlier_owner(tables, flow) {
                Id::NONE => Target::Refuse(Reason::NoBackend),
                id => Target::Backend(id),
            },
            id => Target::Backend(id),
        },
    }
}

/// Under second chance, open flows go on while no backend takes new ones.
#[inline(never)]
fn earlier_owner(tables: &impl Tables, flow: &Flow) -> Id {
    Wrapping::of(tables, flow, flow.slot_apart(tables).index).chain.first()
}

#[inline(never)]
fn deliver(frame: &mut impl Frame, tables: &impl Tables, packet: &Packet, id: Id) -> Outcome {
    #[inline(never)]
    fn apart(
        frame: &mut impl Frame,
        tables: &impl Tables,
        packet: &Packet,
        id: Id,
        wrapping: &Wrapping,
    ) -> Outcome {
        direct::deliver(frame, tables, packet, id, wrapping)
    }
    let mut wrapping = Wrapping::PLAIN;
    if packet.kind != Kind::LaterFragment
        && let Some(flow) = Flow::apart(tables, packet)
    {
        wrapping = Wrapping::of(tables, &flow, flow.slot_apart(tables).index);
    }
    apart(frame, tables, packet, id, &wrapping)
}

/// The flags of `packet`'s destination, if it has any service.
#[inline(always)]
fn service_address(tables: &impl Tables, packet: &Packet) -> Option<Flags> {
    let listener = Listener::of_address(packet.tuple.destination);
    Directory::published(tables.root()?).get(tables, &listener.key()).map(Service::flags)
}

#[inline(never)]
fn ping(frame: &mut impl Frame, tables: &impl Tables, packet: &Packet) -> Verdict {
    match service_address(tables, packet) {
        Some(flags) if !flags.has(Flags::LOCAL) => reply::echo(frame, packet),
        _ => Verdict::Pass,
    }
}

#[inline(never)]
fn later_fragment(tables: &impl Tables, packet: &Packet) -> Target {
    fragments::recall(tables, packet).unwrap_or_else(|| {
        // It may belong to the host's own traffic, so it is counted but left to the host.
        if service_address(tables, packet).is_some() {
            Counter::Dropped(Reason::FragmentOutOfOrder).add_one(tables);
        }
        Target::Host
    })
}
