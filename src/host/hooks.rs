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
const ALL_PROTOCOLS: u16 = (libc::ETH_P_ALL as u16).to_be();

/// A place for a program on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Xdp,
    Ingress,
    Egress,
    /// At ingress, ahead of a balancer on the same host.
    Agent,
}

/// The filters in one direction of one interface, as far as they concern one of ours.
#[derive(Default)]
pub struct Filters {
    /// Our filter's priority, and the id of its program.
    pub ours: Option<(u16, u32)>,
    /// The first filter of another tool's that runs before ours would. It may keep packets from it.
    rival: Option<Rival>,
}

#[derive(Clone, Copy)]
struct Rival {
    priority: u16,
    /// Whether ours can have the same priority. The newer of two then runs first.
    can_share: bool,
}

impl Place {
    /// Attaches `program` here, in place of whatever was, and ahead of other tools' filters.
    pub fn attach(self, netlink: &Netlink, interface: u32, program: BorrowedFd) -> io::Result<()> {
        if self == Self::Xdp {
            return set_xdp(netlink, interface, program.as_raw_fd());
        }
        let mut queue = TcMessage::with_index(interface.cast_signed());
        queue.header.handle = TcHandle { major: u16::MAX, minor: 0 };
        queue.header.parent = TcHandle::CLSACT;
        queue.attributes.push(TcAttribute::Kind("clsact".into()));
        netlink.request(Message::NewQueueDiscipline(queue), NLM_F_CREATE)?;

        let filters = self.filters(netlink, interface);
        let priority = self.priority(&filters);
        let mut filter = self.filter(interface, priority);
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName("maglev".into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        netlink.request(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE)?;
        match filters.ours {
            Some((old, _)) if old != priority => self.remove(netlink, interface, old),
            _ => Ok(()),
        }
    }

    pub fn detach(self, netlink: &Netlink, interface: u32) -> io::Result<()> {
        if self == Self::Xdp {
            return set_xdp(netlink, interface, -1);
        }
        let ours = self.filters(netlink, interface).ours;
        ours.map_or(Ok(()), |(priority, _)| self.remove(netlink, interface, priority))
    }

    fn remove(self, netlink: &Netlink, interface: u32, priority: u16) -> io::Result<()> {
        netlink.request(Message::DelTrafficFilter(self.filter(interface, priority)), 0).map(drop)
    }

    /// The id of the program that is here. At XDP it may be someone else's.
    pub fn occupant(self, netlink: &Netlink, interface: &Interface) -> Option<u32> {
        if self == Self::Xdp {
            return interface.xdp;
        }
        self.filters(netlink, interface.index).ours.map(|(_, program)| program)
    }

    pub fn filters(self, netlink: &Netlink, interface: u32) -> Filters {
        let mut question = TcMessage::with_index(interface.cast_signed());
        question.header.parent = self.filter(interface, 0).header.parent;
        let answers = netlink.dump(Message::GetTrafficFilter(question)).unwrap_or_default();
        // They come in the order in which they run. Each priority has a heading, with no handle.
        let all = answers.iter().filter_map(|answer| match answer {
            Message::NewTrafficFilter(filter) => Some(filter),
            _ => None,
        });
        let mut found = Filters::default();
        for TcMessage { header, attributes, .. } in all {
            let priority = (header.info >> 16) as u16;
            let is_bpf = attributes.contains(&TcAttribute::Kind("bpf".into()));
            let options = find!(attributes, TcAttribute::Options(options) => options);
            let program =
                options.and_then(|o| find!(o, TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => *id));
            let is_first_chain = find!(attributes, TcAttribute::Chain(1..) => ()).is_none();
            let is_ours = |handle| is_bpf && handle == u32::from(HANDLE);
            match u32::from(header.handle) {
                handle if is_ours(handle) && priority % 2 == self.usual_priority() % 2 => {
                    found.ours = program.map(|program| (priority, program));
                    return found;
                }
                handle if is_ours(handle) || is_bpf && handle == 0 => {}
                _ if is_first_chain => {
                    let can_share = is_bpf && header.info as u16 == ALL_PROTOCOLS;
                    found.rival.get_or_insert(Rival { priority, can_share });
                }
                _ => {}
            }
        }
        found.rival.take_if(|rival| rival.priority > self.usual_priority());
        found
    }

    /// The balancer's priorities are odd and the agent's even, which tells their filters apart.
    fn usual_priority(self) -> u16 {
        if self == Self::Agent { 48 } else { 49 }
    }

    /// The priority that our filter should have among `filters`.
    pub fn priority(self, filters: &Filters) -> u16 {
        let current = filters.ours.map_or(self.usual_priority(), |(priority, _)| priority);
        let Some(Rival { priority, can_share }) = filters.rival else { return current };
        let earlier = (1..priority).rev().chain(can_share.then_some(priority));
        earlier.into_iter().find(|earlier| earlier % 2 == current % 2).unwrap_or(current)
    }

    fn filter(self, interface: u32, priority: u16) -> TcMessage {
        let direction =
            if self == Self::Egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS };
        let mut filter = TcMessage::with_index(interface.cast_signed());
        filter.header.parent = TcHandle { major: u16::MAX, minor: direction };
        filter.header.handle = TcHandle { major: 0, minor: HANDLE };
        filter.header.info = u32::from(priority) << 16 | u32::from(ALL_PROTOCOLS);
        filter.attributes.push(TcAttribute::Kind("bpf".into()));
        filter
    }
}

impl Filters {
    /// The priority of another tool's filter that runs before ours.
    pub fn rival(&self) -> Option<u16> {
        self.rival.map(|rival| rival.priority)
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
