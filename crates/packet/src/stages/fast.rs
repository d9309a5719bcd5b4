//! The common case: a plain packet whose flow needs no bookkeeping.
//!
//! It makes no function call. With the kernel's defences against speculation, each call would cost
//! about as much as all the rest.

use super::context::Outcome;
use super::direct::{self, Wrapping};
use super::flow::PacketFlow;
use super::nat_forward;
use crate::state::backend::BackendId;
use crate::state::nat::{Side, index};
use crate::state::service::Flags;
use crate::state::{Arrays, Map, counters};
use crate::verdict::Verdict;
use crate::wire::parse::{self, Packet};
use crate::wire::{Family, Frame};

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
    let rare = Flags::HOST.or(Flags::STOPPED);
    let (outcome, service) = match PacketFlow::find(arrays, &packet) {
        Some(flow) if !flow.service.flags().has(Flags::NAT.or(rare)) => {
            (direct_return(frame, arrays, &flow)?, Some(flow.service))
        }
        _ if !arrays.has(Map::Sessions) => return None,
        flow => {
            let (row, side) = match flow {
                Some(flow) if flow.service.flags().has(rare) => return None,
                Some(flow) => (index::hint(arrays, flow.key), Side::Client),
                None => {
                    let root = arrays.root().filter(|root| root.pauses_at().is_none())?;
                    (
                        index::home_row(arrays, packet.tuple.key(root.secret(), family)),
                        Side::Backend,
                    )
                }
            };
            (nat_forward::known_flow(frame, arrays, &packet, row, side)?, None)
        }
    };
    let Outcome::Done(verdict) = outcome else { return None };
    if let Verdict::Drop(reason) = verdict {
        counters::dropped(arrays, service.map_or(0, |service| service.number()), reason);
    }
    Some(verdict)
}

#[inline(always)]
fn direct_return(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    flow: &PacketFlow,
) -> Option<Outcome> {
    if flow.service.flags().has(Flags::ALLOW) && !flow.needs_entry() {
        return None;
    }
    let slot = flow.without_update(arrays).filter(|slot| slot.owner != BackendId::NONE)?;
    let wrapping = Wrapping::of(arrays, flow, || slot.index);
    Some(direct::deliver(frame, arrays, flow.packet, slot.owner, &wrapping))
}
