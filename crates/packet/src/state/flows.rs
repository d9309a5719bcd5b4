//! The flow table of direct return: which backend each flow is on.
//!
//! An entry is one word, so it changes atomically and all CPUs can share the table. A row is a
//! bucket of sixteen entries. A flow's entry usually lies at the place where the search for it
//! starts, so a lookup costs one cache miss. Expired entries are reused on insertion, with no help
//! from the daemon. An established flow's entry is never evicted.
//!
//! `stages/choose.rs` says which packets get an entry.

use core::sync::atomic::AtomicU64;

use super::backend::{BackendId, BackendRow};
use super::clock::slack;
use super::in_use;
use super::maps::{Arrays, Map};
use super::words::{Bits, Row};
use crate::access::{Word, steps, without_range};
use crate::hash::spread;

const WAYS: usize = Map::Flows.words();
/// With this many entries for each flow, about one flow in 100,000 finds its bucket full.
const ENTRIES_PER_FLOW: u64 = 3;
/// Closing flows give way to new ones only when fewer than this many of a bucket's entries are left
/// for handshakes. So a flood cannot push them all out.
const FLOOD_SHARE: u64 = 4;

/// Timeouts in seconds. A shorter idle timeout shortens them too.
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

/// How many flows a table of so many rows is sized for.
pub const fn room_in(rows: u32) -> u32 {
    (rows as u64 * WAYS as u64 / ENTRIES_PER_FLOW) as u32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowPhase {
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

impl FlowPhase {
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
pub struct FlowEntry(u64);

impl FlowEntry {
    const TAG: Bits = Bits::new(0, 28);
    const PHASE: Bits = Bits::new(28, 2);
    /// Wraps after three days, so timeouts of up to a day and a half can be told.
    const DEADLINE: Bits = Bits::new(30, 18);
    const BACKEND: Bits = Bits::new(48, 15);
    const PHASE_TOP: Bits = Bits::new(63, 1);

    #[inline(always)]
    pub(crate) fn new(
        key: u64,
        backend: BackendId,
        phase: FlowPhase,
        now: u32,
        idle_timeout: u32,
    ) -> Self {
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
    pub fn backend(self) -> BackendId {
        BackendId(Self::BACKEND.of(self.0) as u16)
    }

    #[inline(always)]
    pub fn phase(self) -> FlowPhase {
        match Self::PHASE.of(self.0) | Self::PHASE_TOP.of(self.0) << 2 {
            0 => FlowPhase::Opening,
            1 => FlowPhase::Single,
            2 => FlowPhase::Established,
            6 => FlowPhase::Receiving,
            7 => FlowPhase::Finishing,
            _ => FlowPhase::Closed,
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
                FlowPhase::Closed => false,
                FlowPhase::Finishing => self.age(now, idle_timeout) <= FINISHING_GRACE,
                FlowPhase::Receiving => self.age(now, idle_timeout) <= CLOSED_TIMEOUT,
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
    pub(crate) fn is_up_to_date(self, now: u32, idle_timeout: u32) -> bool {
        let phase = self.0 & (Self::PHASE.put(u8::MAX) | Self::PHASE_TOP.put(true));
        phase == Self::PHASE.put(FlowPhase::Established as u8)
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
    pub fn of(arrays: &'a impl Arrays, key: u64) -> Option<Self> {
        Some(Self { row: arrays.row(Map::Flows, row_of(arrays, key))?, key })
    }

    /// The `n`th place in which the flow is looked for.
    #[inline(always)]
    fn place(self, n: usize) -> &'a AtomicU64 {
        &self.row[((self.key >> 28) as usize + n) % WAYS]
    }

    /// The flow's entry, expired or not, and its place.
    #[inline(always)]
    pub fn find(self) -> Option<(&'a AtomicU64, FlowEntry)> {
        self.first(|entry| FlowEntry::TAG.of(entry.0 ^ self.key) == 0 && entry.0 != 0)
    }

    #[inline(always)]
    fn first(self, wanted: impl Fn(FlowEntry) -> bool) -> Option<(&'a AtomicU64, FlowEntry)> {
        let places = steps(WAYS).map(|n| self.place(n));
        places.map(|place| (place, FlowEntry(place.get()))).find(|&(_, entry)| wanted(entry))
    }

    /// Gives the flow this entry, unless established flows fill the bucket.
    #[inline(never)]
    pub fn record(
        &self,
        arrays: &impl Arrays,
        entry: FlowEntry,
        now: u32,
        idle_timeout: u32,
    ) -> bool {
        // Another CPU can take the place between looking and writing. Then look once more.
        let is_recorded = steps(2).any(|_| {
            let found = self.find().or_else(|| {
                let spare = self.spare(now, idle_timeout);
                self.first(|entry| entry == spare)
            });
            found.is_some_and(|(place, old)| arrays.exchange(place, old.0, entry.0))
        });
        in_use::mark(arrays, Map::Flows, row_of(arrays, self.key));
        is_recorded
    }

    /// Chooses the entry that a new one may replace: an empty or expired one if there is any, else
    /// an old one that is closing or was never established. If established flows fill the bucket,
    /// it returns an empty entry, which the caller then fails to find.
    ///
    /// It returns the entry and not its place, since old verifiers would check each place in turn.
    #[inline(never)]
    fn spare(&self, now: u32, idle_timeout: u32) -> FlowEntry {
        // The oldest of each kind, with its age.
        let (mut closing, mut half_open) = ((0, FlowEntry(0)), (0, FlowEntry(0)));
        let mut past_handshake = 0;
        for entry in steps(WAYS).map(|n| FlowEntry(self.place(n).get())) {
            if entry.left(now) == 0 {
                return entry;
            }
            let is_past_handshake = FlowEntry::PHASE.of(entry.0) / FlowPhase::Established as u64;
            past_handshake += is_past_handshake;
            let age = 1 + u64::from(entry.age(now, idle_timeout));
            if entry.phase().is_closing() && age > closing.0 {
                closing = (age, entry);
            } else if is_past_handshake == 0 && age > half_open.0 {
                half_open = (age, entry);
            }
            let forget = |value| without_range(value, self.key);
            past_handshake = forget(past_handshake);
            [closing, half_open] =
                [closing, half_open].map(|(age, entry)| (forget(age), FlowEntry(forget(entry.0))));
        }
        let is_crowded = closing.0 != 0 && past_handshake + FLOOD_SHARE > WAYS as u64;
        if closing.0 > CLOSED_TIMEOUT.into() || is_crowded { closing.1 } else { half_open.1 }
    }
}

#[inline(always)]
fn row_of(arrays: &impl Arrays, key: u64) -> u32 {
    spread(key, arrays.rows(Map::Flows))
}

/// Replaces an entry that was found at `place`, unless another CPU got there first.
#[inline(always)]
pub(crate) fn update(arrays: &impl Arrays, place: &AtomicU64, old: FlowEntry, new: FlowEntry) {
    if new != old {
        arrays.exchange(place, old.0, new.0);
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
    arrays: &impl Arrays,
    words: &[AtomicU64],
    overdue: Overdue,
    mut visit: impl FnMut(BackendId, bool),
) {
    let now = arrays.now();
    for place in words.iter().filter(|place| place.get() != 0) {
        let entry = FlowEntry(place.get());
        let idle_timeout =
            BackendRow::get(arrays, entry.backend()).map_or(0, BackendRow::idle_timeout);
        // Packets renew entries while this runs.
        let longest = idle_timeout + slack(idle_timeout) + OPENING_TIMEOUT;
        let is_overdue = entry.left(now) > longest;
        if entry.left(now) == 0 || is_overdue && overdue == Overdue::Clear {
            update(arrays, place, entry, FlowEntry(0));
            continue;
        }
        if is_overdue {
            update(
                arrays,
                place,
                entry,
                FlowEntry(FlowEntry::DEADLINE.replace(entry.0, now + longest)),
            );
        }
        visit(entry.backend(), entry.is_live(now, idle_timeout));
    }
}
