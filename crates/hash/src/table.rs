//! The prime-sized slot table, and each slot's walk over the others.

use crate::{
    Backends, Error, Owners, Placement, Rendezvous, Stop, TableSize,
    maglev::{self, Preference},
    owners::counts,
    placement::scatter,
    quota, ring,
    size::{Modulus, wrap},
};
use std::hint::select_unpredictable;

/// The algorithm that fills a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fill {
    /// Backends take turns at their own permutations of the slots. Shares are exact.
    Maglev,
    /// The slots lie evenly round a ring, and each goes to the next point.
    Ring {
        /// Points for each unit of weight.
        points: u32,
    },
    /// Each slot goes to the backend that wins its draw.
    Rendezvous,
    /// The slots are dealt in turn: with equal weights, slot `s` goes to backend `s % n`.
    Modulo,
}

/// How many different steps the slots' walks take. Slots that share a step can be resolved
/// together, which bounds the cost of [`Table::effective`] however few backends are left.
const STEPS: usize = 256;

/// A table of slots, in which every backend owns at least one. A lookup is one read.
///
/// The table depends only on the backends' names and weights, never on their order. A failure
/// needs no rebuild: see [`effective`](Self::effective).
///
/// ```
/// use maglev_hash::{Backends, Placement, Table, TableSize};
///
/// let backends = Backends::weighted([("small", 1), ("large", 3)])?;
/// let table = Table::maglev(&backends, TableSize::DEFAULT)?;
/// assert_eq!(table.owners().counts(), [49153, 16384]);
/// println!("{}", table.lookup("user:42").name());
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Table {
    owners: Owners,
    size: TableSize,
    steps: Box<[u32; STEPS]>,
}

impl Table {
    /// A Maglev table. With equal weights it is the paper's, and Envoy's.
    pub fn maglev(backends: &Backends, size: TableSize) -> Result<Self, Error> {
        Self::new(Fill::Maglev, backends, size)
    }

    /// A table filled by any of the algorithms.
    pub fn new(fill: Fill, backends: &Backends, size: TableSize) -> Result<Self, Error> {
        size.check_fits(backends.len())?;
        let slots = match fill {
            Fill::Maglev => maglev::fill(backends, size),
            Fill::Modulo => quota::turns(backends, size.get()),
            Fill::Ring { points } => feed(ring::fill(backends, points, size)?, backends, size),
            Fill::Rendezvous => {
                let draws = Rendezvous::new(backends);
                let winners = (0..size.get()).map(|slot| draws.owner(scatter(0, slot.into())));
                feed(winners.map(|winner| winner as u16).collect(), backends, size)
            }
        };
        let step = |class| (scatter(1, class as u64) % u64::from(size.get() - 1)) as u32 + 1;
        let steps = Box::new(std::array::from_fn(step));
        Ok(Self { owners: Owners::new(backends, slots), size, steps })
    }

    /// The number of slots.
    pub fn size(&self) -> TableSize {
        self.size
    }

    /// Each slot's owner while every backend is available.
    pub fn owners(&self) -> &Owners {
        &self.owners
    }

    /// Each slot's owner while only some backends are available: the first on its walk that is.
    /// Slots of available backends never move. `None` if no backend is available.
    ///
    /// ```
    /// use maglev_hash::{Backends, Table, TableSize};
    ///
    /// let table = Table::maglev(&Backends::new(["a", "b", "c"])?, TableSize::DEFAULT)?;
    /// let without_b = table.effective(|index| index != 1).unwrap();
    /// assert_eq!(without_b.counts()[1], 0);
    /// assert!(table.effective(|_| false).is_none());
    /// # Ok::<(), maglev_hash::Error>(())
    /// ```
    pub fn effective(&self, available: impl FnMut(usize) -> bool) -> Option<Owners> {
        let available: Vec<bool> = (0..self.backends().len()).map(available).collect();
        let open: Vec<bool> =
            self.owners.slots().iter().map(|&owner| available[usize::from(owner)]).collect();
        // Stepping costs about slots² ÷ open, and searching STEPS × open.
        let slots = match open.iter().filter(|&&open| open).count() {
            0 => return None,
            count if count * STEPS.isqrt() >= open.len() => self.resolve_by_stepping(&open),
            _ => self.resolve_by_searching(&open),
        };
        Some(Owners::new(self.backends(), slots))
    }

