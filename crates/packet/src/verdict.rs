//! What can become of a frame.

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
    /// NAT's flows were being moved to a table of another size, so no new one could open.
    Resizing = "resizing",
}
