//! Full NAT: the destination becomes the backend's, and the source the balancer's.
//!
//! A flow is a [`Session`]. Its row is fixed by a hash of the tuple that its replies carry, so a
//! reply finds it in one step, and claiming a row is claiming a source port. Packets from the
//! client find it through an index. Either way the whole tuple is compared.

mod index;
mod ports;
mod reset;
mod session;
mod tcp;
mod udp;

pub use index::rows_for as index_rows_for;
pub use ports::FIRST_PORT;
pub(crate) use ports::Search;
pub use reset::{Reset, end};
pub use session::{Phase, Session, Side, State};

use crate::backend::{Backend, Hop, Id, Keeps, Macs};
use crate::balance::{Outcome, Target};
use crate::choose::Flow;
use crate::counters::{self, Counter, Traffic};
use crate::parse::{Kind, Packet};
use crate::service::Flags;
use crate::tables::{Root, Word};
use crate::wire::{Field, Header, ethernet, icmp, ipv4};
use crate::{Family, Frame, Reason, Tables, Tuple, Verdict, allow, fragments, rewrite};

/// Finds or opens the session of a packet for a NAT service.
#[inline(never)]
pub(crate) fn from_client<F: Frame>(
    frame: &mut F,
    tables: &impl Tables,
    flow: &Flow,
    search: &mut Search,
) -> Target {
    let packet = flow.packet;
    let mut row = index::find(tables, flow.root, &packet.tuple, flow.key);
    if packet.kind == Kind::Error {
        return if row == index::NONE { Target::HOST } else { Target::session(Side::Client, row) };
    }
    if row != index::NONE && is_superseded(tables, packet, row) {
        row = index::NONE;
    }
    if F::IS_XDP && !knows_way_back(frame, tables, row) {
        return Target::HOST;
    }
    if row == index::NONE && !F::IS_XDP {
        let is_stray = packet.tuple.is_tcp() && !packet.is_syn();
        // The host may have the connection, from the proxy. If not, it sends the reset.
        let flags = flow.service.flags();
        if is_stray && flags.has(Flags::LOCAL) || flags.has(Flags::STOPPED) {
            return Target::HOST;
        }
        if !allow::allows(tables, flow.service, &packet.tuple.source) {
            return Target::refuse(Reason::NotAllowed);
        }
        if is_stray {
            return Target::refuse(Reason::UnknownFlow);
        }
        let id = flow.slot_apart(tables).owner;
        if let Some(reason) = obstacle(tables, id) {
            return Target::refuse(reason);
        }
        row = ports::open(frame, tables, flow, id, search);
        if row == index::NONE {
            return Target::refuse(Reason::NoSourcePort);
        }
        Counter::Backend(id, Traffic::Flows).add_one(tables);
    } else {
        advance(frame, tables, packet, row, Side::Client);
    }
    if !F::IS_XDP {
        learn_way_back(frame, tables, row);
    }
    Target::session(Side::Client, row)
}

/// Finds the session, if any, that a packet for no service is a reply in.
#[inline(never)]
pub(crate) fn from_backend(
    frame: &mut impl Frame,
    tables: &impl Tables,
    packet: &Packet,
) -> Target {
    let Some(root) = tables.root().filter(|root| root.sizes().sessions != 0) else {
        return Target::HOST;
    };
    let row = session::row_of(root, packet.tuple.key(root.secret(), packet.family));
    if !session::carries(tables, row, Side::Backend, &packet.tuple) {
        return Target::HOST;
    }
    if packet.kind == Kind::Error {
        blame(frame, tables, packet, row);
    } else {
        advance(frame, tables, packet, row, Side::Backend);
    }
    let is_closed = Session::get(tables, row).is_none_or(|s| s.state().phase() == Phase::Closed);
    if is_closed && !packet.tuple.is_tcp() {
        return Target::refuse(Reason::UnknownFlow);
    }
    Target::session(Side::Backend, row)
}

/// Counts an ICMP error against a session's backend, if it says that nothing gets there.
#[inline(never)]
fn blame(frame: &mut impl Frame, tables: &impl Tables, packet: &Packet, row: u32) -> Option<()> {
    const TOO_BIG: u16 = 0x0304;
    let kind = frame.bytes::<{ icmp::LEN }>(packet.transport as usize)?.get(icmp::TYPE_AND_CODE);
    if kind >> 8 == packet.family.pick(3, 1) && kind != TOO_BIG {
        Backend::get(tables, Session::get(tables, row)?.state().backend())?.count_unreachable();
    }
    Some(())
}

/// Why no session can be opened on a backend.
#[inline(always)]
fn obstacle(tables: &impl Tables, id: Id) -> Option<Reason> {
    match Backend::get(tables, id) {
        Some(backend) if id != Id::NONE => {
            (backend.hop().interface == 0).then_some(Reason::NoNextHop)
        }
        _ => Some(Reason::NoBackend),
    }
}

