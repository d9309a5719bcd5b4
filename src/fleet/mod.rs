//! One balancer among many: which addresses it announces, and what it first learns from its peers.

pub mod peers;
pub mod routes;

use crate::snapshot::{ServiceSnapshot, Snapshot};
use routes::Carrier;
use std::{collections::BTreeMap, net::IpAddr};

/// The addresses to announce: those with a service that has a live backend, and whose data plane
/// is in place.
///
/// An address has no carrier while one of its services is not `prepared`. It then stays as it is,
/// so that neither a restart nor a new service makes a route flap.
pub fn wanted_routes(
    snapshot: &Snapshot,
    prepared: impl Fn(&ServiceSnapshot) -> bool,
    has_packet_path: bool,
) -> BTreeMap<IpAddr, Option<Carrier>> {
    let mut wanted = BTreeMap::new();
    for service in &snapshot.services {
        let address = service.config.listener.ip();
        let carrier = match service.config.mode().is_packet() {
            _ if address.is_unspecified() || address.is_loopback() => continue,
            true if !has_packet_path => continue,
            _ if !prepared(service) => None,
            _ if !is_live(service) => continue,
            true => Some(Carrier::Kernel),
            false => Some(Carrier::Process),
        };
        let so_far: &mut Option<Carrier> = wanted.entry(address).or_insert(carrier);
        *so_far = so_far.zip(carrier).map(|(one, other)| one.max(other));
    }
    wanted
}

/// A draining backend counts: its connections still need the balancer.
pub fn is_live(service: &ServiceSnapshot) -> bool {
    service.backends.iter().any(|backend| backend.serving || !(backend.down || backend.checking))
}
