//! Reads a frame's headers into a [`Packet`]. A frame that cannot be read goes to the host.

use super::address::{Address, Family, Protocol, Tuple};
use super::frame::Frame;
use super::header::{Header, ethernet, extension, icmp, ipv4, ipv6, tcp, udp};
use crate::access::steps;

/// The most IPv6 extension headers in a packet.
const MAX_EXTENSIONS: usize = 4;
/// The most bytes of IP header, extensions included.
const MAX_IP_HEADER: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketKind {
    Whole,
    FirstFragment,
    /// It has no ports.
    LaterFragment,
    /// An ICMP error. The packet's tuple is the reverse of the one that it quotes, so it names
    /// the flow as if the error were a packet of that flow.
    Error,
    Ping,
}

/// Offsets count from the start of the frame.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub tuple: Tuple,
    pub family: Family,
    pub kind: PacketKind,
    /// DSCP and ECN.
    pub class: u8,
    /// The sender forbids fragmenting on the way, and expects to be told what would fit.
    pub whole_only: bool,
    pub tcp_flags: u8,
    /// The length of the IP packet.
    pub length: u32,
    /// The offset of the transport header.
    pub transport: u32,
    /// The offset of what follows the transport header; of an error, the quoted transport header.
    pub payload: u32,
    /// The offset of the fragment id, or 0 if it is in an IPv4 header.
    pub id_at: u32,
    pub id: u32,
    pub sequence: u32,
    pub acknowledged: u32,
}

/// The IP family of an untagged frame.
#[inline(always)]
pub fn family(frame: &mut impl Frame) -> Option<Family> {
    Family::with(Family::ether_type, frame.bytes::<{ ethernet::LEN }>(0)?.get(ethernet::TYPE))
}

impl Packet {
    pub const EMPTY: Self = Self {
        tuple: Tuple::EMPTY,
        family: Family::V4,
        kind: PacketKind::Whole,
        class: 0,
        whole_only: false,
        tcp_flags: 0,
        length: 0,
        transport: 0,
        payload: 0,
        id_at: 0,
        id: 0,
        sequence: 0,
        acknowledged: 0,
    };

    /// The frame's packet, if it is whole TCP or UDP with no extension header.
    #[inline(always)]
    pub fn plain(frame: &mut impl Frame, family: Family) -> Option<Self> {
        let mut packet = Self::EMPTY;
        packet.read_fixed_header(frame, ethernet::LEN, family)?;
        if packet.kind != PacketKind::Whole {
            return None;
        }
        packet.read_transport(frame)?;
        packet.lies_in(frame, ethernet::LEN).then_some(packet)
    }

    /// Reads the packet at offset `at`, if it is TCP, UDP, a ping or an error about TCP or UDP.
    #[inline(never)]
    pub fn read(&mut self, frame: &mut impl Frame, at: usize) -> bool {
        let read = self.read_ip(frame, at)
            && match self.kind {
                PacketKind::LaterFragment => true,
                _ if self.tuple.protocol == self.family.icmp() => self.read_icmp(frame).is_some(),
                _ => self.read_transport(frame).is_some(),
            };
        read && self.lies_in(frame, at)
    }

    /// Reads the IP header at offset `at`, and nothing after it.
    #[inline(never)]
    pub fn read_ip(&mut self, frame: &mut impl Frame, at: usize) -> bool {
        *self = Self::EMPTY;
        frame.pull(at + ipv6::LEN);
        let version = frame.bytes::<1>(at).map_or(0, |[start]| *start >> 4);
        let family = if version == 4 { Family::V4 } else { Family::V6 };
        // The type in the Ethernet header must agree.
        (at != ethernet::LEN || self::family(frame) == Some(family))
            && self.read_fixed_header(frame, at, family).is_some()
            && (family == Family::V4 || self.skip_extensions(frame, at).is_some())
    }

    #[inline(always)]
    fn lies_in(&self, frame: &impl Frame, at: usize) -> bool {
        let end = at + self.length as usize;
        self.payload as usize <= end && frame.holds(end)
    }

