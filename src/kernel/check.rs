//! Finds what would keep this host from forwarding, and says how to fix it.

use super::{
    attach,
    hops::{Hops, Surveyed},
    pins, programs,
    store::ids,
};
use crate::{
    config::{self, Config, ForwardMode, Keyword},
    host::{
        self, Interface, Interfaces, announce,
        netlink::Netlink,
        routes::{NoRoute, Route},
    },
};
use anyhow::ensure;
use maglev_packet::{
    state::{backend::FIRST_PORT, chain},
    wire::{Address, gue_chain},
};
use rustix::thread::CapabilitySet;
use std::{collections::BTreeSet, net::IpAddr};

/// The fewest source ports with which NAT will start.
const FEWEST_PORTS: u16 = 1024;

/// What an examination of the host found.
#[derive(Default)]
pub struct Findings {
    /// These stop the balancer or its traffic.
    pub problems: BTreeSet<String>,
    /// These may cost some traffic.
    pub warnings: BTreeSet<String>,
}

pub(super) fn interfaces(
    config: &config::PacketSettings,
    interfaces: &Interfaces,
) -> anyhow::Result<()> {
    config.interfaces.iter().flatten().try_for_each(|name| interfaces.ethernet(name).map(drop))?;
    ensure!(
        !attach::client_side(config, interfaces).is_empty(),
        "no Ethernet interface has an address: name those that clients arrive by in [packet] interfaces"
    );
    Ok(())
}

/// Why this host can never serve `service` as it is configured. A missing route may yet come.
pub(super) fn obstacles(
    service: &config::ServiceConfig,
    routes: &[Surveyed],
    interfaces: &Interfaces,
) -> Vec<String> {
    let mut found = Vec::new();
    for (backend, route) in routes {
        match route {
            Err(NoRoute::Unreachable) => {}
            Err(why) => found.push(format!("backend {backend}: {why}")),
            Ok(route) if service.mode() == ForwardMode::L2 && route.via.address != *backend => {
                found.push(format!(
                    "backend {backend} is behind the router {}, and forward = \"l2\" reaches only \
                 neighbours: use a tunnel",
                    route.via.address
                ))
            }
            Ok(_) => {}
        }
    }
    for pair in routes.windows(2) {
        if let [(backend, Ok(one)), (same, Ok(other))] = pair
            && backend == same
            && one.via != other.via
        {
            found.push(format!(
                "the host reaches backend {backend} by one route from {} and by another from {}: \
                 list only source_addresses that share a route",
                one.source, other.source
            ));
        }
    }
    let (local, address) = (interfaces.local_addresses(), service.listener.ip());
    if service.forwarding.announces_address() && !local.contains(&address) {
        found
            .extend(announce::segment_of(interfaces, address).err().map(|error| error.to_string()));
    }
    let is_hosts_own = |i: &Interface| {
        i.mac.is_some()
            && i.addresses
                .iter()
                .find(|a| a.is_global && a.network.addr().is_ipv4() == address.is_ipv4())
                .is_some_and(|a| a.network.addr() == address)
    };
    if service.listener.has_every_port() && interfaces.iter().any(is_hosts_own) {
        found.push(format!(
            "every port of {address} would include this host's own connections: give the service an address of its own"
        ));
    }
    let sources = service.forwarding.source_addresses();
    let shares_ports = sources.is_empty() || sources.iter().any(|source| local.contains(source));
    if service.mode() == ForwardMode::Nat
        && !service.forwarding.preserves_client()
        && shares_ports
        && let Ok((first, last)) = host::own_ports()
        && first.saturating_sub(FIRST_PORT) + (u16::MAX - last) < FEWEST_PORTS
    {
        found.push(format!(
            "NAT needs source ports that the host leaves alone, and the host takes {first} to {last}: \
             narrow net.ipv4.ip_local_port_range, or give source_addresses that are only routed here"
        ));
    }
    found
}

