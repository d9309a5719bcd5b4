//! Many datagrams in one system call, each with the local address that it came to or leaves from.

use super::socket::checked;
use libc::{cmsghdr, in_pktinfo, in6_pktinfo, iovec, mmsghdr, sockaddr_in, sockaddr_in6};
use socket2::{SockAddr, Socket};
use std::{
    io, mem,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6},
    os::fd::AsRawFd,
    ptr,
};

/// The most datagrams in one call.
pub const BATCH: usize = 32;

/// Room for the largest datagram, and a little more, so that buffers start in different cache sets.
const BUFFER_BYTES: usize = (1 << 16) + 192;

#[repr(C)]
#[derive(Clone, Copy)]
union RawAddress {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// One control message that names a local address.
#[repr(C)]
#[derive(Clone, Copy)]
struct ControlBuffer {
    header: cmsghdr,
    info: Info,
}

#[repr(C)]
#[derive(Clone, Copy)]
union Info {
    v4: in_pktinfo,
    v6: in6_pktinfo,
}

/// The datagrams of the last [`Batch::receive`]. Only the pages that they touch take memory.
pub struct Batch {
    bytes: Vec<u8>,
    lens: [usize; BATCH],
    peers: [RawAddress; BATCH],
    controls: [ControlBuffer; BATCH],
}

impl Batch {
    pub fn new() -> Self {
        // SAFETY: these are C structures of integers, for which zero is valid.
        let (peers, controls) = unsafe { (mem::zeroed(), mem::zeroed()) };
        Self { bytes: vec![0; BATCH * BUFFER_BYTES], lens: [0; BATCH], peers, controls }
    }

    /// Takes the datagrams that wait on a non-blocking socket, and returns how many.
    pub fn receive(&mut self, socket: &Socket) -> io::Result<usize> {
        let (mut headers, mut parts) = blank();
        let places =
            self.bytes.chunks_exact_mut(BUFFER_BYTES).zip(&mut self.peers).zip(&mut self.controls);
        for ((header, part), ((buffer, peer), control)) in
            headers.iter_mut().zip(&mut parts).zip(places)
        {
            *part = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: BUFFER_BYTES };
            control.header.cmsg_len = 0;
            let header = &mut header.msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (part, 1);
            header.msg_name = ptr::from_mut(peer).cast();
            header.msg_namelen = size_of::<RawAddress>() as _;
            header.msg_control = ptr::from_mut(control).cast();
            header.msg_controllen = size_of::<ControlBuffer>() as _;
        }
        // SAFETY: each header points to buffers of the stated sizes, which outlive the call.
        let count = checked(unsafe {
            libc::recvmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), BATCH as _, 0, ptr::null_mut())
        })?;
        for (len, header) in self.lens.iter_mut().zip(&headers[..count]) {
            *len = header.msg_len as usize;
        }
        Ok(count)
    }

    pub fn payload(&self, index: usize) -> &[u8] {
        &self.bytes[index * BUFFER_BYTES..][..self.lens[index]]
    }

    pub fn sender(&self, index: usize) -> SocketAddr {
        // SAFETY: all of the union's bytes are initialised, and both views hold only integers.
        let (v4, v6) = unsafe { (self.peers[index].v4, self.peers[index].v6) };
        let port = u16::from_be(v4.sin_port);
        match i32::from(v4.sin_family) {
            libc::AF_INET => (Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr)), port).into(),
            _ => SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, 0, v6.sin6_scope_id).into(),
        }
    }

    /// The address that the datagram came to, if the socket reports destinations.
    pub fn destination(&self, index: usize) -> Option<IpAddr> {
        let ControlBuffer { header, info } = &self.controls[index];
        // SAFETY: as in `sender`.
        let (v4, v6) = unsafe { (info.v4, info.v6) };
        match (header.cmsg_len, header.cmsg_level, header.cmsg_type) {
            (1.., libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                Some(v4.ipi_spec_dst.s_addr.to_ne_bytes().into())
            }
            (1.., libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => Some(v6.ipi6_addr.s6_addr.into()),
            _ => None,
        }
    }
}

/// Sends up to [`BATCH`] datagrams, and returns how many went. An error concerns the first.
///
/// A connected socket needs no `to`, and one bound to a single address needs no `from`.
pub fn send(
    socket: &Socket,
    payloads: &[&[u8]],
    to: Option<SocketAddr>,
    from: Option<IpAddr>,
) -> io::Result<usize> {
    let (to, control) = (to.map(SockAddr::from), from.map(source));
    let (mut headers, mut parts) = blank();
    for ((header, part), payload) in headers.iter_mut().zip(&mut parts).zip(payloads) {
        *part = iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() };
        let header = &mut header.msg_hdr;
        (header.msg_iov, header.msg_iovlen) = (part, 1);
        if let Some(to) = &to {
            (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        }
        if let Some(control) = &control {
            header.msg_control = ptr::from_ref(control).cast_mut().cast();
            header.msg_controllen = control.header.cmsg_len;
        }
    }
    let count = payloads.len().min(BATCH) as _;
    // SAFETY: the first `count` headers point to buffers of the stated sizes, which outlive the
    // call and are only read.
    checked(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), count, 0) })
}

fn source(address: IpAddr) -> ControlBuffer {
    // SAFETY: this is a C structure of integers, for which zero is valid.
    let mut control: ControlBuffer = unsafe { mem::zeroed() };
    let (level, kind, len) = match address {
        IpAddr::V4(ip) => {
            control.info.v4.ipi_spec_dst.s_addr = ip.to_bits().to_be();
            (libc::IPPROTO_IP, libc::IP_PKTINFO, size_of::<in_pktinfo>())
        }
        IpAddr::V6(ip) => {
            control.info.v6.ipi6_addr.s6_addr = ip.octets();
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, size_of::<in6_pktinfo>())
        }
    };
    (control.header.cmsg_level, control.header.cmsg_type) = (level, kind);
    control.header.cmsg_len = (size_of::<cmsghdr>() + len) as _;
    control
}

fn blank() -> ([mmsghdr; BATCH], [iovec; BATCH]) {
    // SAFETY: these are C structures of integers and pointers, for which zero is valid.
    unsafe { mem::zeroed() }
}
