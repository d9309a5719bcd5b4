//! Which slots changed owner lately: a bit for each slot that may be marked, then a word for each.
//!
//! A SYN normally leaves the flow table alone, which is what makes a SYN flood cheap. That is
//! safe while every flow of the slot agrees with the slot. So a slot is *marked* when it changes
//! owner, and for as long as packets find entries that disagree with it; SYNs are recorded there.
//!
//! A handshake may have begun, unrecorded, just before the mark. So for a *window* after a slot is
//! first marked, an unknown packet goes to whoever owned the slot before, however often it has
//! moved since. So does a SYN that is resent, since that backend's answer may still arrive.
//!
//! Under second chance nothing is recorded. A mark lasts a few seconds there, and only has SYNs
//! looked at, to find those that are resent.

use core::sync::atomic::AtomicU64;

use crate::Tables;
use crate::backend::Id;
use crate::service::Service;
use crate::tables::{Bits, Word, slack};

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

    /// Notes that `slot` is about to leave `owner`, and marks it for so many `seconds`.
    pub fn moving(&self, slot: usize, owner: Id, now: u32, seconds: u32) {
        let history = History(&self.slots[slot]);
        let mut word = marked(history.0.get(), now, seconds);
        if history.previous(now) == Id::NONE {
            word = WINDOW_END.replace(PREVIOUS.replace(word, owner.0), now + WINDOW);
        }
        history.0.set(word);
        self.summary[slot / 64].set(self.summary[slot / 64].get() | 1 << (slot % 64));
    }

    pub fn any_is_marked(&self, now: u32) -> bool {
        self.slots.iter().any(|slot| History(slot).is_marked(now))
    }

    /// Forgets what has run out, before its time can wrap.
    pub fn age(&self, tables: &impl Tables, now: u32) {
        let groups = self.summary.iter().zip(self.slots.chunks(64));
        for (bits, slots) in groups.filter(|(bits, _)| bits.get() != 0) {
            let marks = slots.iter().rev().map(|slot| History(slot).age(tables, now));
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
    pub(crate) fn of(tables: &'a impl Tables, service: Service, slot: u32) -> Option<Self> {
        let start = service.history();
        if start == 0 || tables.arena_word(start, slot / 64)?.get() >> (slot % 64) & 1 == 0 {
            return None;
        }
        tables.arena_word(start, summary_words(service.table().size) + slot).map(Self)
    }

    #[inline(always)]
    pub(crate) fn is_marked(self, now: u32) -> bool {
        let word = self.0.get();
        word != 0 && MARK_END.left(word, now) > 0
    }

    /// The owner before the mark while the window is open, else none.
    #[inline(always)]
    pub(crate) fn previous(self, now: u32) -> Id {
        let word = self.0.get();
        if WINDOW_END.left(word, now) > 0 { Id(PREVIOUS.of(word) as u16) } else { Id::NONE }
    }

    /// Marks the slot for as long as an entry refreshed now can last.
    #[inline(always)]
    pub(crate) fn mark(self, tables: &impl Tables, now: u32, idle_timeout: u32) {
        let word = self.0.get();
        // Losing this race is harmless: the winner has marked the slot too.
        tables.exchange(self.0, word, marked(word, now, lifetime(idle_timeout)));
    }

    /// Clears what has run out, and says whether the slot is still marked.
    fn age(self, tables: &impl Tables, now: u32) -> bool {
        let word = self.0.get();
        let aged = match (self.is_marked(now), self.previous(now)) {
            (false, _) => 0,
            (true, previous) => PREVIOUS.replace(word, previous.0),
        };
        if aged != word {
            tables.exchange(self.0, word, aged);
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
