//! One of a connection's two sockets. Its readiness events answer some questions without a system
//! call.

use crate::sys::socket::{Owner, Watched, is_at_urgent_mark, watch};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;
use std::{
    io,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::io::{Interest, unix::AsyncFdReadyGuard};

type Readiness<'a> = AsyncFdReadyGuard<'a, Owner<Socket>>;

/// The socket to a client or to a backend.
pub struct Peer(Watched);

impl Peer {
    pub fn new(socket: Socket) -> io::Result<Self> {
        watch(socket, Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY).map(Self)
    }

    pub fn socket(&self) -> &Socket {
        self.0.get_ref()
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<Readiness<'_>>> {
        self.0.poll_read_ready(cx)
    }

    pub fn poll_writable(&self, cx: &mut Context) -> Poll<io::Result<Readiness<'_>>> {
        self.0.poll_write_ready(cx)
    }

    // These two go straight to the kernel: libc's versions spend time on thread cancellation.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(recv(self.socket(), buffer, RecvFlags::empty())?.0)
    }

    pub fn send(&self, bytes: &[u8], flags: SendFlags) -> io::Result<usize> {
        Ok(send(self.socket(), bytes, flags | SendFlags::NOSIGNAL)?)
    }

    /// Whether the kernel has reported `event`. This needs no system call.
    fn has_seen(&self, event: Interest) -> bool {
        self.0.try_io(event, |_| Ok(())).is_ok()
    }

    pub fn has_failed(&self) -> bool {
        self.has_seen(Interest::ERROR)
    }

    /// Whether a read that does not fill the buffer proves that nothing more is waiting. That is
    /// not so after a FIN has arrived, or with urgent data, because a read stops at the urgent
    /// mark.
    pub fn short_read_is_final(&self) -> bool {
        !self.has_seen(Interest::PRIORITY)
    }

    /// The urgent byte, if the stream has been read up to it. The next read would skip it.
    pub fn take_urgent(&self) -> Option<u8> {
        let mut byte = [0];
        let taken = is_at_urgent_mark(self.socket())
            && matches!(recv(self.socket(), &mut byte, RecvFlags::OOB), Ok((1, _)));
        taken.then_some(byte[0])
    }

    pub fn take_error(&self) -> io::Error {
        let error = self.socket().take_error().ok().flatten();
        error.unwrap_or_else(|| io::ErrorKind::ConnectionReset.into())
    }

    /// Ready once a connect has succeeded or failed.
    pub fn poll_connected(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.0.poll_write_ready(cx))?.retain_ready();
        Poll::Ready(if self.has_failed() { Err(self.take_error()) } else { Ok(()) })
    }

    /// Ready when the peer resets. It is needed only while the socket is not being read.
    pub fn poll_failure(&self, cx: &mut Context) -> Poll<io::Error> {
        while !self.has_failed() {
            // An error wakes tasks that wait to write. To wait like that, the socket must first be
            // marked as not writable.
            match ready!(self.0.poll_write_ready(cx)) {
                Ok(mut room) if !room.ready().is_write_closed() => room.clear_ready(),
                _ => return Poll::Pending,
            }
        }
        Poll::Ready(self.take_error())
    }
}

/// Makes closing `socket` send a reset, so that the peer does not think that the stream is
/// complete.
pub fn reset_on_close(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}
