//! TCP's timestamps option (RFC 7323 3.2).

use super::checksum::{ChecksumChange, Sum};
use super::frame::Frame;
use super::header::{Field, Header, tcp};
use super::parse::Packet;
use crate::access::{opaque, steps};

const NO_OPERATION: u8 = 1;
const PADDING: u64 = u64::from_be_bytes([NO_OPERATION; 8]);
const TIMESTAMPS: u8 = 8;
const TIMESTAMPS_LEN: usize = 10;
/// The most options, padding included, that are looked through.
const MAX_OPTIONS: usize = 10;

/// The offset of the timestamps option, or 0.
#[inline(never)]
fn find(frame: &mut impl Frame, packet: &Packet) -> usize {
    let (mut at, end) = (packet.transport as usize + tcp::LEN, packet.payload as usize);
    frame.pull(end);
    for _ in steps(MAX_OPTIONS) {
        match frame.bytes::<2>(at).map(|option| *option) {
            _ if at + TIMESTAMPS_LEN > end => break,
            Some([TIMESTAMPS, _]) => return at,
            Some([NO_OPERATION, _]) => at += 1,
            Some([1..=u8::MAX, len]) => at += usize::from(len),
            _ => break,
        }
    }
    0
}

/// The sender's clock.
#[inline(always)]
pub fn read(frame: &mut impl Frame, packet: &Packet) -> Option<u32> {
    let at = find(frame, packet);
    let option = frame.bytes::<TIMESTAMPS_LEN>(at);
    let value = opaque(option.map_or(0, |option| option.get(Field::<u32, 2>::AT)) as usize);
    (at != 0).then_some(value as u32)
}

/// Turns a SYN's timestamps option into padding, so that the connection goes without.
#[inline(never)]
pub fn hide(frame: &mut impl Frame, packet: &Packet) -> Option<()> {
    let at = Some(find(frame, packet)).filter(|&at| at != 0)?;
    let option = frame.bytes::<TIMESTAMPS_LEN>(at)?;
    let sum = Sum::default()
        .replace(option.get(Field::<u16, 0>::AT), PADDING as u16)
        .replace(option.get(Field::<u32, 2>::AT), PADDING as u32)
        .replace(option.get(Field::<u32, 6>::AT), PADDING as u32);
    option.set(Field::<u16, 0>::AT, PADDING as u16);
    option.set(Field::<u64, 2>::AT, PADDING);
    let body = if at % 2 == 0 { sum.fold() } else { sum.fold().swap_bytes() };
    let change = ChecksumChange { pseudo_header: 0, body, family: packet.family, optional: false };
    frame.patch_checksum(packet.transport as usize + tcp::CHECKSUM.offset(), &change)
}
