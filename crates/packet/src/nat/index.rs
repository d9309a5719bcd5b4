//! Finds a session from its client's tuple.
//!
//! An entry is only a hint, a tag and a row: the session itself says whether it matches. So
//! nothing is ever removed, and an entry whose session has gone is simply written over.

use core::sync::atomic::AtomicU64;

use super::session::{self, Phase, Session, Side};
use crate::access::steps;
use crate::hash::spread;
use crate::tables::{HIGH, LOW, Map, Root, Row, Word};
use crate::{Tables, Tuple, flows};

/// No row.
pub const NONE: u32 = u32::MAX;

const WAYS: usize = Map::SessionIndex.words();

/// The rows that an index of `sessions` sessions needs.
pub const fn rows_for(sessions: u32) -> u32 {
    flows::rows_for(sessions)
}

#[inline(always)]
fn bucket<'a>(tables: &'a impl Tables, root: Root, key: u64) -> Option<&'a Row<WAYS>> {
    tables.row(Map::SessionIndex, spread(key, root.sizes().session_index))
}

#[inline(always)]
fn entry_of(bucket: &Row<WAYS>, key: u64) -> Option<&AtomicU64> {
    steps(WAYS).map(|n| &bucket[n % WAYS]).find(|place| LOW.of(place.get() ^ key) == 0)
}

/// The row of the session whose client sends `tuple`, which has this `key`.
#[inline(always)]
pub fn find(tables: &impl Tables, root: Root, tuple: &Tuple, key: u64) -> u32 {
    let entry = bucket(tables, root, key).and_then(|bucket| entry_of(bucket, key));
    let row = entry.map_or(NONE, |place| HIGH.of(place.get()) as u32);
    if session::carries(tables, row, Side::Client, tuple) { row } else { NONE }
}

/// Points `key` at `row`. Fails rather than displace a flow that is still going.
#[inline(never)]
pub fn insert(tables: &impl Tables, root: Root, key: u64, row: u32) -> bool {
    let Some(bucket) = bucket(tables, root, key) else { return false };
    let now = tables.now();
    let take = |place: &AtomicU64, closed_too: bool| {
        let old = place.get();
        let held = Session::get(tables, HIGH.of(old) as u32).is_some_and(|session| {
            let state = session.state();
            let over = state.left(now) == 0 || closed_too && state.phase() == Phase::Closed;
            old != 0 && HIGH.of(old) != u64::from(row) && !over && session.may_have_tag(old)
        });
        !held && tables.exchange(place, old, HIGH.put(row) | LOW.put(key))
    };
    match entry_of(bucket, key) {
        Some(place) => take(place, true),
        None => steps(2 * WAYS).any(|n| take(&bucket[n % WAYS], n >= WAYS)),
    }
}
