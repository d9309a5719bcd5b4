//! What the forwarding logic needs from a frame, wherever that frame lies.

use super::address::Family;
use super::checksum::ChecksumChange;
use super::header::{Field, Header};
use super::mode::BackendMode;

/// What new room in a frame is for. Offloads need to know.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    Plain,
    Tunnel(BackendMode, Family),
}

/// An Ethernet frame. The provided methods suit XDP, which has the frame's bytes and little else.
pub trait Frame: Sized {
    /// XDP has the TC program behind it. It handles only what it is sure of, and passes on the
    /// rest unchanged: cards strip VLAN tags before XDP sees them, some leave it no room for
    /// headers, and the kernel may refuse its redirects without saying so.
    const IS_XDP: bool = false;

    /// The `N` bytes from offset `at`, if they can be reached.
    fn bytes<const N: usize>(&mut self, at: usize) -> Option<&mut [u8; N]>;

    /// Whether the frame has `len` bytes, reachable or not.
    fn holds(&self, len: usize) -> bool;

    /// Makes room after the Ethernet header, which the caller must then write again.
    fn grow(&mut self, by: usize, room: Room) -> Option<()>;

    /// Takes bytes out after the Ethernet header, which the caller must then write again.
    /// `change` gives the new IP family, if it differs.
    #[inline(always)]
    fn shrink(&mut self, _by: usize, _change: Option<Family>) -> Option<()> {
        None
    }

    #[inline(always)]
    fn truncate(&mut self, _len: usize) -> Option<()> {
        None
    }

    /// The index of the interface that the frame came by.
    fn interface(&self) -> u32;

    /// The MTU of the interface that the frame came by.
    #[inline(always)]
    fn mtu(&self) -> u16 {
        0
    }

    /// Chooses the interface for [`Verdict::Forward`].
    #[inline(always)]
    fn leave_by(&mut self, _interface: u32) {}

    /// Makes the first `len` bytes reachable, if there are so many.
    #[inline(always)]
    fn pull(&mut self, _len: usize) {}

    /// If the frame stands for a batch of segments (GRO or GSO), the payload size of each.
    #[inline(always)]
    fn segment_size(&self) -> Option<u16> {
        None
    }

    /// Corrects the transport checksum at offset `at`.
    #[inline(always)]
    fn patch_checksum(&mut self, at: usize, change: &ChecksumChange) -> Option<()> {
        let field = self.bytes::<2>(at)?;
        field.set(Field::<_, 0>::AT, change.applied_to(field.get(Field::<_, 0>::AT)));
        Some(())
    }

    /// The 802.1Q tag that lies beside the frame's bytes, or 0.
    #[inline(always)]
    fn tag(&self) -> u16 {
        0
    }

    /// Gives the frame the tag that it leaves with, or none for 0.
    #[inline(always)]
    fn set_tag(&mut self, _tag: u16) -> Option<()> {
        Some(())
    }
}
