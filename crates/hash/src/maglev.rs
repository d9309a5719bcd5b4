//! Filling a table as in section 3.4 of the Maglev paper.

use crate::{Backends, TableSize, quota, size::Modulus};
use memchr::memchr_iter;
use multiversion::multiversion;
use std::ops::Range;
use xxhash_rust::xxh64::xxh64;

/// Turns that are prepared together.
const BATCH: usize = 256;
/// The most slots that a backend lists ahead.
const SHORTLIST: usize = 64;

/// A backend's order of preference over the slots: `offset`, `offset + skip`, and so on.
#[derive(Clone, Copy)]
pub(crate) struct Preference {
    pub offset: u32,
    pub skip: u32,
}

impl Preference {
    pub fn of(name: &str, size: TableSize) -> Self {
        let size = u64::from(size.get());
        Self {
            offset: (xxh64(name.as_bytes(), 0) % size) as u32,
            skip: (xxh64(name.as_bytes(), 1) % (size - 1) + 1) as u32,
        }
    }
}

pub(crate) fn fill(backends: &Backends, size: TableSize) -> Vec<u16> {
    let preferences: Vec<_> = backends.iter().map(|b| Preference::of(b.name(), size)).collect();
    let size = size.get() as usize;
    let period = if backends.is_uniform() { backends.len() } else { size };
    let order = quota::turns(backends, size.min(period + BATCH) as u32);
    populate(&preferences, &Turns { order, period }, size)
}

/// Whose turn it is, for each turn. Equal weights repeat, so a short list stands for all theirs.
struct Turns {
    order: Vec<u16>,
    period: usize,
}

impl Turns {
    fn batches(&self, turns: Range<usize>) -> impl Iterator<Item = &[u16]> {
        let starts = turns.clone().step_by(BATCH);
        starts.map(move |start| &self.order[start % self.period..][..BATCH.min(turns.end - start)])
    }
}

/// At each turn, that backend takes the free slot that it likes best.
///
/// Trying one slot at a time is slow, because the processor cannot guess which try succeeds. But a
/// taken slot stays taken, so a backend may skip those at any time before its turn, and that can be
/// done in bulk with no guessing: for several turns of one backend, or for one turn of many.
fn populate(preferences: &[Preference], turns: &Turns, size: usize) -> Vec<u16> {
    let cursors = preferences.iter().map(|&Preference { offset, skip }| Cursor {
        at: fraction(offset, size),
        step: fraction(skip, size),
    });
    let mut table =
        Filling { cursors: cursors.collect(), free: vec![1; size], slots: vec![0; size] };

    let ranked = size.saturating_sub(3 * size.isqrt());
    if preferences.len() < BATCH {
        table.take_from_shortlists(turns.batches(0..ranked));
    } else {
        // The fuller the table, the more slots are tried at once. The percentages are measured.
        let until = |percent_full: usize| (size * percent_full / 100).min(ranked);
        table.take_in_batches::<1>(turns.batches(0..until(15)));
        table.take_in_batches::<2>(turns.batches(until(15)..until(60)));
        table.take_in_batches::<4>(turns.batches(until(60)..until(85)));
        table.take_in_batches::<6>(turns.batches(until(85)..ranked));
    }
    table.rank(preferences, &Vec::from_iter(turns.batches(ranked..size)).concat());
    table.slots
}

/// `value ÷ size` in 64 binary places, rounded up. Sums of these wrap round the table by
/// overflowing, and their error stays far below one slot.
fn fraction(value: u32, size: usize) -> u64 {
    (u128::from(value) << 64).div_ceil(size as u128) as u64
}

/// The next slot that a backend will try, and its skip, as fractions of the table.
#[derive(Clone, Copy)]
struct Cursor {
    at: u64,
    step: u64,
}

impl Cursor {
    fn next(&mut self, size: usize) -> usize {
        let slot = (u128::from(self.at) * size as u128) >> 64;
        self.at = self.at.wrapping_add(self.step);
        slot as usize
    }
}

/// A backend's next preferences among the slots that were free when it last looked.
#[derive(Clone)]
struct Shortlist {
    left: Range<u32>,
    slots: [u32; SHORTLIST],
}

impl Shortlist {
    /// Every slot tried is written down, and a taken one is overwritten by the next.
    #[inline]
    fn refill(&mut self, cursor: &mut Cursor, free: &[u8], tries: usize) {
        let (mut ahead, mut len) = (*cursor, 0);
        for _ in 0..tries.div_ceil(4) {
            for _ in 0..4 {
                let slot = ahead.next(free.len());
                self.slots[len % SHORTLIST] = slot as u32;
                len += usize::from(free[slot]);
            }
            if len + 4 > SHORTLIST {
                break;
            }
        }
        (*cursor, self.left) = (ahead, 0..len as u32);
    }
}

struct Filling {
    cursors: Vec<Cursor>,
    /// 1 for each free slot.
    free: Vec<u8>,
    slots: Vec<u16>,
}

