//! The ways in which a packet can reach a backend.

use crate::wire::Family;
use crate::wire::header::{gre, gue};

/// How packets reach a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BackendMode {
    L2 = 0,
    Ipip = 1,
    Gre = 2,
    Gue = 3,
    Nat = 4,
}

impl BackendMode {
    #[inline(always)]
    pub(crate) const fn from_number(number: u8) -> Self {
        match number {
            0 => Self::L2,
            1 => Self::Ipip,
            2 => Self::Gre,
            3 => Self::Gue,
            _ => Self::Nat,
        }
    }

    /// The bytes that this mode adds to a packet for a backend of `family`.
    #[inline(always)]
    pub const fn overhead(self, family: Family) -> usize {
        match self {
            Self::L2 | Self::Nat => 0,
            Self::Ipip => family.header_len(),
            Self::Gre => family.header_len() + gre::LEN,
            Self::Gue => family.header_len() + gue::LEN,
        }
    }
}
