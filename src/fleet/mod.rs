//! One balancer among many: which addresses it announces, and what it first learns from its peers.

pub mod peers;
pub mod routes;

use crate::snapshot::{ServiceSnapshot, Snapshot};
use routes::RouteLifetime;
use std::{collections::BTreeMap, net::IpAddr};

/// The addresses to announce, each with the kind of route that it needs. An address is announced
/// if one of its services has a live backend and a working data plane.
///
/// The kind is `None` while one of the address's services is not `prepared`. Its route is then
/// neither added nor removed, so that a restart or a new service does not make it flap.
pub fn wanted_routes(
    snapshot: &Snapshot,
    prepared: impl Fn(&ServiceSnapshot) -> bool,
    has_packet_path: bool,
) -> BTreeMap<IpAddr, Option<RouteLifetime>> {
    let mut wanted = BTreeMap::new();
    for service in &snapshot.services {
        let address = service.config.listener.ip();
        let lifetime = match service.config.mode().is_packet() {
            _ if address.is_unspecified() || address.is_loopback() => continue,
            true if !has_packet_path => continue,
            _ if !prepared(service) => None,
            _ if !is_live(service) => continue,
            true => Some(RouteLifetime::Kernel),
            false => Some(RouteLifetime::Process),
        };
        let so_far: &mut Option<RouteLifetime> = wanted.entry(address).or_insert(lifetime);
        *so_far = so_far.zip(lifetime).map(|(one, other)| one.max(other));
    }
    wanted
}

/// A draining backend counts: its connections still need the balancer.
pub fn is_live(service: &ServiceSnapshot) -> bool {
    service.backends.iter().any(|backend| backend.serving || !(backend.down || backend.checking))
}
