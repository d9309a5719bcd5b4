//! The outer headers that carry a packet to a backend: IPIP, GRE and GUE, over either family.

use super::address::{Address, Family, Protocol};
use super::frame::Frame;
use super::header::{Header, ethernet, gre, gue, udp};
use super::mode::BackendMode;
use super::parse::{Packet, PacketKind};
use super::rewrite::IpHeader;

/// The outer headers of one packet.
pub(crate) struct Outer {
    pub mode: BackendMode,
    pub family: Family,
    pub source: Address,
    pub destination: Address,
    /// Differs between flows, so that links and receive queues share them out.
    pub entropy: u32,
    /// The bytes of all the outer headers, including any chain.
    pub len: usize,
}

impl Outer {
    /// Writes the headers, except a chain, into room that was made before `packet`.
    #[inline(always)]
    pub fn write(&self, frame: &mut impl Frame, packet: &Packet) -> Option<()> {
        let &Self { mode, family, source, destination, entropy, len } = self;
        let inner = packet.family;
        // Only a batch can be too long for the field, and segmenting it writes the lengths again.
        let length = (packet.length + len as u32).min(u16::MAX.into()) as u16;
        let ip = IpHeader {
            source,
            destination,
            protocol: match mode {
                BackendMode::Gre => gre::PROTOCOL,
                BackendMode::Gue => Protocol::Udp as u8,
                _ => inner.as_payload(),
            },
            length,
            // RFC 6040, normal mode.
            class: packet.class,
            label: entropy,
            // The fragments of a datagram share an id, so their wrappers could not be told apart.
            id: (!packet.whole_only && packet.kind == PacketKind::Whole)
                .then_some((packet.id ^ entropy) as u16),
        };
        ip.write(frame, family)?;

        let at = ethernet::LEN + family.header_len();
        if mode == BackendMode::Gre {
            let header = frame.bytes::<{ gre::LEN }>(at)?;
            header.set(gre::FLAGS_AND_VERSION, 0);
            header.set(gre::TYPE, inner.ether_type());
        } else if mode == BackendMode::Gue {
            let header = frame.bytes::<{ gue::LEN }>(at)?;
            header.set(udp::PORTS, (0xc000 | entropy) << 16 | u32::from(gue::PORT));
            header.set(udp::LENGTH, length - family.header_len() as u16);
            // The inner packet has checksums of its own. RFC 6935 allows this over IPv6 too.
            header.set(udp::CHECKSUM, 0);
            header.set(gue::EXTRA_WORDS, ((len - BackendMode::Gue.overhead(family)) / 4) as u8);
            header.set(gue::PROTOCOL, inner.as_payload());
            header.set(gue::FLAGS, 0);
        }
        Some(())
    }
}
