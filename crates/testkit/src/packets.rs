//! Packets built by pnet, which shares no code with the packet path and so can judge it.

use std::net::{IpAddr, SocketAddr};

use pnet::packet::ip::{IpNextHeaderProtocol, IpNextHeaderProtocols as Next};
use pnet::packet::{icmp, icmpv6, ipv4, ipv6, tcp, udp};

pub use pnet::packet::tcp::TcpFlags::{ACK, FIN, RST, SYN};

/// An IP packet, still to be built.
#[derive(Clone, Debug)]
pub struct Ip {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    /// DSCP and ECN.
    pub class: u8,
    /// The IPv4 id, or the IPv6 flow label.
    pub label: u32,
    pub dont_fragment: bool,
    /// IPv4 options, or IPv6 destination options.
    pub options: bool,
    /// Its datagram's id, its offset, and whether more follow.
    pub fragment: Option<(u32, usize, bool)>,
    pub payload: Vec<u8>,
}

/// The fields of a TCP header that the packet path reads.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub flags: u8,
    pub sequence: u32,
    pub acknowledged: u32,
    pub window: u16,
    /// Its length is a multiple of four.
    pub options: Vec<u8>,
    pub data: Vec<u8>,
}

impl Segment {
    pub fn new(flags: u8, sequence: u32, acknowledged: u32) -> Self {
        Self { flags, sequence, acknowledged, ..Self::default() }
    }

    pub fn with_data(self, len: usize) -> Self {
        Self { data: crate::pattern(1, len), ..self }
    }

    /// Adds a timestamps option, at an odd offset.
    pub fn with_timestamp(self, value: u32) -> Self {
        Self { options: [&[1, 8, 10][..], &value.to_be_bytes(), &[0, 0, 0, 0, 1]].concat(), ..self }
    }
}

/// The checksum of a transport packet, by the function for its family.
macro_rules! checksum {
    ($module:ident, $packet:expr, $from:expr, $to:expr) => {
        match ($from.ip(), $to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => $module::ipv4_checksum(&$packet, &from, &to),
            (IpAddr::V6(from), IpAddr::V6(to)) => $module::ipv6_checksum(&$packet, &from, &to),
            _ => panic!("both ends are of one family"),
        }
    };
}

impl Ip {
    pub fn new(from: IpAddr, to: IpAddr, protocol: u8, payload: Vec<u8>) -> Self {
        let (class, label, dont_fragment, options, fragment) = (0, 0, true, false, None);
        Self { from, to, protocol, class, label, dont_fragment, options, fragment, payload }
    }

    pub fn tcp(from: SocketAddr, to: SocketAddr, segment: &Segment) -> Self {
        let mut bytes = [&[0; 20][..], &segment.options, &segment.data].concat();
        let mut header = tcp::MutableTcpPacket::new(&mut bytes).expect("it fits");
        header.set_source(from.port());
        header.set_destination(to.port());
        header.set_sequence(segment.sequence);
        header.set_acknowledgement(segment.acknowledged);
        header.set_data_offset(5 + segment.options.len() as u8 / 4);
        header.set_flags(segment.flags);
        header.set_window(segment.window);
        header.set_checksum(checksum!(tcp, header.to_immutable(), from, to));
        Self::new(from.ip(), to.ip(), Next::Tcp.0, bytes)
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        let mut bytes = [&[0; 8][..], data].concat();
        let mut header = udp::MutableUdpPacket::new(&mut bytes).expect("it fits");
        header.set_source(from.port());
        header.set_destination(to.port());
        header.set_length(8 + data.len() as u16);
        let sum = checksum!(udp, header.to_immutable(), from, to);
        header.set_checksum(if sum == 0 { 0xffff } else { sum });
        Self::new(from.ip(), to.ip(), Next::Udp.0, bytes)
    }

