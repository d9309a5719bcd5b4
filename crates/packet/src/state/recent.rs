//! Remembers, for a few seconds, the SYNs and FINs of direct return.
//!
//! It tells a resent SYN from a new connection, a handshake's ACK from a stray, and the last ACK
//! of a connection from one for data.
//!
//! It is a Bloom filter, so a flood cannot make it forget a packet. A flood only causes false
//! positives: about 1% at 100,000 SYNs a second. A packet sets three bits of one word. Time is cut
//! into periods. Even periods use the first half of the array, and odd ones the second. A word that
//! was written in an earlier period counts as empty.
//!
//! ```text
//! 63         48 47        32 31        16 15         0
//! │   period   │  one bit   │  one bit   │  one bit   │
//! ```

use core::sync::atomic::AtomicU64;

use super::backend::BackendId;
use super::maps::{Arrays, Map};
use super::words::Bits;
use crate::access::{Word, opaque};
use crate::hash::{mix, spread};
use crate::wire::Tuple;

pub const ROWS: u32 = 1 << 18;

/// In seconds. A packet is remembered for one period at least, and for two at most.
const PERIOD_LENGTH: u32 = 4;
/// The seconds after which every packet is forgotten.
pub const SPAN: u32 = 2 * PERIOD_LENGTH;

const PERIOD: Bits = Bits::new(48, 16);

/// The hash of a SYN or a FIN.
#[derive(Clone, Copy)]
pub(crate) struct RecentPacket(u64);

impl RecentPacket {
    /// A SYN with this sequence number went to `backend`.
    #[inline(always)]
    pub fn syn(tuple: &Tuple, sequence: u32, backend: BackendId) -> Self {
        Self(mix(tuple.digest(), u64::from(backend.0) << 32 | u64::from(sequence)))
    }

    /// A FIN acknowledged this number.
    #[inline(always)]
    pub fn fin(tuple: &Tuple, acknowledged: u32) -> Self {
        Self::syn(tuple, acknowledged, BackendId::NEEDS_UPDATE)
    }

    #[inline(always)]
    fn place(self, arrays: &impl Arrays, period: u32) -> Option<&AtomicU64> {
        let index = period % 2 * (ROWS / 2) + spread(self.0, ROWS / 2);
        arrays.row::<1>(Map::Recent, index).map(|[place]| place)
    }

    #[inline(always)]
    fn bits(self) -> u64 {
        1 << (self.0 & 15) | 1 << 16 << (self.0 >> 4 & 15) | 1 << 32 << (self.0 >> 8 & 15)
    }

    #[inline(always)]
    pub fn remember(self, arrays: &impl Arrays, now: u32) {
        let period = now / PERIOD_LENGTH;
        let Some(place) = self.place(arrays, period) else { return };
        place.set(current(place.get(), period) | self.bits());
    }

    #[inline(never)]
    pub fn is_remembered(self, arrays: &impl Arrays) -> bool {
        let period = arrays.now() / PERIOD_LENGTH;
        let is_in = |period| {
            let word = self.place(arrays, period).map_or(0, Word::get);
            current(word, period) & self.bits() == self.bits()
        };
        is_in(period) || is_in(period.wrapping_sub(1))
    }
}

/// Returns `word` if it was written in this period, and otherwise an empty word with this period's
/// number. It has no branch, since a flood would make the CPU mispredict one.
#[inline(always)]
fn current(word: u64, period: u32) -> u64 {
    let age = PERIOD.of(word ^ PERIOD.put(period));
    let keep = (age.wrapping_sub(1).cast_signed() >> 63).cast_unsigned();
    word & opaque(keep as usize) as u64 | PERIOD.put(period)
}

/// Clears the words of past periods, before their numbers come round again.
pub fn sweep(arrays: &impl Arrays, words: &[AtomicU64]) {
    let period = arrays.now() / PERIOD_LENGTH;
    for place in words {
        let word = place.get();
        // The next period may begin during the sweep.
        let age = (period as u16).wrapping_add(1).wrapping_sub(PERIOD.of(word) as u16);
        if word != 0 && age > 2 {
            arrays.exchange(place, word, 0);
        }
    }
}
