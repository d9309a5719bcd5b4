//! The balancer's state as arrays of rows of atomic words, and the clock that ages it.
//!
//! Arrays are the only kind of map whose lookups the kernel inlines, and the daemon can map them
//! into its own memory. A row of zeros is always "nothing".

use core::sync::atomic::AtomicU64;
use core::time::Duration;

pub(crate) use crate::access::Word;
use crate::{Address, Scratch, Verdict};

/// The version of every layout in this crate. State of another version is never adopted.
pub const LAYOUT_VERSION: u64 = 1;

pub type Row<const WORDS: usize> = [AtomicU64; WORDS];

macro_rules! maps {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $words:expr;)*) => {
        /// One of the arrays.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Map {
            $($(#[$doc])* $variant,)*
        }

        impl Map {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in the eBPF object and among the pins.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The words in each row.
            pub const fn words(self) -> usize {
                match self {
                    $(Self::$variant => $words,)*
                }
            }
        }
    };
}

maps! {
    /// The [`Root`] in row 0, then directories, tables and histories wherever the daemon puts them.
    Arena = "MAGLEV_ARENA", 8;
    Backends = "MAGLEV_BACKENDS", 16;
    Counters = "MAGLEV_COUNTERS", 5;
    Flows = "MAGLEV_FLOWS", 16;
    Recent = "MAGLEV_SYNS", 1;
    Fragments = "MAGLEV_FRAGS", 2;
    Probes = "MAGLEV_PROBES", 1;
    Sessions = "MAGLEV_SESSIONS", 12;
    SessionIndex = "MAGLEV_INDEX", 16;
}

pub const FRAGMENT_ROWS: u32 = 1 << 14;

/// The balancer's state, and the few things that eBPF does differently from native code.
pub trait Tables {
    /// Row `index` of `map`. `WORDS` must be [`Map::words`].
    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>>;

    /// Seconds on the kernel's clock, which runs on when the daemon dies.
    fn now(&self) -> u32;

    /// The number of the processor that is running this.
    fn cpu(&self) -> u32;

    /// Atomically replaces `old` by `new`, and says whether it did.
    fn exchange(&self, word: &AtomicU64, old: u64, new: u64) -> bool;

    /// Calls `step` until it returns false, `limit` times at most.
    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F);

    /// Lends `work` the memory for one packet.
    #[inline(always)]
    fn with_scratch(&self, work: impl FnOnce(&mut Scratch) -> Verdict) -> Verdict {
        work(&mut { Scratch::EMPTY })
    }

    #[inline(always)]
    fn root(&self) -> Option<Root<'_>> {
        self.row(Map::Arena, 0).map(Root)
    }

    /// Word `index` of the part of the arena that starts at row `start`.
    #[inline(always)]
    fn arena_word(&self, start: u32, index: u32) -> Option<&AtomicU64> {
        self.row::<8>(Map::Arena, start.wrapping_add(index / 8))?.get(index as usize % 8)
    }

    /// Likewise, of pairs of words.
    #[inline(always)]
    fn arena_pair(&self, start: u32, index: u32) -> Option<&Row<2>> {
        let row = self.row::<8>(Map::Arena, start.wrapping_add(index / 4))?;
        row.as_chunks().0.get(index as usize % 4)
    }
}

/// Jiffies times [`jiffy_scale`], shifted right by this, are seconds.
pub const JIFFY_SHIFT: u32 = 28;

pub const fn jiffy_scale(jiffy: Duration) -> u64 {
    ((jiffy.as_nanos() << JIFFY_SHIFT) / 1_000_000_000) as u64
}

/// The seconds by which a deadline is set late, so that most packets need not move it.
#[inline(always)]
pub(crate) fn slack(timeout: u32) -> u32 {
    (timeout / 8).min(32) + 1
}

/// A run of bits within a word.
#[derive(Clone, Copy)]
pub(crate) struct Bits {
    shift: u32,
    mask: u64,
}

impl Bits {
    pub const fn new(shift: u32, width: u32) -> Self {
        Self { shift, mask: (1 << width) - 1 }
    }

    #[inline(always)]
    pub const fn of(self, word: u64) -> u64 {
        word >> self.shift & self.mask
    }

    #[inline(always)]
    pub fn put(self, value: impl Into<u64>) -> u64 {
        (value.into() & self.mask) << self.shift
    }

    #[inline(always)]
    pub fn replace(self, word: u64, value: impl Into<u64>) -> u64 {
        word & !(self.mask << self.shift) | self.put(value)
    }

