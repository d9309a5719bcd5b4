//! The PROXY protocol's header, which tells the next hop who the client is.

use crate::{
    config::ProxyProtocol,
    proxy::flow::{Ends, RefusalReason, canonical},
};
use proxy_header::{Error, ParseConfig, ProxiedAddress, ProxyHeader};
use std::net::IpAddr;

/// Version 2's signature, and its command for a connection that the sender made for itself.
const V2_LOCAL: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20";
const V1_LONGEST: usize = 107;

pub struct ParsedHeader {
    /// `None` if the sender made the connection for itself (LOCAL), or knows no IP addresses
    /// (UNKNOWN).
    pub ends: Option<Ends>,
    pub len: usize,
}

/// Parses a header of either version at the start of `bytes`. Returns `None` if more bytes are
/// needed.
pub fn parse(bytes: &[u8]) -> Result<Option<ParsedHeader>, RefusalReason> {
    // The specification says to ignore the family of a LOCAL header, but the library would require
    // its addresses.
    if let Some(&[_family, high, low, ..]) = bytes.strip_prefix(V2_LOCAL) {
        let len = V2_LOCAL.len() + 3 + usize::from(u16::from_be_bytes([high, low]));
        return Ok((bytes.len() >= len).then_some(ParsedHeader { ends: None, len }));
    }
    let config = ParseConfig { include_tlvs: false, ..ParseConfig::default() };
    match ProxyHeader::parse(bytes, config) {
        Ok((_, len)) if bytes[0] == b'P' && (len > V1_LONGEST || !bytes.starts_with(b"PROXY ")) => {
            Err(RefusalReason::BadProxyHeader)
        }
        Ok((header, len)) => {
            let ends = header.proxied_address().map(|a| [a.source, a.destination].map(canonical));
            Ok(Some(ParsedHeader { ends: ends.map(Ends::from), len }))
        }
        Err(Error::BufferTooShort) => Ok(None),
        Err(_) => Err(RefusalReason::BadProxyHeader),
    }
}

/// Takes two canonical addresses. A header has one family, so a mixed pair is written as IPv6.
pub fn encode(version: ProxyProtocol, (mut client, mut destination): Ends) -> Vec<u8> {
    if client.is_ipv4() != destination.is_ipv4() {
        for address in [&mut client, &mut destination] {
            if let IpAddr::V4(ip) = address.ip() {
                address.set_ip(ip.to_ipv6_mapped().into());
            }
        }
    }
    let header = ProxyHeader::with_address(ProxiedAddress::stream(client, destination));
    let mut bytes = Vec::new();
    let encoded = match version {
        ProxyProtocol::V1 => header.encode_v1(&mut bytes),
        ProxyProtocol::V2 => header.encode_v2(&mut bytes),
    };
    encoded.expect("two TCP addresses of one family fit either version");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_header_reads_back_whole_and_no_part_of_it_does(
            client: (IpAddr, u16),
            destination: (IpAddr, u16),
            version in prop_oneof![Just(ProxyProtocol::V1), Just(ProxyProtocol::V2)],
            payload: Vec<u8>,
        ) {
            let ends = (canonical(client.into()), canonical(destination.into()));
            let header = encode(version, ends);
            for cut in 0..header.len() {
                prop_assert!(matches!(parse(&header[..cut]), Ok(None)));
            }
            let read = parse(&[&header[..], &payload].concat()).unwrap().unwrap();
            prop_assert_eq!((read.ends, read.len), (Some(ends), header.len()));
        }
    }
}
