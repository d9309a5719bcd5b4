//! One direction of a connection: bytes from one socket to another.
//!
//! Bytes pass through the worker's one buffer, or a pipe once they come in bulk. A stream keeps
//! only what its sink would not take, and reads no more until that is gone.

use super::pipe::{Pipe, Pipes};
use crate::{
    proxy::descriptors::Descriptors,
    sys::socket::{Watched, watch},
};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::{
    io::{self, ErrorKind::WouldBlock, Read},
    mem,
    net::Shutdown,
    task::{Context, Poll, ready},
};
use tokio::io::Interest;

const BUFFER: usize = 64 << 10;

/// A read this large makes splicing the next one worth its extra system call.
const BULK: usize = 16 << 10;

/// What a worker's streams take turns with.
pub struct Buffers {
    bytes: Box<[u8]>,
    pipes: Pipes,
}

impl Buffers {
    pub fn new(descriptors: Descriptors) -> Self {
        Self { bytes: vec![0; BUFFER].into(), pipes: Pipes::new(descriptors) }
    }
}

/// The socket to a client or to a backend.
pub struct Peer(Watched);

impl Peer {
    pub fn new(socket: Socket) -> io::Result<Self> {
        watch(socket, Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY).map(Self)
    }

    pub fn socket(&self) -> &Socket {
        self.0.get_ref()
    }

    /// Whether the kernel has told of `event`. This costs no system call.
    fn has_seen(&self, event: Interest) -> bool {
        self.0.try_io(event, |_| Ok(())).is_ok()
    }

    pub fn has_failed(&self) -> bool {
        self.has_seen(Interest::ERROR)
    }

    /// Whether a short read shows that nothing more is waiting. It does not once the stream's end
    /// has come, nor with urgent data, at whose mark reads stop early.
    fn short_read_is_final(&self) -> bool {
        !self.has_seen(Interest::PRIORITY)
    }

    fn take_error(&self) -> io::Error {
        let error = self.socket().take_error().ok().flatten();
        error.unwrap_or_else(|| io::ErrorKind::ConnectionReset.into())
    }

    /// Ready once a connect has succeeded or failed.
    pub fn poll_connected(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.0.poll_write_ready(cx))?.retain_ready();
        Poll::Ready(if self.has_failed() { Err(self.take_error()) } else { Ok(()) })
    }

    /// Ready if the peer resets. A peer that is being read needs no such watch.
    pub fn poll_failure(&self, cx: &mut Context) -> Poll<io::Error> {
        while !self.has_failed() {
            // A failure wakes writers, and to wait as one we must forget that there is room.
            match ready!(self.0.poll_write_ready(cx)) {
                Ok(mut room) if !room.ready().is_write_closed() => room.clear_ready(),
                _ => return Poll::Pending,
            }
        }
        Poll::Ready(self.take_error())
    }
}

/// Which of a stream's sockets failed.
pub enum Fault {
    Source(io::Error),
    Sink(io::Error),
}

/// Bytes that were read and are not written yet.
#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    /// Those from the offset on.
    Bytes(Vec<u8>, usize),
    Pipe(Pipe),
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Open,
    /// The source has finished, and all its bytes are written.
    Ended,
    /// The sink has been told so.
    Shut,
}

#[derive(Default)]
pub struct Stream {
    held: Held,
    /// Bytes read since this was last taken.
    pub uncounted: u64,
    pub progress: Progress,
    /// The sink refused the last write.
    blocked: bool,
    bulk: bool,
    /// Something was written since this was last taken.
    pub moved: bool,
}

