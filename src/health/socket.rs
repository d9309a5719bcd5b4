//! Opens probes' sockets.

use crate::{
    config::{Protocol, ProxyProtocol},
    control::Probe,
    kernel::{Steered, Steering},
    sys::socket::defer_handshake_ack,
};
use socket2::Socket;
use std::{io, net::SocketAddr, time::Duration};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream, UdpSocket},
};

/// Returns a probe's socket, and the address to connect it to. Under direct return it also returns
/// a [`Steered`]. While that lives, the packet path delivers the probe's packets to the service's
/// address on the backend.
pub fn open(
    probe: &Probe,
    steering: &Steering,
    protocol: Protocol,
) -> io::Result<(Socket, SocketAddr, Option<Steered>)> {
    if let Some((forward, service)) = probe.via
        && let Some((socket, to, steered)) =
            steering.open((forward, service.ip()), probe.address, protocol)?
    {
        return Ok((socket, to, Some(steered)));
    }
    let socket = crate::net::socket(probe.address, protocol)?;
    // Bind the first source address that the host has. The packet path chooses its route by the
    // same one.
    probe.sources.iter().any(|&source| socket.bind(&SocketAddr::new(source, 0).into()).is_ok());
    Ok((socket, probe.address, None))
}

/// Waits for the server's SYN-ACK, and answers it with a reset. The server never accepts the
/// connection, so it cannot count it as a client that went away, as MySQL would.
pub async fn half_open(socket: Socket, address: SocketAddr) -> io::Result<()> {
    defer_handshake_ack(&socket)?;
    socket.set_linger(Some(Duration::ZERO))?;
    connect(socket, address).await.map(drop)
}

pub async fn tcp(probe: &Probe, socket: Socket, address: SocketAddr) -> io::Result<TcpStream> {
    let mut stream = connect(socket, address).await?;
    stream.set_nodelay(true)?;
    stream.write_all(probe.send_proxy.map_or(&[], own_connection_header)).await?;
    Ok(stream)
}

async fn connect(socket: Socket, address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpSocket::from_std_stream(socket.into()).connect(address).await?;
    // If nothing listens on a local port in the ephemeral range, the kernel may choose that port as
    // the source. The socket then connects to itself.
    if stream.local_addr()? == address {
        stream.set_zero_linger()?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

pub fn udp(socket: Socket, address: SocketAddr) -> io::Result<UdpSocket> {
    socket.connect(&address.into())?;
    UdpSocket::from_std(socket.into())
}

/// The PROXY header that says a connection is the balancer's own, and has no client.
fn own_connection_header(version: ProxyProtocol) -> &'static [u8] {
    match version {
        ProxyProtocol::V1 => b"PROXY UNKNOWN\r\n",
        ProxyProtocol::V2 => b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0",
    }
}
