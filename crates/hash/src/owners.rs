//! Who owns each slot: what a data plane reads, and what operators compare.

use crate::{Backend, Backends, size::Modulus};
use xxhash_rust::xxh64::{Xxh64, xxh64};

/// One backend for each slot. A hash's slot is `hash % slots`.
#[derive(Clone, Debug)]
pub struct Owners {
    backends: Backends,
    slots: Box<[u16]>,
    modulus: Modulus,
}

impl Owners {
    pub(crate) fn new(backends: &Backends, slots: Vec<u16>) -> Self {
        let modulus = Modulus::new(slots.len() as u64);
        Self { backends: backends.clone(), slots: slots.into(), modulus }
    }

    /// The backends that the slots index.
    #[inline]
    pub fn backends(&self) -> &Backends {
        &self.backends
    }

    /// Each slot's backend, as an index.
    #[inline]
    pub fn slots(&self) -> &[u16] {
        &self.slots
    }

    /// Each slot's backend.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Backend> {
        self.slots.iter().map(|&owner| &self.backends[usize::from(owner)])
    }

    /// The slot of this hash.
    #[inline]
    pub fn slot(&self, hash: u64) -> usize {
        self.modulus.reduce(hash) as usize
    }

    /// The index of the backend that owns this hash's slot.
    #[inline]
    pub fn owner(&self, hash: u64) -> usize {
        self.slots[self.slot(hash)].into()
    }

    /// How many slots each backend owns.
    pub fn counts(&self) -> Vec<u32> {
        counts(&self.slots, self.backends.len())
    }

    /// The fraction of the slots that each backend owns.
    pub fn shares(&self) -> Vec<f64> {
        let slots = self.slots.len() as f64;
        self.counts().into_iter().map(|count| f64::from(count) / slots).collect()
    }

    /// A digest that is equal wherever every slot goes to a backend of the same name: XXH64 over
    /// the little-endian XXH64 of each slot's name.
    pub fn fingerprint(&self) -> u64 {
        let names: Vec<_> =
            self.backends.iter().map(|b| xxh64(b.name().as_bytes(), 0).to_le_bytes()).collect();
        let mut digest = Xxh64::new(0);
        let mut buffer = [[0; 8]; 512];
        for chunk in self.slots.chunks(buffer.len()) {
            buffer
                .iter_mut()
                .zip(chunk)
                .for_each(|(name, &owner)| *name = names[usize::from(owner)]);
            digest.update(buffer[..chunk.len()].as_flattened());
        }
        digest.digest()
    }
}

pub(crate) fn counts(owners: &[u16], backends: usize) -> Vec<u32> {
    // Neighbouring slots add to different tallies, so that no addition waits for the one before.
    let mut tallies = vec![[0; 8]; backends];
    let mut tally = |run: &[u16]| {
        run.iter().enumerate().for_each(|(lane, &owner)| tallies[usize::from(owner)][lane] += 1);
    };
    let (runs, rest) = owners.as_chunks::<8>();
    runs.iter().for_each(|run| tally(run));
    tally(rest);
    tallies.iter().map(|lanes| lanes.iter().sum()).collect()
}

/// How many different backends appear among these owners.
pub(crate) fn count_owning(owners: &[u16], backends: usize) -> usize {
    counts(owners, backends).into_iter().filter(|&count| count > 0).count()
}
