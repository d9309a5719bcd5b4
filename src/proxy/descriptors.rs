//! The process's file descriptors, of which flows may not take the last.

use rustix::{
    io::fcntl_dupfd_cloexec,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use std::{
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
};

/// How large the descriptor table is made at the start: half a megabyte of kernel memory.
const PRESIZED: RawFd = 65_536;

#[derive(Clone, Copy)]
pub struct Descriptors {
    /// Those from here up are kept for health checks, the admin sockets and an upgrade.
    ceiling: RawFd,
}

impl Descriptors {
    /// Raises the process's limit as far as it may.
    pub fn claim() -> io::Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let limit = maximum.and_then(|limit| limit.try_into().ok()).unwrap_or(RawFd::MAX);
        // Each growth of the table stalls its threads for milliseconds, so grow it before traffic.
        drop(fcntl_dupfd_cloexec(io::stderr(), limit.min(PRESIZED) - 1));
        Ok(Self { ceiling: limit - (limit / 8).min(2048) })
    }

    /// Fails if a new descriptor lies in the reserve. The kernel gives out the lowest free
    /// number, so then all the others are taken, and nothing needs counting.
    pub fn check(self, new: impl AsFd) -> io::Result<()> {
        match new.as_fd().as_raw_fd() < self.ceiling {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }
}
