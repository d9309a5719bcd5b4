//! The health checks of direct return that are in flight, by their local port.
//!
//! ```text
//!  39      32 31              16 15        0
//! │ protocol │ destination port │ backend  │
//! ```

use core::sync::atomic::AtomicU64;

use super::backend::{BackendId, BackendRow};
use super::maps::{Arrays, Map};
use super::words::Bits;
use crate::access::Word;
use crate::wire::Tuple;

/// One row for each local port.
pub const ROWS: u32 = 1 << 16;

const BACKEND: Bits = Bits::new(0, 16);
const PORT: Bits = Bits::new(16, 16);
const PROTOCOL: Bits = Bits::new(32, 8);

#[inline(always)]
fn place(arrays: &impl Arrays, local_port: u16) -> Option<&AtomicU64> {
    arrays.row::<1>(Map::Probes, local_port.into()).map(|[place]| place)
}

/// Starts steering a check to `backend`. Fails if another check has the same local port.
pub fn register(
    arrays: &impl Arrays,
    local_port: u16,
    protocol: u8,
    port: u16,
    backend: BackendId,
) -> bool {
    let word = BACKEND.put(backend.0) | PORT.put(port) | PROTOCOL.put(protocol);
    place(arrays, local_port).is_some_and(|place| arrays.exchange(place, 0, word))
}

pub fn unregister(arrays: &impl Arrays, local_port: u16) {
    place(arrays, local_port).inspect(|place| place.set(0));
}

/// The backend whose check sends `tuple`, judging by its ports.
#[inline(always)]
pub(crate) fn checked<'a>(arrays: &'a impl Arrays, tuple: &Tuple) -> Option<BackendRow<'a>> {
    let word = place(arrays, tuple.source_port)?.get();
    let expected = PORT.put(tuple.destination_port) | PROTOCOL.put(tuple.protocol);
    if word == 0 || BACKEND.replace(word, 0_u16) != expected {
        return None;
    }
    BackendRow::get(arrays, BackendId(BACKEND.of(word) as u16))
}
