//! What probes, the proxy and the commands all need of the host's sockets.

use crate::config::Protocol;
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

/// The address that this host's routes give its packets to `peer`. Nothing is sent.
pub fn source_towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::from(socket(peer, Protocol::Udp)?);
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// Something that this host has run out of. No backend is to blame for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Descriptors,
    Ports,
    Memory,
}

impl Shortage {
    /// The one that `error` tells of, if any.
    pub fn of(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::EMFILE | libc::ENFILE => Some(Self::Descriptors),
            // From `connect`, TCP says the first and UDP the last.
            libc::EADDRNOTAVAIL | libc::EADDRINUSE | libc::EAGAIN => Some(Self::Ports),
            libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC => Some(Self::Memory),
            _ => None,
        }
    }
}
