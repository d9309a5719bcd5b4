//! The flow table of direct return: which backend each flow is on.
//!
//! An entry is one word, so it changes atomically and all cores can share the table. A flow's
//! entry lies in one bucket of sixteen, usually at the very place where the search starts, so a
//! lookup costs one cache miss. Expired entries are reclaimed on insertion, with no help from
//! the daemon. An established flow's entry is never evicted.

use core::sync::atomic::AtomicU64;

use crate::Tables;
use crate::access::steps;
use crate::backend::Id;
use crate::hash::spread;
use crate::tables::{Bits, Map, Root, Row, Word, slack};

const WAYS: usize = Map::Flows.words();
/// A table that is a third full leaves about one flow in 100,000 without a place.
const ENTRIES_PER_FLOW: u64 = 3;
/// How many of a bucket's entries a flood may take from closing flows.
const FLOOD_SHARE: u64 = 4;

/// Timeouts in seconds, where the idle timeout is longer.
const OPENING_TIMEOUT: u32 = 60;
const CLOSING_TIMEOUT: u32 = 120;

/// The rows that a table for `flows` flows needs.
pub const fn rows_for(flows: u32) -> u32 {
    (flows as u64 * ENTRIES_PER_FLOW).div_ceil(WAYS as u64) as u32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Only a SYN was seen.
    Opening = 0,
    /// Only one other packet was seen, which may be a stray.
    Single = 1,
    Established = 2,
    /// The client has sent a FIN or a reset.
    Closing = 3,
}

impl Phase {
    #[inline(always)]
    fn timeout(self, idle_timeout: u32) -> u32 {
        match self {
            Self::Opening => idle_timeout.min(OPENING_TIMEOUT),
            Self::Closing => idle_timeout.min(CLOSING_TIMEOUT),
            Self::Single | Self::Established => idle_timeout,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(u64);

impl Entry {
    const TAG: Bits = Bits::new(0, 28);
    const PHASE: Bits = Bits::new(28, 2);
    /// Wraps after three days, so timeouts of up to a day and a half can be told.
    const DEADLINE: Bits = Bits::new(30, 18);
    const BACKEND: Bits = Bits::new(48, 16);

    #[inline(always)]
    pub(crate) fn new(key: u64, backend: Id, phase: Phase, now: u32, idle_timeout: u32) -> Self {
        let timeout = phase.timeout(idle_timeout);
        Self(
            Self::TAG.put(key)
                | Self::PHASE.put(phase as u8)
                | Self::DEADLINE.put(now + timeout + slack(timeout))
                | Self::BACKEND.put(backend.0),
        )
    }

    #[inline(always)]
    pub fn backend(self) -> Id {
        Id(Self::BACKEND.of(self.0) as u16)
    }

    #[inline(always)]
    pub fn phase(self) -> Phase {
        match Self::PHASE.of(self.0) {
            0 => Phase::Opening,
            1 => Phase::Single,
            2 => Phase::Established,
            _ => Phase::Closing,
        }
    }

    /// The seconds until the entry expires; 0 if it has, or if there is no entry.
    #[inline(always)]
    pub(crate) fn left(self, now: u32) -> u32 {
        if self.0 == 0 { 0 } else { Self::DEADLINE.left(self.0, now) }
    }

    /// Whether this is an established flow whose deadline needs no moving yet.
    #[inline(always)]
    pub(crate) fn is_settled(self, now: u32, idle_timeout: u32) -> bool {
        self.phase() == Phase::Established && Self::DEADLINE.left(self.0, now) > idle_timeout
    }
}

/// The bucket of one flow.
#[derive(Clone, Copy)]
pub(crate) struct Bucket<'a> {
    row: &'a Row<WAYS>,
    key: u64,
}

impl<'a> Bucket<'a> {
    #[inline(always)]
    pub fn of(tables: &'a impl Tables, root: Root, key: u64) -> Option<Self> {
        Some(Self { row: tables.row(Map::Flows, spread(key, root.sizes().flows))?, key })
    }

    /// The `n`th place in which the flow is looked for.
    #[inline(always)]
    fn place(self, n: usize) -> &'a AtomicU64 {
        &self.row[((self.key >> 28) as usize + n) % WAYS]
    }

    /// The flow's entry, expired or not, and its place.
    #[inline(always)]
    pub fn find(self) -> Option<(&'a AtomicU64, Entry)> {
        self.first(|entry| Entry::TAG.of(entry.0 ^ self.key) == 0 && entry.0 != 0)
    }

    #[inline(always)]
    fn first(self, wanted: impl Fn(Entry) -> bool) -> Option<(&'a AtomicU64, Entry)> {
        let places = steps(WAYS).map(|n| self.place(n));
        places.map(|place| (place, Entry(place.get()))).find(|&(_, entry)| wanted(entry))
    }

    /// Gives the flow this entry, unless established flows fill the bucket.
    #[inline(never)]
    pub fn record(&self, tables: &impl Tables, entry: Entry, now: u32, idle_timeout: u32) -> bool {
        // Another core can take the place between looking and writing; then look once more.
        steps(2).any(|_| {
            let found = self.find().or_else(|| {
                let spare = self.spare(now, idle_timeout);
                self.first(|entry| entry == spare)
            });
            found.is_some_and(|(place, old)| tables.exchange(place, old.0, entry.0))
        })
    }

    /// An empty or expired entry, else the one that matters least, else an empty one that is
    /// not there. It does not return the place, which old verifiers would follow to exhaustion.
    #[inline(never)]
    fn spare(&self, now: u32, idle_timeout: u32) -> Entry {
        // The oldest of each kind, with its age.
        let (mut closing, mut unproven) = ((0, Entry(0)), (0, Entry(0)));
        let mut proven = 0;
        for entry in steps(WAYS).map(|n| Entry(self.place(n).get())) {
            let left = entry.left(now);
            if left == 0 {
                return entry;
            }
            proven += Entry::PHASE.of(entry.0) / Phase::Established as u64;
            let age = (1 << 20) + entry.phase().timeout(idle_timeout) - left;
            match entry.phase() {
                Phase::Closing if age > closing.0 => closing = (age, entry),
                Phase::Opening | Phase::Single if age > unproven.0 => unproven = (age, entry),
                _ => {}
            }
        }
        if closing.0 == 0 || proven + FLOOD_SHARE <= WAYS as u64 { unproven.1 } else { closing.1 }
    }
}

/// Replaces an entry that was found at `place`, unless another core got there first.
#[inline(always)]
pub(crate) fn update(tables: &impl Tables, place: &AtomicU64, old: Entry, new: Entry) {
    if new != old {
        tables.exchange(place, old.0, new.0);
    }
}

/// Visits every live entry among `words`, and clears expired ones before their time can wrap.
pub fn sweep(tables: &impl Tables, words: &[AtomicU64], mut visit: impl FnMut(Entry)) {
    let now = tables.now();
    for place in words {
        match Entry(place.get()) {
            Entry(0) => {}
            entry if entry.left(now) == 0 => update(tables, place, entry, Entry(0)),
            entry => visit(entry),
        }
    }
}
