//! What a service listens on, which is also its key in the directory.
//!
//! Beside the IP address, that takes 32 bits:
//!
//! ```text
//!  31        25  24  23      16 15       0
//! │ extras of  │ 1 │ protocol │   port   │
//! ```

use super::words::Bits;
use crate::wire::Address;

/// What a service listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServiceAddress {
    pub address: Address,
    /// 0 for all ports.
    pub port: u16,
    /// 0 for the entry that only says that the address has services.
    pub protocol: u8,
}

impl ServiceAddress {
    const PORT: Bits = Bits::new(0, 16);
    const PROTOCOL: Bits = Bits::new(16, 8);
    const USED: Bits = Bits::new(24, 1);
    /// In place of the protocol, for the entry that holds a service's extras.
    const EXTRAS_OF: Bits = Bits::new(25, 7);

    #[inline(always)]
    pub const fn of_address(address: Address) -> Self {
        Self { address, port: 0, protocol: 0 }
    }

    /// All but the address, in 32 bits that are never 0.
    #[inline(always)]
    pub(crate) fn pack(&self) -> u64 {
        Self::PORT.put(self.port) | Self::PROTOCOL.put(self.protocol) | Self::USED.put(true)
    }

    /// The key of the service's own entry.
    #[inline(always)]
    pub fn key(&self) -> DirectoryKey {
        DirectoryKey { address: self.address, rest: self.pack() }
    }

    /// The key of the entry that holds its extras.
    #[inline(always)]
    pub fn extras_key(&self) -> DirectoryKey {
        let rest = Self { protocol: 0, ..*self }.pack() | Self::EXTRAS_OF.put(self.protocol);
        DirectoryKey { address: self.address, rest }
    }

    #[inline(always)]
    pub(crate) fn unpack(address: Address, word: u64) -> Self {
        Self { address, port: Self::PORT.of(word) as u16, protocol: Self::PROTOCOL.of(word) as u8 }
    }
}

/// What an entry of the directory is found by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DirectoryKey {
    pub(super) address: Address,
    pub(super) rest: u64,
}
