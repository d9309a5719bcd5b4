//! The common case: a plain packet for a direct-return service, whose flow needs no bookkeeping.
//!
//! It makes no function call. With the kernel's defences against speculation, each call would cost
//! about as much as all the rest.

use super::context::Outcome;
use super::direct;
use super::direct::Wrapping;
use super::flow::PacketFlow;
use crate::state::backend::BackendId;
use crate::state::service::Flags;
use crate::state::{Arrays, counters};
use crate::verdict::Verdict;
use crate::wire::parse::Packet;
use crate::wire::{Family, Frame, parse};

/// Handles the common case. If it gives no verdict, the frame is unchanged.
#[inline(always)]
pub fn fast(frame: &mut impl Frame, arrays: &impl Arrays) -> Option<Verdict> {
    // Each family has its own copy of the code, which never tests the family again.
    match parse::family(frame)? {
        Family::V4 => forward(frame, arrays, Family::V4),
        Family::V6 => forward(frame, arrays, Family::V6),
    }
}

#[inline(always)]
fn forward(frame: &mut impl Frame, arrays: &impl Arrays, family: Family) -> Option<Verdict> {
    let packet = Packet::plain(frame, family)?;
    let rare = Flags::NAT.or(Flags::HOST).or(Flags::STOPPED);
    let flow = PacketFlow::find(arrays, &packet).filter(|flow| !flow.service.flags().has(rare))?;
    if flow.service.flags().has(Flags::ALLOW) && !flow.needs_entry() {
        return None;
    }
    let slot = flow.without_update(arrays).filter(|slot| slot.owner != BackendId::NONE)?;
    let wrapping = Wrapping::of(arrays, &flow, || slot.index);
    match direct::deliver(frame, arrays, &packet, slot.owner, &wrapping) {
        Outcome::Done(Verdict::Drop(reason)) => {
            counters::dropped(arrays, flow.service.number(), reason);
            Some(Verdict::Drop(reason))
        }
        Outcome::Done(verdict) => Some(verdict),
        _ => None,
    }
}
