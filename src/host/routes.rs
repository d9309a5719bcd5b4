//! The host's routes and neighbours.

use super::{Interfaces, family, find, netlink::Netlink};
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
    },
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia},
};
use std::{collections::HashMap, fmt, io, net::IpAddr};

/// An address on one of the host's links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Neighbour {
    pub interface: u32,
    pub address: IpAddr,
}

/// What a route is looked up by. The source matters to rules such as `ip rule add from ADDRESS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    pub to: IpAddr,
    pub from: Option<IpAddr>,
}

impl RouteQuery {
    /// One way for each of `sources` that the host could send from to `to`, or else one with no
    /// source. The kernel cannot look up a route from an address that the host does not hold.
    pub fn all(interfaces: &Interfaces, sources: &[IpAddr], to: IpAddr) -> Vec<Self> {
        let held = sources.iter().filter(|from| interfaces.local_addresses().contains(from));
        let ways = held.filter(|from| from.is_ipv4() == to.is_ipv4());
        let ways: Vec<_> = ways.map(|&from| Self { to, from: Some(from) }).collect();
        if ways.is_empty() { vec![Self { to, from: None }] } else { ways }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The destination itself, or a gateway.
    pub via: Neighbour,
    /// The host's address on the way.
    pub source: IpAddr,
    pub mtu: u32,
}

/// Why the packet path cannot send to an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NoRoute {
    Unreachable,
    Local,
    NotEthernet(String),
}

impl fmt::Display for NoRoute {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const PROXY: &str = "use forward = \"proxy\"";
        match self {
            Self::Unreachable => write!(f, "this host has no route to it: add one"),
            Self::Local => {
                write!(f, "it is on this host, where the packet path cannot send: {PROXY}")
            }
            Self::NotEthernet(name) => {
                write!(f, "its route is by {name}, which is not Ethernet: {PROXY}")
            }
        }
    }
}

impl Route {
    /// Asks the kernel how it would send that way. Nothing is sent.
    pub fn of(
        netlink: &Netlink,
        interfaces: &Interfaces,
        way: RouteQuery,
    ) -> Result<Self, NoRoute> {
        let RouteQuery { to: destination, from } = way;
        let mut question = RouteMessage::default();
        question.header.address_family = family(destination);
        question.header.destination_prefix_length = if destination.is_ipv4() { 32 } else { 128 };
        question.attributes.push(RouteAttribute::Destination(destination.into()));
        if let Some(from) = from {
            question.header.source_prefix_length = question.header.destination_prefix_length;
            question.attributes.push(RouteAttribute::Source(from.into()));
        }
        let answers = netlink.request(Message::GetRoute(question), 0).unwrap_or_default();
        let route =
            find!(answers, Message::NewRoute(route) => route).ok_or(NoRoute::Unreachable)?;
        if route.header.kind == RouteType::Local {
            return Err(NoRoute::Local);
        }
        let attributes = &route.attributes;
        let interface =
            find!(attributes, RouteAttribute::Oif(index) => *index).and_then(|i| interfaces.get(i));
        let source = find!(attributes, RouteAttribute::PrefSource(source) => source).and_then(ip);
        let (Some(interface), Some(source)) = (interface, from.or(source)) else {
            return Err(NoRoute::Unreachable);
        };
        if interface.mac.is_none() {
            return Err(NoRoute::NotEthernet(interface.name.clone()));
        }
        let gateway = find!(attributes, RouteAttribute::Gateway(gateway) => gateway).and_then(ip);
        let gateway =
            gateway.or(find!(attributes, RouteAttribute::Via(RouteVia::Inet6(ip)) => (*ip).into()));
        let metrics = find!(attributes, RouteAttribute::Metrics(metrics) => metrics);
        let mtu = metrics.and_then(|metrics| find!(metrics, RouteMetric::Mtu(mtu) => *mtu));
        Ok(Self {
            via: Neighbour { interface: interface.index, address: gateway.unwrap_or(destination) },
            source,
            mtu: mtu.map_or(interface.mtu, |mtu| mtu.min(interface.mtu)),
        })
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

/// What the host knows of a neighbour.
#[derive(Clone, Copy, Debug)]
pub struct Known {
    pub mac: [u8; 6],
    /// The kernel has confirmed it lately, or it is permanent.
    pub is_fresh: bool,
}

/// The neighbours whose Ethernet address the host has.
pub fn neighbours(netlink: &Netlink) -> io::Result<HashMap<Neighbour, Known>> {
    let read = |message| {
        let Message::NewNeighbour(NeighbourMessage { header, attributes, .. }) = message else {
            return None;
        };
        let address = match find!(&attributes, NeighbourAttribute::Destination(address) => address)?
        {
            NeighbourAddress::Inet(ip) => (*ip).into(),
            NeighbourAddress::Inet6(ip) => (*ip).into(),
            _ => return None,
        };
        let mac =
            find!(attributes, NeighbourAttribute::LinkLayerAddress(mac) => mac)?.try_into().ok()?;
        let known = Known { mac, is_fresh: header.state != NeighbourState::Stale };
        Some((Neighbour { interface: header.ifindex, address }, known))
    };
    Ok(netlink
        .dump(Message::GetNeighbour(NeighbourMessage::default()))?
        .into_iter()
        .filter_map(read)
        .collect())
}

impl Neighbour {
    /// Has the kernel resolve or confirm this neighbour, as if it had a packet to send there.
    /// Packets of the packet path do not cause that.
    pub fn solicit(&self, netlink: &Netlink) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = family(self.address);
        message.header.ifindex = self.interface;
        message.header.flags = NeighbourFlags::Use;
        message.attributes.push(NeighbourAttribute::Destination(self.address.into()));
        netlink.request(Message::NewNeighbour(message), NLM_F_CREATE).map(drop)
    }
}
