//! Finds the backends that would cause a loop, because they are this balancer's own listeners.

use super::{Control, backend_list::ListedBackend, service::ServiceState};
use crate::config::Listener;
use ipnet::IpNet;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
};

/// A service's backends that would make a loop, each with the reason.
pub(super) type Loops = BTreeMap<SocketAddr, String>;

impl Control {
    /// Fails if a backend that the file lists by address would make flows loop.
    pub fn check_loops(&self) -> Result<(), String> {
        let mut listed = self
            .looping_backends()
            .filter(|(entry, _)| !entry.by_command && !entry.is_discovered());
        listed.next().map_or(Ok(()), |(_, why)| Err(why))
    }

    /// A warning for each backend that is left out because flows would loop.
    pub fn loop_warnings(&self) -> impl Iterator<Item = String> {
        self.looping_backends().map(|(_, why)| why)
    }

    fn looping_backends(&self) -> impl Iterator<Item = (&ListedBackend, String)> {
        self.services.iter().filter(|service| !service.loops.is_empty()).flat_map(|service| {
            service.list.entries.iter().filter_map(|entry| {
                let why = service.loops.get(&entry.backend.target.address()?)?;
                Some((entry, format!("service {:?}: {why}", service.config.name)))
            })
        })
    }
}

/// The loops of each service, on a host with the addresses `own`.
///
/// A service may have another service as a backend, so a loop can have several steps. Only the
/// backend that completes the loop is reported. The config's backends are tried first, then those
/// of commands, then those of sources.
pub(super) fn find(services: &[ServiceState], own: &[IpNet]) -> Vec<Loops> {
    let mut steps = steps(services, own);
    steps.sort_by_key(|step| (step.entry.is_discovered(), step.entry.by_command));
    let mut loops = vec![Loops::new(); services.len()];
    let mut leads_to = vec![BTreeSet::new(); services.len()];
    for LoopStep { from, to, address, .. } in steps {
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
struct LoopStep<'a> {
    from: usize,
    to: usize,
    address: SocketAddr,
    entry: &'a ListedBackend,
}

fn steps<'a>(services: &'a [ServiceState], own: &[IpNet]) -> Vec<LoopStep<'a>> {
    // NAT has a listener too, for clients on this host.
    let listening =
        || services.iter().zip(0..).filter(|(s, _)| !s.config.mode().is_direct_return());
    let listeners: HashMap<_, _> =
        listening().map(|(s, index)| (s.config.listener, index)).collect();
    let is_own = |ip: IpAddr| ip.is_loopback() || own.iter().any(|network| network.contains(&ip));
    let mut steps = Vec::new();
    for (service, from) in listening() {
        for entry in service.list.entries.iter().filter(|entry| !entry.removed) {
            let Some(address) = entry.backend.target.address() else { continue };
            let to = Listener::covering(service.config.listener.protocol, address)
                .filter_map(|listener| listeners.get_key_value(&listener))
                .find(|(listener, _)| listener.ip() == address.ip() || is_own(address.ip()));
            steps.extend(to.map(|(_, &to)| LoopStep { from, to, address, entry }));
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
