//! The validated set of backends that every algorithm starts from.

use crate::Error;
use std::{ops::Deref, sync::Arc};

/// A named server and its weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backend {
    name: Box<str>,
    weight: u32,
}

impl Backend {
    /// The backend's identity: the text that is hashed to place it.
    #[inline]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its share of the keys, relative to the others'. At least 1.
    #[inline]
    pub fn weight(&self) -> u32 {
        self.weight
    }
}

/// One or more backends with distinct names and positive weights. Cheap to clone.
///
/// It dereferences to a slice **sorted by name**, bytewise, and every index in this crate is an
/// index into that slice.
///
/// ```
/// use maglev_hash::Backends;
///
/// let backends = Backends::weighted([("b", 2), ("a", 1)])?;
/// assert_eq!(backends[0].name(), "a");
/// assert_eq!(backends.index_of("b"), Some(1));
/// assert!(Backends::new(["a", "a"]).is_err());
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Backends {
    sorted: Arc<[Backend]>,
    listed: Arc<[u16]>,
}

impl Backends {
    /// The most backends in one set: an index fits in 16 bits, with one value to spare.
    pub const MAX: usize = u16::MAX as usize;

    /// Backends of equal weight.
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        Self::weighted(names.into_iter().map(|name| (name, 1)))
    }

    /// Backends from pairs of name and weight.
    pub fn weighted(
        backends: impl IntoIterator<Item = (impl AsRef<str>, u32)>,
    ) -> Result<Self, Error> {
        let mut all = Vec::new();
        for (position, (name, weight)) in backends.into_iter().enumerate() {
            match name.as_ref() {
                _ if position == Self::MAX => return Err(Error::TooManyBackends),
                "" => return Err(Error::EmptyName),
                name if weight == 0 => return Err(Error::ZeroWeight(name.into())),
                name => all.push((Backend { name: name.into(), weight }, position)),
            }
        }
        if all.is_empty() {
            return Err(Error::NoBackends);
        }
        all.sort_unstable_by(|a, b| a.0.name.cmp(&b.0.name));
        if let Some(pair) = all.windows(2).find(|pair| pair[0].0.name == pair[1].0.name) {
            return Err(Error::DuplicateName(pair[0].0.name().into()));
        }
        let mut listed = vec![0; all.len()];
        for (index, (_, position)) in all.iter().enumerate() {
            listed[*position] = index as u16;
        }
        let sorted = all.into_iter().map(|(backend, _)| backend).collect();
        Ok(Self { sorted, listed: listed.into() })
    }

    /// The index of the backend with this name.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.binary_search_by(|backend| backend.name().cmp(name)).ok()
    }

    /// The backends' indices in the order in which they were given.
    #[inline]
    pub fn listed(&self) -> &[u16] {
        &self.listed
    }

    /// The sum of the weights.
    pub fn total_weight(&self) -> u64 {
        self.iter().map(|backend| u64::from(backend.weight)).sum()
    }

    /// Whether every backend has the same weight.
    pub fn is_uniform(&self) -> bool {
        self.iter().all(|backend| backend.weight == self[0].weight)
    }
}

impl Deref for Backends {
    type Target = [Backend];

    #[inline]
    fn deref(&self) -> &[Backend] {
        &self.sorted
    }
}