    #[inline(always)]
    fn read_fixed_header(
        &mut self,
        frame: &mut impl Frame,
        at: usize,
        family: Family,
    ) -> Option<()> {
        frame.pull(at + family.header_len() + udp::LEN);
        self.family = family;
        match family {
            Family::V4 => self.read_ipv4(frame, at)?,
            Family::V6 => self.read_ipv6(frame, at)?,
        }
        self.payload = self.transport;
        Some(())
    }

    #[inline(always)]
    fn read_transport(&mut self, frame: &mut impl Frame) -> Option<()> {
        match self.tuple.protocol {
            protocol if protocol == Protocol::Tcp as u8 => self.read_tcp(frame),
            protocol if protocol == Protocol::Udp as u8 => self.read_ports(frame),
            _ => None,
        }
    }

    #[inline(always)]
    fn read_ipv4(&mut self, frame: &mut impl Frame, at: usize) -> Option<()> {
        let header = frame.bytes::<{ ipv4::LEN }>(at)?;
        let [version_and_words, class] = header.get(ipv4::START).to_be_bytes();
        if !(0x45..=0x4f).contains(&version_and_words) {
            return None;
        }
        let fragment = header.get(ipv4::FRAGMENT);
        self.kind = fragment_kind(fragment & ipv4::OFFSET_MASK, fragment & ipv4::MORE_FRAGMENTS);
        self.whole_only = fragment & ipv4::DONT_FRAGMENT != 0;
        self.class = class;
        self.length = header.get(ipv4::LENGTH).into();
        self.id = header.get(ipv4::ID).into();
        self.transport = at as u32 + u32::from(version_and_words & 0xf) * 4;
        self.tuple.protocol = header.get(ipv4::TTL_AND_PROTOCOL) as u8;
        self.tuple.source = Address::v4(header.get(ipv4::SOURCE));
        self.tuple.destination = Address::v4(header.get(ipv4::DESTINATION));
        Some(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, frame: &mut impl Frame, at: usize) -> Option<()> {
        let header = frame.bytes::<{ ipv6::LEN }>(at)?;
        let start = header.get(ipv6::START);
        self.class = (start >> 20) as u8;
        self.length = u32::from(header.get(ipv6::PAYLOAD_LENGTH)) + ipv6::LEN as u32;
        self.tuple.protocol = header.get(ipv6::NEXT_HEADER);
        self.tuple.source = header.get(ipv6::SOURCE);
        self.tuple.destination = header.get(ipv6::DESTINATION);
        // A mapped address would pass for an IPv4 one, and has no place on the wire.
        let mapped = self.tuple.source.family() == Family::V4
            || self.tuple.destination.family() == Family::V4;
        self.whole_only = true;
        self.transport = (at + ipv6::LEN) as u32;
        (start >> 28 == 6 && !mapped).then_some(())
    }

    #[inline(always)]
    fn skip_extensions(&mut self, frame: &mut impl Frame, at: usize) -> Option<()> {
        for _ in steps(MAX_EXTENSIONS + 1) {
            if self.kind == PacketKind::LaterFragment || !is_extension(self.tuple.protocol) {
                self.payload = self.transport;
                return (self.transport as usize <= at + MAX_IP_HEADER).then_some(());
            }
            frame.pull(self.transport as usize + extension::LEN);
            let header = frame.bytes::<{ extension::LEN }>(self.transport as usize)?;
            let mut units = u32::from(header.get(extension::EXTRA_UNITS)) + 1;
            match self.tuple.protocol {
                ipv6::ROUTING if header.get(extension::SEGMENTS_LEFT) != 0 => return None,
                ipv6::FRAGMENT => {
                    let field = header.get(extension::FRAGMENT);
                    let offset = field & extension::OFFSET_MASK;
                    self.kind = fragment_kind(offset, field & extension::MORE_FRAGMENTS);
                    self.id = header.get(extension::FRAGMENT_ID);
                    self.id_at = self.transport + extension::FRAGMENT_ID.offset() as u32;
                    units = 1;
                }
                _ => {}
            }
            self.tuple.protocol = header.get(extension::NEXT_HEADER);
            self.transport += units * extension::LEN as u32;
        }
        None
    }

    /// Reads the eight bytes that UDP has and that an ICMP error always quotes of TCP.
    #[inline(always)]
    pub fn read_ports(&mut self, frame: &mut impl Frame) -> Option<()> {
        self.payload = self.transport + udp::LEN as u32;
        frame.pull(self.payload as usize);
        self.set_ports(frame.bytes::<{ udp::LEN }>(self.transport as usize)?.get(udp::PORTS));
        Some(())
    }

    #[inline(always)]
    fn read_tcp(&mut self, frame: &mut impl Frame) -> Option<()> {
        frame.pull(self.transport as usize + tcp::LEN);
        let header = frame.bytes::<{ tcp::LEN }>(self.transport as usize)?;
        let [offset, flags] = header.get(tcp::OFFSET_AND_FLAGS).to_be_bytes();
        self.set_ports(header.get(tcp::PORTS));
        self.tcp_flags = flags;
        self.sequence = header.get(tcp::SEQUENCE);
        self.acknowledged = header.get(tcp::ACKNOWLEDGED);
        self.payload = self.transport + u32::from(offset >> 4) * 4;
        (offset >> 4 >= 5).then_some(())
    }

    #[inline(always)]
    fn read_icmp(&mut self, frame: &mut impl Frame) -> Option<()> {
        let at = self.transport as usize;
        frame.pull(at + icmp::LEN);
        let kind = frame.bytes::<{ icmp::LEN }>(at)?.get(icmp::TYPE_AND_CODE) >> 8;
        if self.kind != PacketKind::Whole {
            return None;
        }
        match (self.family, kind) {
            (Family::V4, 8) | (Family::V6, 128) => {
                self.kind = PacketKind::Ping;
                self.payload += icmp::LEN as u32;
            }
            // Unreachable, too big, time exceeded and parameter problem.
            (Family::V4, 3 | 11 | 12) | (Family::V6, 1..=4) => {
                let Self {
                    tuple: Tuple { destination, .. },
                    family,
                    class,
                    whole_only,
                    length,
                    transport,
                    id,
                    ..
                } = *self;
                self.read_ip(frame, at + icmp::LEN).then_some(())?;
                self.read_ports(frame)?;
                let quoted = self.tuple;
                let carried = quoted.is_tcp() || quoted.protocol == Protocol::Udp as u8;
                if !carried
                    || quoted.source != destination
                    || self.kind == PacketKind::LaterFragment
                {
                    return None;
                }
                let (kind, tuple, payload) = (PacketKind::Error, quoted.reversed(), self.transport);
                *self = Self {
                    tuple,
                    family,
                    kind,
                    class,
                    whole_only,
                    length,
                    transport,
                    payload,
                    id,
                    ..*self
                };
            }
            _ => return None,
        }
        Some(())
    }

    #[inline(always)]
    fn set_ports(&mut self, ports: u32) {
        self.tuple.source_port = (ports >> 16) as u16;
        self.tuple.destination_port = ports as u16;
    }

    /// Whether this asks for a new TCP connection.
    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.tcp_flags & (tcp::SYN | tcp::ACK | tcp::RST) == tcp::SYN
    }

    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.tcp_flags & flags != 0
    }

    /// The bytes of IP and transport header, for a packet right after the Ethernet header.
    #[inline(always)]
    pub fn headers_len(&self) -> u32 {
        self.payload - ethernet::LEN as u32
    }

    /// The sequence number that follows this segment.
    #[inline(always)]
    pub fn sequence_end(&self) -> u32 {
        let controls = u32::from(self.has(tcp::SYN)) + u32::from(self.has(tcp::FIN));
        self.sequence.wrapping_add(self.length - self.headers_len() + controls)
    }

    /// The length of the IP packet as it will be on the wire.
    #[inline(always)]
    pub fn wire_length(&self, frame: &impl Frame) -> u32 {
        frame.segment_size().map_or(self.length, |size| self.headers_len() + u32::from(size))
    }
}

#[inline(always)]
fn fragment_kind(offset: u16, more: u16) -> PacketKind {
    match (offset, more) {
        (0, 0) => PacketKind::Whole,
        (0, _) => PacketKind::FirstFragment,
        _ => PacketKind::LaterFragment,
    }
}

#[inline(always)]
fn is_extension(protocol: u8) -> bool {
    matches!(
        protocol,
        ipv6::HOP_BY_HOP | ipv6::ROUTING | ipv6::FRAGMENT | ipv6::DESTINATION_OPTIONS
    )
}
