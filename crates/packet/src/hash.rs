//! The flow hash, which every data plane and every balancer must agree on, and the private
//! hash that places a flow in this balancer's memory.

use core::net::SocketAddr;

use crate::wire::{Family, Protocol, Tuple};

use xxhash_rust::{const_xxh64, xxh64::xxh64};

/// Which part of a flow chooses its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HashOn {
    FiveTuple,
    Source,
}

/// The hash of a flow from `client` to `service`. Its slot is this modulo the table's size.
///
/// It is XXH64, with seed 0, of the client's address, the service's address, the client's port,
/// the service's port and the protocol number, in network byte order. An IPv6 service's address
/// goes in as the xor of its halves, since XXH64 is much quicker below 32 bytes: that makes 29
/// bytes for IPv6 and 13 for IPv4. [`HashOn::Source`] takes the client's address alone. An
/// IPv4-mapped address counts as IPv4.
pub fn flow_hash(on: HashOn, protocol: Protocol, client: SocketAddr, service: SocketAddr) -> u64 {
    let tuple = Tuple::new(protocol, client, service);
    tuple.flow_hash(on, tuple.source.family())
}

impl Tuple {
    #[inline(always)]
    pub(crate) fn flow_hash(&self, on: HashOn, family: Family) -> u64 {
        match family {
            Family::V4 => self.hash_bytes::<4, 13>(on),
            Family::V6 => self.hash_bytes::<16, 29>(on),
        }
    }

    /// Constant lengths let the bytes stay in registers.
    #[inline(always)]
    fn hash_bytes<const ADDRESS: usize, const ALL: usize>(&self, on: HashOn) -> u64 {
        let mut bytes = [0; ALL];
        let (client, service) = (self.source, self.destination);
        let octets = [client.high.to_be_bytes(), client.low.to_be_bytes()];
        bytes[..ADDRESS].copy_from_slice(&octets.as_flattened()[16 - ADDRESS..]);
        let folded = (service.high ^ service.low).to_be_bytes();
        bytes[ADDRESS..ALL - 5].copy_from_slice(&folded[8 - (ALL - 5 - ADDRESS)..]);
        bytes[ALL - 5..ALL - 1].copy_from_slice(&self.ports().to_be_bytes());
        bytes[ALL - 1] = self.protocol;
        // Two calls of one function would be merged into one of unknown length, with loops.
        match on {
            HashOn::Source => const_xxh64::xxh64(&bytes[..ADDRESS], 0),
            HashOn::FiveTuple => xxh64(&bytes, 0),
        }
    }

    /// A very cheap hash, for uses where a collision does no harm.
    #[inline(always)]
    pub(crate) fn digest(&self) -> u64 {
        let ends = self.source.high ^ self.source.low ^ self.destination.low << 16;
        mix(ends, u64::from(self.ports()) << 32)
    }

    /// The hash that places a flow in the maps. The secret keeps attackers from choosing a bucket.
    #[inline(always)]
    pub(crate) fn key(&self, secret: u64, family: Family) -> u64 {
        let (from, to) = (self.source, self.destination);
        let addresses = match family {
            Family::V4 => mix(secret, from.low << 32 | to.low & 0xffff_ffff),
            Family::V6 => mix(mix(mix(mix(secret, to.high), to.low), from.high), from.low),
        };
        mix(mix(addresses, u64::from(self.ports()) << 8 | u64::from(self.protocol)), secret)
    }
}

/// Folds `word` into `state`. eBPF has no wide multiply, which the faster library hashes need.
#[inline(always)]
pub(crate) const fn mix(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// Maps the high half of a hash evenly onto `0..count`.
#[inline(always)]
pub(crate) const fn spread(hash: u64, count: u32) -> u32 {
    (((hash >> 32) * count as u64) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(on: HashOn, client: &str, service: &str) -> u64 {
        flow_hash(on, Protocol::Tcp, client.parse().unwrap(), service.parse().unwrap())
    }

    #[test]
    fn the_flow_hash_is_xxh64_of_the_documented_bytes() {
        let v4 = [198, 51, 100, 7, 203, 0, 113, 1, 0x9c, 0x40, 1, 0xbb, 6];
        for client in ["198.51.100.7:40000", "[::ffff:198.51.100.7]:40000"] {
            assert_eq!(hash(HashOn::FiveTuple, client, "203.0.113.1:443"), xxh64(&v4, 0));
            assert_eq!(hash(HashOn::Source, client, "203.0.113.1:443"), xxh64(&v4[..4], 0));
        }
        let mut v6 = [0; 29];
        (v6[0], v6[15], v6[16], v6[23]) = (0xfd, 7, 0xfc, 1);
        v6[24..].copy_from_slice(&v4[8..]);
        assert_eq!(hash(HashOn::FiveTuple, "[fd00::7]:40000", "[fc00::1]:443"), xxh64(&v6, 0));
        assert_eq!(hash(HashOn::Source, "[fd00::7]:40000", "[fc00::1]:443"), xxh64(&v6[..16], 0));
    }
}
