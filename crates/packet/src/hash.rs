//! The flow hash, which every data plane and every balancer must agree on.

use core::net::{IpAddr, SocketAddr};
use xxhash_rust::xxh64::xxh64;

/// A service's transport, as its IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

/// Which part of a flow chooses its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HashOn {
    FiveTuple,
    Source,
}

/// The hash of a flow from `client` to `service`. Its slot is this modulo the table's size.
pub fn flow_hash(on: HashOn, protocol: Protocol, client: SocketAddr, service: SocketAddr) -> u64 {
    let mut bytes = [0; 37];
    let mut len = 0;
    let mut push = |part: &[u8]| {
        bytes[len..len + part.len()].copy_from_slice(part);
        len += part.len();
    };
    for address in [client, service].iter().take(if on == HashOn::Source { 1 } else { 2 }) {
        match address.ip().to_canonical() {
            IpAddr::V4(ip) => push(&ip.octets()),
            IpAddr::V6(ip) => push(&ip.octets()),
        }
    }
    if on == HashOn::FiveTuple {
        push(&client.port().to_be_bytes());
        push(&service.port().to_be_bytes());
        push(&[protocol as u8]);
    }
    xxh64(&bytes[..len], 0)
}
