//! Requests to the kernel's routing socket, and its reports of changes.

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use rustix::event::{PollFd, PollFlags, poll};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

/// The kernel sends no datagram larger than this.
const DATAGRAM: usize = 64 << 10;

/// A socket in the network namespace of the thread that opened it.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        // Refusals then come with the kernel's own words, and without our request.
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        Ok(Self(socket))
    }

    /// As [`Self::open`], and the kernel leaves out of a dump what does not match the request.
    pub fn filtering() -> io::Result<Self> {
        let netlink = Self::open()?;
        netlink.0.set_netlink_get_strict_chk(true).map(|()| netlink)
    }

    pub fn dump(&self, message: Message) -> io::Result<Vec<Message>> {
        self.request(message, NLM_F_DUMP)
    }

    /// Sends a request with `flags`, and returns all that the kernel answers.
    pub fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let (mut answers, mut datagram) = (Vec::new(), Vec::with_capacity(DATAGRAM));
        loop {
            datagram.clear();
            self.0.recv(&mut datagram, 0)?;
            for bytes in messages(&datagram) {
                // Skip objects that the library cannot read. We use no such kind.
                let Ok(answer) = NetlinkMessage::deserialize(bytes) else { continue };
                match answer.payload {
                    NetlinkPayload::InnerMessage(message) => answers.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(explained(error.to_io(), &error.header));
                    }
                    _ => return Ok(answers),
                }
            }
        }
    }
}

/// Adds the kernel's reason, which is the first attribute after the echoed header.
fn explained(error: io::Error, rest: &[u8]) -> io::Error {
    let text = match rest.get(16..) {
        Some([_, _, 1, 0, text @ ..]) => std::ffi::CStr::from_bytes_until_nul(text).ok(),
        _ => None,
    };
    match text {
        Some(text) => io::Error::new(error.kind(), text.to_string_lossy()),
        None => error,
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = &datagram[..len];
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// What has changed on the host, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostChange {
    None,
    Neighbours,
    /// Interfaces, addresses or routes.
    Anything,
}

/// Becomes readable when the host's network changes.
pub struct Monitor(Socket);

impl Monitor {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEXTHOP,
            libc::RTNLGRP_TC,
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Returns once something other than a neighbour has changed.
    pub fn wait_for_change(&self) -> io::Result<()> {
        while self.drain() != HostChange::Anything {
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], None))?;
        }
        Ok(())
    }

    /// Reads all that has come.
    pub fn drain(&self) -> HostChange {
        let (mut news, mut datagram) = (HostChange::None, Vec::with_capacity(DATAGRAM));
        loop {
            datagram.clear();
            let kind = match self.0.recv(&mut datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return news,
                // The queue overflowed, so anything may have been missed.
                Err(_) => return HostChange::Anything,
                Ok(_) => NetlinkBuffer::new_checked(&datagram).map(|m| m.message_type()),
            };
            news = news.max(match kind {
                Ok(libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH) => {
                    HostChange::Neighbours
                }
                _ => HostChange::Anything,
            });
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
