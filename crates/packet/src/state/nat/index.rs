//! Finds a session from a packet's tuple.
//!
//! The index finds every session by its client's tuple. It also finds a *displaced* session by its
//! replies' tuple. That is one that was moved here from a table of another size, and whose home row
//! was taken.
//!
//! An entry is only a hint, a tag and a row: the session itself says whether it matches. So nothing
//! is ever removed, and an entry whose session has gone is simply written over. A row of the index
//! is a bucket of sixteen entries.
//!
//! ```text
//!      63      62             32 31               0
//! │ for replies │ session's row │ low half of key │
//! ```

use core::sync::atomic::AtomicU64;

use super::session::{NatSession, SessionPhase, Side};
use super::{session, udp_state};
use crate::access::{Word, steps};
use crate::hash::spread;
use crate::state::words::{Bits, LOW, Row};
use crate::state::{Arrays, Map, flows};
use crate::wire::Tuple;

/// No row.
pub const NONE: u32 = u32::MAX;

const WAYS: usize = Map::SessionIndex.words();

const TAG: Bits = LOW;
const ROW: Bits = Bits::new(32, 31);
const FOR_REPLIES: Bits = Bits::new(63, 1);

/// The rows that an index of `sessions` sessions needs.
pub const fn rows_for(sessions: u32) -> u32 {
    flows::rows_for(sessions)
}

/// The home row of the session whose replies have this key.
#[inline(always)]
pub fn home_row(arrays: &impl Arrays, key: u64) -> u32 {
    spread(key, arrays.rows(Map::Sessions))
}

#[inline(always)]
fn bucket(arrays: &impl Arrays, key: u64) -> Option<&Row<WAYS>> {
    arrays.row(Map::SessionIndex, spread(key, arrays.rows(Map::SessionIndex)))
}

#[inline(always)]
fn entry_of(bucket: &Row<WAYS>, key: u64) -> Option<&AtomicU64> {
    steps(WAYS).map(|n| &bucket[n % WAYS]).find(|place| TAG.of(place.get() ^ key) == 0)
}

/// The row that the index gives for `key`, which may hold another session by now.
#[inline(always)]
pub fn hint(arrays: &impl Arrays, key: u64) -> u32 {
    let entry = bucket(arrays, key).and_then(|bucket| entry_of(bucket, key));
    entry.map_or(NONE, |place| ROW.of(place.get()) as u32)
}

/// The row of the session whose client sends `tuple`, which has this `key`.
#[inline(always)]
pub fn by_client(arrays: &impl Arrays, tuple: &Tuple, key: u64) -> u32 {
    let row = hint(arrays, key);
    if session::carries(arrays, row, Side::Client, tuple, arrays.now()) { row } else { NONE }
}

/// The row of the session whose backend sends `tuple`.
#[inline(always)]
pub fn by_reply(arrays: &impl Arrays, tuple: &Tuple, key: u64) -> u32 {
    let (home, now) = (home_row(arrays, key), arrays.now());
    if session::carries(arrays, home, Side::Backend, tuple, now) {
        return home;
    }
    let row = hint(arrays, key);
    if row != NONE && session::carries(arrays, row, Side::Backend, tuple, now) { row } else { NONE }
}

/// The row of the displaced session that has the source port of these replies, or had it so lately
/// that a reply may still come.
#[inline(never)]
pub fn displaced(arrays: &impl Arrays, reply: &Tuple, key: u64) -> u32 {
    let (row, lately) =
        (hint(arrays, key), arrays.now().saturating_sub(udp_state::LATE_REPLY_WAIT));
    if row != NONE && session::carries(arrays, row, Side::Backend, reply, lately) {
        row
    } else {
        NONE
    }
}

/// Points the `key` of one side's packets at `row`. It fails if that would cut off another flow.
#[inline(never)]
pub fn insert(arrays: &impl Arrays, side: Side, key: u64, row: u32) -> bool {
    let Some(bucket) = bucket(arrays, key) else { return false };
    let (now, new) =
        (arrays.now(), FOR_REPLIES.put(side == Side::Backend) | ROW.put(row) | TAG.put(key));
    let take = |place: &AtomicU64, closed_too: bool| {
        let old = place.get();
        let is_held = NatSession::get(arrays, ROW.of(old) as u32).is_some_and(|session| {
            let state = session.state();
            // Only one flow has a source port, so an entry with its tag is a stale one of its own.
            if FOR_REPLIES.of(old) != 0 {
                return TAG.of(old ^ new) != 0
                    && !state.has_been_expired_for(now, udp_state::LATE_REPLY_WAIT);
            }
            let is_over =
                state.left(now) == 0 || closed_too && state.phase() == SessionPhase::Closed;
            !is_over && session.may_have_tag(old)
        });
        (old == 0 || old == new || !is_held) && arrays.exchange(place, old, new)
    };
    match entry_of(bucket, key) {
        Some(place) => take(place, true),
        None => steps(2 * WAYS).any(|n| take(&bucket[n % WAYS], n >= WAYS)),
    }
}
