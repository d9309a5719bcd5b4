//! Gives a NAT session's packet the addresses and ports of the other side, and sends it there.

use super::context::{Context, Outcome};
use super::nat_lookup;
use super::target::TargetKind;
use crate::state::backend::{BackendRow, KeptFlows};
use crate::state::nat::{NatSession, SessionPhase, SessionState, Side, tcp_state, udp_state};
use crate::state::{Arrays, counters, fragments};
use crate::verdict::{Reason, Verdict};
use crate::wire::header::{Field, Header, ethernet, ipv4};
use crate::wire::parse::{Packet, PacketKind};
use crate::wire::{Family, Frame, Hop, Tuple, rewrite, timestamps};

#[inline(always)]
pub(super) fn run(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    context: &mut Context,
) -> Option<Verdict> {
    let Context { packet, target, new, .. } = context;
    let side = if target.kind == TargetKind::FromClient { Side::Client } else { Side::Backend };
    let outcome = match Passage::of(arrays, target.row, side) {
        // Another CPU may have given the row to a new flow since the last stage.
        Some(passage) if packet.kind == PacketKind::LaterFragment || passage.carries(packet) => {
            passage.send(frame, arrays, packet, |frame| {
                if packet.is_syn() && passage.session.hides_timestamps() {
                    timestamps::hide(frame, packet);
                }
                *new = passage.new_tuple();
                rewrite::tuple(frame, packet, new)
            })
        }
        _ => Outcome::Done(Verdict::Drop(Reason::UnknownFlow)),
    };
    context.conclude(outcome)
}

/// Forwards a plain packet of an established flow whose session, in `row`, needs no change of
/// state. Like the rest of [`fast`](super::fast), it makes no call.
#[inline(always)]
pub(super) fn known_flow(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    packet: &Packet,
    row: u32,
    side: Side,
) -> Option<Outcome> {
    let passage = Passage::of(arrays, row, side)?;
    let Passage { session, state, backend, .. } = passage;
    let is_known = state.phase() == SessionPhase::Established
        && state.left(arrays.now()) > backend.idle_timeout()
        && passage.carries(packet);
    if !is_known || side == Side::Client && !nat_lookup::knows_way_back(frame, session) {
        return None;
    }
    match backend.kept_flows() {
        KeptFlows::All | KeptFlows::Connections if packet.tuple.is_tcp() => {
            tcp_state::observe_plain(session, packet, side)?
        }
        KeptFlows::All if !udp_state::is_short(session, backend) => {}
        _ => return None,
    }
    Some(passage.send(frame, arrays, packet, |frame| {
        rewrite::plain_tuple(frame, packet, &passage.new_tuple())
    }))
}

/// A session, as a packet from one of its sides meets it.
#[derive(Clone, Copy)]
struct Passage<'a> {
    session: NatSession<'a>,
    state: SessionState,
    backend: BackendRow<'a>,
    from: Side,
}

impl<'a> Passage<'a> {
    #[inline(always)]
    fn of(arrays: &'a impl Arrays, row: u32, from: Side) -> Option<Self> {
        let session = NatSession::get(arrays, row)?;
        let state = session.state();
        Some(Self { session, state, backend: BackendRow::get(arrays, state.backend())?, from })
    }

    #[inline(always)]
    fn carries(&self, packet: &Packet) -> bool {
        self.session.tuple_from(self.from, self.backend) == packet.tuple
    }

    #[inline(always)]
    fn new_tuple(&self) -> Tuple {
        self.session.tuple_from(self.from.other(), self.backend).reversed()
    }

    #[inline(always)]
    fn hop(&self) -> Hop {
        if self.from == Side::Client { self.backend.hop() } else { self.session.way_back() }
    }

    /// Sends the packet to the other side, once `rewrite` has given it its new tuple.
    #[inline(always)]
    fn send<F: Frame>(
        &self,
        frame: &mut F,
        arrays: &impl Arrays,
        packet: &Packet,
        rewrite: impl FnOnce(&mut F) -> Option<()>,
    ) -> Outcome {
        const FAILED: Outcome = Outcome::Done(Verdict::FAILED);
        let hop = self.hop();
        if hop.interface == 0 {
            return Outcome::Refuse(Reason::NoNextHop);
        }
        if !hop.suits(frame) {
            return Outcome::Done(Verdict::Pass);
        }
        if packet.wire_length(frame) > hop.mtu.into() {
            return Outcome::TooBig { room: hop.mtu };
        }
        if rewrite(frame).and_then(|()| renumber(frame, arrays, packet)).is_none() {
            return FAILED;
        }
        counters::carried(arrays, self.state.backend(), self.from, packet.length, false);
        if !packet.tuple.is_tcp()
            && matches!(packet.kind, PacketKind::Whole | PacketKind::FirstFragment)
        {
            udp_state::count(arrays, self.session, self.backend, self.from);
        }
        self.hop().send(frame, packet.family).map_or(FAILED, Outcome::Done)
    }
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
