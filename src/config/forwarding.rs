//! How a service's traffic gets to its backends. Each mode holds only the options that it supports.

use super::{Keyword, ProxyOptions};
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq)]
pub enum Forwarding {
    /// This process accepts each flow, and opens another to the backend.
    Proxy(ProxyOptions),
    /// The packet path rewrites addresses in both directions.
    Nat(NatOptions),
    /// Direct return: the packet path sends on the client's packets unchanged. The backends hold
    /// the service's address, and their replies do not pass the balancer.
    Direct(DirectOptions),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NatOptions {
    pub source: NatSource,
    /// A UDP flow ends after this many replies to each request.
    pub replies: Option<u32>,
    /// Answer ARP and neighbour discovery for the service's address.
    pub announce_address: bool,
}

/// The source address of the packets that NAT sends to backends.
#[derive(Clone, Debug, PartialEq)]
pub enum NatSource {
    /// The client's own address: `preserve_client`.
    Client,
    /// One of these addresses. If the list is empty, the host's routes decide.
    Balancer(Vec<IpAddr>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DirectOptions {
    pub encapsulation: Encapsulation,
    /// Record each flow's backend in the flow table.
    pub tracking: bool,
    /// Answer ARP and neighbour discovery for the service's address.
    pub announce_address: bool,
}

/// How direct return delivers a packet. A tunnel's outer packet comes from one of `sources`. If
/// that list is empty, the host's routes decide.
#[derive(Clone, Debug, PartialEq)]
pub enum Encapsulation {
    /// No tunnel: only the Ethernet addresses change.
    L2,
    Ipip {
        sources: Vec<IpAddr>,
    },
    Gre {
        sources: Vec<IpAddr>,
    },
    Gue {
        sources: Vec<IpAddr>,
        second_chance: bool,
    },
}

impl Forwarding {
    pub fn mode(&self) -> ForwardMode {
        match self {
            Self::Proxy(_) => ForwardMode::Proxy,
            Self::Nat(_) => ForwardMode::Nat,
            Self::Direct(direct) => match direct.encapsulation {
                Encapsulation::L2 => ForwardMode::L2,
                Encapsulation::Ipip { .. } => ForwardMode::Ipip,
                Encapsulation::Gre { .. } => ForwardMode::Gre,
                Encapsulation::Gue { .. } => ForwardMode::Gue,
            },
        }
    }

    /// The configured source addresses for packets to backends.
    pub fn source_addresses(&self) -> &[IpAddr] {
        use Encapsulation::{Gre, Gue, Ipip, L2};
        match self {
            Self::Proxy(_) => &[],
            Self::Nat(nat) => match &nat.source {
                NatSource::Client => &[],
                NatSource::Balancer(sources) => sources,
            },
            Self::Direct(direct) => match &direct.encapsulation {
                L2 => &[],
                Ipip { sources } | Gre { sources } | Gue { sources, .. } => sources,
            },
        }
    }

    /// The `replies` option, in the modes that see replies.
    pub fn replies(&self) -> Option<u32> {
        match self {
            Self::Proxy(ProxyOptions { replies, .. }) | Self::Nat(NatOptions { replies, .. }) => {
                *replies
            }
            Self::Direct(_) => None,
        }
    }

    pub fn preserves_client(&self) -> bool {
        matches!(self, Self::Nat(NatOptions { source: NatSource::Client, .. }))
    }

    pub fn announces_address(&self) -> bool {
        match self {
            Self::Proxy(_) => false,
            Self::Nat(nat) => nat.announce_address,
            Self::Direct(direct) => direct.announce_address,
        }
    }

    pub fn proxy_options(&self) -> Option<&ProxyOptions> {
        if let Self::Proxy(options) = self { Some(options) } else { None }
    }
}

/// The value of the `forward` key: a mode's name, without its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ForwardMode {
    Proxy,
    Nat,
    L2,
    Ipip,
    Gre,
    Gue,
}

impl ForwardMode {
    /// Whether the packet path carries the service.
    pub fn is_packet(self) -> bool {
        self != Self::Proxy
    }

    /// Whether backends hold the service's address and answer clients directly.
    pub fn is_direct_return(self) -> bool {
        !matches!(self, Self::Proxy | Self::Nat)
    }

    /// Whether a client of one IP family can be sent to a backend of the other.
    pub fn can_change_family(self) -> bool {
        !matches!(self, Self::L2 | Self::Nat)
    }
}

impl Keyword for ForwardMode {
    const WORDS: &[(&str, Self)] = &[
        ("proxy", Self::Proxy),
        ("nat", Self::Nat),
        ("l2", Self::L2),
        ("ipip", Self::Ipip),
        ("gre", Self::Gre),
        ("gue", Self::Gue),
    ];
}
