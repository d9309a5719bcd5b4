//! The routes that tell BIRD what to announce.
//!
//! They lie in a kernel table that the host does not route by. So they outlive BIRD and the daemon
//! but not a reboot, just as the packet path does.

use crate::{
    host::netlink::{Monitor, Netlink},
    sys::tun,
};
use anyhow::Context;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    link::{LinkFlags, LinkMessage},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType},
};
use std::{collections::BTreeMap, fs::File, io, net::IpAddr, thread, time::Duration};

/// Marks a route as ours: `ip route` shows it as "proto 109".
const PROTOCOL: u8 = 0x6d;

/// What serves an address, which decides whether its route outlives the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    /// The route points at an interface that the kernel removes when this process ends.
    Process,
    Kernel,
}

pub struct AnnouncedRoutes {
    netlink: Netlink,
    table: u32,
    /// As last read or changed. The carrier is unknown for a route on another process's interface.
    present: BTreeMap<IpAddr, Option<Carrier>>,
    lifeline: Option<(File, u32)>,
}

impl AnnouncedRoutes {
    /// Takes over the routes of an earlier run.
    pub fn open(table: u32) -> anyhow::Result<Self> {
        check(table)?;
        let mut routes = Self {
            netlink: Netlink::filtering()?,
            table,
            present: BTreeMap::new(),
            lifeline: None,
        };
        routes.read()?;
        Ok(routes)
    }

    fn read(&mut self) -> io::Result<()> {
        let lifeline = self.lifeline.as_ref().map(|(_, index)| *index);
        let carrier = |interface| match interface {
            None => Some(Carrier::Kernel),
            _ => (interface == lifeline).then_some(Carrier::Process),
        };
        let found = ours(&self.netlink, Some(self.table))?.into_iter();
        self.present = found.map(|route| (route.address, carrier(route.interface))).collect();
        Ok(())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.present.keys().copied()
    }

    /// Reads the table, and leaves only the `wanted` routes in it.
    /// One without a carrier stays as it is, present or absent.
    pub fn update(&mut self, wanted: &BTreeMap<IpAddr, Option<Carrier>>) -> anyhow::Result<()> {
        self.read().context("cannot read the announced routes")?;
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
        let added = self.netlink.request(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE);
        // Its interface may have been removed or set down. The next try makes another.
        self.lifeline.take_if(|_| added.is_err() && carrier == Carrier::Process);
        Ok(added.map(drop)?)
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
    let netlink = Netlink::filtering()?;
    ours(&netlink, None)?.into_iter().try_for_each(|Found { table, address, .. }| {
        remove(&netlink, table, address).with_context(|| format!("cannot withdraw {address}"))
    })
}

/// Calls `changed` soon after each change of the host's routes, until it returns false.
pub fn watch(changed: impl Fn() -> bool + Send + 'static) -> io::Result<()> {
    /// Bounds the work on a host whose routes never rest.
    const REST: Duration = Duration::from_millis(50);
    let monitor = Monitor::open()?;
    let watch = move || {
        while monitor.wait_for_change().is_ok() && changed() {
            thread::sleep(REST);
        }
    };
    thread::Builder::new().name("maglev-routes".into()).spawn(watch).map(drop)
}

struct Found {
    table: u32,
    address: IpAddr,
    /// Nothing for a route that outlives the daemon.
    interface: Option<u32>,
}

/// Our routes, in one table or in all. The kernel does the choosing, since BGP may have put a
/// million others there.
fn ours(netlink: &Netlink, table: Option<u32>) -> io::Result<Vec<Found>> {
    let read = |message| {
        let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else {
            return None;
        };
        let (mut table, mut address, mut interface) = (None, None, None);
        for attribute in attributes {
            match attribute {
                RouteAttribute::Table(number) => table = Some(number),
                RouteAttribute::Destination(RouteAddress::Inet(to)) => address = Some(to.into()),
                RouteAttribute::Destination(RouteAddress::Inet6(to)) => address = Some(to.into()),
                RouteAttribute::Oif(index) if header.kind == RouteType::Unicast => {
                    interface = Some(index)
                }
                _ => {}
            }
        }
        let found = Found { table: table?, address: address?, interface };
        (u8::from(header.protocol) == PROTOCOL).then_some(found)
    };
    let mut question = RouteMessage::default();
    question.header.protocol = RouteProtocol::from(PROTOCOL);
    question.attributes.extend(table.map(RouteAttribute::Table));
    let all = netlink.dump(Message::GetRoute(question))?;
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
