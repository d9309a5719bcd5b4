//! Marks the rows of the two flow tables that may hold a flow, so that counting flows does not have
//! to read the empty ones.
//!
//! Each table has [`MARKS`] bits, whatever its size. Row `n` has bit `n % MARKS`. A packet sets the
//! bit after it has added a flow, and the daemon clears it when it finds the rows empty.

use core::sync::atomic::AtomicU64;

use super::maps::{Arrays, Map};
use crate::access::Word;

const MARKS: u32 = 1 << 20;
const WORDS_PER_TABLE: u32 = MARKS / 64;
pub const ROWS: u32 = 2 * WORDS_PER_TABLE;

#[inline(always)]
fn word(arrays: &impl Arrays, table: Map, row: u32) -> Option<&AtomicU64> {
    let first = if table == Map::Flows { 0 } else { WORDS_PER_TABLE };
    arrays.row::<1>(Map::RowsInUse, first + row % MARKS / 64).map(|[word]| word)
}

/// Notes that `row` holds a flow. `table` is [`Map::Flows`] or [`Map::Sessions`].
#[inline(always)]
pub fn mark(arrays: &impl Arrays, table: Map, row: u32) {
    let bit = 1 << (row % 64);
    if let Some(word) = word(arrays, table, row).filter(|word| word.get() & bit == 0) {
        arrays.set_bits(word, bit);
    }
}

/// How many of the table's rows [`visit_marked`] would read now, at most.
pub fn marked_rows(arrays: &impl Arrays, table: Map) -> u64 {
    let marks = words(arrays, table).map(|(_, word)| u64::from(word.get().count_ones()));
    marks.sum::<u64>() * u64::from(arrays.rows(table).div_ceil(MARKS))
}

/// Calls `visit` once on each marked row that `is_used`. It clears the marks that have no such row.
pub fn visit_marked(
    arrays: &impl Arrays,
    table: Map,
    is_used: impl Fn(u32) -> bool,
    mut visit: impl FnMut(u32),
) {
    for (first, word) in words(arrays, table).filter(|(_, word)| word.get() != 0) {
        let marks = word.get();
        for n in (0..64).filter(|n| marks >> n & 1 != 0) {
            let used = || {
                (first + n..arrays.rows(table)).step_by(MARKS as usize).filter(|&row| is_used(row))
            };
            if used().map(&mut visit).count() == 0 {
                // If the exchange loses, the next count tries again.
                let seen = word.get();
                arrays.exchange(word, seen, seen & !(1 << n));
                // A packet may have added a flow meanwhile, and found the mark still set.
                used().for_each(|row| mark(arrays, table, row));
            }
        }
    }
}

/// The words of a table's marks, each with the first row that it stands for.
fn words(arrays: &impl Arrays, table: Map) -> impl Iterator<Item = (u32, &AtomicU64)> {
    let firsts = (0..arrays.rows(table).min(MARKS)).step_by(64);
    firsts.filter_map(move |first| Some((first, word(arrays, table, first)?)))
}
