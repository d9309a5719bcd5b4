//! A fixed number of slots, which change owner only by explicit moves.

use crate::{
    Backend, Backends, Error, Owners, Placement, Stop,
    owners::{count_owning, counts},
    placement::scatter,
    quota,
};
use crc::{CRC_16_XMODEM, Crc, Table};
use memchr::memchr;
use std::iter::repeat_n;

/// Fixed slots, as in Redis Cluster and Couchbase. Keys never change slot, and a change of
/// backends moves the fewest slots that restore the shares. The owners therefore depend on
/// history, and every client must be told them: see [`from_owners`](Self::from_owners).
///
/// With [`REDIS`](Self::REDIS) slots a key's slot is its [`redis_slot`]. With any other count it
/// is XXH3 modulo the count.
///
/// ```
/// use maglev_hash::{Backends, Slots};
///
/// let three = Slots::new(&Backends::new(["a", "b", "c"])?, Slots::REDIS)?;
/// let four = three.rebalance(&Backends::new(["a", "b", "c", "d"])?)?;
/// assert_eq!(three.moves_to(&four).count(), 4096);
/// assert!(three.moves_to(&four).all(|step| step.to.name() == "d"));
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Slots {
    owners: Owners,
    reachable: usize,
}

/// One slot's change of owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move<'a> {
    /// The slot's number.
    pub slot: usize,
    /// Its old owner.
    pub from: &'a Backend,
    /// Its new owner.
    pub to: &'a Backend,
}

impl Slots {
    /// Redis Cluster's number of slots.
    pub const REDIS: u32 = 16384;
    /// The most slots.
    pub const MAX: u32 = 1 << 24;

    /// Gives each backend one run of slots, in order of name, as long as its weight asks.
    pub fn new(backends: &Backends, count: u32) -> Result<Self, Error> {
        check_count(count as usize, backends)?;
        Ok(Self::from_indices(backends, runs(quota::quotas(backends, count)).collect()))
    }

    /// Restores a saved or published layout from the name of each slot's owner.
    ///
    /// ```
    /// use maglev_hash::{Backends, Placement, Slots};
    ///
    /// let slots = Slots::from_owners(&Backends::new(["a", "b"])?, ["b", "b", "a"])?;
    /// assert_eq!(slots.owners().slots(), [1, 1, 0]);
    /// # Ok::<(), maglev_hash::Error>(())
    /// ```
    pub fn from_owners(
        backends: &Backends,
        owners: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let mut slots = Vec::new();
        for (slot, name) in owners.into_iter().take(Self::MAX as usize + 1).enumerate() {
            let unknown = || Error::UnknownOwner { slot, name: name.as_ref().into() };
            slots.push(backends.index_of(name.as_ref()).ok_or_else(unknown)? as u16);
        }
        check_count(slots.len(), backends)?;
        Ok(Self::from_indices(backends, slots))
    }

    /// The layout for another set of backends that is the fewest moves from this one.
    pub fn rebalance(&self, backends: &Backends) -> Result<Self, Error> {
        let old = self.owners.slots();
        check_count(old.len(), backends)?;
        let renumbered: Vec<_> =
            self.backends().iter().map(|b| backends.index_of(b.name())).collect();
        let staying =
            || old.iter().map(|&owner| renumbered[usize::from(owner)].map(|index| index as u16));
        let held = counts(&staying().flatten().collect::<Vec<_>>(), backends.len());

        // Rounding up for a backend that already holds the extra slot saves a move.
        let mut room =
            quota::quotas_favouring(backends, old.len() as u32, |index, low| held[index] > low);
        let mut keep = |&owner: &u16| {
            let room = &mut room[usize::from(owner)];
            std::mem::replace(room, room.saturating_sub(1)) > 0
        };
        let kept: Vec<_> = staying().map(|owner| owner.filter(&mut keep)).collect();
        let mut takers = runs(room);
        let slots = kept.into_iter().filter_map(|owner| owner.or_else(|| takers.next()));
        Ok(Self::from_indices(backends, slots.collect()))
    }

    /// The slots whose owner has another name in `next`, which has as many slots.
    pub fn moves_to<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = Move<'a>> {
        let pairs = self.owners.iter().zip(next.owners.iter()).enumerate();
        pairs
            .map(|(slot, (from, to))| Move { slot, from, to })
            .filter(|m| m.from.name() != m.to.name())
    }

    /// Each slot's owner.
    pub fn owners(&self) -> &Owners {
        &self.owners
    }

    fn from_indices(backends: &Backends, slots: Vec<u16>) -> Self {
        Self {
            reachable: count_owning(&slots, backends.len()),
            owners: Owners::new(backends, slots),
        }
    }
}

impl Placement for Slots {
    #[inline]
    fn backends(&self) -> &Backends {
        self.owners.backends()
    }

    #[inline]
    fn hash(&self, key: &[u8]) -> u64 {
        if self.owners.slots().len() == Self::REDIS as usize {
            redis_slot(key).into()
        } else {
            xxhash_rust::xxh3::xxh3_64(key)
        }
    }

    #[inline]
    fn first_stop(&self, hash: u64) -> Stop {
        Stop { backend: self.owners.owner(hash) as u16, cursor: 0 }
    }

    /// The walk belongs to the slot, so that a slot's keys share their replicas.
    fn next_stop(&self, hash: u64, previous: Stop) -> Stop {
        let other = scatter(self.owners.slot(hash) as u64, previous.cursor);
        Stop { cursor: previous.cursor + 1, ..self.first_stop(other) }
    }

    fn reachable(&self) -> usize {
        self.reachable
    }

    fn memory(&self) -> usize {
        size_of_val(self.owners.slots())
    }
}

/// A key's slot in Redis Cluster: the CRC16 of its hash tag, or of all of it, modulo 16384.
///
/// ```
/// use maglev_hash::redis_slot;
///
/// assert_eq!(redis_slot(b"somekey"), 11058);
/// assert_eq!(redis_slot(b"{user1}.name"), redis_slot(b"{user1}.email"));
/// ```
pub fn redis_slot(key: &[u8]) -> u16 {
    static CRC16: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);
    let tag = memchr(b'{', key).and_then(|open| {
        let rest = &key[open + 1..];
        memchr(b'}', rest).map(|close| &rest[..close])
    });
    CRC16.checksum(tag.filter(|tag| !tag.is_empty()).unwrap_or(key)) % Slots::REDIS as u16
}

fn check_count(slots: usize, backends: &Backends) -> Result<(), Error> {
    if (backends.len()..=Slots::MAX as usize).contains(&slots) {
        Ok(())
    } else {
        Err(Error::SlotCount { slots, backends: backends.len() })
    }
}

/// Each backend's index, as many times as its count.
fn runs(counts: Vec<u32>) -> impl Iterator<Item = u16> {
    counts.into_iter().enumerate().flat_map(|(index, count)| repeat_n(index as u16, count as usize))
}
