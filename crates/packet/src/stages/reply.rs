//! Answers a ping, or tells a sender that its packet was not forwarded. This runs only at TC, since
//! an answer must leave with the frame's VLAN tag, and XDP may not see that.

use super::context::Context;
use crate::state::{Arrays, counters};
use crate::verdict::{Reason, Verdict};
use crate::wire::header::icmp;
use crate::wire::parse::PacketKind;
use crate::wire::{Frame, answer};

#[inline(always)]
pub(super) fn run(frame: &mut impl Frame, arrays: &impl Arrays, context: &Context) -> Verdict {
    let Context { packet, refusal, room, .. } = context;
    if packet.kind == PacketKind::Ping {
        return answer::echo(frame, packet).map_or(Verdict::FAILED, |()| Verdict::Reply);
    }
    let is_too_big = *refusal == Reason::TooBig;
    let answered = match packet.family {
        _ if is_too_big && !packet.whole_only => return Verdict::Drop(Reason::CannotFragment),
        _ if !answer::is_allowed(packet) => None,
        _ if packet.tuple.is_tcp() && !is_too_big => answer::reset(frame, packet),
        _ if !counters::may_send_error(arrays) => None,
        family if is_too_big => answer::error(frame, packet, icmp::too_big(family), (*room).into()),
        family => answer::error(frame, packet, icmp::port_unreachable(family), 0),
    };
    if answered.is_none() {
        return Verdict::Drop(*refusal);
    }
    // The packet did not reach its backend, so it counts as dropped though it was answered.
    context.count_drop(arrays, *refusal);
    Verdict::Reply
}
