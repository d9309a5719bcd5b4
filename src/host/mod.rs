//! What the host says about its network, and the few changes that the packet path makes to it.

pub mod announce;
pub mod frames;
pub mod hooks;
pub mod netlink;
pub mod offloads;
pub mod routes;

use anyhow::Context;
use ipnet::IpNet;
use netlink::Netlink;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage, AddressProtocol, AddressScope},
    link::{
        InfoData, InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp,
    },
};
use std::{
    collections::{BTreeMap, HashSet},
    io,
    net::IpAddr,
};

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// `veth`, `bridge` and so on; nothing for a real card.
    pub kind: Option<String>,
    /// Nothing unless its frames are Ethernet's.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    /// For a VLAN, the interface that carries it and its id.
    pub vlan: Option<(u32, u16)>,
    /// The interface that it is made on, as a VLAN or a macvlan is.
    pub parent: Option<u32>,
    /// The bond or the bridge that it is a port of.
    pub controller: Option<u32>,
    /// Whether it is up and has a carrier.
    pub is_running: bool,
    pub carrier_changes: u32,
    /// The id of its XDP program.
    pub xdp: Option<u32>,
    pub addresses: Vec<InterfaceAddress>,
}

#[derive(Clone, Copy, Debug)]
pub struct InterfaceAddress {
    pub network: IpNet,
    pub is_global: bool,
    /// The packet path added it.
    pub is_announced: bool,
}

/// The host's interfaces at one moment.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    all: BTreeMap<u32, Interface>,
    addresses: HashSet<IpAddr>,
}

impl Interfaces {
    pub fn read(netlink: &Netlink) -> io::Result<Self> {
        let mut all = BTreeMap::new();
        for message in netlink.dump(Message::GetLink(LinkMessage::default()))? {
            if let Message::NewLink(link) = message {
                all.insert(link.header.index, Interface::from(link));
            }
        }
        for message in netlink.dump(Message::GetAddress(AddressMessage::default()))? {
            if let Message::NewAddress(address) = message
                && let Some(interface) = all.get_mut(&address.header.index)
            {
                interface.addresses.extend(InterfaceAddress::new(&address));
            }
        }
        let addresses = all.values().flat_map(|interface| &interface.addresses);
        Ok(Self { addresses: addresses.map(|address| address.network.addr()).collect(), all })
    }

    pub fn get(&self, index: u32) -> Option<&Interface> {
        self.all.get(&index)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Interface> {
        self.all.values()
    }

    /// The Ethernet interface called `name`.
    pub fn ethernet(&self, name: &str) -> anyhow::Result<&Interface> {
        let found = self.iter().find(|interface| interface.name == name).with_context(|| {
            let names: Vec<_> = self.iter().filter(|i| i.mac.is_some()).map(|i| &*i.name).collect();
            format!("no interface is named {name:?}: this host has {names:?}")
        })?;
        anyhow::ensure!(
            found.mac.is_some(),
            "{name} is not an Ethernet interface, as the packet path needs"
        );
        Ok(found)
    }

    /// Whether the host holds `address`, and not because a service announces it.
    pub fn is_hosts_own(&self, address: IpAddr) -> bool {
        let mut all = self.iter().flat_map(|interface| &interface.addresses);
        all.any(|own| own.network.addr() == address && !own.is_announced)
    }

    pub fn local_addresses(&self) -> &HashSet<IpAddr> {
        &self.addresses
    }
}

impl From<LinkMessage> for Interface {
    fn from(link: LinkMessage) -> Self {
        let mut interface = Self { index: link.header.index, ..Self::default() };
        interface.is_running = link.header.flags.contains(LinkFlags::Running);
        let is_ethernet = link.header.link_layer_type == LinkLayerType::Ether;
        let (mut parent, mut vlan, mut parent_is_elsewhere) = (None, None, false);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name = name,
                LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
                LinkAttribute::Address(mac) if is_ethernet => interface.mac = mac.try_into().ok(),
                LinkAttribute::Link(index) => parent = Some(index),
                LinkAttribute::Controller(index) => interface.controller = Some(index),
                LinkAttribute::CarrierChanges(count) => interface.carrier_changes = count,
                LinkAttribute::LinkNetNsId(_) => parent_is_elsewhere = true,
                LinkAttribute::Xdp(details) => {
                    interface.xdp = find!(details, LinkXdp::ProgId(id) => id)
                }
                LinkAttribute::LinkInfo(details) => {
                    interface.kind = find!(&details, LinkInfo::Kind(kind) => kind.to_string());
                    let details =
                        find!(details, LinkInfo::Data(InfoData::Vlan(details)) => details);
                    vlan = find!(details.unwrap_or_default(), InfoVlan::Id(id) => id);
                }
                _ => {}
            }
        }
        interface.parent = parent.filter(|_| !parent_is_elsewhere);
        interface.vlan = interface.parent.zip(vlan);
        interface
    }
}

impl InterfaceAddress {
    fn new(message: &AddressMessage) -> Option<Self> {
        let attributes = &message.attributes;
        // On a point-to-point link, `Address` is the other end's.
        let address = find!(attributes, AddressAttribute::Local(ip) => *ip)
            .or(find!(attributes, AddressAttribute::Address(ip) => *ip))?;
        let ours = AddressAttribute::Protocol(AddressProtocol::Other(announce::PROTOCOL));
        Some(Self {
            network: IpNet::new(address, message.header.prefix_len).ok()?,
            is_global: message.header.scope == AddressScope::Universe,
            is_announced: attributes.contains(&ours),
        })
    }
}

/// What the first of some netlink attributes to match a pattern holds.
macro_rules! find {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.into_iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
}
use find;

fn family(address: IpAddr) -> netlink_packet_route::AddressFamily {
    use netlink_packet_route::AddressFamily::{Inet, Inet6};
    if address.is_ipv4() { Inet } else { Inet6 }
}

/// The first and last port that the host gives to its own connections.
pub fn own_ports() -> anyhow::Result<(u16, u16)> {
    const FILE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
    let text = std::fs::read_to_string(FILE).context(FILE)?;
    let (first, last) = text.trim().split_once('\t').context(FILE)?;
    Ok((first.parse()?, last.parse()?))
}
