//! The Internet checksum, and changes to it.

use super::address::{Address, Family};

/// A running one's complement sum (RFC 1071), or a difference of two (RFC 1624).
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub fn add(self, value: impl Into<u32>) -> Self {
        Self(self.0 + u64::from(value.into()))
    }

    #[inline(always)]
    pub fn replace(self, old: impl Into<u32>, new: impl Into<u32>) -> Self {
        self.add(!old.into()).add(new)
    }

    /// Adds an address. The `ffff` that marks a mapped IPv4 address counts as zero.
    #[inline(always)]
    pub fn add_address(self, Address { high, low }: Address) -> Self {
        self.add((high >> 32) as u32).add(high as u32).add((low >> 32) as u32).add(low as u32)
    }

    #[inline(always)]
    pub fn replace_address(self, old: Address, new: Address) -> Self {
        self.add_address(Address { high: !old.high, low: !old.low }).add_address(new)
    }

    #[inline(always)]
    pub fn fold(self) -> u16 {
        let sum = (self.0 & 0xffff) + (self.0 >> 16 & 0xffff) + (self.0 >> 32);
        let sum = (sum & 0xffff) + (sum >> 16);
        (sum + (sum >> 16)) as u16
    }

    /// What `checksum` becomes when the data under it changes by this difference.
    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        !self.add(!checksum).fold()
    }
}

/// A change to what a transport checksum covers, as two one's complement differences.
#[derive(Clone, Copy, Debug)]
pub struct ChecksumChange {
    pub pseudo_header: u16,
    pub body: u16,
    pub family: Family,
    /// A checksum of 0 means "none", as in UDP.
    pub optional: bool,
}

impl ChecksumChange {
    #[inline(always)]
    pub(crate) fn applied_to(&self, checksum: u16) -> u16 {
        match Sum::default().add(self.pseudo_header).add(self.body).applied_to(checksum) {
            _ if self.optional && checksum == 0 => 0,
            0 if self.optional => 0xffff,
            new => new,
        }
    }
}
