//! Remembers, for a few seconds, the SYNs and FINs of direct return.
//!
//! It tells a resent SYN from a new connection, a handshake's ACK from a stray, and the last ACK
//! of a connection from one for data.
//!
//! It is a Bloom filter, so a flood cannot make it forget a packet. A flood only causes false
//! positives: about 4% at 100,000 SYNs a second. A packet sets three bits of one word. The array has
//! a part for each of the last few seconds, small enough that a flood stays in the CPU's cache. A
//! word that was written in an earlier second counts as empty.
//!
//! ```text
//! 63         48 47        32 31        16 15         0
//! │   second   │  one bit   │  one bit   │  one bit   │
//! ```

use core::sync::atomic::AtomicU64;

use super::backend::BackendId;
use super::maps::{Arrays, Map};
use super::words::Bits;
use crate::access::{Word, opaque, steps};
use crate::hash::{mix, spread};
use crate::wire::Tuple;

/// The seconds after which every packet is forgotten.
pub const SPAN: u32 = 8;
const ROWS_PER_SECOND: u32 = 1 << 15;
pub const ROWS: u32 = SPAN * ROWS_PER_SECOND;

const SECOND: Bits = Bits::new(48, 16);

/// The hash of a SYN or a FIN.
#[derive(Clone, Copy)]
pub(crate) struct RecentPacket {
    place: u32,
    bits: u32,
}

impl RecentPacket {
    /// A SYN with this sequence number went to `backend`.
    #[inline(always)]
    pub fn syn(tuple: &Tuple, sequence: u32, backend: BackendId) -> Self {
        // The word does not depend on the backend, so the CPU can fetch it while that is chosen.
        let hash = mix(tuple.digest(), sequence.into());
        Self { place: spread(hash, ROWS_PER_SECOND), bits: mix(hash, backend.0.into()) as u32 }
    }

    /// A FIN acknowledged this number.
    #[inline(always)]
    pub fn fin(tuple: &Tuple, acknowledged: u32) -> Self {
        Self::syn(tuple, acknowledged, BackendId::NEEDS_UPDATE)
    }

    #[inline(always)]
    fn place(self, arrays: &impl Arrays, second: u32) -> Option<&AtomicU64> {
        let index = second % SPAN * ROWS_PER_SECOND + self.place;
        arrays.row::<1>(Map::Recent, index).map(|[place]| place)
    }

    #[inline(always)]
    fn bits(self) -> u64 {
        1 << (self.bits & 15) | 1 << 16 << (self.bits >> 4 & 15) | 1 << 32 << (self.bits >> 8 & 15)
    }

    #[inline(always)]
    pub fn remember(self, arrays: &impl Arrays, second: u32) {
        let Some(place) = self.place(arrays, second) else { return };
        place.set(current(place.get(), second) | self.bits());
    }

    #[inline(never)]
    pub fn is_remembered(&self, arrays: &impl Arrays) -> bool {
        let now = arrays.now();
        let is_in = |second| {
            let word = self.place(arrays, second).map_or(0, Word::get);
            current(word, second) & self.bits() == self.bits()
        };
        steps(SPAN as usize).any(|age| is_in(now.wrapping_sub(age as u32)))
    }
}

/// Returns `word` if it was written in this second, and otherwise an empty word with this second's
/// number. It has no branch, since a flood would make the CPU mispredict one.
#[inline(always)]
fn current(word: u64, second: u32) -> u64 {
    let age = SECOND.of(word ^ SECOND.put(second));
    let keep = (age.wrapping_sub(1).cast_signed() >> 63).cast_unsigned();
    word & opaque(keep as usize) as u64 | SECOND.put(second)
}

/// Clears the words of past seconds, before their numbers come round again.
pub fn sweep(arrays: &impl Arrays, words: &[AtomicU64]) {
    let second = arrays.now();
    for place in words {
        let word = place.get();
        // The next second may begin during the sweep.
        let age = (second as u16).wrapping_add(1).wrapping_sub(SECOND.of(word) as u16);
        if word != 0 && age > SPAN as u16 {
            arrays.exchange(place, word, 0);
        }
    }
}
