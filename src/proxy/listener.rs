//! Listening sockets. Each worker has its own, and the kernel spreads flows over them
//! (`SO_REUSEPORT`).

use crate::{
    config::{Listener, Protocol, ProxyOptions},
    net, sys,
};
use anyhow::anyhow;
use socket2::{Socket, TcpKeepalive};
use std::{io, sync::Arc, time::Duration};

/// The buffer size that a UDP listener asks for, to survive bursts. `net.core.rmem_max` limits it.
const UDP_BUFFER: usize = 4 << 20;

/// Whether the kernel needs `SO_REUSEPORT` to bind both.
pub fn overlap(a: Listener, b: Listener) -> bool {
    let same_address = a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified();
    a.protocol == b.protocol && a.port() == b.port() && same_address
}

/// Binds `count` sockets for `listener`. Unless `port_is_ours` already, the first one is bound
/// without `SO_REUSEPORT`. So a second balancer on the port gets an error, instead of silently
/// taking half of the traffic.
pub fn bind(
    listener: Listener,
    options: &ProxyOptions,
    count: usize,
    port_is_ours: bool,
) -> anyhow::Result<Vec<Arc<Socket>>> {
    let sockets =
        (0..count).map(|index| open(listener, options, port_is_ours || index > 0).map(Arc::new));
    sockets.collect::<io::Result<_>>().map_err(|error| {
        let advice = match error.raw_os_error() {
            Some(libc::EADDRINUSE) => "; stop the program that holds it, or choose another port",
            Some(libc::EACCES) => "; ports below 1024 need root or CAP_NET_BIND_SERVICE",
            Some(libc::EADDRNOTAVAIL) => "; give this host the address, or set free_bind = true",
            Some(libc::EMFILE) => "; raise the limit on open files, or lower [proxy] threads",
            _ => "",
        };
        anyhow!("cannot listen on {listener}: {error}{advice}")
    })
}

fn open(listener: Listener, options: &ProxyOptions, shared: bool) -> io::Result<Socket> {
    let (address, tcp) = (listener.address, listener.protocol == Protocol::Tcp);
    let socket = net::socket(address, listener.protocol)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // This option works for IPv6 too.
    socket.set_freebind_v4(options.free_bind)?;
    if tcp {
        socket.set_reuse_address(true)?;
        set_connection_options(&socket, options.keepalive)?;
    } else {
        socket.set_recv_buffer_size(UDP_BUFFER)?;
        socket.set_send_buffer_size(UDP_BUFFER)?;
        if address.ip().is_unspecified() {
            sys::socket::report_destinations(&socket, address.is_ipv6())?;
        }
    }
    socket.set_reuse_port(shared)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(true)?;
    if tcp {
        // `net.core.somaxconn` caps it.
        socket.listen(i32::MAX)?;
    }
    Ok(socket)
}

/// Sets the options of a TCP connection. Accepted connections inherit them from their listener,
/// which saves system calls.
pub fn set_connection_options(socket: &Socket, keepalive: Option<Duration>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let Some(idle) = keepalive else { return Ok(()) };
    // The kernel counts whole seconds, and no more than this many.
    let seconds = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 32_767));
    let probes = TcpKeepalive::new().with_time(seconds(idle)).with_interval(seconds(idle / 3));
    socket.set_tcp_keepalive(&probes.with_retries(3))
}

/// Updates the options that a TCP listener's connections inherit, after a change of config.
pub fn refresh(socket: &Socket, options: &ProxyOptions) {
    let refreshed = match options.keepalive {
        None => socket.set_keepalive(false),
        keepalive => set_connection_options(socket, keepalive),
    };
    refreshed.expect("a TCP socket takes these options");
}
