//! Sends a datagram's later fragments, which have no ports, where its first one went.
//!
//! The table is small and direct-mapped: the fragments of a datagram come close together.

use crate::Tables;
use crate::access::steps;
use crate::backend::Id;
use crate::balance::{Target, Way};
use crate::hash::{mix, spread};
use crate::nat::Side;
use crate::parse::Packet;
use crate::tables::{Bits, FRAGMENT_ROWS, Map, Root, Row, Word};
use crate::{Family, Tuple};

/// How many seconds after the first fragment the others may come.
const TIMEOUT: u32 = 4;

const INDEX: Bits = Bits::new(0, 30);
const KIND: Bits = Bits::new(30, 2);
const NEW_ID: Bits = Bits::new(32, 16);
const DEADLINE: Bits = Bits::new(48, 16);

/// A datagram's row: its record, and that record xor its key, which a torn row cannot match.
#[inline(always)]
fn row<'a>(tables: &'a impl Tables, packet: &Packet) -> Option<(&'a Row<2>, u64)> {
    // IPv6 ids do not depend on the protocol, which later fragments need not name.
    let protocol = packet.family.pick(packet.tuple.protocol, 0);
    let datagram = Tuple { source_port: 0, destination_port: 0, protocol, ..packet.tuple };
    let key = mix(datagram.key(tables.root()?.secret(), Family::V6), packet.id.into());
    Some((tables.row(Map::Fragments, spread(key, FRAGMENT_ROWS))?, key))
}

/// Notes where a first fragment goes, and picks the id that NAT gives its datagram.
#[inline(never)]
pub(crate) fn remember(tables: &impl Tables, packet: &Packet, target: Target) {
    let Some(([check, record], key)) = row(tables, packet) else { return };
    let (kind, index) = match target.way {
        Way::Backend => (1_u8, target.backend.0.into()),
        Way::FromClient => (2, target.row),
        Way::FromBackend => (3, target.row),
        Way::Host | Way::Refuse => (0, 0),
    };
    let word = KIND.put(kind)
        | INDEX.put(index)
        | NEW_ID.put(fresh_id(tables))
        | DEADLINE.put(tables.now() + TIMEOUT);
    record.set(word);
    check.set(word ^ key);
}

/// The record of a fragment's datagram, or 0.
#[inline(never)]
fn record(tables: &impl Tables, packet: &Packet) -> u64 {
    let Some(([check, record], key)) = row(tables, packet) else { return 0 };
    let word = record.get();
    let is_fresh = (1..=TIMEOUT).contains(&DEADLINE.left(word, tables.now()));
    if check.get() ^ word == key && is_fresh { word } else { 0 }
}

#[inline(always)]
pub(crate) fn recall(tables: &impl Tables, packet: &Packet) -> Option<Target> {
    let word = record(tables, packet);
    let index = INDEX.of(word) as u32;
    match KIND.of(word) {
        0 => (word != 0).then_some(Target::HOST),
        1 => Some(Target::backend(Id(index as u16))),
        2 => Some(Target::session(Side::Client, index)),
        _ => Some(Target::session(Side::Backend, index)),
    }
}

/// The id that NAT gives a fragment. Senders that share an address must not share ids.
#[inline(always)]
pub(crate) fn new_id(tables: &impl Tables, packet: &Packet) -> u32 {
    // IPv6 has room to keep half of the sender's id as well.
    packet.id << 16 | NEW_ID.of(record(tables, packet)) as u32
}

#[inline(always)]
pub(crate) fn fresh_id(tables: &impl Tables) -> u16 {
    let Some(counter) = tables.root().map(Root::fragment_id) else { return 0 };
    let mut id = 0;
    for _ in steps(3) {
        id = counter.get();
        if tables.exchange(counter, id, id.wrapping_add(1)) {
            break;
        }
    }
    id as u16
}
