//! The outer headers that carry a packet to a backend: IPIP, GRE and GUE, over either family.

use crate::backend::Backend;
use crate::direct::Wrapping;
use crate::parse::{Kind, Packet};
use crate::rewrite::Ip;
use crate::wire::{Field, Header, ethernet, udp};
use crate::{Address, Family, Frame, Protocol, Room, Tables, Verdict};

/// The UDP port of GUE.
pub const GUE_PORT: u16 = 6080;

pub(crate) const GRE_PROTOCOL: u8 = 47;

/// RFC 2784: no flags, version 0, and the payload's Ethernet type.
pub(crate) mod gre {
    use super::Field;
    pub const LEN: usize = 4;
    pub const FLAGS_AND_VERSION: Field<u16, 0> = Field::AT;
    pub const TYPE: Field<u16, 2> = Field::AT;
}

/// A UDP header, then variant 0 of Generic UDP Encapsulation.
pub(crate) mod gue {
    use super::Field;
    pub const LEN: usize = 12;
    /// Variant and control bit, both 0, and the number of words after the fixed part.
    pub const EXTRA_WORDS: Field<u8, 8> = Field::AT;
    pub const PROTOCOL: Field<u8, 9> = Field::AT;
    pub const FLAGS: Field<u16, 10> = Field::AT;
}

/// How packets reach a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    L2 = 0,
    Ipip = 1,
    Gre = 2,
    Gue = 3,
    Nat = 4,
}

impl Mode {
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

/// What goes round a packet.
pub(crate) struct Outer<'a> {
    backend: Backend<'a>,
    wrapping: &'a Wrapping<'a>,
    mode: Mode,
    family: Family,
    pub overhead: usize,
}

impl<'a> Outer<'a> {
    #[inline(always)]
    pub fn new(backend: Backend<'a>, wrapping: &'a Wrapping) -> Self {
        let (mode, family) = (backend.mode(), backend.family());
        let chain = if mode == Mode::Gue { wrapping.chain.wire_len(family) } else { 0 };
        Self { backend, wrapping, mode, family, overhead: mode.overhead(family) + chain }
    }
}

/// Wraps `packet` and sends it to its backend.
#[inline(always)]
pub(crate) fn send(
    frame: &mut impl Frame,
    tables: &impl Tables,
    packet: &Packet,
    outer: &Outer,
) -> Option<Verdict> {
    let &Outer { backend, wrapping, overhead, .. } = outer;
    let inner = packet.family;
    let protocol = match outer.mode {
        Mode::L2 | Mode::Nat => return backend.hop().send(frame, inner),
        Mode::Ipip => inner.as_payload(),
        Mode::Gre => GRE_PROTOCOL,
        Mode::Gue => Protocol::Udp as u8,
    };
    frame.grow(overhead, Room::Tunnel(outer.mode, outer.family))?;

    // Only a batch can be too long for the field, and segmenting it writes the lengths again.
    let length = (packet.length + overhead as u32).min(u16::MAX.into()) as u16;
    let listed = wrapping.service.and_then(|s| s.source(tables, outer.family, wrapping.entropy));
    let ip = Ip {
        source: Address::load(listed.unwrap_or(backend.source()), 0),
        destination: backend.address(),
        protocol,
        length,
        // RFC 6040, normal mode.
        class: packet.class,
        label: wrapping.entropy,
        // The fragments of a datagram share an id, so their wrappers could not be told apart.
        id: (!packet.whole_only && packet.kind == Kind::Whole)
            .then_some((packet.id ^ wrapping.entropy) as u16),
    };
    ip.write(frame, outer.family)?;

    let at = ethernet::LEN + outer.family.header_len();
    if outer.mode == Mode::Gre {
        let header = frame.bytes::<{ gre::LEN }>(at)?;
        header.set(gre::FLAGS_AND_VERSION, 0);
        header.set(gre::TYPE, inner.ether_type());
    } else if outer.mode == Mode::Gue {
        let header = frame.bytes::<{ gue::LEN }>(at)?;
        header.set(udp::PORTS, (0xc000 | wrapping.entropy) << 16 | u32::from(GUE_PORT));
        header.set(udp::LENGTH, length - outer.family.header_len() as u16);
        // The inner packet has checksums of its own; RFC 6935 allows this over IPv6 too.
        header.set(udp::CHECKSUM, 0);
        header.set(gue::EXTRA_WORDS, ((overhead - Mode::Gue.overhead(outer.family)) / 4) as u8);
        header.set(gue::PROTOCOL, inner.as_payload());
        header.set(gue::FLAGS, 0);
        wrapping.chain.write(frame, tables, at + gue::LEN, outer.family)?;
    }
    backend.hop().send(frame, outer.family)
}
