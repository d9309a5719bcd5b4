//! What the forwarding logic needs from a frame, and what it can decide about one.

use crate::Family;
use crate::tunnel::Mode;
use crate::wire::{Field, Header, Sum};

/// What to do with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Give it to this host. From XDP, that gives it to the program at TC first.
    Pass,
    /// Send it by the interface given to [`Frame::leave_by`].
    Forward,
    /// Send it back the way it came: it is now an answer.
    Reply,
    Drop(Reason),
}

impl Verdict {
    pub(crate) const FAILED: Self = Self::Drop(Reason::RewriteFailed);
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a packet did not reach a backend.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in status and metrics.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reasons! {
    /// No backend takes new flows. The client is told so.
    NoBackend = "no_backend",
    /// The host has no route to the backend, or no neighbour entry for the next hop.
    NoNextHop = "no_next_hop",
    /// The packet does not fit the way out. The sender is told so.
    TooBig = "too_big",
    /// The packet does not fit the way out, and its sender expects routers to fragment it.
    CannotFragment = "cannot_fragment",
    /// A fragment came before the first one of its datagram, or long after it.
    FragmentOutOfOrder = "fragment_out_of_order",
    /// The frame was already addressed to the next hop: a switch flooded it.
    Flooded = "flooded",
    /// The kernel would not resize or rewrite the frame.
    RewriteFailed = "rewrite_failed",
    /// NAT has no such flow. The client is told so.
    UnknownFlow = "unknown_flow",
    /// Live NAT flows hold every source port for the backend, or the whole table.
    NoSourcePort = "no_source_port",
    /// The client is outside the service's `allow`.
    NotAllowed = "not_allowed",
    /// The packet is for an announced address, and for no service there. The sender is told so.
    NoService = "no_service",
    /// The balancer was stopped, and the time for its flows to finish was over.
    Stopped = "stopped",
}

/// What new room in a frame is for. Offloads need to know.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    Plain,
    Tunnel(Mode, Family),
}

/// A change to what a transport checksum covers, as two one's complement differences.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub pseudo_header: u16,
    pub body: u16,
    pub family: Family,
    /// A checksum of 0 means "none", as in UDP.
    pub optional: bool,
}

impl Change {
    #[inline(always)]
    pub(crate) fn applied_to(&self, checksum: u16) -> u16 {
        match Sum::default().add(self.pseudo_header).add(self.body).applied_to(checksum) {
            _ if self.optional && checksum == 0 => 0,
            0 if self.optional => 0xffff,
            new => new,
        }
    }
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
    fn patch_checksum(&mut self, at: usize, change: &Change) -> Option<()> {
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
