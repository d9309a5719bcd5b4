//! An interface that lasts only as long as this process.

use super::socket::checked;
use std::{fs::File, io, os::fd::AsRawFd};

/// Creates a TUN interface named after `pattern`, in which the kernel replaces `%d`. Returns a file
/// and the interface's index. The interface exists until that file is closed.
pub fn open(pattern: &str) -> io::Result<(File, u32)> {
    let file = File::options().read(true).write(true).open("/dev/net/tun")?;
    let flags = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_TUN as libc::c_short };
    let mut request = interface_request(pattern, flags);
    // SAFETY: this request reads and writes one `ifreq`, and is given one.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    // SAFETY: the kernel has written back a name that ends in a zero byte.
    match unsafe { libc::if_nametoindex(request.ifr_name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok((file, index)),
    }
}

pub(super) fn interface_request(name: &str, data: libc::__c_anonymous_ifr_ifru) -> libc::ifreq {
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: data };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *place = byte as libc::c_char;
    }
    request
}