    /// Reads these bits as a deadline that wraps: the seconds left, or 0 once it has passed.
    #[inline(always)]
    pub const fn left(self, word: u64, now: u32) -> u32 {
        let left = self.of(word).wrapping_sub(now as u64) & self.mask;
        if left > self.mask / 2 { 0 } else { left as u32 }
    }
}

pub(crate) const LOW: Bits = Bits::new(0, 32);
pub(crate) const HIGH: Bits = Bits::new(32, 32);

impl Address {
    #[inline(always)]
    pub(crate) fn load<const N: usize>(row: &Row<N>, at: usize) -> Self {
        Self { high: row[at].get(), low: row[at + 1].get() }
    }

    #[inline(always)]
    pub(crate) fn store<const N: usize>(self, row: &Row<N>, at: usize) {
        row[at].set(self.high);
        row[at + 1].set(self.low);
    }
}

/// Row 0 of the arena, from which everything else is found.
#[derive(Clone, Copy)]
pub struct Root<'a>(&'a Row<8>);

/// How many rows the arrays of variable size have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub flows: u32,
    pub sessions: u32,
    pub session_index: u32,
}

impl<'a> Root<'a> {
    const VERSION: usize = 0;
    const DIRECTORY: usize = 1;
    const SECRET: usize = 2;
    const FLOWS: usize = 3;
    const SESSIONS: usize = 4;
    const HOST_PORTS: usize = 5;
    const FRAGMENT_ID: usize = 6;
    const TIMES: usize = 7;

    pub fn version(self) -> u64 {
        self.0[Self::VERSION].get()
    }

    pub fn initialise(self, secret: u64) {
        self.0[Self::SECRET].set(secret);
        self.0[Self::VERSION].set(LAYOUT_VERSION);
    }

    #[inline(always)]
    pub(crate) fn secret(self) -> u64 {
        self.0[Self::SECRET].get()
    }

    #[inline(always)]
    pub fn sizes(self) -> Sizes {
        let sessions = self.0[Self::SESSIONS].get();
        Sizes {
            flows: self.0[Self::FLOWS].get() as u32,
            sessions: LOW.of(sessions) as u32,
            session_index: HIGH.of(sessions) as u32,
        }
    }

    pub fn set_sizes(self, sizes: Sizes) {
        self.0[Self::FLOWS].set(LOW.replace(self.0[Self::FLOWS].get(), sizes.flows));
        self.0[Self::SESSIONS].set(LOW.put(sizes.sessions) | HIGH.put(sizes.session_index));
    }

    /// The first and last port that the host gives to its own connections.
    #[inline(always)]
    pub(crate) fn host_ports(self) -> (u32, u32) {
        let word = self.0[Self::HOST_PORTS].get();
        (LOW.of(word) as u32, HIGH.of(word) as u32)
    }

    pub fn set_host_ports(self, first: u16, last: u16) {
        self.0[Self::HOST_PORTS].set(LOW.put(first) | HIGH.put(last));
    }

    /// Tells the balancer that last ran this packet path from others on the host. 0 if unknown.
    pub fn owner(self) -> u32 {
        HIGH.of(self.0[Self::FLOWS].get()) as u32
    }

    pub fn set_owner(self, owner: u32) {
        self.0[Self::FLOWS].set(HIGH.replace(self.0[Self::FLOWS].get(), owner));
    }

    /// The last second in which a daemon cleared expired entries. 0 if unknown.
    pub fn swept_at(self) -> u32 {
        LOW.of(self.0[Self::TIMES].get()) as u32
    }

    pub fn set_swept_at(self, now: u32) {
        self.0[Self::TIMES].set(LOW.replace(self.0[Self::TIMES].get(), now));
    }

    /// After a clean exit, the second from which open flows are no longer forwarded.
    #[inline(always)]
    pub fn pauses_at(self) -> Option<u32> {
        Some(HIGH.of(self.0[Self::TIMES].get()) as u32).filter(|&at| at != 0)
    }

    pub fn set_pauses_at(self, second: Option<u32>) {
        self.0[Self::TIMES].set(HIGH.replace(self.0[Self::TIMES].get(), second.unwrap_or(0)));
    }

    #[inline(always)]
    pub(crate) fn is_paused(self, now: u32) -> bool {
        self.pauses_at().is_some_and(|at| at <= now)
    }

    /// The one word whose change publishes a whole snapshot.
    #[inline(always)]
    pub(crate) fn directory(self) -> &'a AtomicU64 {
        &self.0[Self::DIRECTORY]
    }

    #[inline(always)]
    pub(crate) fn fragment_id(self) -> &'a AtomicU64 {
        &self.0[Self::FRAGMENT_ID]
    }
}
