//! Which slots of a table have changed owner lately. `stages/choose.rs` says what that is for.
//!
//! A history lies in the arena. It starts with one bit for each slot, which is clear if the slot is
//! certainly not marked. Then comes one word for each slot:
//!
//! ```text
//!  63           40 39             16 15              0
//! │ the mark's end │ the window's end │ previous owner │
//! ```

use core::sync::atomic::AtomicU64;

use super::backend::BackendId;
use super::clock::slack;
use super::maps::Arrays;
use super::service::ServiceRow;
use super::words::Bits;
use crate::access::Word;

/// The length of the window, in seconds.
pub const WINDOW: u32 = 60;

const PREVIOUS: Bits = Bits::new(0, 16);
const WINDOW_END: Bits = Bits::new(16, 24);
const MARK_END: Bits = Bits::new(40, 24);

/// The words of bits before the slots' own words. They spare most SYNs a cache miss.
#[inline(always)]
const fn summary_words(slots: u32) -> u32 {
    slots.div_ceil(64)
}

/// The words that the history of a table of `slots` takes.
pub const fn words(slots: u32) -> u32 {
    summary_words(slots) + slots
}

/// A whole table's history, as the daemon changes it.
pub struct Histories<'a> {
    summary: &'a [AtomicU64],
    slots: &'a [AtomicU64],
}

impl<'a> Histories<'a> {
    pub fn new(words: &'a [AtomicU64], slots: u32) -> Self {
        let (summary, rest) = words.split_at(summary_words(slots) as usize);
        Self { summary, slots: &rest[..slots as usize] }
    }

    /// Notes that `slot` is about to leave `owner`, and marks it for `seconds`.
    pub fn moving(&self, slot: usize, owner: BackendId, now: u32, seconds: u32) {
        let history = History(&self.slots[slot]);
        let mut word = marked(history.0.get(), now, seconds);
        if history.previous(now) == BackendId::NONE {
            word = WINDOW_END.replace(PREVIOUS.replace(word, owner.0), now + WINDOW);
        }
        history.0.set(word);
        self.summary[slot / 64].set(self.summary[slot / 64].get() | 1 << (slot % 64));
    }

    pub fn any_is_marked(&self, now: u32) -> bool {
        self.slots.iter().any(|slot| History(slot).is_marked(now))
    }

    /// Clears marks and windows that have ended, before their deadlines can wrap round.
    pub fn age(&self, arrays: &impl Arrays, now: u32) {
        let groups = self.summary.iter().zip(self.slots.chunks(64));
        for (bits, slots) in groups.filter(|(bits, _)| bits.get() != 0) {
            let marks = slots.iter().rev().map(|slot| History(slot).age(arrays, now));
            bits.set(marks.fold(0, |bits, is_marked| bits << 1 | u64::from(is_marked)));
        }
    }
}

/// One slot's history.
#[derive(Clone, Copy)]
pub(crate) struct History<'a>(&'a AtomicU64);

impl<'a> History<'a> {
    /// The history of `slot`, unless it is certainly not marked.
    #[inline(always)]
    pub(crate) fn of(arrays: &'a impl Arrays, service: ServiceRow, slot: u32) -> Option<Self> {
        let start = service.history();
        if start == 0 || arrays.arena_word(start, slot / 64)?.get() >> (slot % 64) & 1 == 0 {
            return None;
        }
        arrays.arena_word(start, summary_words(service.table().size) + slot).map(Self)
    }

    #[inline(always)]
    pub(crate) fn is_marked(self, now: u32) -> bool {
        let word = self.0.get();
        word != 0 && MARK_END.left(word, now) > 0
    }

    /// The owner before the mark while the window is open, else none.
    #[inline(always)]
    pub(crate) fn previous(self, now: u32) -> BackendId {
        let word = self.0.get();
        if WINDOW_END.left(word, now) > 0 {
            BackendId(PREVIOUS.of(word) as u16)
        } else {
            BackendId::NONE
        }
    }

    /// Marks the slot for as long as an entry refreshed now can last.
    #[inline(always)]
    pub(crate) fn mark(self, arrays: &impl Arrays, now: u32, idle_timeout: u32) {
        let word = self.0.get();
        // Losing this race is harmless: the winner has marked the slot too.
        arrays.exchange(self.0, word, marked(word, now, lifetime(idle_timeout)));
    }

    /// Clears what has run out, and says whether the slot is still marked.
    fn age(self, arrays: &impl Arrays, now: u32) -> bool {
        let word = self.0.get();
        let aged = match (self.is_marked(now), self.previous(now)) {
            (false, _) => 0,
            (true, previous) => PREVIOUS.replace(word, previous.0),
        };
        if aged != word {
            arrays.exchange(self.0, word, aged);
        }
        self.is_marked(now)
    }
}

/// How many seconds an entry can last, for a flow whose handshake has just begun.
#[inline(always)]
pub fn lifetime(idle_timeout: u32) -> u32 {
    idle_timeout + slack(idle_timeout) + 2 * WINDOW
}

#[inline(always)]
fn marked(word: u64, now: u32, seconds: u32) -> u64 {
    let left = if word == 0 { 0 } else { MARK_END.left(word, now) };
    MARK_END.replace(word, now + left.max(seconds))
}