/// Whether a client's packet should leave its session behind. If so, and the session is not
/// closed, it ends at once, so that its backend no longer reaches the client.
#[inline(never)]
fn is_superseded(tables: &impl Tables, packet: &Packet, row: u32) -> bool {
    let Some(session) = Session::get(tables, row) else { return true };
    let state = session.state();
    let keeps = Backend::get(tables, state.backend()).map_or(Keeps::Nothing, Backend::keeps);
    let superseded = match state.phase() {
        Phase::Closed if !packet.tuple.is_tcp() => return true,
        _ if !packet.tuple.is_tcp() => keeps != Keeps::All,
        _ if !packet.is_syn() => keeps == Keeps::Nothing,
        Phase::Closed => return true,
        // A SYN that is resent stays, unless its backend is gone and never answered.
        Phase::Opening => {
            !tcp::is_same_syn(session, packet) || keeps != Keeps::All && !tcp::is_answered(session)
        }
        // A forged SYN must not end a flow. If the client really has started again, the
        // backend's answer makes it reset the old connection (RFC 5961 4.2).
        _ => keeps != Keeps::All,
    };
    if superseded && packet.tuple.is_tcp() {
        session.abandon(tables, state);
    } else if superseded {
        session.enter(tables, state, Phase::Closed);
    }
    superseded
}

/// Moves a session on by one packet from `side`.
#[inline(never)]
fn advance(frame: &mut impl Frame, tables: &impl Tables, packet: &Packet, row: u32, side: Side) {
    let Some(session) = Session::get(tables, row) else { return };
    let state = session.state();
    let phase = match state.phase() {
        phase if packet.tuple.is_tcp() => tcp::observe(frame, session, packet, side, phase),
        phase => udp::observe(phase),
    };
    session.enter(tables, state, phase);
}

/// Whether there is a session in `row`, and the frame came by its way back. XDP leaves it to TC
/// to open sessions and to learn that way, since only TC sees a tag that the card has stripped.
#[inline(always)]
fn knows_way_back(frame: &mut impl Frame, tables: &impl Tables, row: u32) -> bool {
    Session::get(tables, row).map(Session::way_back).is_some_and(|known| {
        known.interface == frame.interface() && Macs::read(frame) == Some(known.macs.swapped())
    })
}

/// Replies go back the way that the client's packets come, so they need no route.
#[inline(never)]
fn learn_way_back(frame: &mut impl Frame, tables: &impl Tables, row: u32) -> Option<()> {
    let session = Session::get(tables, row)?;
    let known = session.way_back();
    let (macs, interface, vlan) = (Macs::read(frame)?.swapped(), frame.interface(), frame.tag());
    let hop = Hop { macs, interface, vlan, ..known };
    if hop != known {
        session.set_way_back(&Hop { mtu: frame.mtu(), ..hop });
    }
    Some(())
}

/// Rewrites a packet that came from `side` of a session, and sends it to the other side.
#[inline(never)]
pub(crate) fn translate(
    frame: &mut impl Frame,
    tables: &impl Tables,
    packet: &Packet,
    (row, side): (u32, Side),
    new: &mut Tuple,
) -> Outcome {
    const FAILED: Outcome = Outcome::Done(Verdict::FAILED);
    let Some(session) = Session::get(tables, row) else { return FAILED };
    let id = session.state().backend();
    let Some(backend) = Backend::get(tables, id) else { return FAILED };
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
        tcp::hide_timestamps(frame, packet);
    }
    *new = session.tuple_from(side.other(), backend).reversed();
    if rewrite::tuple(frame, packet, new).and_then(|()| renumber(frame, tables, packet)).is_none() {
        return FAILED;
    }
    counters::carried(tables, id, side, packet.length, false);
    if !packet.tuple.is_tcp() && matches!(packet.kind, Kind::Whole | Kind::FirstFragment) {
        udp::count(session, side);
    }
    hop().send(frame, packet.family).map_or(FAILED, Outcome::Done)
}

/// Gives a packet that is or may become fragments an id that no other sender behind the same
/// address is using.
#[inline(always)]
fn renumber(frame: &mut impl Frame, tables: &impl Tables, packet: &Packet) -> Option<()> {
    let id = match packet.kind {
        Kind::FirstFragment | Kind::LaterFragment => fragments::new_id(tables, packet),
        _ if packet.whole_only => return Some(()),
        _ => fragments::fresh_id(tables).into(),
    };
    match packet.family {
        Family::V4 => rewrite::set_ipv4(frame.bytes(ethernet::LEN)?, ipv4::ID, id as u16),
        Family::V6 => frame.bytes::<4>(packet.id_at as usize)?.set(Field::<_, 0>::AT, id),
    }
    Some(())
}

pub(crate) fn locate(tables: &impl Tables, root: Root, tuple: &Tuple, key: u64) -> Option<Id> {
    let state = Session::get(tables, index::find(tables, root, tuple, key))?.state();
    (state.phase() != Phase::Closed).then(|| state.backend())
}

/// Lets the next search for a port on this backend run, since one may have come free.
#[inline(always)]
fn note_closed(backend: Backend) {
    if backend.exhausted().get() != 0 {
        backend.exhausted().set(0);
    }
}
