//! Ethernet addresses, and the way out of this host.

use super::address::Family;
use super::frame::Frame;
use super::header::{Header, ethernet};
use crate::verdict::Verdict;

/// The two addresses of an Ethernet header, each as a 48-bit number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Macs {
    pub destination: u64,
    pub source: u64,
}

impl Macs {
    pub fn new(destination: [u8; 6], source: [u8; 6]) -> Self {
        let number = |[a, b, c, d, e, f]: [u8; 6]| u64::from_be_bytes([0, 0, a, b, c, d, e, f]);
        Self { destination: number(destination), source: number(source) }
    }

    #[inline(always)]
    pub(crate) fn of(header: &impl Header) -> Self {
        let join = |high: u32, low: u16| u64::from(high) << 16 | u64::from(low);
        let destination =
            join(header.get(ethernet::DESTINATION_HIGH), header.get(ethernet::DESTINATION_LOW));
        let source = join(header.get(ethernet::SOURCE_HIGH), header.get(ethernet::SOURCE_LOW));
        Self { destination, source }
    }

    #[inline(always)]
    pub(crate) fn read(frame: &mut impl Frame) -> Option<Self> {
        Some(Self::of(frame.bytes::<{ ethernet::LEN }>(0)?))
    }

    #[inline(always)]
    pub(crate) fn write(self, header: &mut impl Header) {
        header.set(ethernet::DESTINATION_HIGH, (self.destination >> 16) as u32);
        header.set(ethernet::DESTINATION_LOW, self.destination as u16);
        header.set(ethernet::SOURCE_HIGH, (self.source >> 16) as u32);
        header.set(ethernet::SOURCE_LOW, self.source as u16);
    }

    /// Writes the whole Ethernet header of a packet of `family`.
    #[inline(always)]
    pub(crate) fn address(self, frame: &mut impl Frame, family: Family) -> Option<()> {
        let header = frame.bytes::<{ ethernet::LEN }>(0)?;
        self.write(header);
        header.set(ethernet::TYPE, family.ether_type());
        Some(())
    }

    #[inline(always)]
    pub(crate) fn swapped(self) -> Self {
        Self { destination: self.source, source: self.destination }
    }
}

/// The way out of this host towards somewhere. Interface 0 means that none is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    pub macs: Macs,
    pub interface: u32,
    pub mtu: u16,
    pub vlan: u16,
}

impl Hop {
    /// Whether a frame of type `F` can go this way. XDP can only send it back out, untagged.
    #[inline(always)]
    pub(crate) fn suits<F: Frame>(&self, frame: &F) -> bool {
        !F::IS_XDP || self.interface == frame.interface() && self.vlan == 0
    }

    /// Sends a packet of `family` this way.
    #[inline(always)]
    pub(crate) fn send(&self, frame: &mut impl Frame, family: Family) -> Option<Verdict> {
        self.macs.address(frame, family)?;
        frame.set_tag(self.vlan)?;
        frame.leave_by(self.interface);
        Some(Verdict::Forward)
    }
}
