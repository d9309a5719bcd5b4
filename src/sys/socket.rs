//! Socket options and registration.

use socket2::Socket;
use std::{
    ffi::c_int,
    io,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
};
use tokio::io::{Interest, unix::AsyncFd};

/// A socket that the current tokio runtime watches.
pub type Watched<S = Socket> = AsyncFd<Owner<S>>;

/// Owns one descriptor and does not allow it to be replaced, as `AsyncFd` requires.
pub struct Owner<S>(S);

impl<S: AsRawFd> AsRawFd for Owner<S> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl<S: std::borrow::Borrow<Socket>> std::ops::Deref for Owner<S> {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        self.0.borrow()
    }
}

impl Owner<Arc<Socket>> {
    pub fn share(&self) -> Arc<Socket> {
        self.0.clone()
    }
}

pub fn watch(socket: Socket, interest: Interest) -> io::Result<Watched> {
    // SAFETY: the `Owner` owns the descriptor, and one can be had only inside its `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(Owner(socket), interest) }?)
}

pub fn watch_shared(socket: Arc<Socket>) -> io::Result<Watched<Arc<Socket>>> {
    // SAFETY: as in `watch`; the `Arc` keeps the descriptor open and unchanged.
    Ok(unsafe { AsyncFd::register_with_interest(Owner(socket), Interest::READABLE) }?)
}

/// Before `connect`: holds the handshake's last ACK back for up to 200 ms, until the first bytes or
/// a reset go out. This is what `TCP_DEFER_ACCEPT` means on a socket that does not listen.
pub fn defer_handshake_ack(socket: &Socket) -> io::Result<()> {
    enable(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT)
}

/// Makes the socket report each datagram's destination address.
pub fn report_destinations(socket: &Socket, ipv6: bool) -> io::Result<()> {
    match ipv6 {
        true => enable(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO),
        false => enable(socket, libc::IPPROTO_IP, libc::IP_PKTINFO),
    }
}

/// Makes a UDP socket report every ICMP error. By default Linux hides "host unreachable".
pub fn report_icmp_errors(socket: &Socket, ipv6: bool) -> io::Result<()> {
    match ipv6 {
        true => enable(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
        false => enable(socket, libc::IPPROTO_IP, libc::IP_RECVERR),
    }
}

/// Empties the socket's queue of ICMP errors, which uses space in its receive buffer. Returns
/// whether there were any.
pub fn discard_icmp_errors(socket: &Socket) -> bool {
    std::iter::from_fn(|| socket.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).ok()).count() > 0
}

/// The bytes written to a TCP socket that its peer has not acknowledged.
pub fn unacknowledged(socket: &Socket) -> io::Result<u32> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one `int`, and is given one.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) })?;
    Ok(bytes as u32)
}

/// Whether the next byte of a TCP stream is the one that was sent as urgent data.
pub fn is_at_urgent_mark(socket: &Socket) -> bool {
    unsafe extern "C" {
        // It takes a descriptor's number and no memory, so any call is sound.
        safe fn sockatmark(socket: c_int) -> c_int;
    }
    sockatmark(socket.as_raw_fd()) == 1
}

fn enable(socket: &Socket, level: c_int, option: c_int) -> io::Result<()> {
    let on: c_int = 1;
    let (value, len) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: `value` points to `len` readable bytes.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, len) }).map(drop)
}

pub(super) fn checked(returned: c_int) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}
