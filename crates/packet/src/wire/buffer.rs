//! A frame in ordinary memory, for running the forwarding logic natively.

use core::ops::Range;

use super::address::Family;
use super::frame::{Frame, Room};
use super::header::ethernet;

/// A frame that lies in `memory`, with headroom before it.
#[derive(Debug)]
pub struct Buffer<'a> {
    memory: &'a mut [u8],
    frame: Range<usize>,
    /// The interface that the frame came by and, after a verdict to forward, the one it leaves by.
    pub interface: u32,
    /// The MTU of the interface that the frame came by.
    pub mtu: u16,
    /// Its VLAN tag, or 0. As at TC, the tag is not among the bytes.
    pub tag: u16,
}

impl<'a> Buffer<'a> {
    /// The frame is all of `memory` after the first `headroom` bytes.
    pub fn new(memory: &'a mut [u8], headroom: usize) -> Self {
        Self { frame: headroom..memory.len(), memory, interface: 1, mtu: 1500, tag: 0 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.memory[self.frame.clone()]
    }
}

impl Frame for Buffer<'_> {
    fn bytes<const N: usize>(&mut self, at: usize) -> Option<&mut [u8; N]> {
        self.memory.get_mut(self.frame.start + at..self.frame.end)?.first_chunk_mut()
    }

    fn holds(&self, len: usize) -> bool {
        len <= self.frame.len()
    }

    fn grow(&mut self, by: usize, _: Room) -> Option<()> {
        self.frame.start = self.frame.start.checked_sub(by)?;
        Some(())
    }

    fn shrink(&mut self, by: usize, _: Option<Family>) -> Option<()> {
        self.holds(ethernet::LEN + by).then(|| self.frame.start += by)
    }

    fn truncate(&mut self, len: usize) -> Option<()> {
        self.holds(len).then(|| self.frame.end = self.frame.start + len)
    }

    fn interface(&self) -> u32 {
        self.interface
    }

    fn mtu(&self) -> u16 {
        self.mtu
    }

    fn leave_by(&mut self, interface: u32) {
        self.interface = interface;
    }

    fn tag(&self) -> u16 {
        self.tag
    }

    fn set_tag(&mut self, tag: u16) -> Option<()> {
        self.tag = tag;
        Some(())
    }
}
