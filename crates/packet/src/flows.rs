//! The flow table of direct return: which backend each flow is on.
//!
//! An entry is one word, so it changes atomically and all cores can share the table. A flow's
//! entry lies in one bucket of sixteen, usually at the very place where the search starts, so a
//! lookup costs one cache miss. Expired entries are reclaimed on insertion, with no help from
//! the daemon. An established flow's entry is never evicted.

use core::sync::atomic::AtomicU64;

use crate::Tables;
use crate::access::steps;
use crate::backend::{Backend, Id};
use crate::hash::spread;
use crate::tables::{Bits, Map, Root, Row, Word, slack};

const WAYS: usize = Map::Flows.words();
/// A table that is a third full leaves about one flow in 100,000 without a place.
const ENTRIES_PER_FLOW: u64 = 3;
/// How many of a bucket's entries a flood may take from closing flows.
const FLOOD_SHARE: u64 = 4;

/// Timeouts in seconds, where the idle timeout is longer.
const OPENING_TIMEOUT: u32 = 60;
const CLOSED_TIMEOUT: u32 = 120;

/// How many seconds a flow counts as live after a FIN that nothing follows. The client may be
/// waiting for its reply, or the backend may have closed first: only the backend's packets would
/// tell, and they do not pass here.
const FINISHING_GRACE: u32 = 3;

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
    /// The client has sent a reset, or has acknowledged a FIN that answered its own.
    Closed = 3,
    /// The client has sent a FIN, and has since acknowledged data.
    Receiving = 6,
    /// The client has sent a FIN, and nothing since.
    Finishing = 7,
}

impl Phase {
    #[inline(always)]
    fn timeout(self, idle_timeout: u32) -> u32 {
        match self {
            Self::Opening => idle_timeout.min(OPENING_TIMEOUT),
            Self::Closed => idle_timeout.min(CLOSED_TIMEOUT),
            _ => idle_timeout,
        }
    }

    /// Whether the client has finished sending.
    #[inline(always)]
    pub(crate) fn is_closing(self) -> bool {
        self as u8 > Self::Established as u8
    }
}

/// ```text
/// 63  62      48 47       30 29   28 27     0
/// │ p │ backend │ deadline │ phase │  tag  │   p is the phase's third bit
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(u64);

impl Entry {
    const TAG: Bits = Bits::new(0, 28);
    const PHASE: Bits = Bits::new(28, 2);
    /// Wraps after three days, so timeouts of up to a day and a half can be told.
    const DEADLINE: Bits = Bits::new(30, 18);
    const BACKEND: Bits = Bits::new(48, 15);
    const PHASE_TOP: Bits = Bits::new(63, 1);

    #[inline(always)]
    pub(crate) fn new(key: u64, backend: Id, phase: Phase, now: u32, idle_timeout: u32) -> Self {
        let timeout = phase.timeout(idle_timeout);
        Self(
            Self::TAG.put(key)
                | Self::PHASE.put(phase as u8)
                | Self::PHASE_TOP.put(phase as u8 >> 2)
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
        match Self::PHASE.of(self.0) | Self::PHASE_TOP.of(self.0) << 2 {
            0 => Phase::Opening,
            1 => Phase::Single,
            2 => Phase::Established,
            6 => Phase::Receiving,
            7 => Phase::Finishing,
            _ => Phase::Closed,
        }
    }

    /// The seconds since the flow's last packet. For an established flow it may be too high.
    #[inline(always)]
    fn age(self, now: u32, idle_timeout: u32) -> u32 {
        let timeout = self.phase().timeout(idle_timeout);
        (timeout + slack(timeout)).saturating_sub(self.left(now))
    }

    /// Whether the flow counts as open. One that does not may still keep its backend.
    pub fn is_live(self, now: u32, idle_timeout: u32) -> bool {
        self.left(now) > 0
            && match self.phase() {
                Phase::Closed => false,
                Phase::Finishing => self.age(now, idle_timeout) <= FINISHING_GRACE,
                Phase::Receiving => self.age(now, idle_timeout) <= CLOSED_TIMEOUT,
                _ => true,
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
        let phase = self.0 & (Self::PHASE.put(u8::MAX) | Self::PHASE_TOP.put(true));
        phase == Self::PHASE.put(Phase::Established as u8)
            && Self::DEADLINE.left(self.0, now) > idle_timeout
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

    /// The entry to give up for a new one: an empty or expired one, else the one that matters
    /// least. If established flows fill the bucket, it returns an empty entry, which the caller
    /// will not find. It does not return the place, which old verifiers would follow to exhaustion.
    #[inline(never)]
    fn spare(&self, now: u32, idle_timeout: u32) -> Entry {
        // The oldest of each kind, with its age.
        let (mut closing, mut unproven) = ((0, Entry(0)), (0, Entry(0)));
        let mut proven = 0;
        for entry in steps(WAYS).map(|n| Entry(self.place(n).get())) {
            if entry.left(now) == 0 {
                return entry;
            }
            let is_proven = Entry::PHASE.of(entry.0) / Phase::Established as u64;
            proven += is_proven;
            let age = 1 + entry.age(now, idle_timeout);
            if entry.phase().is_closing() && age > closing.0 {
                closing = (age, entry);
            } else if is_proven == 0 && age > unproven.0 {
                unproven = (age, entry);
            }
        }
        let is_crowded = closing.0 != 0 && proven + FLOOD_SHARE > WAYS as u64;
        if closing.0 > CLOSED_TIMEOUT || is_crowded { closing.1 } else { unproven.1 }
    }
}

/// Replaces an entry that was found at `place`, unless another core got there first.
#[inline(always)]
pub(crate) fn update(tables: &impl Tables, place: &AtomicU64, old: Entry, new: Entry) {
    if new != old {
        tables.exchange(place, old.0, new.0);
    }
}

/// What a sweep does with an entry that has longer to live than its service's idle timeout allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overdue {
    /// The timeout was lowered since.
    Shorten,
    /// No sweep has run for longer than any timeout, so its deadline has passed and wrapped.
    Clear,
}

/// Visits every entry among `words` that has not expired, with whether its flow is live. Clears the
/// others before their time can wrap.
pub fn sweep(
    tables: &impl Tables,
    words: &[AtomicU64],
    overdue: Overdue,
    mut visit: impl FnMut(Id, bool),
) {
    let now = tables.now();
    for place in words.iter().filter(|place| place.get() != 0) {
        let entry = Entry(place.get());
        let idle_timeout = Backend::get(tables, entry.backend()).map_or(0, Backend::idle_timeout);
        // Packets renew entries while this runs.
        let longest = idle_timeout + slack(idle_timeout) + OPENING_TIMEOUT;
        let is_overdue = entry.left(now) > longest;
        if entry.left(now) == 0 || is_overdue && overdue == Overdue::Clear {
            update(tables, place, entry, Entry(0));
            continue;
        }
        if is_overdue {
            update(tables, place, entry, Entry(Entry::DEADLINE.replace(entry.0, now + longest)));
        }
        visit(entry.backend(), entry.is_live(now, idle_timeout));
    }
}
