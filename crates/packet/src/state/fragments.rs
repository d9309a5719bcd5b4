//! Sends a datagram's later fragments, which have no ports, where its first one went.
//!
//! The table is small and direct-mapped: the fragments of a datagram come close together. A row is
//! a record, and before it that record xor the datagram's key. So a row that is half written
//! matches no datagram.
//!
//! ```text
//!  63      48 47             32 31                 0
//! │ deadline │ NAT's id for it │ where it was sent │
//! ```

use super::maps::{Arrays, Map};
use super::root::Root;
use super::words::{Bits, Row};
use crate::access::{Word, steps};
use crate::hash::{mix, spread};
use crate::wire::parse::Packet;
use crate::wire::{Family, Tuple};

pub const ROWS: u32 = 1 << 14;

/// How many seconds after the first fragment the others may come.
const TIMEOUT: u32 = 4;

const TARGET: Bits = Bits::new(0, 32);
const NEW_ID: Bits = Bits::new(32, 16);
const DEADLINE: Bits = Bits::new(48, 16);

/// A datagram's row and its key.
#[inline(always)]
fn row<'a>(arrays: &'a impl Arrays, packet: &Packet) -> Option<(&'a Row<2>, u64)> {
    // IPv6 ids do not depend on the protocol, which later fragments need not name.
    let protocol = packet.family.pick(packet.tuple.protocol, 0);
    let datagram = Tuple { source_port: 0, destination_port: 0, protocol, ..packet.tuple };
    let key = mix(datagram.key(arrays.root()?.secret(), Family::V6), packet.id.into());
    Some((arrays.row(Map::Fragments, spread(key, ROWS))?, key))
}

/// Notes where a first fragment goes, and picks the id that NAT gives its datagram.
#[inline(never)]
pub(crate) fn remember(arrays: &impl Arrays, packet: &Packet, target: u32) {
    let Some(([check, record], key)) = row(arrays, packet) else { return };
    let word =
        TARGET.put(target) | NEW_ID.put(fresh_id(arrays)) | DEADLINE.put(arrays.now() + TIMEOUT);
    record.set(word);
    check.set(word ^ key);
}

/// The record of a fragment's datagram, or 0.
#[inline(never)]
fn record(arrays: &impl Arrays, packet: &Packet) -> u64 {
    let Some(([check, record], key)) = row(arrays, packet) else { return 0 };
    let word = record.get();
    let is_fresh = (1..=TIMEOUT).contains(&DEADLINE.left(word, arrays.now()));
    if check.get() ^ word == key && is_fresh { word } else { 0 }
}

/// Where the first fragment of this one's datagram went.
#[inline(always)]
pub(crate) fn recall(arrays: &impl Arrays, packet: &Packet) -> Option<u32> {
    let word = record(arrays, packet);
    (word != 0).then_some(TARGET.of(word) as u32)
}

/// The id that NAT gives a fragment. Senders that share an address must not share ids.
#[inline(always)]
pub(crate) fn new_id(arrays: &impl Arrays, packet: &Packet) -> u32 {
    // IPv6 has room to keep half of the sender's id as well.
    packet.id << 16 | NEW_ID.of(record(arrays, packet)) as u32
}

#[inline(always)]
pub(crate) fn fresh_id(arrays: &impl Arrays) -> u16 {
    let Some(counter) = arrays.root().map(Root::fragment_id) else { return 0 };
    let mut id = 0;
    for _ in steps(3) {
        id = counter.get();
        if arrays.exchange(counter, id, id.wrapping_add(1)) {
            break;
        }
    }
    id as u16
}