    fn resolve_by_stepping(&self, open: &[bool]) -> Vec<u16> {
        let resolve = |mut slot: u32| {
            if !open[slot as usize] {
                let step = self.steps[class(slot)];
                while !open[slot as usize] {
                    slot = wrap(slot + step, self.size.get());
                }
            }
            self.owners.slots()[slot as usize]
        };
        (0..self.size.get()).map(resolve).collect()
    }

    /// Dividing slot numbers by a step lays that step's walks out in a row, where the next open
    /// slot is the next set bit.
    fn resolve_by_searching(&self, open: &[bool]) -> Vec<u16> {
        let modulus = Modulus::new(self.size.get().into());
        let all = 0..self.size.get();
        let targets: Vec<u32> = all.clone().filter(|&slot| open[slot as usize]).collect();
        let mut classes = vec![Vec::new(); STEPS];
        all.for_each(|slot| classes[class(slot)].push(slot));

        let mut resolved = vec![0; open.len()];
        let mut row = vec![0u64; open.len().div_ceil(64)];
        let mut after = vec![0; row.len()];
        let steps = self.steps.iter().zip(modulus.inverses(&*self.steps));
        for (slots, (&step, inverse)) in classes.iter().zip(steps) {
            let mut next = u32::MAX;
            row.fill(0);
            for &target in &targets {
                let place = modulus.multiply(target, inverse);
                row[place as usize / 64] |= 1 << (place % 64);
                next = next.min(place);
            }
            for (word, (&bits, after)) in row.iter().zip(&mut after).enumerate().rev() {
                *after = next;
                next =
                    select_unpredictable(bits == 0, next, word as u32 * 64 + bits.trailing_zeros());
            }
            for &slot in slots {
                let place = modulus.multiply(slot, inverse);
                let word = place as usize / 64;
                let ahead = row[word] >> (place % 64);
                let found =
                    select_unpredictable(ahead == 0, after[word], place + ahead.trailing_zeros());
                resolved[slot as usize] =
                    self.owners.slots()[modulus.multiply(found, step) as usize];
            }
        }
        resolved
    }

    #[inline]
    fn stop(&self, slot: usize) -> Stop {
        Stop { backend: self.owners.slots()[slot], cursor: slot as u64 }
    }
}

impl Placement for Table {
    #[inline]
    fn backends(&self) -> &Backends {
        self.owners.backends()
    }

    #[inline]
    fn first_stop(&self, hash: u64) -> Stop {
        self.stop(self.owners.slot(hash))
    }

    #[inline]
    fn next_stop(&self, hash: u64, previous: Stop) -> Stop {
        let step = self.steps[class(self.owners.slot(hash) as u32)];
        self.stop(wrap(previous.cursor as u32 + step, self.size.get()) as usize)
    }

    fn memory(&self) -> usize {
        size_of_val(self.owners.slots()) + size_of_val(&*self.steps)
    }
}

/// Which of the steps this slot's walk takes.
#[inline]
fn class(slot: u32) -> usize {
    scatter(2, slot.into()) as usize % STEPS
}

/// Gives each backend that chance left without a slot one from a backend that can spare it.
fn feed(mut slots: Vec<u16>, backends: &Backends, size: TableSize) -> Vec<u16> {
    let mut counts = counts(&slots, backends.len());
    for (index, backend) in backends.iter().enumerate() {
        if counts[index] == 0 {
            let Preference { offset: mut next, skip } = Preference::of(backend.name(), size);
            while counts[usize::from(slots[next as usize])] == 1 {
                next = wrap(next + skip, size.get());
            }
            counts[usize::from(slots[next as usize])] -= 1;
            counts[index] = 1;
            slots[next as usize] = index as u16;
        }
    }
    slots
}
