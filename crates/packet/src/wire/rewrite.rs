//! Writes IP headers, and changes addresses and ports with their checksums.

use super::address::{Address, Family, Tuple};
use super::checksum::{ChecksumChange, Sum};
use super::frame::Frame;
use super::header::{Field, Header, ethernet, icmp, ipv4, ipv6, tcp, udp};
use super::parse::{Packet, PacketKind};

pub(crate) const TTL: u8 = 64;

/// A new IP header.
pub(crate) struct IpHeader {
    pub source: Address,
    pub destination: Address,
    pub protocol: u8,
    /// Of the whole packet.
    pub length: u16,
    pub class: u8,
    /// IPv6 only.
    pub label: u32,
    /// IPv4 only: an id if routers may fragment the packet.
    pub id: Option<u16>,
}

impl IpHeader {
    /// Writes every byte of the header, after the Ethernet header.
    #[inline(always)]
    pub fn write(&self, frame: &mut impl Frame, family: Family) -> Option<()> {
        if family == Family::V6 {
            let header = frame.bytes::<{ ipv6::LEN }>(ethernet::LEN)?;
            header.set(ipv6::START, 6 << 28 | u32::from(self.class) << 20 | self.label & 0xf_ffff);
            header.set(ipv6::PAYLOAD_LENGTH, self.length - ipv6::LEN as u16);
            header.set(ipv6::NEXT_HEADER, self.protocol);
            header.set(ipv6::HOP_LIMIT, TTL);
            header.set(ipv6::SOURCE, self.source);
            header.set(ipv6::DESTINATION, self.destination);
            return Some(());
        }
        let start = u16::from_be_bytes([0x45, self.class]);
        let (id, fragment) = self.id.map_or((0, ipv4::DONT_FRAGMENT), |id| (id, 0));
        let ttl_and_protocol = u16::from_be_bytes([TTL, self.protocol]);
        let (source, destination) = (self.source.low as u32, self.destination.low as u32);
        let sum = Sum::default().add(start).add(self.length).add(id).add(fragment);
        let sum = sum.add(ttl_and_protocol).add(source).add(destination);
        let header = frame.bytes::<{ ipv4::LEN }>(ethernet::LEN)?;
        header.set(ipv4::START, start);
        header.set(ipv4::LENGTH, self.length);
        header.set(ipv4::ID, id);
        header.set(ipv4::FRAGMENT, fragment);
        header.set(ipv4::TTL_AND_PROTOCOL, ttl_and_protocol);
        header.set(ipv4::CHECKSUM, !sum.fold());
        header.set(ipv4::SOURCE, source);
        header.set(ipv4::DESTINATION, destination);
        Some(())
    }
}

/// Changes one 16-bit field of an IPv4 header, and the header's checksum with it.
#[inline(always)]
pub(crate) fn set_ipv4<const AT: usize>(header: &mut [u8; ipv4::LEN], _: Field<u16, AT>, new: u16) {
    let difference = Sum::default().replace(header.get(Field::<u16, AT>::AT), new);
    header.set(Field::<u16, AT>::AT, new);
    header.set(ipv4::CHECKSUM, difference.applied_to(header.get(ipv4::CHECKSUM)));
}

#[inline(always)]
pub(crate) fn put_address(
    frame: &mut impl Frame,
    at: usize,
    family: Family,
    address: Address,
) -> Option<()> {
    match family {
        Family::V4 => frame.bytes::<4>(at)?.set(Field::<_, 0>::AT, address.low as u32),
        Family::V6 => frame.bytes::<16>(at)?.set(Field::<_, 0>::AT, address),
    }
    Some(())
}

#[inline(always)]
pub(crate) fn get_address(frame: &mut impl Frame, at: usize, family: Family) -> Option<Address> {
    Some(match family {
        Family::V4 => Address::v4(frame.bytes::<4>(at)?.get(Field::<_, 0>::AT)),
        Family::V6 => frame.bytes::<16>(at)?.get(Field::<_, 0>::AT),
    })
}

