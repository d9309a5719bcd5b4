//! Which rows of the arena are in use.

use std::{collections::BTreeMap, ops::Range};

/// Hands out runs of rows. It knows no upper end: the arena is grown to [`Space::end`].
#[derive(Clone, Debug)]
pub struct Space {
    /// The end of each gap, by its start. No two touch, and none touches `end`.
    gaps: BTreeMap<u32, u32>,
    end: u32,
}

impl Space {
    /// The space that row 0 and `used` leave free.
    pub fn around(used: impl Iterator<Item = Range<u32>>) -> Self {
        let mut used: Vec<_> = used.collect();
        used.sort_by_key(|rows| rows.start);
        let mut space = Self { gaps: BTreeMap::new(), end: 1 };
        for rows in used.into_iter().filter(|rows| !rows.is_empty()) {
            if space.end < rows.start {
                space.gaps.insert(space.end, rows.start);
            }
            space.end = rows.end;
        }
        space
    }

    pub fn end(&self) -> u32 {
        self.end
    }

    /// Returns the first of `rows` rows.
    pub fn take(&mut self, rows: u32) -> u32 {
        let Some((&start, &end)) = self.gaps.iter().find(|&(start, end)| end - start >= rows)
        else {
            self.end += rows;
            return self.end - rows;
        };
        self.gaps.remove(&start);
        if start + rows < end {
            self.gaps.insert(start + rows, end);
        }
        start
    }

    pub fn give_back(&mut self, Range { mut start, mut end }: Range<u32>) {
        if let Some((&before, _)) =
            self.gaps.range(..start).next_back().filter(|gap| *gap.1 == start)
        {
            start = before;
        }
        end = self.gaps.remove(&end).unwrap_or(end);
        if end == self.end {
            self.gaps.remove(&start);
            self.end = start;
        } else {
            self.gaps.insert(start, end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_never_overlap_and_all_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut space, mut held) = (Space::around([].into_iter()), Vec::<Range<u32>>::new());
        for _ in 0..5000 {
            if held.is_empty() || held.len() < 50 && random.bool() {
                let rows = random.u32(1..100);
                let start = space.take(rows);
                assert!(
                    start > 0 && held.iter().all(|h| h.end <= start || start + rows <= h.start)
                );
                held.push(start..start + rows);
            } else {
                space.give_back(held.swap_remove(random.usize(..held.len())));
            }
            assert_eq!(space.gaps, Space::around(held.iter().cloned()).gaps);
        }
        held.into_iter().for_each(|rows| space.give_back(rows));
        assert_eq!((space.end(), space.gaps.len()), (1, 0));
    }
}
