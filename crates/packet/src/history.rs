//! Which slots changed owner lately, one word a slot.
//!
//! A SYN normally leaves the flow table alone, which is what makes a SYN flood cheap. That is
//! safe while every flow of the slot agrees with the slot. So a slot is *marked* when it changes
//! owner, and for as long as packets find entries that disagree with it; SYNs are recorded there.
//!
//! A handshake may have begun, unrecorded, just before the mark. So for a *window* after a slot is
//! first marked, an unknown packet goes to whoever owned the slot before, however often it has
//! moved since.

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

/// One slot's history.
#[derive(Clone, Copy)]
pub struct History<'a>(pub &'a AtomicU64);

impl<'a> History<'a> {
    /// The history of `slot`, unless the service has no marked slot at all.
    #[inline(always)]
    pub(crate) fn of(tables: &'a impl Tables, service: Service, slot: u32) -> Option<Self> {
        match service.history() {
            0 => None,
            start => tables.arena_word(start, slot).map(Self),
        }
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
        tables.exchange(self.0, word, marked(word, now, idle_timeout));
    }

    /// Notes that the slot is about to leave `owner`.
    pub fn moving(self, owner: Id, now: u32, idle_timeout: u32) {
        let mut word = marked(self.0.get(), now, idle_timeout);
        if self.previous(now) == Id::NONE {
            word = WINDOW_END.replace(PREVIOUS.replace(word, owner.0), now + WINDOW);
        }
        self.0.set(word);
    }

    /// Forgets what has run out, before its time can wrap, and says whether the slot is marked.
    pub fn age(self, tables: &impl Tables, now: u32) -> bool {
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

#[inline(always)]
fn marked(word: u64, now: u32, idle_timeout: u32) -> u64 {
    let left = if word == 0 { 0 } else { MARK_END.left(word, now) };
    MARK_END.replace(word, now + left.max(idle_timeout + slack(idle_timeout) + WINDOW))
}
