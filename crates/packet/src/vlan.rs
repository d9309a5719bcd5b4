//! 802.1Q tags that stand in a frame's bytes. The tag comes off first and goes on last, so
//! everything else finds the IP header at a fixed offset.

use core::hint::cold_path;

use crate::backend::Macs;
use crate::wire::{Field, Header, ethernet};
use crate::{Frame, Room};

const TAGGED: u16 = 0x8100;
const TAG_LEN: usize = 4;
const TAG: Field<u16, 14> = Field::AT;

#[inline(always)]
pub fn take(frame: &mut impl Frame) -> Option<u16> {
    let header = frame.bytes::<{ ethernet::LEN + TAG_LEN }>(0)?;
    if header.get(ethernet::TYPE) != TAGGED || header.get(TAG) == 0 {
        return None;
    }
    cold_path();
    let (macs, tag) = (Macs::of(header), header.get(TAG));
    frame.shrink(TAG_LEN, None)?;
    macs.write(frame.bytes::<{ ethernet::LEN }>(0)?);
    Some(tag)
}

#[inline(always)]
pub fn insert(frame: &mut impl Frame, tag: u16) -> Option<()> {
    cold_path();
    let macs = Macs::of(frame.bytes::<{ ethernet::LEN }>(0)?);
    frame.grow(TAG_LEN, Room::Plain)?;
    let header = frame.bytes::<{ ethernet::LEN + TAG_LEN }>(0)?;
    macs.write(header);
    header.set(ethernet::TYPE, TAGGED);
    header.set(TAG, tag);
    Some(())
}
