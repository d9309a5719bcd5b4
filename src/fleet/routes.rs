//! The routes that tell BIRD what to announce.
//!
//! They are in a kernel routing table that the host itself does not use. Like the packet path, they
//! last through a restart of BIRD or of the daemon, but not through a reboot.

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

/// Whether a route outlives the daemon. That depends on which data plane serves its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteLifetime {
    /// For the proxy. The route points at an interface that the kernel removes when this process
    /// ends.
    Process,
    /// For the packet path, which keeps forwarding without the daemon.
    Kernel,
}

pub struct AnnouncedRoutes {
    netlink: Netlink,
    table: u32,
    /// As last read or changed. The lifetime is unknown for a route on another process's interface.
    present: BTreeMap<IpAddr, Option<RouteLifetime>>,
    tun_device: Option<(File, u32)>,
}

impl AnnouncedRoutes {
    /// Takes over the routes of an earlier run.
    pub fn open(table: u32) -> anyhow::Result<Self> {
        check(table)?;
        let mut routes = Self {
            netlink: Netlink::filtering()?,
            table,
            present: BTreeMap::new(),
            tun_device: None,
        };
        routes.read()?;
        Ok(routes)
    }

    fn read(&mut self) -> io::Result<()> {
        let tun_device = self.tun_device.as_ref().map(|(_, index)| *index);
        let lifetime = |interface| match interface {
            None => Some(RouteLifetime::Kernel),
            _ => (interface == tun_device).then_some(RouteLifetime::Process),
        };
        let found = own_routes(&self.netlink, Some(self.table))?.into_iter();
        self.present = found.map(|route| (route.address, lifetime(route.interface))).collect();
        Ok(())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.present.keys().copied()
    }

    /// Reads the table, and leaves only the `wanted` routes in it.
    /// An address whose value is `None` is neither added nor removed.
    pub fn update(
        &mut self,
        wanted: &BTreeMap<IpAddr, Option<RouteLifetime>>,
    ) -> anyhow::Result<()> {
        self.read().context("cannot read the announced routes")?;
        for address in self.addresses().filter(|a| !wanted.contains_key(a)).collect::<Vec<_>>() {
            remove(&self.netlink, self.table, address)
                .with_context(|| format!("cannot withdraw {address}"))?;
            self.present.remove(&address);
        }
        for (&address, &wanted) in wanted {
            if let Some(lifetime) = wanted.filter(|_| self.present.get(&address) != Some(&wanted)) {
                self.add(address, lifetime)
                    .with_context(|| format!("cannot announce {address}"))?;
                self.present.insert(address, wanted);
            }
        }
        Ok(())
    }

    fn add(&mut self, address: IpAddr, lifetime: RouteLifetime) -> anyhow::Result<()> {
        let mut route = message(self.table, address);
        route.header.kind = RouteType::BlackHole;
        if lifetime == RouteLifetime::Process {
            route.header.kind = RouteType::Unicast;
            route.attributes.push(RouteAttribute::Oif(self.tun_device()?));
        }
        let added = self.netlink.request(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE);
        // Its interface may have been removed or set down. The next try makes another.
        self.tun_device.take_if(|_| added.is_err() && lifetime == RouteLifetime::Process);
        Ok(added.map(drop)?)
    }

    fn tun_device(&mut self) -> anyhow::Result<u32> {
        if let Some((_, index)) = self.tun_device {
            return Ok(index);
        }
        let (file, index) = tun::open("maglev%d").context("a proxy's route needs /dev/net/tun")?;
        let mut link = LinkMessage::default();
        link.header.index = index;
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.netlink.request(Message::SetLink(link), 0)?;
        self.tun_device = Some((file, index));
        Ok(index)
    }
}

/// Fails unless this process may change routes. It tests that by removing a route that never
/// exists.
pub fn check(table: u32) -> anyhow::Result<()> {
    remove(&Netlink::open()?, table, IpAddr::from([0; 4]))
        .context("`route_table` under [fleet] needs root or CAP_NET_ADMIN")
}

/// Removes every route that a balancer has left in this network namespace.
pub fn clear() -> anyhow::Result<()> {
    let netlink = Netlink::filtering()?;
    own_routes(&netlink, None)?.into_iter().try_for_each(|OwnRoute { table, address, .. }| {
        remove(&netlink, table, address).with_context(|| format!("cannot withdraw {address}"))
    })
}

/// Calls `changed` soon after each change of the host's routes, until it returns false.
pub fn watch(changed: impl Fn() -> bool + Send + 'static) -> io::Result<()> {
    /// Limits the work on a host whose routes change all the time.
    const MIN_INTERVAL: Duration = Duration::from_millis(50);
    let monitor = Monitor::open()?;
    let watch = move || {
        while monitor.wait_for_change().is_ok() && changed() {
            thread::sleep(MIN_INTERVAL);
        }
    };
    thread::Builder::new().name("maglev-routes".into()).spawn(watch).map(drop)
}

struct OwnRoute {
    table: u32,
    address: IpAddr,
    /// `None` for a route that outlives the daemon.
    interface: Option<u32>,
}

/// Our routes, in one table or in all. The kernel filters them, since BGP may have put a
/// million others there.
fn own_routes(netlink: &Netlink, table: Option<u32>) -> io::Result<Vec<OwnRoute>> {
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
        let found = OwnRoute { table: table?, address: address?, interface };
        (u8::from(header.protocol) == PROTOCOL).then_some(found)
    };
    let mut request = RouteMessage::default();
    request.header.protocol = RouteProtocol::from(PROTOCOL);
    request.attributes.extend(table.map(RouteAttribute::Table));
    let all = netlink.dump(Message::GetRoute(request))?;
    Ok(all.into_iter().filter_map(read).collect())
}

fn remove(netlink: &Netlink, table: u32, address: IpAddr) -> io::Result<()> {
    let mut route = message(table, address);
    route.header.scope = RouteScope::NoWhere;
    let Err(error) = netlink.request(Message::DelRoute(route), 0) else { return Ok(()) };
    // A missing route or table is ESRCH. The error may hold the kernel's message in place of that
    // number, so only its kind is compared.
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
