//! One direction of a connection: bytes from one socket to another.
//!
//! A stream reads from its source socket and writes to its sink socket. Bytes pass through a buffer
//! that all of a worker's streams share, or through a pipe for bulk traffic. A stream holds only
//! the bytes that its sink did not accept, and reads no more until they are written.

use super::{
    peer::Peer,
    pipe::{Pipe, Pipes},
};
use crate::proxy::descriptors::Descriptors;
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use std::{
    io::{self, ErrorKind::WouldBlock},
    mem,
    net::Shutdown,
    task::{Context, Poll, ready},
};

const BUFFER: usize = 64 << 10;

/// After a read of this size, the next one uses `splice`. For smaller reads, that is not worth the
/// extra system call.
const BULK: usize = 16 << 10;

/// The buffer and the pipes that a worker's streams share.
pub struct Buffers {
    bytes: Box<[u8]>,
    pipes: Pipes,
}

impl Buffers {
    pub fn new(descriptors: Descriptors) -> Self {
        Self { bytes: vec![0; BUFFER].into(), pipes: Pipes::new(descriptors) }
    }
}

/// Which of a stream's sockets failed.
pub enum StreamError {
    Source(io::Error),
    Sink(io::Error),
}

/// Bytes that were read and are not written yet.
#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    /// The bytes, and how many of them are already written.
    Bytes(Vec<u8>, usize),
    Pipe(Pipe),
    /// A byte of urgent data.
    Urgent(u8),
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Open,
    /// The source has finished, and all its bytes are written.
    Ended,
    /// The sink has been sent a FIN.
    Shut,
}

#[derive(Default)]
pub struct Stream {
    held: Held,
    /// Bytes that were read and are not in the counters yet.
    pub uncounted: u64,
    pub progress: Progress,
    /// The sink refused the last write.
    blocked: bool,
    bulk: bool,
    /// No attempt has been made to write the held bytes yet: see [`Self::write_deferred`].
    pub deferred: bool,
    /// Something was written since the connection last cleared this flag.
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
    ) -> Poll<Result<(), StreamError>> {
        while self.progress == Progress::Open {
            while self.holds_bytes() {
                ready!(self.poll_write(to, buffers, cx)).map_err(StreamError::Sink)?;
            }
            let mut readable = ready!(from.poll_readable(cx)).map_err(StreamError::Source)?;
            let plain = from.short_read_is_final();
            if !plain && let Some(byte) = from.take_urgent() {
                (self.held, self.uncounted) = (Held::Urgent(byte), self.uncounted + 1);
                continue;
            }
            let pipe = if self.bulk && plain { buffers.pipes.take() } else { None };
            let spliced = pipe.is_some();
            let read = match pipe {
                Some(pipe) => self.splice(from, pipe, buffers),
                None => from.receive(&mut buffers.bytes),
            };
            let len = match read {
                Ok(len) => len,
                Err(error) if error.kind() == WouldBlock => {
                    readable.clear_ready();
                    continue;
                }
                Err(error) => return Poll::Ready(Err(StreamError::Source(error))),
            };
            self.uncounted += len as u64;
            self.bulk = len >= BULK;
            // A splice may stop short, or give 0 at an urgent mark, so its length proves nothing.
            if spliced {
                continue;
            }
            let ending = readable.ready().is_read_closed() && !from.has_failed();
            if plain && (1..BUFFER).contains(&len) {
                readable.clear_ready();
            }
            let bytes = &buffers.bytes[..len];
            if len == 0 {
                self.progress = Progress::Ended;
            } else if plain && !self.bulk {
                self.hold(bytes.to_vec());
                (self.deferred, self.moved) = (true, true);
                drop(ready!(from.poll_readable(cx)));
            } else {
                // The source has closed, so the last bytes can wait and share a packet with the
                // FIN.
                let flags = if ending { SendFlags::MORE } else { SendFlags::empty() };
                self.offer(to, bytes, flags).map_err(StreamError::Sink)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Writes what the sink takes of `bytes`, and holds the rest.
    fn offer(&mut self, to: &Peer, bytes: &[u8], flags: SendFlags) -> io::Result<()> {
        let sent = match to.send(bytes, flags) {
            Err(error) if error.kind() == WouldBlock => 0,
            sent => sent?,
        };
        self.moved = true;
        self.hold(bytes[sent..].to_vec());
        Ok(())
    }

    fn splice(&mut self, from: &Peer, mut pipe: Pipe, buffers: &mut Buffers) -> io::Result<usize> {
        let filled = pipe.fill(from.socket());
        match pipe.is_empty() {
            true => buffers.pipes.put_back(pipe),
            false => self.held = Held::Pipe(pipe),
        }
        filled
    }

    /// Writes the short message that [`Self::poll_relay`] deferred, if there is one. If only a part
    /// is written, the stream must be polled again.
    pub fn write_deferred(&mut self, to: &Peer, buffers: &mut Buffers) -> io::Result<()> {
        match self.deferred.then(|| self.write(to, buffers)) {
            Some(Err(error)) if error.kind() != WouldBlock => Err(error),
            _ => Ok(()),
        }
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
                ready!(to.poll_writable(cx))?.clear_ready();
            }
            let written = self.write(to, buffers);
            self.blocked = written.as_ref().is_err_and(|error| error.kind() == WouldBlock);
            if !self.blocked {
                return Poll::Ready(written);
            }
        }
    }

    fn write(&mut self, to: &Peer, buffers: &mut Buffers) -> io::Result<()> {
        self.deferred = false;
        let emptied = match &mut self.held {
            Held::Nothing => true,
            Held::Urgent(byte) => to.send(&[*byte], SendFlags::OOB)? == 1,
            Held::Bytes(bytes, sent) => {
                *sent += to.send(&bytes[*sent..], SendFlags::empty())?;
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

    /// Sends the sink a FIN if the source has finished. It does so only once.
    pub fn shut(&mut self, to: &Peer) -> Result<(), StreamError> {
        if self.progress == Progress::Ended {
            self.progress = Progress::Shut;
            to.socket()
                .shutdown(Shutdown::Write)
                .map_err(|_| StreamError::Sink(to.take_error()))?;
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
            match from.receive(&mut buffers.bytes) {
                Ok(len @ 1..) => {
                    self.uncounted += len as u64;
                    self.offer(to, &buffers.bytes[..len], SendFlags::empty())?;
                }
                _ => self.progress = Progress::Ended,
            }
        }
        Ok(())
    }

    /// Reads once before there is a sink, and appends to the held bytes. Returns how many bytes it
    /// read.
    pub fn read_ahead(&mut self, from: &Peer, buffers: &mut Buffers) -> io::Result<usize> {
        let len = from.receive(&mut buffers.bytes[..BULK])?;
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
            let mut readable = ready!(from.poll_readable(cx))?;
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
        self.progress == Progress::Open && (self.deferred || !self.holds_bytes())
    }

    /// Replaces what is held.
    pub fn hold(&mut self, bytes: Vec<u8>) {
        self.held = if bytes.is_empty() { Held::Nothing } else { Held::Bytes(bytes, 0) };
    }

    /// The bytes in memory that wait to be written.
    pub fn held(&self) -> &[u8] {
        match &self.held {
            Held::Bytes(bytes, sent) => &bytes[*sent..],
            Held::Nothing | Held::Pipe(_) | Held::Urgent(_) => &[],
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
