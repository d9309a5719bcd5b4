//! Attaches programs to interfaces by netlink. Such an attachment outlives the process that made
//! it, is replaced in one step, and works on Linux 6.1, which has no TCX.

use super::{Interface, find, netlink::Netlink};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{LinkAttribute, LinkMessage, LinkXdp},
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Marks a TC filter as ours: "mg".
const HANDLE: u16 = 0x6d67;

/// A place for a program on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Xdp,
    Ingress,
    Egress,
    /// At ingress, ahead of a balancer on the same host.
    Agent,
}

impl Place {
    /// Attaches `program` here, in place of whatever was.
    pub fn attach(self, netlink: &Netlink, interface: u32, program: BorrowedFd) -> io::Result<()> {
        if self == Self::Xdp {
            return set_xdp(netlink, interface, program.as_raw_fd());
        }
        let mut queue = TcMessage::with_index(interface.cast_signed());
        queue.header.handle = TcHandle { major: u16::MAX, minor: 0 };
        queue.header.parent = TcHandle::CLSACT;
        queue.attributes.push(TcAttribute::Kind("clsact".into()));
        netlink.request(Message::NewQueueDiscipline(queue), NLM_F_CREATE)?;

        let mut filter = self.filter(interface);
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName("maglev".into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        netlink.request(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    pub fn detach(self, netlink: &Netlink, interface: u32) -> io::Result<()> {
        match self {
            Self::Xdp => set_xdp(netlink, interface, -1),
            _ => netlink.request(Message::DelTrafficFilter(self.filter(interface)), 0).map(drop),
        }
    }

    /// The id of the program that is here. At XDP it may be someone else's.
    pub fn occupant(self, netlink: &Netlink, interface: &Interface) -> Option<u32> {
        if self == Self::Xdp {
            return interface.xdp;
        }
        let answers = netlink.request(Message::GetTrafficFilter(self.filter(interface.index)), 0);
        let filter = find!(answers.ok()?, Message::NewTrafficFilter(filter) => filter)?;
        let options = find!(filter.attributes, TcAttribute::Options(options) => options)?;
        find!(options, TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => id)
    }

    /// A fixed priority and handle make a restart replace our filter, not add a second.
    fn filter(self, interface: u32) -> TcMessage {
        let (direction, priority) = match self {
            Self::Agent => (TcHandle::MIN_INGRESS, 48_u32),
            Self::Egress => (TcHandle::MIN_EGRESS, 49),
            _ => (TcHandle::MIN_INGRESS, 49),
        };
        let mut filter = TcMessage::with_index(interface.cast_signed());
        filter.header.parent = TcHandle { major: u16::MAX, minor: direction };
        filter.header.handle = TcHandle { major: 0, minor: HANDLE };
        filter.header.info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        filter.attributes.push(TcAttribute::Kind("bpf".into()));
        filter
    }
}

/// Only in the driver: the kernel's generic XDP is slower than TC, and undoes GRO.
fn set_xdp(netlink: &Netlink, interface: u32, program: i32) -> io::Result<()> {
    const IN_DRIVER: u32 = 1 << 2;
    let mut link = LinkMessage::default();
    link.header.index = interface;
    link.attributes.push(LinkAttribute::Xdp(vec![LinkXdp::Fd(program), LinkXdp::Flags(IN_DRIVER)]));
    netlink.request(Message::SetLink(link), 0).map(drop)
}