impl Stream {
    /// Moves bytes until a socket has to be waited for. Ready once the source has finished.
    pub fn poll_relay(
        &mut self,
        from: &Peer,
        to: &Peer,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<Result<(), Fault>> {
        while self.progress == Progress::Open {
            while self.holds_bytes() {
                ready!(self.poll_write(to, buffers, cx)).map_err(Fault::Sink)?;
            }
            let mut readable = ready!(from.0.poll_read_ready(cx)).map_err(Fault::Source)?;
            let plain = from.short_read_is_final();
            let pipe = if self.bulk && plain { buffers.pipes.take() } else { None };
            let read = match pipe {
                Some(pipe) => self.splice(from, pipe, buffers),
                None => {
                    // With the end in sight, the last bytes wait to share a packet with the FIN.
                    let ending = readable.ready().is_read_closed() && !from.has_failed();
                    self.copy(from, to, &mut buffers.bytes, ending)?
                }
            };
            match read {
                Ok(Got::Some) if plain => readable.clear_ready(),
                Ok(Got::Some | Got::Plenty) => {}
                Ok(Got::End) => self.progress = Progress::Ended,
                Err(error) if error.kind() == WouldBlock => readable.clear_ready(),
                Err(error) => return Poll::Ready(Err(Fault::Source(error))),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Reads once and writes what came. The inner result is the read's.
    fn copy(
        &mut self,
        from: &Peer,
        to: &Peer,
        buffer: &mut [u8],
        ending: bool,
    ) -> Result<io::Result<Got>, Fault> {
        let len = match from.socket().read(buffer) {
            Ok(0) => return Ok(Ok(Got::End)),
            Ok(len) => len,
            Err(error) => return Ok(Err(error)),
        };
        self.uncounted += len as u64;
        self.bulk = len >= BULK;
        let flags = if ending { libc::MSG_MORE } else { 0 };
        let sent = match to.socket().send_with_flags(&buffer[..len], flags | libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() == WouldBlock => 0,
            sent => sent.map_err(Fault::Sink)?,
        };
        self.moved = true;
        self.hold(buffer[sent..len].to_vec());
        Ok(Ok(if len == buffer.len() { Got::Plenty } else { Got::Some }))
    }

    /// A splice may stop short, or give 0 at an urgent mark, so only "would block" proves anything.
    fn splice(&mut self, from: &Peer, mut pipe: Pipe, buffers: &mut Buffers) -> io::Result<Got> {
        let filled = pipe.fill(from.socket());
        match pipe.is_empty() {
            true => buffers.pipes.put_back(pipe),
            false => self.held = Held::Pipe(pipe),
        }
        let len = filled?;
        self.uncounted += len as u64;
        self.bulk = len >= BULK;
        Ok(Got::Plenty)
    }

    /// Ready once some of the held bytes are written.
    pub fn poll_write(
        &mut self,
        to: &Peer,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<io::Result<()>> {
        loop {
            if self.blocked {
                ready!(to.0.poll_write_ready(cx))?.clear_ready();
            }
            let written = self.write(to, buffers);
            self.blocked = written.as_ref().is_err_and(|error| error.kind() == WouldBlock);
            if !self.blocked {
                return Poll::Ready(written);
            }
        }
    }

    fn write(&mut self, to: &Peer, buffers: &mut Buffers) -> io::Result<()> {
        let emptied = match &mut self.held {
            Held::Nothing => true,
            Held::Bytes(bytes, sent) => {
                *sent += to.socket().send_with_flags(&bytes[*sent..], libc::MSG_NOSIGNAL)?;
                *sent == bytes.len()
            }
            Held::Pipe(pipe) => {
                pipe.drain(to.socket())?;
                pipe.is_empty()
            }
        };
        self.moved = true;
        if emptied && let Held::Pipe(pipe) = mem::take(&mut self.held) {
            buffers.pipes.put_back(pipe);
        }
        Ok(())
    }

    /// Passes the source's end on to the sink, once.
    pub fn shut(&mut self, to: &Peer) -> Result<(), Fault> {
        if self.progress == Progress::Ended {
            self.progress = Progress::Shut;
            to.socket().shutdown(Shutdown::Write).map_err(|_| Fault::Sink(to.take_error()))?;
        }
        Ok(())
    }

    /// Passes on what a failed source sent before it failed, as far as the sink takes it now.
    pub fn salvage(&mut self, from: &Peer, to: &Peer, buffers: &mut Buffers) -> io::Result<()> {
        while self.progress == Progress::Open {
            if self.holds_bytes() {
                self.write(to, buffers)?;
                continue;
            }
            match self.copy(from, to, &mut buffers.bytes, false) {
                Ok(Ok(Got::Some | Got::Plenty)) => {}
                Ok(_) => self.progress = Progress::Ended,
                Err(Fault::Source(error) | Fault::Sink(error)) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reads once, while there is no sink yet, and holds what came after anything held before.
    /// Returns how much came.
    pub fn read_ahead(&mut self, from: &Peer, buffers: &mut Buffers) -> io::Result<usize> {
        let len = from.socket().read(&mut buffers.bytes[..BULK])?;
        self.uncounted += len as u64;
        match &mut self.held {
            Held::Bytes(bytes, _) => bytes.extend_from_slice(&buffers.bytes[..len]),
            _ => self.hold(buffers.bytes[..len].to_vec()),
        }
        Ok(len)
    }

    /// [`Self::read_ahead`], waiting for something to read.
    pub fn poll_read_ahead(
        &mut self,
        from: &Peer,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut readable = ready!(from.0.poll_read_ready(cx))?;
            if let Ok(read) = readable.try_io(|_| self.read_ahead(from, buffers)) {
                return Poll::Ready(read);
            }
        }
    }

    pub fn holds_bytes(&self) -> bool {
        !matches!(self.held, Held::Nothing)
    }

    /// Whether the source is being read, so that its failure would show.
    pub fn is_reading(&self) -> bool {
        self.progress == Progress::Open && !self.holds_bytes()
    }

    /// Replaces what is held.
    pub fn hold(&mut self, bytes: Vec<u8>) {
        self.held = if bytes.is_empty() { Held::Nothing } else { Held::Bytes(bytes, 0) };
    }

    /// The bytes in memory that wait to be written.
    pub fn held(&self) -> &[u8] {
        match &self.held {
            Held::Bytes(bytes, sent) => &bytes[*sent..],
            Held::Nothing | Held::Pipe(_) => &[],
        }
    }

    /// Brings any bytes in a pipe into memory, where [`Self::held`] shows them.
    pub fn empty_pipe(&mut self) -> io::Result<()> {
        if let Held::Pipe(pipe) = &mut self.held {
            let bytes = pipe.take_bytes()?;
            self.hold(bytes);
        }
        Ok(())
    }
}

/// What a read gave.
enum Got {
    /// Less than there was room for.
    Some,
    /// Perhaps not all that is waiting.
    Plenty,
    End,
}
