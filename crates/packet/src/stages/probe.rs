//! Steers the daemon's health checks the way that direct-return traffic goes.
//!
//! A check cannot connect to the service address, which the host may hold itself. It connects to
//! a stand-in from a registered port. On the way out the stand-in becomes the service address and
//! the packet is wrapped for the backend; in the answer, the service address becomes the stand-in.

use super::direct::{Delivery, Wrapping};
use crate::state::{Arrays, probes};
use crate::verdict::{Reason, Verdict};
use crate::wire::parse::Packet;
use crate::wire::{Address, Family, Frame, Tuple, parse, rewrite};

/// The address that a check of `backend` connects to. That is the backend's own if it has the
/// service's family, and otherwise a reserved dummy address (RFC 7600, RFC 6666).
#[inline(always)]
pub fn stand_in(service: Address, backend: Address) -> Address {
    match (service.family(), backend.family()) {
        (Family::V4, Family::V6) => Address::v4(0xc000_0008),
        (Family::V6, Family::V4) => Address { high: 0x0100 << 48, low: 1 },
        _ => backend,
    }
}

/// Handles a frame that the host sends.
#[inline(always)]
pub fn send(frame: &mut impl Frame, arrays: &impl Arrays) -> Verdict {
    let Some(packet) = parse::family(frame).and_then(|family| Packet::plain(frame, family)) else {
        return Verdict::Pass;
    };
    let Some(backend) = probes::checked(arrays, &packet.tuple) else { return Verdict::Pass };
    let service = backend.service().address;
    if packet.tuple.destination != stand_in(service, backend.address()) {
        return Verdict::Pass;
    }
    if backend.hop().interface == 0 {
        return Verdict::Drop(Reason::NoNextHop);
    }
    rewrite::tuple(frame, &packet, &Tuple { destination: service, ..packet.tuple })
        .and_then(|()| Delivery::new(backend, &Wrapping::PLAIN).send(frame, arrays, &packet))
        .unwrap_or(Verdict::FAILED)
}

/// Handles a packet for the host, which may be the answer to a check.
#[inline(never)]
pub(crate) fn receive(
    frame: &mut impl Frame,
    arrays: &impl Arrays,
    packet: &Packet,
    new: &mut Tuple,
) -> Verdict {
    let Some(backend) = probes::checked(arrays, &packet.tuple.reversed()) else {
        return Verdict::Pass;
    };
    let service = backend.service().address;
    if packet.tuple.source != service {
        return Verdict::Pass;
    }
    *new = Tuple { source: stand_in(service, backend.address()), ..packet.tuple };
    rewrite::tuple(frame, packet, new).map_or(Verdict::FAILED, |()| Verdict::Pass)
}
