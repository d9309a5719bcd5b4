//! Finds the backends that would send a flow round in a circle, through this balancer's listeners.

use super::{roster::Entry, service::Service};
use ipnet::IpNet;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

/// A service's backends that would make a loop, each with the reason.
pub(super) type Loops = BTreeMap<SocketAddr, String>;

/// The loops of each service, on a host with the addresses `own`.
///
/// One service may name another, so a loop can have several steps. Only the step that closes it
/// is blamed. The file's backends come first, then those of commands, then those of DNS.
pub(super) fn find(services: &[Service], own: &[IpNet]) -> Vec<Loops> {
    let mut steps = steps(services, own);
    steps.sort_by_key(|step| (step.entry.is_from_dns(), step.entry.by_command));
    let mut loops = vec![Loops::new(); services.len()];
    let mut leads_to = vec![BTreeSet::new(); services.len()];
    for Step { from, to, address, .. } in steps {
        if !reaches(&leads_to, to, from) {
            leads_to[from].insert(to);
            continue;
        }
        let what = match from == to {
            true => "the service's own address".into(),
            false => format!("service {:?}, which leads back here", services[to].config.name),
        };
        loops[from].insert(address, format!("{address} is {what}, so flows would loop"));
    }
    loops
}

/// A backend of the service `from` that is the listener of the service `to`.
struct Step<'a> {
    from: usize,
    to: usize,
    address: SocketAddr,
    entry: &'a Entry,
}

fn steps<'a>(services: &'a [Service], own: &[IpNet]) -> Vec<Step<'a>> {
    // NAT has a listener too, for clients on this host.
    let listening =
        || services.iter().zip(0..).filter(|(s, _)| !s.config.forward.is_direct_return());
    let listeners: HashMap<_, _> =
        listening().map(|(s, index)| ((s.config.protocol, s.config.listen), index)).collect();
    let is_own = |ip: IpAddr| ip.is_loopback() || own.iter().any(|network| network.contains(&ip));
    let mut steps = Vec::new();
    for (service, from) in listening() {
        for entry in service.roster.entries.iter().filter(|entry| !entry.removed) {
            let Some(address) = entry.backend.target.address() else { continue };
            let on = |ip: IpAddr| {
                listeners.get(&(service.config.protocol, SocketAddr::new(ip, address.port())))
            };
            let v4 = || on(Ipv4Addr::UNSPECIFIED.into()).filter(|_| address.is_ipv4());
            let wildcard = || v4().or_else(|| on(Ipv6Addr::UNSPECIFIED.into()));
            let to = on(address.ip()).or_else(|| wildcard().filter(|_| is_own(address.ip())));
            steps.extend(to.map(|&to| Step { from, to, address, entry }));
        }
    }
    steps
}

fn reaches(leads_to: &[BTreeSet<usize>], start: usize, goal: usize) -> bool {
    let (mut seen, mut next) = (BTreeSet::from([start]), vec![start]);
    while let Some(service) = next.pop() {
        next.extend(leads_to[service].iter().filter(|&&to| seen.insert(to)));
    }
    seen.contains(&goal)
}
