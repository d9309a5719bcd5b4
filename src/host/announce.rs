//! Makes the host answer for service addresses on its own segments.
//!
//! The address is added to the interface, so the kernel answers ARP and neighbour solicitations,
//! with or without a daemon. A mark on the address says that it is ours to remove.

use super::{Interface, Interfaces, family, frames::Sender, netlink::Netlink};
use anyhow::Context;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressFlags, AddressMessage, AddressProtocol, CacheInfo},
};
use pnet::{
    packet::{
        arp::{ArpHardwareTypes, ArpOperations, MutableArpPacket},
        ethernet::{EtherTypes, MutableEthernetPacket},
        icmpv6::{
            Icmpv6Types,
            ndp::{MutableNeighborAdvertPacket, NdpOption, NdpOptionTypes, NeighborAdvertFlags},
        },
    },
    util::MacAddr,
};
use socket2::{Domain, Protocol, Socket, Type};
use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6},
    time::{Duration, Instant},
};

/// The mark: `ip -d address` shows it as "proto 0x6d".
pub const PROTOCOL: u8 = 0x6d;

fn is_on_segment(interface: &Interface, address: IpAddr) -> bool {
    let mut own = interface.addresses.iter().filter(|own| !own.is_announced);
    interface.mac.is_some() && own.any(|own| own.network.contains(&address))
}

/// The interface on whose segment `address` lies.
pub fn segment_of(interfaces: &Interfaces, address: IpAddr) -> anyhow::Result<&Interface> {
    interfaces.iter().find(|interface| is_on_segment(interface, address)).with_context(|| {
        format!("{address} is in no interface's subnet: route it here, without announce_address")
    })
}

/// RFC 5227 2.3: each announcement is made twice, two seconds apart.
const REPEATS: u8 = 2;
const REPEAT_AFTER: Duration = Duration::from_secs(2);

/// Keeps the announced addresses on the host, and the neighbours informed.
#[derive(Default)]
pub struct Announcer(HashMap<IpAddr, AnnouncementState>);

struct AnnouncementState {
    /// The interface, its Ethernet address and how often its carrier had changed.
    link: (u32, Option<[u8; 6]>, u32),
    times: u8,
    at: Option<Instant>,
}

impl Announcer {
    /// Adds the `wanted` addresses that the host lacks, and removes those of ours that are not
    /// wanted. Returns what could not be done.
    pub fn keep(
        &mut self,
        netlink: &Netlink,
        interfaces: &Interfaces,
        wanted: &BTreeSet<IpAddr>,
    ) -> Vec<anyhow::Error> {
        let (mut errors, mut holders) = (Vec::new(), HashMap::new());
        for interface in interfaces.iter() {
            let ours = interface.addresses.iter().filter(|own| own.is_announced);
            for address in ours.map(|own| own.network.addr()) {
                // While its subnet is on no interface, an address stays where it is.
                let has_moved =
                    !is_on_segment(interface, address) && segment_of(interfaces, address).is_ok();
                if wanted.contains(&address) && !has_moved {
                    holders.insert(address, interface);
                    continue;
                }
                let removed = netlink.request(Message::DelAddress(message(interface, address)), 0);
                let about = || format!("cannot remove {address} from {}", interface.name);
                errors.extend(removed.with_context(about).err());
            }
        }
        self.0.retain(|address, _| holders.contains_key(address));
        for &address in wanted.iter().filter(|&&address| !interfaces.is_hosts_own(address)) {
            match holders
                .get(&address)
                .map_or_else(|| add(netlink, interfaces, address), |i| Ok(*i))
            {
                Ok(interface) => self.tell(interface, address),
                Err(error) => errors.push(error),
            }
        }
        errors
    }

    /// Tells the neighbours, if they may not know yet.
    fn tell(&mut self, interface: &Interface, address: IpAddr) {
        let link = (interface.index, interface.mac, interface.carrier_changes);
        let told = self.0.entry(address).or_insert(AnnouncementState { link, times: 0, at: None });
        if told.link != link || !interface.is_running {
            *told = AnnouncementState { link, times: 0, at: None };
        }
        let is_due = told.times < REPEATS && told.at.is_none_or(|at| at.elapsed() >= REPEAT_AFTER);
        if !is_due || !interface.is_running {
            return;
        }
        (told.times, told.at) = (told.times + 1, Some(Instant::now()));
        let sent = match address {
            IpAddr::V4(address) => tell_by_arp(interface, address),
            IpAddr::V6(address) => tell_by_advertisement(interface, address),
        };
        if let Err(error) = sent {
            tracing::warn!("cannot tell neighbours of {address}, which needs CAP_NET_RAW: {error}");
        }
    }
}

fn add<'a>(
    netlink: &Netlink,
    interfaces: &'a Interfaces,
    address: IpAddr,
) -> anyhow::Result<&'a Interface> {
    let interface = segment_of(interfaces, address)?;
    let added = netlink.request(Message::NewAddress(message(interface, address)), NLM_F_CREATE);
    added.with_context(|| format!("cannot add {address} to {}", interface.name))?;
    Ok(interface)
}

fn message(interface: &Interface, address: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(address);
    message.header.index = interface.index;
    message.header.prefix_len = if address.is_ipv4() { 32 } else { 128 };
    // Valid for ever but never preferred, so that the host's own connections do not come from it.
    let mut lifetime = CacheInfo::default();
    lifetime.ifa_valid = u32::MAX;
    message.attributes = vec![
        AddressAttribute::Local(address),
        AddressAttribute::CacheInfo(lifetime),
        AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
        AddressAttribute::Protocol(AddressProtocol::Other(PROTOCOL)),
    ];
    message
}

/// RFC 5227 2.3.
fn tell_by_arp(interface: &Interface, address: Ipv4Addr) -> io::Result<()> {
    let mac = MacAddr::from(interface.mac.unwrap_or_default());
    let mut frame = [0; 42];
    let mut arp = MutableArpPacket::new(&mut frame[14..]).expect("it fits");
    arp.set_hardware_type(ArpHardwareTypes::Ethernet);
    arp.set_protocol_type(EtherTypes::Ipv4);
    arp.set_hw_addr_len(6);
    arp.set_proto_addr_len(4);
    arp.set_operation(ArpOperations::Request);
    arp.set_sender_hw_addr(mac);
    arp.set_sender_proto_addr(address);
    arp.set_target_proto_addr(address);
    let mut ethernet = MutableEthernetPacket::new(&mut frame).expect("it fits");
    ethernet.set_destination(MacAddr::broadcast());
    ethernet.set_source(mac);
    ethernet.set_ethertype(EtherTypes::Arp);
    Sender::default().send(interface.index, 0, &frame)
}

/// RFC 4861 7.2.6.
fn tell_by_advertisement(interface: &Interface, address: Ipv6Addr) -> io::Result<()> {
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    let mut bytes = [0; 32];
    let mut advertisement = MutableNeighborAdvertPacket::new(&mut bytes).expect("it fits");
    advertisement.set_icmpv6_type(Icmpv6Types::NeighborAdvert);
    advertisement.set_flags(NeighborAdvertFlags::Override);
    advertisement.set_target_addr(address);
    let data = interface.mac.unwrap_or_default().into();
    advertisement.set_options(&[NdpOption {
        option_type: NdpOptionTypes::TargetLLAddr,
        length: 1,
        data,
    }]);
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
    socket.set_multicast_hops_v6(255)?;
    socket.set_multicast_loop_v6(false)?;
    socket.send_to(&bytes, &SocketAddrV6::new(ALL_NODES, 0, 0, interface.index).into()).map(drop)
}
