//! How values are packed into the maps' 64-bit words.

use core::sync::atomic::AtomicU64;

use crate::access::Word;
use crate::wire::{Address, Hop, Macs};

pub type Row<const WORDS: usize> = [AtomicU64; WORDS];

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

impl Hop {
    const MAC: Bits = Bits::new(0, 48);
    const BESIDE_MAC: Bits = Bits::new(48, 16);

    /// Reads three words. A new neighbour address changes only one of them, so no packet sees half
    /// of that change.
    ///
    /// ```text
    ///    63     48 47      32 31                 0
    /// 0 │   MTU   │  destination Ethernet address │
    /// 1 │  VLAN   │       source Ethernet address │
    /// 2 │                    │     interface      │
    /// ```
    #[inline(always)]
    pub(crate) fn load<const N: usize>(row: &Row<N>, at: usize) -> Self {
        let (to, from) = (row[at].get(), row[at + 1].get());
        Self {
            macs: Macs { destination: Self::MAC.of(to), source: Self::MAC.of(from) },
            mtu: Self::BESIDE_MAC.of(to) as u16,
            vlan: Self::BESIDE_MAC.of(from) as u16,
            interface: row[at + 2].get() as u32,
        }
    }

    #[inline(always)]
    pub(crate) fn store<const N: usize>(&self, row: &Row<N>, at: usize) {
        row[at].set(Self::MAC.put(self.macs.destination) | Self::BESIDE_MAC.put(self.mtu));
        row[at + 1].set(Self::MAC.put(self.macs.source) | Self::BESIDE_MAC.put(self.vlan));
        row[at + 2].set(self.interface.into());
    }
}
