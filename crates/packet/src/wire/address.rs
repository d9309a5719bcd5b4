//! Addresses and flows, in a form that serves both IP families without a branch.

use core::net::IpAddr;
use core::net::Ipv6Addr;
use core::net::SocketAddr;

/// A service's transport, as its IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    /// The length of an IP header without options or extensions.
    pub const fn header_len(self) -> usize {
        self.pick(20, 40)
    }

    pub const fn ether_type(self) -> u16 {
        self.pick(0x0800, 0x86dd)
    }

    /// The IP protocol number of a packet of this family inside another (RFC 2003, RFC 2473).
    pub(crate) const fn as_payload(self) -> u8 {
        self.pick(4, 41)
    }

    /// The IP protocol number of this family's ICMP.
    pub(crate) const fn icmp(self) -> u8 {
        self.pick(1, 58)
    }

    pub(crate) const fn address_len(self) -> usize {
        self.pick(4, 16)
    }

    /// The family, if any, for which `number` gives `value`.
    #[inline(always)]
    pub(crate) fn with<T: PartialEq>(number: fn(Self) -> T, value: T) -> Option<Self> {
        if number(Self::V4) == value {
            Some(Self::V4)
        } else {
            (number(Self::V6) == value).then_some(Self::V6)
        }
    }

    #[inline(always)]
    pub(crate) const fn pick<T: Copy>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }
}

/// An IPv6 address as two numbers. An IPv4 address is held in its mapped form, `::ffff:a.b.c.d`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl Address {
    #[inline(always)]
    pub(crate) const fn v4(address: u32) -> Self {
        Self { high: 0, low: 0xffff << 32 | address as u64 }
    }

    #[inline(always)]
    pub const fn family(self) -> Family {
        if self.high == 0 && self.low >> 32 == 0xffff { Family::V4 } else { Family::V6 }
    }

    /// Whether this names one host, and so may be answered (RFC 1122 3.2.2, RFC 4443 2.4).
    #[inline(always)]
    pub(crate) const fn is_unicast(self) -> bool {
        match self.family() {
            Family::V4 => matches!((self.low >> 24) as u8, 1..=223),
            Family::V6 => self.high >> 56 != 0xff && self.high | self.low != 0,
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(ip) => Self::v4(ip.to_bits()),
            IpAddr::V6(ip) => Self { high: (ip.to_bits() >> 64) as u64, low: ip.to_bits() as u64 },
        }
    }
}

impl From<Address> for IpAddr {
    fn from(Address { high, low }: Address) -> Self {
        Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical()
    }
}

/// One direction of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u8,
}

impl Tuple {
    pub(crate) const EMPTY: Self = {
        let none = Address { high: 0, low: 0 };
        Self { source: none, destination: none, source_port: 0, destination_port: 0, protocol: 0 }
    };

    pub fn new(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            source: source.ip().into(),
            destination: destination.ip().into(),
            source_port: source.port(),
            destination_port: destination.port(),
            protocol: protocol as u8,
        }
    }

    #[inline(always)]
    pub(crate) const fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            protocol: self.protocol,
        }
    }

    /// Both ports, as they stand in a TCP or UDP header.
    #[inline(always)]
    pub(crate) const fn ports(&self) -> u32 {
        (self.source_port as u32) << 16 | self.destination_port as u32
    }

    #[inline(always)]
    pub(crate) const fn is_tcp(&self) -> bool {
        self.protocol == Protocol::Tcp as u8
    }
}
