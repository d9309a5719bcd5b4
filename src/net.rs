//! Socket helpers that probes, the proxy and the commands share.

use crate::{config::Protocol, host::netlink::Netlink};
use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage},
};
use socket2::{Domain, Socket, Type};
use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
};

/// A non-blocking socket of `address`'s family, neither bound nor connected.
pub fn socket(address: SocketAddr, protocol: Protocol) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
    Socket::new(Domain::for_address(address), kind.nonblocking(), None)
}

/// The source address that this host would use to send to `peer`. Nothing is sent.
pub fn source_towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::from(socket(peer, Protocol::Udp)?);
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// The addresses that this host has, sorted.
pub fn own_addresses() -> io::Result<Vec<IpNet>> {
    const LOOPBACK: u32 = 1;
    let read = |message| {
        let Message::NewAddress(AddressMessage { header, attributes, .. }) = message else {
            return None;
        };
        // On a point-to-point link, `Address` is the peer's, and `Local` comes after it.
        let ip = attributes.iter().rev().find_map(|attribute| match attribute {
            AddressAttribute::Local(ip) | AddressAttribute::Address(ip) => Some(*ip),
            _ => None,
        })?;
        // If an IPv4 network is on the loopback interface, all of its addresses are the host's.
        let is_whole = header.index == LOOPBACK && ip.is_ipv4();
        if is_whole { IpNet::new(ip, header.prefix_len).ok() } else { Some(ip.into()) }
    };
    let messages = Netlink::open()?.dump(Message::GetAddress(AddressMessage::default()))?;
    let mut addresses: Vec<_> = messages.into_iter().filter_map(read).collect();
    addresses.sort_unstable();
    Ok(addresses)
}

/// A resource that this host has run out of. That is never a backend's fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Descriptors,
    Ports,
    Memory,
}

impl Shortage {
    /// The shortage that `error` reports, if any.
    pub fn of(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::EMFILE | libc::ENFILE => Some(Self::Descriptors),
            // When ports run out, `connect` gives EADDRNOTAVAIL for TCP and EAGAIN for UDP.
            libc::EADDRNOTAVAIL | libc::EADDRINUSE | libc::EAGAIN => Some(Self::Ports),
            libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC => Some(Self::Memory),
            _ => None,
        }
    }
}
