//! The layouts of headers. A header is a byte array whose length was checked once. A field that
//! lies outside it fails to compile.

use core::marker::PhantomData;

use super::address::Address;
use crate::access::Value;

/// A big-endian `T` at byte `OFFSET` of a header.
pub struct Field<T, const OFFSET: usize>(PhantomData<T>);

impl<T, const OFFSET: usize> Field<T, OFFSET> {
    pub const AT: Self = Self(PhantomData);

    pub const fn offset(self) -> usize {
        OFFSET
    }
}

impl Value for Address {
    #[inline(always)]
    fn read(bytes: &[u8]) -> Option<Self> {
        Some(Self { high: u64::read(bytes)?, low: u64::read(bytes.get(8..)?)? })
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8]) -> Option<()> {
        self.high.write(bytes)?;
        self.low.write(bytes.get_mut(8..)?)
    }
}

pub trait Header {
    fn get<T: Value, const AT: usize>(&self, field: Field<T, AT>) -> T;
    fn set<T: Value, const AT: usize>(&mut self, field: Field<T, AT>, value: T);
}

impl<const N: usize> Header for [u8; N] {
    #[inline(always)]
    fn get<T: Value, const AT: usize>(&self, _: Field<T, AT>) -> T {
        const { assert!(AT + size_of::<T>() <= N) };
        T::read(&self[AT..]).unwrap_or_default()
    }

    #[inline(always)]
    fn set<T: Value, const AT: usize>(&mut self, _: Field<T, AT>, value: T) {
        const { assert!(AT + size_of::<T>() <= N) };
        value.write(&mut self[AT..]);
    }
}

macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $at:expr;)*) => {
        $($(#[$doc])* pub const $name: super::Field<$type, $at> = super::Field::AT;)*
    };
}

pub mod ethernet {
    pub const LEN: usize = 14;
    fields! {
        DESTINATION_HIGH: u32 = 0;
        DESTINATION_LOW: u16 = 4;
        SOURCE_HIGH: u32 = 6;
        SOURCE_LOW: u16 = 10;
        TYPE: u16 = 12;
    }
}

/// RFC 791.
pub mod ipv4 {
    pub const LEN: usize = 20;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const OFFSET_MASK: u16 = 0x1fff;
    fields! {
        /// Version, header length, DSCP and ECN.
        START: u16 = 0;
        LENGTH: u16 = 2;
        ID: u16 = 4;
        FRAGMENT: u16 = 6;
        TTL_AND_PROTOCOL: u16 = 8;
        CHECKSUM: u16 = 10;
        SOURCE: u32 = 12;
        DESTINATION: u32 = 16;
    }
}

/// RFC 8200.
pub mod ipv6 {
    pub const LEN: usize = 40;
    pub const HOP_BY_HOP: u8 = 0;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const DESTINATION_OPTIONS: u8 = 60;
    fields! {
        /// Version, DSCP, ECN and flow label.
        START: u32 = 0;
        PAYLOAD_LENGTH: u16 = 4;
        NEXT_HEADER: u8 = 6;
        HOP_LIMIT: u8 = 7;
        SOURCE: super::Address = 8;
        DESTINATION: super::Address = 24;
    }
}

/// The first eight bytes of an IPv6 extension header (RFC 8200 4.3 to 4.6).
pub mod extension {
    pub const LEN: usize = 8;
    pub const MORE_FRAGMENTS: u16 = 1;
    pub const OFFSET_MASK: u16 = 0xfff8;
    fields! {
        NEXT_HEADER: u8 = 0;
        EXTRA_UNITS: u8 = 1;
        SEGMENTS_LEFT: u8 = 3;
        FRAGMENT: u16 = 2;
        FRAGMENT_ID: u32 = 4;
    }
}

/// RFC 9293.
pub mod tcp {
    pub const LEN: usize = 20;
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    fields! {
        PORTS: u32 = 0;
        SEQUENCE: u32 = 4;
        ACKNOWLEDGED: u32 = 8;
        OFFSET_AND_FLAGS: u16 = 12;
        WINDOW: u16 = 14;
        CHECKSUM: u16 = 16;
        URGENT: u16 = 18;
    }
}

/// RFC 768.
pub mod udp {
    pub const LEN: usize = 8;
    fields! {
        PORTS: u32 = 0;
        LENGTH: u16 = 4;
        CHECKSUM: u16 = 6;
    }
}

/// RFC 792 and RFC 4443.
pub mod icmp {
    pub const LEN: usize = 8;
    fields! {
        TYPE_AND_CODE: u16 = 0;
        CHECKSUM: u16 = 2;
        DETAIL: u32 = 4;
    }

    /// The type and code that tell a sender what size would fit (RFC 1191, RFC 8201).
    #[inline(always)]
    pub const fn too_big(family: crate::wire::Family) -> u16 {
        family.pick(0x0304, 0x0200)
    }

    #[inline(always)]
    pub const fn port_unreachable(family: crate::wire::Family) -> u16 {
        family.pick(0x0303, 0x0104)
    }
}

/// RFC 2784: no flags, version 0, and the payload's Ethernet type.
pub mod gre {
    pub const LEN: usize = 4;
    pub const PROTOCOL: u8 = 47;
    fields! {
        FLAGS_AND_VERSION: u16 = 0;
        TYPE: u16 = 2;
    }
}

/// A UDP header, then variant 0 of Generic UDP Encapsulation.
pub mod gue {
    pub const LEN: usize = 12;
    pub const PORT: u16 = 6080;
    fields! {
        /// Variant and control bit, both 0, and the number of words after the fixed part.
        EXTRA_WORDS: u8 = 8;
        PROTOCOL: u8 = 9;
        FLAGS: u16 = 10;
    }
}

/// Second chance's list of other backends. It follows the fixed part of the GUE header, as private
/// data that Linux's own GUE skips. After these fields come the addresses, of the outer family.
pub mod gue_chain {
    pub const HEAD_LEN: usize = 4;
    /// The most addresses: GUE has room for seven IPv6 ones.
    pub const MAX_COUNT: usize = 7;
    fields! {
        COUNT: u8 = 0;
        /// How many of the addresses were tried.
        TRIED: u8 = 1;
        /// Which tried address, counting from 1, is a backend with a closed socket; or 0.
        FALLBACK: u8 = 2;
        /// How many of the last addresses are down or removed.
        DOUBTFUL: u8 = 3;
    }

    /// The bytes that a chain of `count` addresses takes.
    #[inline(always)]
    pub const fn len(count: usize, family: crate::wire::Family) -> usize {
        HEAD_LEN + count * family.address_len()
    }
}