/// Puts two addresses in the IP header at `at`, and returns the difference to a pseudo-header.
#[inline(always)]
pub(crate) fn addresses(
    frame: &mut impl Frame,
    at: usize,
    family: Family,
    source: Address,
    destination: Address,
) -> Option<u16> {
    if family == Family::V6 {
        let header = frame.bytes::<{ ipv6::LEN }>(at)?;
        let sum = Sum::default().replace_address(header.get(ipv6::SOURCE), source);
        let sum = sum.replace_address(header.get(ipv6::DESTINATION), destination);
        header.set(ipv6::SOURCE, source);
        header.set(ipv6::DESTINATION, destination);
        return Some(sum.fold());
    }
    let header = frame.bytes::<{ ipv4::LEN }>(at)?;
    let (source, destination) = (source.low as u32, destination.low as u32);
    let sum = Sum::default().replace(header.get(ipv4::SOURCE), source);
    let sum = sum.replace(header.get(ipv4::DESTINATION), destination);
    header.set(ipv4::SOURCE, source);
    header.set(ipv4::DESTINATION, destination);
    header.set(ipv4::CHECKSUM, sum.applied_to(header.get(ipv4::CHECKSUM)));
    Some(sum.fold())
}

/// The offset of the checksum within the transport header of `tuple`.
#[inline(always)]
pub(crate) fn checksum_offset(tuple: &Tuple) -> usize {
    if tuple.is_tcp() { tcp::CHECKSUM.offset() } else { udp::CHECKSUM.offset() }
}

/// Puts the ports of `new` in the transport header at `at`. The result covers them and
/// `pseudo_header`.
#[inline(always)]
fn ports(
    frame: &mut impl Frame,
    at: usize,
    new: &Tuple,
    pseudo_header: u16,
) -> Option<ChecksumChange> {
    let header = frame.bytes::<4>(at)?;
    let body = Sum::default().replace(header.get(udp::PORTS), new.ports()).fold();
    header.set(udp::PORTS, new.ports());
    Some(ChecksumChange {
        pseudo_header,
        body,
        family: new.source.family(),
        optional: !new.is_tcp(),
    })
}

/// Rewrites `packet` so that it parses with the tuple `new`.
#[inline(never)]
pub(crate) fn tuple<F: Frame>(frame: &mut F, packet: &Packet, new: &Tuple) -> Option<()> {
    let mut outer = || addresses(frame, ethernet::LEN, packet.family, new.source, new.destination);
    match packet.kind {
        PacketKind::LaterFragment if !F::IS_XDP => outer().map(drop),
        PacketKind::Error if !F::IS_XDP => {
            let difference = outer()?;
            quotation(frame, packet, &new.reversed(), difference)
        }
        _ => plain_tuple(frame, packet, new),
    }
}

/// As [`tuple`], for a packet that starts with its TCP or UDP header.
#[inline(always)]
pub(crate) fn plain_tuple(frame: &mut impl Frame, packet: &Packet, new: &Tuple) -> Option<()> {
    let at = packet.transport as usize;
    let difference = addresses(frame, ethernet::LEN, packet.family, new.source, new.destination)?;
    let change = ChecksumChange { family: packet.family, ..ports(frame, at, new, difference)? };
    frame.patch_checksum(at + checksum_offset(new), &change)
}

/// Rewrites the packet that an ICMP error quotes (RFC 5508 4.2).
#[inline(always)]
fn quotation(frame: &mut impl Frame, packet: &Packet, new: &Tuple, outer: u16) -> Option<()> {
    let (family, icmp_at, at) = (packet.family, packet.transport as usize, packet.payload as usize);
    let moved = addresses(frame, icmp_at + icmp::LEN, family, new.source, new.destination)?;
    let change = ports(frame, at, new, moved)?;
    // An IPv4 header's own checksum cancels the change to its addresses.
    let mut body = Sum::default().add(change.body).add(family.pick(0, moved));
    let checksum_at = at + checksum_offset(new);
    frame.pull(checksum_at + 2);
    if checksum_at + 2 <= ethernet::LEN + packet.length as usize {
        let field = frame.bytes::<2>(checksum_at)?;
        let old = field.get(Field::<u16, 0>::AT);
        field.set(Field::<u16, 0>::AT, change.applied_to(old));
        body = body.replace(old, change.applied_to(old));
    }
    let change = ChecksumChange {
        pseudo_header: family.pick(0, outer),
        body: body.fold(),
        family,
        optional: false,
    };
    frame.patch_checksum(icmp_at + icmp::CHECKSUM.offset(), &change)
}
