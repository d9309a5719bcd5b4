//! The routes that tell BIRD what to announce.
//!
//! They lie in a kernel table that the host does not route by. So they outlive BIRD and the daemon
//! but not a reboot, just as the packet path does.

use crate::{kernel::Netlink, sys::tun};
use anyhow::Context;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    link::{LinkFlags, LinkMessage},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType},
};
use std::{collections::BTreeMap, fs::File, io, net::IpAddr};

/// Marks a route as ours: `ip route` shows it as "proto 109".
const PROTOCOL: u8 = 0x6d;

/// What serves an address, which decides whether its route outlives the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    /// The route points at an interface that the kernel removes when this process ends.
    Process,
    Kernel,
}

pub struct Routes {
    netlink: Netlink,
    table: u32,
    /// The carrier is unknown for a route that was found.
    present: BTreeMap<IpAddr, Option<Carrier>>,
    lifeline: Option<(File, u32)>,
}

impl Routes {
    /// Takes over the routes of an earlier run.
    pub fn open(table: u32) -> anyhow::Result<Self> {
        check(table)?;
        let mut routes =
            Self { netlink: Netlink::open()?, table, present: BTreeMap::new(), lifeline: None };
        routes.read()?;
        Ok(routes)
    }

    /// Looks again at what the table holds, after another process has had it.
    pub fn read(&mut self) -> io::Result<()> {
        let found = ours(&self.netlink)?.into_iter().filter(|&(table, _)| table == self.table);
        self.present = found.map(|(_, address)| (address, None)).collect();
        Ok(())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.present.keys().copied()
    }

    /// Leaves only the `wanted` routes. One without a carrier stays as it is, present or absent.
    pub fn keep(&mut self, wanted: &BTreeMap<IpAddr, Option<Carrier>>) -> anyhow::Result<()> {
        for address in self.addresses().filter(|a| !wanted.contains_key(a)).collect::<Vec<_>>() {
            remove(&self.netlink, self.table, address)
                .with_context(|| format!("cannot withdraw {address}"))?;
            self.present.remove(&address);
        }
        for (&address, &wish) in wanted {
            if let Some(carrier) = wish.filter(|_| self.present.get(&address) != Some(&wish)) {
                self.add(address, carrier).with_context(|| format!("cannot announce {address}"))?;
                self.present.insert(address, wish);
            }
        }
        Ok(())
    }

    fn add(&mut self, address: IpAddr, carrier: Carrier) -> anyhow::Result<()> {
        let mut route = message(self.table, address);
        route.header.kind = RouteType::BlackHole;
        if carrier == Carrier::Process {
            route.header.kind = RouteType::Unicast;
            route.attributes.push(RouteAttribute::Oif(self.lifeline()?));
        }
        self.netlink.request(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)?;
        Ok(())
    }

    fn lifeline(&mut self) -> anyhow::Result<u32> {
        if let Some((_, index)) = self.lifeline {
            return Ok(index);
        }
        let (file, index) = tun::open("maglev%d").context("a proxy's route needs /dev/net/tun")?;
        let mut link = LinkMessage::default();
        link.header.index = index;
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.netlink.request(Message::SetLink(link), 0)?;
        self.lifeline = Some((file, index));
        Ok(index)
    }
}

/// Fails unless we may change routes, which removing one that is never there shows.
pub fn check(table: u32) -> anyhow::Result<()> {
    remove(&Netlink::open()?, table, IpAddr::from([0; 4]))
        .context("`route_table` under [fleet] needs root or CAP_NET_ADMIN")
}

/// Removes every route that a balancer has left in this network namespace.
pub fn clear() -> anyhow::Result<()> {
    let netlink = Netlink::open()?;
    ours(&netlink)?.into_iter().try_for_each(|(table, address)| {
        remove(&netlink, table, address).with_context(|| format!("cannot withdraw {address}"))
    })
}

/// The table and the address of each of our routes.
fn ours(netlink: &Netlink) -> io::Result<Vec<(u32, IpAddr)>> {
    let read = |message| {
        let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else {
            return None;
        };
        let (mut table, mut address) = (None, None);
        for attribute in attributes {
            match attribute {
                RouteAttribute::Table(number) => table = Some(number),
                RouteAttribute::Destination(RouteAddress::Inet(to)) => address = Some(to.into()),
                RouteAttribute::Destination(RouteAddress::Inet6(to)) => address = Some(to.into()),
                _ => {}
            }
        }
        table.zip(address).filter(|_| u8::from(header.protocol) == PROTOCOL)
    };
    let all = netlink.dump(Message::GetRoute(RouteMessage::default()))?;
    Ok(all.into_iter().filter_map(read).collect())
}

fn remove(netlink: &Netlink, table: u32, address: IpAddr) -> io::Result<()> {
    let mut route = message(table, address);
    route.header.scope = RouteScope::NoWhere;
    let Err(error) = netlink.request(Message::DelRoute(route), 0) else { return Ok(()) };
    // A missing route or table is ESRCH, which the kernel's own words may have replaced.
    let is_absent = error.kind() == io::Error::from_raw_os_error(libc::ESRCH).kind();
    if is_absent { Ok(()) } else { Err(error) }
}

fn message(table: u32, address: IpAddr) -> RouteMessage {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.destination_prefix_length) = match address {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    route.header.protocol = RouteProtocol::from(PROTOCOL);
    route.attributes =
        vec![RouteAttribute::Table(table), RouteAttribute::Destination(address.into())];
    route
}
