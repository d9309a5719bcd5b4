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
///
/// It is not an enum with fields, because the compiler leaves a variant's unused bytes undefined,
/// and old verifiers refuse a program that so much as masks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub way: Way,
    pub reason: Reason,
    pub backend: Id,
    /// That of a NAT session.
    pub row: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Host,
    Backend,
    FromClient,
    FromBackend,
    Refuse,
}

impl Target {
    pub const HOST: Self =
        Self { way: Way::Host, reason: Reason::NoBackend, backend: Id::NONE, row: 0 };

    #[inline(always)]
    pub fn backend(backend: Id) -> Self {
        Self { way: Way::Backend, backend, ..Self::HOST }
    }

    #[inline(always)]
    pub fn session(from: Side, row: u32) -> Self {
        let way = if from == Side::Client { Way::FromClient } else { Way::FromBackend };
        Self { way, row, ..Self::HOST }
    }

    #[inline(always)]
    pub fn refuse(reason: Reason) -> Self {
        Self { way: Way::Refuse, reason, ..Self::HOST }
    }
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
    let rare = Flags::NAT.or(Flags::HOST).or(Flags::STOPPED);
    let flow = Flow::of(tables, &packet).filter(|flow| !flow.service.flags().has(rare))?;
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
        let is_read = packet.read(frame, ethernet::LEN);
        if F::IS_XDP && !(is_read && packet.kind == Kind::Whole) {
            return Verdict::Pass;
        }
        if is_read { handle(frame, tables, scratch) } else { unread(frame, tables, packet) }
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
    let is_flow = !matches!(target.way, Way::Host | Way::Refuse);
    if is_flow && tables.root().is_some_and(|root| root.is_paused(tables.now())) {
        return Verdict::Drop(Reason::Stopped);
    }
    let sent = match target.way {
        Way::Backend => deliver(frame, tables, packet, target.backend),
        Way::FromClient => nat::translate(frame, tables, packet, (target.row, Side::Client), new),
        Way::FromBackend => nat::translate(frame, tables, packet, (target.row, Side::Backend), new),
        Way::Refuse => Outcome::Refuse(target.reason),
        Way::Host if F::IS_XDP => return Verdict::Pass,
        Way::Host => return probe::receive(frame, tables, packet, new),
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
        None => match nat::from_backend(frame, tables, packet) {
            Target { way: Way::Host, .. } if may_open(packet) && is_announced(tables, packet) => {
                Target::refuse(Reason::NoService)
            }
            target => target,
        },
        Some(flow) if flow.service.flags().has(Flags::HOST) => Target::HOST,
        Some(flow) if flow.service.flags().has(Flags::NAT) => {
            nat::from_client(frame, tables, flow, search)
        }
        Some(flow) if flow.service.flags().has(Flags::STOPPED) && !flow.was_open(tables) => {
            Target::HOST
        }
        Some(flow) if !flow.is_allowed(tables) => Target::refuse(Reason::NotAllowed),
        Some(flow) => match flow.backend(tables) {
            Id::NONE => match earlier_owner(tables, flow) {
                Id::NONE => Target::refuse(Reason::NoBackend),
                id => Target::backend(id),
            },
            id => Target::backend(id),
        },
    }
}

/// Under second chance, open flows go on while no backend takes new ones.
#[inline(never)]
fn earlier_owner(tables: &impl Tables, flow: &Flow) -> Id {
    Wrapping::of(tables, flow, flow.slot_apart(tables).index).chain.get(0)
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

/// The flags of `packet`'s destination, if a running balancer has a service there.
#[inline(always)]
fn service_address(tables: &impl Tables, packet: &Packet) -> Option<Flags> {
    let listener = Listener::of_address(packet.tuple.destination);
    let entry = Directory::published(tables.root()?).get(tables, &listener.key());
    entry.map(Service::flags).filter(|flags| !flags.has(Flags::STOPPED))
}

/// Whether a server on the host could take this packet as the start of a flow.
#[inline(always)]
fn may_open(packet: &Packet) -> bool {
    packet.kind != Kind::Error && (packet.is_syn() || !packet.tuple.is_tcp())
}

#[inline(never)]
fn is_announced(tables: &impl Tables, packet: &Packet) -> bool {
    service_address(tables, packet).is_some_and(|flags| flags.has(Flags::ANNOUNCED))
}

/// What the parser cannot read goes to the host. At an announced address only ICMP does, which
/// neighbour discovery needs.
#[inline(never)]
fn unread(frame: &mut impl Frame, tables: &impl Tables, packet: &mut Packet) -> Verdict {
    // The addresses are read even where the rest of the header is not.
    let is_icmp =
        packet.read_ip(frame, ethernet::LEN) && packet.tuple.protocol == packet.family.icmp();
    if !is_icmp && is_announced(tables, packet) {
        Verdict::Drop(Reason::NoService)
    } else {
        Verdict::Pass
    }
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
        Target::HOST
    })
}