impl Filling {
    /// With many backends: moves a batch of them on to free slots, `WIDTH` tries at a time, and then
    /// lets them take their turns, which nearly all succeed at the first try.
    #[inline(never)]
    fn take_in_batches<'a, const WIDTH: usize>(
        &mut self,
        batches: impl Iterator<Item = &'a [u16]>,
    ) {
        let (cursors, free) = (self.cursors.as_mut_slice(), self.free.as_mut_slice());
        let slots = &mut self.slots[..free.len()];
        let mut seeking = [0; BATCH];
        for batch in batches {
            let mut len = batch.len();
            seeking[..len].copy_from_slice(batch);
            while len > 4 {
                for index in 0..std::mem::take(&mut len) {
                    let backend = seeking[index % BATCH];
                    let cursor = &mut cursors[usize::from(backend)];
                    let mut ahead = *cursor;
                    let open = (0..WIDTH)
                        .fold(0, |open, bit| open | u32::from(free[ahead.next(free.len())]) << bit);
                    let taken = (open | 1 << WIDTH).trailing_zeros();
                    cursor.at = cursor.at.wrapping_add(cursor.step.wrapping_mul(taken.into()));
                    seeking[len % BATCH] = backend;
                    len += usize::from(open == 0);
                }
            }
            for &backend in batch {
                let mut cursor = cursors[usize::from(backend)];
                let mut slot = cursor.next(free.len());
                while free[slot] == 0 {
                    slot = cursor.next(free.len());
                }
                cursors[usize::from(backend)].at = cursor.at;
                (free[slot], slots[slot]) = (0, backend);
            }
        }
    }

    /// With few backends: lists the slots for several of a backend's turns in one sweep.
    #[inline(never)]
    fn take_from_shortlists<'a>(&mut self, batches: impl Iterator<Item = &'a [u16]>) {
        let mut left = self.slots.len();
        let (cursors, free) = (self.cursors.as_mut_slice(), self.free.as_mut_slice());
        let slots = &mut self.slots[..free.len()];
        let mut lists = vec![Shortlist { left: 0..0, slots: [0; SHORTLIST] }; cursors.len()];
        for turns in batches {
            // A longer list is refilled less often, but more of it is taken by others meanwhile.
            let length = (2 * left / cursors.len()).isqrt().clamp(1, SHORTLIST);
            let tries = (length as u64 * free.len() as u64 / left as u64) as usize;
            left -= turns.len();
            for &backend in turns {
                let list = &mut lists[usize::from(backend)];
                let slot = loop {
                    match list
                        .left
                        .next()
                        .map(|index| list.slots[index as usize % SHORTLIST] as usize)
                    {
                        Some(slot) if free[slot] != 0 => break slot,
                        Some(_) => {}
                        None => list.refill(&mut cursors[usize::from(backend)], free, tries),
                    }
                };
                (free[slot], slots[slot]) = (0, backend);
            }
        }
    }

    /// Takes the last turns, by asking how far along a backend's preferences each free slot lies:
    /// (slot − offset) ÷ skip, modulo the size.
    fn rank(&mut self, preferences: &[Preference], turns: &[u16]) {
        let size = self.slots.len();
        let mut free: Vec<u32> = memchr_iter(1, &self.free).map(|slot| slot as u32).collect();
        let skips: Vec<u32> =
            turns.iter().map(|&backend| preferences[usize::from(backend)].skip).collect();
        for (&backend, inverse) in turns.iter().zip(Modulus::new(size as u64).inverses(&skips)) {
            let back = size as u32 - preferences[usize::from(backend)].offset;
            let best = nearest(&free, back, fraction(inverse, size));
            self.slots[free.swap_remove(best) as usize] = backend;
        }
    }
}

/// Which slot has the least `(slot + back) × factor`. The low 16 bits of that fraction are only
/// rounding error, so they carry the index.
#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn nearest(slots: &[u32], back: u32, factor: u64) -> usize {
    let distances = slots.iter().map(|&slot| u64::from(slot + back).wrapping_mul(factor));
    let marked = distances.enumerate().map(|(index, distance)| distance & !0xffff | index as u64);
    usize::from(marked.fold(u64::MAX, u64::min) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(preferences: &[(u32, u32)]) -> Vec<u16> {
        let preferences: Vec<_> =
            preferences.iter().map(|&(offset, skip)| Preference { offset, skip }).collect();
        let order = (0..preferences.len() as u16).cycle().take(7).collect();
        populate(&preferences, &Turns { order, period: 7 }, 7)
    }

    #[test]
    fn the_papers_table_1_comes_out_exactly() {
        assert_eq!(table(&[(3, 4), (0, 2), (3, 1)]), [1, 0, 1, 0, 2, 2, 0]);
        let names = |slots: Vec<u16>| {
            slots.iter().map(|&index| [0, 2][usize::from(index)]).collect::<Vec<_>>()
        };
        assert_eq!(names(table(&[(3, 4), (3, 1)])), [0, 0, 0, 0, 2, 2, 2]);
    }
}
