//! Pipes, through which `splice` moves bulk traffic between sockets without copying it.

use crate::proxy::descriptors::Descriptors;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::Socket;
use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    rc::Rc,
    time::{Duration, Instant},
};

const CAPACITY: usize = 512 << 10;

/// The most pipes that a worker has. A slow reader keeps its pipe for long. When no pipe is left,
/// bulk traffic is copied instead.
const MAX_PIPES: usize = 32;

/// How many unused pipes a worker keeps.
const SPARES: usize = 8;

/// After the kernel refuses a pipe, no new one is asked for during this time.
const RETRY: Duration = Duration::from_secs(1);

pub struct Pipe {
    reader: File,
    writer: OwnedFd,
    len: usize,
    _counted: Rc<()>,
}

impl Pipe {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn fill(&mut self, from: &Socket) -> io::Result<usize> {
        self.len = splice(from, None, &self.writer, None, CAPACITY, SpliceFlags::NONBLOCK)?;
        Ok(self.len)
    }

    pub fn drain(&mut self, to: &Socket) -> io::Result<()> {
        let moved = splice(&self.reader, None, to, None, self.len, SpliceFlags::NONBLOCK);
        // If a reset arrives during a splice, the splice returns its count and the error is lost.
        // The next one fails with "broken pipe", which would wrongly suggest that the peer sent a
        // FIN first.
        self.len -= moved.map_err(|why| if why == Errno::PIPE { Errno::CONNRESET } else { why })?;
        Ok(())
    }

    pub fn take_bytes(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.reader.read_exact(&mut bytes)?;
        self.len = 0;
        Ok(bytes)
    }
}

/// A worker's pipes. A connection holds one only while there are bytes in it.
pub struct Pipes {
    spare: Vec<Pipe>,
    count: Rc<()>,
    descriptors: Descriptors,
    refused: Option<Instant>,
}

impl Pipes {
    pub fn new(descriptors: Descriptors) -> Self {
        Self { spare: Vec::new(), count: Rc::new(()), descriptors, refused: None }
    }

    pub fn take(&mut self) -> Option<Pipe> {
        if let Some(pipe) = self.spare.pop() {
            return Some(pipe);
        }
        let resting = self.refused.is_some_and(|when| when.elapsed() < RETRY);
        if resting || Rc::strong_count(&self.count) > MAX_PIPES {
            return None;
        }
        self.open().inspect_err(|_| self.refused = Some(Instant::now())).ok()
    }

    pub fn put_back(&mut self, pipe: Pipe) {
        if pipe.is_empty() && self.spare.len() < SPARES {
            self.spare.push(pipe);
        }
    }

    fn open(&self) -> io::Result<Pipe> {
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC)?;
        self.descriptors.check(&writer)?;
        // This fails once the user's allowance of pipe memory is spent, and a small pipe is slower
        // than copying.
        fcntl_setpipe_size(&writer, CAPACITY)?;
        Ok(Pipe { reader: reader.into(), writer, len: 0, _counted: self.count.clone() })
    }
}
