//! The list of maps, and the trait through which all code reaches them.

use core::sync::atomic::AtomicU64;

use super::root::Root;
use super::words::Row;

macro_rules! maps {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, version $version:literal, $words:literal;)*) => {
        /// One of the arrays.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Map {
            $($(#[$doc])* $variant,)*
        }

        impl Map {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// What all its versions are called. The full name of version 1 is `MAGLEV_` and this,
            /// that of version 2 is `MAGLEV2_` and this, and so on.
            pub const fn base_name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Rises when this build could not use the map as an earlier one left it. Giving a
            /// meaning to bits that were always zero needs no new version.
            pub const fn version(self) -> u32 {
                match self {
                    $(Self::$variant => $version,)*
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
    Arena = "ARENA", version 1, 8;
    Backends = "BACKENDS", version 1, 16;
    Counters = "COUNTERS", version 1, 5;
    ServiceDrops = "DROPS", version 1, 16;
    Flows = "FLOWS", version 1, 16;
    Recent = "SYNS", version 2, 1;
    Fragments = "FRAGS", version 1, 2;
    Probes = "PROBES", version 1, 1;
    Sessions = "SESSIONS", version 1, 12;
    SessionIndex = "INDEX", version 1, 16;
    RowsInUse = "IN_USE", version 1, 1;
}

/// The maps, and the few things that eBPF does differently from native code.
pub trait Arrays {
    /// Row `index` of `map`. `WORDS` must be [`Map::words`].
    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>>;

    /// How many rows `map` has. One that is not needed has a single row.
    fn rows(&self, map: Map) -> u32;

    /// Seconds on the kernel's clock, which runs on when the daemon dies.
    fn now(&self) -> u32;

    /// The number of the CPU that is running this.
    fn cpu(&self) -> u32;

    /// Compare-and-swap: atomically replaces `old` by `new`, and says whether it did.
    fn exchange(&self, word: &AtomicU64, old: u64, new: u64) -> bool;

    /// Atomically sets some bits.
    fn set_bits(&self, word: &AtomicU64, bits: u64);

    /// Calls `step` until it returns false, `limit` times at most.
    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F);

    /// Whether a flow table is in use. The verifier knows the answer, and skips what that rules out.
    #[inline(always)]
    fn has(&self, table: Map) -> bool {
        self.rows(table) > 1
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

    /// Pair `index` of the pairs of words that start at row `start`.
    #[inline(always)]
    fn arena_pair(&self, start: u32, index: u32) -> Option<&Row<2>> {
        let row = self.row::<8>(Map::Arena, start.wrapping_add(index / 4))?;
        row.as_chunks().0.get(index as usize % 4)
    }
}
