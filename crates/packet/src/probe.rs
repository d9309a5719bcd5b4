//! Steers the daemon's health checks the way that direct-return traffic goes.
//!
//! A check cannot connect to the service address, which the host may hold itself. It connects to
//! a stand-in from a registered port. On the way out the stand-in becomes the service address and
//! the packet is wrapped for the backend; in the answer, the service address becomes the stand-in.

use core::sync::atomic::AtomicU64;

use crate::backend::{Backend, Id};
use crate::direct::Wrapping;
use crate::parse::{self, Packet};
use crate::tables::{Bits, Map, Word};
use crate::tunnel::{self, Outer};
use crate::{Address, Family, Frame, Reason, Tables, Tuple, Verdict, rewrite};

/// One row for each local port.
pub const ROWS: u32 = 1 << 16;

const BACKEND: Bits = Bits::new(0, 16);
const PORT: Bits = Bits::new(16, 16);
const PROTOCOL: Bits = Bits::new(32, 8);

/// The address that a check of `backend` connects to. Across families the backend's own cannot
/// serve, so it is one that is set aside for going nowhere (RFC 7600, RFC 6666).
#[inline(always)]
pub fn stand_in(service: Address, backend: Address) -> Address {
    match (service.family(), backend.family()) {
        (Family::V4, Family::V6) => Address::v4(0xc000_0008),
        (Family::V6, Family::V4) => Address { high: 0x0100 << 48, low: 1 },
        _ => backend,
    }
}

#[inline(always)]
fn place(tables: &impl Tables, local_port: u16) -> Option<&AtomicU64> {
    tables.row::<1>(Map::Probes, local_port.into()).map(|[place]| place)
}

/// Starts steering a check to `backend`. Fails if another check has the same local port.
pub fn register(
    tables: &impl Tables,
    local_port: u16,
    protocol: u8,
    port: u16,
    backend: Id,
) -> bool {
    let word = BACKEND.put(backend.0) | PORT.put(port) | PROTOCOL.put(protocol);
    place(tables, local_port).is_some_and(|place| tables.exchange(place, 0, word))
}

pub fn unregister(tables: &impl Tables, local_port: u16) {
    place(tables, local_port).inspect(|place| place.set(0));
}

/// The backend whose check sends `tuple`, judging by its ports.
#[inline(always)]
fn checked<'a>(tables: &'a impl Tables, tuple: &Tuple) -> Option<Backend<'a>> {
    let word = place(tables, tuple.source_port)?.get();
    let expected = PORT.put(tuple.destination_port) | PROTOCOL.put(tuple.protocol);
    if word == 0 || BACKEND.replace(word, 0_u16) != expected {
        return None;
    }
    Backend::get(tables, Id(BACKEND.of(word) as u16))
}

/// Handles a frame that the host sends.
#[inline(always)]
pub fn send(frame: &mut impl Frame, tables: &impl Tables) -> Verdict {
    let Some(packet) = parse::family(frame).and_then(|family| Packet::plain(frame, family)) else {
        return Verdict::Pass;
    };
    let Some(backend) = checked(tables, &packet.tuple) else { return Verdict::Pass };
    let service = backend.service().address;
    if packet.tuple.destination != stand_in(service, backend.address()) {
        return Verdict::Pass;
    }
    if backend.hop().interface == 0 {
        return Verdict::Drop(Reason::NoNextHop);
    }
    let outer = Outer::new(backend, &Wrapping::PLAIN);
    rewrite::tuple(frame, &packet, &Tuple { destination: service, ..packet.tuple })
        .and_then(|()| tunnel::send(frame, tables, &packet, &outer))
        .unwrap_or(Verdict::FAILED)
}

/// Handles a packet for the host, which may be the answer to a check.
#[inline(never)]
pub(crate) fn receive(
    frame: &mut impl Frame,
    tables: &impl Tables,
    packet: &Packet,
    new: &mut Tuple,
) -> Verdict {
    let Some(backend) = checked(tables, &packet.tuple.reversed()) else { return Verdict::Pass };
    let service = backend.service().address;
    if packet.tuple.source != service {
        return Verdict::Pass;
    }
    *new = Tuple { source: stand_in(service, backend.address()), ..packet.tuple };
    rewrite::tuple(frame, packet, new).map_or(Verdict::FAILED, |()| Verdict::Pass)
}
