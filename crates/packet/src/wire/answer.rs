//! Turns a packet into the answer to it: a reset, an ICMP error or an echo reply.

use super::address::Family;
use super::checksum::{ChecksumChange, Sum};
use super::frame::{Frame, Room};
use super::header::{Field, Header, ethernet, icmp, ipv4, ipv6, tcp, udp};
use super::link::Macs;
use super::parse::{Packet, PacketKind};
use super::rewrite;
use super::rewrite::{IpHeader, TTL};
use crate::access::steps;

/// How many bytes of a long packet an ICMP error quotes.
const QUOTED: usize = 128;

/// Whether a reset or an ICMP error may be sent about this packet (RFC 1122 3.2.2, RFC 9293 3.5.2).
#[inline(always)]
pub(crate) fn is_allowed(packet: &Packet) -> bool {
    matches!(packet.kind, PacketKind::Whole | PacketKind::FirstFragment)
        && !packet.has(tcp::RST)
        && packet.tuple.source.is_unicast()
}

#[inline(always)]
fn header_back(packet: &Packet, protocol: u8, length: usize) -> IpHeader {
    let (source, destination) = (packet.tuple.destination, packet.tuple.source);
    IpHeader { source, destination, protocol, length: length as u16, class: 0, label: 0, id: None }
}

#[inline(always)]
fn pseudo_header(packet: &Packet, protocol: u8, length: usize) -> Sum {
    let sum = Sum::default().add_address(packet.tuple.source).add_address(packet.tuple.destination);
    sum.add(protocol).add(length as u32)
}

/// A TCP reset (RFC 9293 3.10.7.1).
#[inline(never)]
pub(crate) fn reset(frame: &mut impl Frame, packet: &Packet) -> Option<()> {
    let (family, protocol) = (packet.family, packet.tuple.protocol);
    let at = ethernet::LEN + family.header_len();
    // An offloaded checksum is tied to where the TCP header lies, so that must not move.
    if packet.transport as usize != at {
        return None;
    }
    let (sequence, acknowledged, flags) = match packet.has(tcp::ACK) {
        true => (packet.acknowledged, 0, tcp::RST),
        false => (0, packet.sequence_end(), tcp::RST | tcp::ACK),
    };
    let (ports, flags) = (packet.tuple.reversed().ports(), u16::from_be_bytes([5 << 4, flags]));
    frame.truncate(at + tcp::LEN)?;
    Macs::read(frame)?.swapped().address(frame, family)?;
    header_back(packet, protocol, family.header_len() + tcp::LEN).write(frame, family)?;
    let header = frame.bytes::<{ tcp::LEN }>(at)?;
    header.set(tcp::PORTS, ports);
    header.set(tcp::SEQUENCE, sequence);
    header.set(tcp::ACKNOWLEDGED, acknowledged);
    header.set(tcp::OFFSET_AND_FLAGS, flags);
    header.set(tcp::WINDOW, 0);
    header.set(tcp::URGENT, 0);
    // The checksum of nothing. Patching it gives what the frame needs, offloaded or not.
    header.set(tcp::CHECKSUM, 0xffff);
    let change = ChecksumChange {
        pseudo_header: pseudo_header(packet, protocol, tcp::LEN).fold(),
        body: Sum::default().add(ports).add(sequence).add(acknowledged).add(flags).fold(),
        family,
        optional: false,
    };
    frame.patch_checksum(at + tcp::CHECKSUM.offset(), &change)
}

/// An ICMP error that quotes the packet.
#[inline(never)]
pub(crate) fn error(
    frame: &mut impl Frame,
    packet: &Packet,
    type_and_code: u16,
    detail: u32,
) -> Option<()> {
    let family = packet.family;
    let ip_len = packet.transport as usize - ethernet::LEN;
    let quoted = if packet.length as usize > QUOTED { QUOTED } else { ip_len + udp::LEN };
    let checksum_at = ip_len + rewrite::checksum_offset(&packet.tuple);
    if checksum_at >= quoted.min(QUOTED) {
        return None;
    }
    let macs = Macs::read(frame)?;
    frame.truncate(ethernet::LEN + quoted)?;

    // The network card may still fill in the quoted packet's checksum, which would make the ICMP
    // checksum wrong. That checksum means nothing once the packet is cut short, so set it to the
    // one value that the card would write again.
    frame.bytes::<2>(ethernet::LEN + checksum_at)?.fill(0);
    let steady = (!sum(frame, ethernet::LEN + ip_len)).rotate_right(1);
    frame.bytes::<2>(ethernet::LEN + checksum_at)?.set(Field::<_, 0>::AT, steady);

    let length = icmp::LEN + quoted;
    let start = family.pick(Sum::default(), pseudo_header(packet, family.icmp(), length));
    let checksum = !start.add(sum(frame, ethernet::LEN)).add(type_and_code).add(detail).fold();
    frame.grow(family.header_len() + icmp::LEN, Room::Plain)?;
    macs.swapped().address(frame, family)?;
    header_back(packet, family.icmp(), family.header_len() + length).write(frame, family)?;
    let header = frame.bytes::<{ icmp::LEN }>(ethernet::LEN + family.header_len())?;
    header.set(icmp::TYPE_AND_CODE, type_and_code);
    header.set(icmp::CHECKSUM, checksum);
    header.set(icmp::DETAIL, detail);
    Some(())
}

/// The sum from `at` to the end of a frame that was cut to whole words, [`QUOTED`] bytes at most.
#[inline(never)]
fn sum(frame: &mut impl Frame, at: usize) -> u16 {
    let words = steps(QUOTED / 4)
        .map_while(|n| Some(frame.bytes::<4>(at + n * 4)?.get(Field::<u32, 0>::AT)));
    words.fold(Sum::default(), Sum::add).fold()
}

/// The reply to a ping.
#[inline(always)]
pub(crate) fn echo(frame: &mut impl Frame, packet: &Packet) -> Option<()> {
    let (family, at) = (packet.family, packet.transport as usize);
    Macs::read(frame)?.swapped().address(frame, family)?;
    rewrite::addresses(
        frame,
        ethernet::LEN,
        family,
        packet.tuple.destination,
        packet.tuple.source,
    )?;
    if family == Family::V4 {
        let ttl_and_protocol = u16::from_be_bytes([TTL, family.icmp()]);
        rewrite::set_ipv4(frame.bytes(ethernet::LEN)?, ipv4::TTL_AND_PROTOCOL, ttl_and_protocol);
    } else {
        frame.bytes::<{ ipv6::LEN }>(ethernet::LEN)?.set(ipv6::HOP_LIMIT, TTL);
    }
    let header = frame.bytes::<{ icmp::LEN }>(at)?;
    let reply = family.pick(0, 129 << 8);
    let body = Sum::default().replace(header.get(icmp::TYPE_AND_CODE), reply).fold();
    header.set(icmp::TYPE_AND_CODE, reply);
    let change = ChecksumChange { pseudo_header: 0, body, family, optional: false };
    frame.patch_checksum(at + icmp::CHECKSUM.offset(), &change)?;
    // A message of nothing but zeros needs the other form of a zero checksum.
    let header = frame.bytes::<{ icmp::LEN }>(at)?;
    if header.get(icmp::CHECKSUM) == 0 {
        header.set(icmp::CHECKSUM, 0xffff);
    }
    Some(())
}
