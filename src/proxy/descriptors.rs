//! The process's file descriptors. Some are reserved, so that flows cannot use them all.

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
    /// Descriptors from this number up are reserved for health checks, the admin sockets and an
    /// upgrade.
    ceiling: RawFd,
}

impl Descriptors {
    /// Raises the process's limit as far as it may.
    pub fn claim() -> io::Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let limit = maximum.and_then(|limit| limit.try_into().ok()).unwrap_or(RawFd::MAX);
        // When the kernel grows the table, all threads stall for milliseconds. So grow it before
        // traffic starts.
        drop(fcntl_dupfd_cloexec(io::stderr(), limit.min(PRESIZED) - 1));
        Ok(Self { ceiling: limit - (limit / 8).min(2048) })
    }

    /// Fails if a new descriptor is in the reserve. The kernel always gives out the lowest free
    /// number, so this means that all lower ones are in use. No counting is needed.
    pub fn check(self, new: impl AsFd) -> io::Result<()> {
        match new.as_fd().as_raw_fd() < self.ceiling {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }
}
