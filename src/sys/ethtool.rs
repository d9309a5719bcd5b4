//! The `ethtool` requests that read and change a network card's settings.

use super::socket::checked;
use std::{
    ffi::CStr,
    io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
};

/// The name of the driver of the interface called `name`.
pub fn driver(name: &str) -> io::Result<String> {
    const GET_DRIVER_INFO: u32 = 0x03;
    // `struct ethtool_drvinfo`: the command, then 32 bytes of name, then 160 more.
    let mut info = [0; 49];
    info[0] = GET_DRIVER_INFO;
    // SAFETY: that is the size of this command's structure.
    unsafe { request(name, &mut info) }?;
    let bytes: Vec<_> = info[1..9].iter().flat_map(|word| word.to_ne_bytes()).collect();
    Ok(CStr::from_bytes_until_nul(&bytes).map_err(io::Error::other)?.to_string_lossy().into())
}

const LRO: u32 = 1 << 15;

/// Whether large receive offload is on.
pub fn has_lro(name: &str) -> bool {
    flags(name).is_ok_and(|flags| flags & LRO != 0)
}

pub fn turn_lro_off(name: &str) -> io::Result<()> {
    const SET_FLAGS: u32 = 0x26;
    // SAFETY: this command's structure, `struct ethtool_value`, is two words.
    unsafe { request(name, &mut [SET_FLAGS, flags(name)? & !LRO]) }
}

fn flags(name: &str) -> io::Result<u32> {
    const GET_FLAGS: u32 = 0x25;
    let mut value = [GET_FLAGS, 0];
    // SAFETY: as for setting them.
    unsafe { request(name, &mut value) }.map(|()| value[1])
}

/// # Safety
///
/// `words` must be as long as the structure of the command in its first word.
unsafe fn request(name: &str, words: &mut [u32]) -> io::Result<()> {
    let data = libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() };
    let mut request = super::tun::interface_request(name, data);
    let socket = UnixDatagram::unbound()?;
    // SAFETY: this request reads one `ifreq`, and reads and writes the structure that it points to.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut request) })?;
    Ok(())
}