    /// `kinds` gives the type and the code for IPv4, then for IPv6.
    pub fn icmp(from: IpAddr, to: IpAddr, kinds: [[u8; 2]; 2], detail: u32, data: &[u8]) -> Self {
        let kind = kinds[usize::from(from.is_ipv6())];
        let mut bytes = [&kind[..], &[0; 2], &detail.to_be_bytes(), data].concat();
        let (protocol, sum) = match (from, to) {
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let packet = icmpv6::Icmpv6Packet::new(&bytes).expect("it fits");
                (Next::Icmpv6, icmpv6::checksum(&packet, &from, &to))
            }
            _ => (Next::Icmp, icmp::checksum(&icmp::IcmpPacket::new(&bytes).expect("it fits"))),
        };
        bytes[2..4].copy_from_slice(&sum.to_be_bytes());
        Self::new(from, to, protocol.0, bytes)
    }

    /// This datagram in fragments of `size` bytes, a multiple of eight.
    pub fn fragments(&self, id: u32, size: usize) -> Vec<Self> {
        let piece = |(n, payload): (usize, &[u8])| Self {
            fragment: Some((id, n * size, (n + 1) * size < self.payload.len())),
            dont_fragment: false,
            payload: payload.into(),
            ..self.clone()
        };
        self.payload.chunks(size).enumerate().map(piece).collect()
    }

    pub fn bytes(&self) -> Vec<u8> {
        match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let options: &[u8] = if self.options { &[1; 8] } else { &[] };
                let mut bytes = [&[0; 20][..], options, &self.payload].concat();
                let (len, (id, offset, more)) =
                    (bytes.len(), self.fragment.unwrap_or((self.label, 0, false)));
                let mut header = ipv4::MutableIpv4Packet::new(&mut bytes).expect("it fits");
                header.set_version(4);
                header.set_header_length(5 + options.len() as u8 / 4);
                header.set_dscp(self.class >> 2);
                header.set_ecn(self.class & 3);
                header.set_total_length(len as u16);
                header.set_identification(id as u16);
                header.set_flags(u8::from(self.dont_fragment) << 1 | u8::from(more));
                header.set_fragment_offset(offset as u16 / 8);
                header.set_ttl(64);
                header.set_next_level_protocol(IpNextHeaderProtocol(self.protocol));
                header.set_source(from);
                header.set_destination(to);
                header.set_checksum(ipv4::checksum(&header.to_immutable()));
                bytes
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (mut next, mut rest) = (self.protocol, self.payload.clone());
                if let Some((id, offset, more)) = self.fragment {
                    let place = (offset as u16 | u16::from(more)).to_be_bytes();
                    rest = [&[next, 0][..], &place, &id.to_be_bytes(), &rest].concat();
                    next = Next::Ipv6Frag.0;
                }
                if self.options {
                    rest = [&[next, 1, 1, 12][..], &[0; 12], &rest].concat();
                    next = Next::Ipv6Opts.0;
                }
                let mut bytes = [&[0; 40][..], &rest].concat();
                let mut header = ipv6::MutableIpv6Packet::new(&mut bytes).expect("it fits");
                header.set_version(6);
                header.set_traffic_class(self.class);
                header.set_flow_label(self.label);
                header.set_payload_length(rest.len() as u16);
                header.set_next_header(IpNextHeaderProtocol(next));
                header.set_hop_limit(64);
                header.set_source(from);
                header.set_destination(to);
                bytes
            }
            _ => panic!("both ends are of one family"),
        }
    }

    /// The packet in an Ethernet frame, with a tag unless `vlan` is 0.
    pub fn frame(&self, to: [u8; 6], from: [u8; 6], vlan: u16) -> Vec<u8> {
        let tag = if vlan == 0 { vec![] } else { [[0x81, 0], vlan.to_be_bytes()].concat() };
        let kind = if self.from.is_ipv4() { [0x08, 0] } else { [0x86, 0xdd] };
        [&to[..], &from, &tag, &kind, &self.bytes()].concat()
    }

    /// Reads a frame with no tag, options or extensions.
    pub fn read(frame: &[u8]) -> Self {
        if let Some(ip) = ipv4::Ipv4Packet::new(&frame[14..]).filter(|ip| ip.get_version() == 4) {
            let (from, to) = (ip.get_source().into(), ip.get_destination().into());
            let plain = Self::new(from, to, ip.get_next_level_protocol().0, frame[34..].into());
            return Self { label: ip.get_identification().into(), ..plain };
        }
        let ip = ipv6::Ipv6Packet::new(&frame[14..]).expect("an IP packet");
        let (from, to) = (ip.get_source().into(), ip.get_destination().into());
        Self {
            label: ip.get_flow_label(),
            ..Self::new(from, to, ip.get_next_header().0, frame[54..].into())
        }
    }

    /// The sender's address and port.
    pub fn source(&self) -> SocketAddr {
        (self.from, u16::from_be_bytes([self.payload[0], self.payload[1]])).into()
    }
}

/// The `kinds` of ICMP that the packet path makes or steers.
pub const TOO_BIG: [[u8; 2]; 2] = [[3, 4], [2, 0]];
pub const PORT_UNREACHABLE: [[u8; 2]; 2] = [[3, 3], [1, 4]];
pub const ECHO: [[u8; 2]; 2] = [[8, 0], [128, 0]];
pub const ECHO_REPLY: [[u8; 2]; 2] = [[0, 0], [129, 0]];
