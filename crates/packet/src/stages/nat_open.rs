//! Opens a NAT session for a flow's first packet. This runs only at TC, which sees the VLAN tag that
//! replies will need.

use super::context::Context;
use super::flow::PacketFlow;
use super::nat_lookup;
use super::target::PacketTarget;
use crate::state::Arrays;
use crate::state::backend::BackendRow;
use crate::state::counters::{BackendCounter, Counter};
use crate::state::nat::{Side, index};
use crate::verdict::{Reason, Verdict};
use crate::wire::Frame;

#[inline(always)]
pub(super) fn run<F: Frame>(
    frame: &mut F,
    arrays: &impl Arrays,
    context: &mut Context,
) -> Option<Verdict> {
    let Context { packet, service, key, target, search, .. } = context;
    let id = target.backend;
    let target = match (PacketFlow::at(arrays, packet, *service, *key), BackendRow::get(arrays, id))
    {
        (_, Some(backend)) if backend.hop().interface == 0 => {
            PacketTarget::refuse(Reason::NoNextHop)
        }
        (_, Some(backend)) if backend.holds_new_flows(arrays.now()) => {
            PacketTarget::refuse(Reason::Resizing)
        }
        (Some(flow), Some(backend)) => match search.open(frame, arrays, &flow, backend, id) {
            index::NONE => PacketTarget::refuse(Reason::NoSourcePort),
            row => {
                Counter::Backend(id, BackendCounter::Flows).add_one(arrays);
                nat_lookup::learn_way_back(frame, arrays, row);
                PacketTarget::session(Side::Client, row)
            }
        },
        _ => return Some(Verdict::FAILED),
    };
    context.send_to::<F>(arrays, target)
}
