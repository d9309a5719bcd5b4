//! Maps an eBPF array into this process's memory, and identifies a network namespace.

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    io,
    ops::Deref,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::atomic::AtomicU64,
};

/// Memory that the kernel and this process read and write at the same time.
pub struct SharedWords(NonNull<[AtomicU64]>);

// SAFETY: the memory is only ever reached as atomics.
unsafe impl Send for SharedWords {}
// SAFETY: as above.
unsafe impl Sync for SharedWords {}

impl SharedWords {
    /// Maps the first `len` words of an eBPF array. The kernel refuses more than it has.
    pub fn map(array: BorrowedFd, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing of ours is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len * 8, access, MapFlags::SHARED, array, 0)? };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, len)))
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lasts as long as `self`, and cannot shrink.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and no borrow of it is left.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len() * 8) };
    }
}

/// An id of this thread's network namespace. No other namespace has had it since the machine
/// started.
pub fn namespace_cookie() -> io::Result<u64> {
    use std::os::fd::AsRawFd;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut len) = (0_u64, 8);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_NETNS_COOKIE);
    // SAFETY: `len` is the size of `cookie`.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut cookie).cast(), &mut len)
    } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()),
    }
}