/// Examines the host for the packet path's services, and changes nothing.
pub fn examine(config: &Config) -> anyhow::Result<Findings> {
    let mut found = Findings::default();
    let services: Vec<_> = config.services.iter().filter(|s| s.mode().is_packet()).collect();
    if services.is_empty() {
        return Ok(found);
    }
    let netlink = Netlink::open()?;
    let all = Interfaces::read(&netlink)?;
    let packet = &config.packet;
    let failures = [programs::check_privileges(), interfaces(packet, &all), pin_dir(packet)];
    found
        .problems
        .extend(failures.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));

    let client_side: Vec<_> =
        attach::client_side(packet, &all).into_iter().filter_map(|i| all.get(i)).collect();
    if packet.hook == config::Hook::Xdp {
        client_side.iter().for_each(|interface| xdp(interface, &mut found));
    }
    // Clients on the Internet send no more than 1,500 bytes, however large the frames here.
    let arriving = client_side.iter().map(|interface| interface.mtu.min(1500)).max().unwrap_or(0);
    let mut hops = Hops::default();
    for service in services {
        let about = |text| format!("service {:?}: {text}", service.name);
        let routes = hops.survey(&netlink, &all, service);
        let ends_flows =
            service.pool.on_down == config::OnDown::Close || service.pool.drain_timeout.is_some();
        if service.mode() == ForwardMode::Nat
            && ends_flows
            && !programs::holds(CapabilitySet::NET_RAW)
        {
            let text = "resetting both ends of a connection takes CAP_NET_RAW: grant it";
            found.warnings.insert(about(text.into()));
        }
        found.problems.extend(obstacles(service, &routes, &all).into_iter().map(about));
        for (to, route) in routes {
            let warning =
                route.ok().and_then(|route| headroom(service, &all, to, &route, arriving));
            found.warnings.extend(warning.map(about));
        }
    }
    Ok(found)
}

fn pin_dir(config: &config::PacketSettings) -> anyhow::Result<()> {
    let folder = pins::pin_folder(config.pin_dir.as_deref())?;
    ensure!(
        config.pin_dir.is_none() || pins::is_bpf_fs(&folder),
        "pin_dir is not in a BPF file system: `mount -t bpf bpf DIR` makes one"
    );
    Ok(())
}

fn xdp(interface: &Interface, found: &mut Findings) {
    let name = &interface.name;
    match interface.kind.as_deref() {
        None | Some("bond") => {}
        Some("veth") => drop(found.warnings.insert(format!(
            "{name} is a veth, on which XDP loses packets unless its peer has GRO on and senders have \
             checksum offload off (`ethtool -K DEV gro on tx off`): hook = \"tc\" needs neither"
        ))),
        Some(kind) => drop(found.problems.insert(format!("{name} ({kind}) has no native XDP: set hook = \"tc\""))),
    }
    let is_foreign = |id| programs::loaded(id).is_some() && !attach::is_our_xdp(None, id);
    if let Some(id) = interface.xdp.filter(|&id| is_foreign(id)) {
        found.problems.insert(attach::xdp_is_taken(interface, id));
    }
}

/// Asks for a larger MTU if a full-size packet would not fit on its way to a backend.
fn headroom(
    service: &config::ServiceConfig,
    all: &Interfaces,
    to: IpAddr,
    route: &Route,
    arriving: u32,
) -> Option<String> {
    let family = Address::from(to).family();
    let chain =
        if service.has_second_chance() { gue_chain::len(chain::MAX_LEN, family) } else { 0 };
    let needed = arriving + (ids::mode(service.mode())?.overhead(family) + chain) as u32;
    let (name, mtu, forward) =
        (&all.get(route.via.interface)?.name, route.mtu, service.mode().word());
    (mtu < needed).then(|| {
        format!(
            "the MTU by {name} is {mtu}, and {forward} needs {needed} for a full-size packet: raise it \
             on the whole way to the backends. Until then senders are told to send less, and \
             packets without the don't-fragment bit are dropped"
        )
    })
}
