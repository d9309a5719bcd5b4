//! Writes lines to a file, a pipe or a socket so that each arrives whole or not at all.

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    pipe::PIPE_BUF,
};
use std::{
    fs::File,
    io::{self, ErrorKind, Seek, SeekFrom, Write},
};

pub struct LineOutput {
    file: File,
    /// Part of a line was written and could not be removed, so the next write starts a new line.
    is_mid_line: bool,
}

pub struct WriteFailure {
    /// How many of the lines were not written.
    pub lost: usize,
    pub error: io::Error,
}

impl LineOutput {
    pub fn new(file: File) -> Self {
        Self { file, is_mid_line: false }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Each line ends with its newline.
    ///
    /// A pipe takes a write of up to `PIPE_BUF` bytes in one piece. So lines go out in groups of
    /// that size, which neither an exit nor the other process of an upgrade can split.
    pub fn write(&mut self, mut lines: &[Vec<u8>]) -> Result<(), WriteFailure> {
        while !lines.is_empty() {
            let mut size = 0;
            let fitting = lines.iter().take_while(|line| {
                size += line.len();
                size <= PIPE_BUF
            });
            let (group, rest) = lines.split_at(fitting.count().max(1));
            self.write_whole(group.concat())
                .map_err(|error| WriteFailure { lost: lines.len(), error })?;
            lines = rest;
        }
        Ok(())
    }

    fn write_whole(&mut self, mut text: Vec<u8>) -> io::Result<()> {
        if self.is_mid_line {
            text.insert(0, b'\n');
        }
        let mut written = 0;
        while written < text.len() {
            match self.write_some(&text[written..]) {
                Ok(count) => written += count,
                Err(error) => {
                    self.is_mid_line |=
                        written > 0 && self.remove_partial_write(written as u64).is_err();
                    return Err(error);
                }
            }
        }
        self.is_mid_line = false;
        Ok(())
    }

    /// Waits for room even if the descriptor is non-blocking.
    fn write_some(&mut self, text: &[u8]) -> io::Result<usize> {
        loop {
            match self.file.write(text) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None))?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Removes the part of a write that fitted on a full disk, unless another process has written
    /// since.
    fn remove_partial_write(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.file.stream_position()?;
        let is_last = self.file.metadata()?.len() == end;
        let start = end.checked_sub(bytes).filter(|_| is_last).ok_or(ErrorKind::Other)?;
        self.file.set_len(start)?;
        self.file.seek(SeekFrom::Start(start)).map(drop)
    }
}
