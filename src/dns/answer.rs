//! The result of looking up a name, and how it becomes an update for the control plane.

use crate::{
    config::{EndpointSource, Name},
    control::{Endpoint, SourceUpdate},
};
use std::{collections::BTreeSet, net::IpAddr};

/// The results of asking for a name's A and AAAA records.
#[derive(Clone, Debug)]
pub struct DnsAnswer {
    pub v4: Result<Vec<IpAddr>, String>,
    pub v6: Result<Vec<IpAddr>, String>,
}

impl DnsAnswer {
    pub fn of(addresses: &BTreeSet<IpAddr>) -> Self {
        let (v4, v6) = addresses.iter().copied().partition(IpAddr::is_ipv4);
        Self { v4: Ok(v4), v6: Ok(v6) }
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        [&self.v4, &self.v6].into_iter().flatten().flatten().copied().collect()
    }

    /// Why it has no address, if it has none.
    pub fn failure(&self) -> Option<&str> {
        let families = [&self.v4, &self.v6];
        let error = families.into_iter().find_map(|family| family.as_ref().err());
        let empty = families.into_iter().flatten().all(Vec::is_empty);
        empty.then(|| error.map_or("it has no addresses", String::as_str))
    }

    /// Applies this answer to the `known` addresses of `host`, and returns the update to report.
    ///
    /// A family whose query failed keeps its known addresses. An answer with no address at all is
    /// reported as an error, so that a mistake in DNS cannot empty a pool.
    pub fn into_update(self, host: &Name, known: &mut BTreeSet<IpAddr>) -> SourceUpdate {
        let source = EndpointSource::Dns(host.clone());
        if let Some(why) = self.failure() {
            let endpoints = Err(format!("cannot resolve {host}: {why}"));
            return SourceUpdate { source, endpoints };
        }
        known.retain(|ip| if ip.is_ipv4() { self.v4.is_err() } else { self.v6.is_err() });
        known.extend(self.addresses());
        SourceUpdate { source, endpoints: Ok(known.iter().copied().map(Endpoint::from).collect()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_goes_only_when_dns_says_so_and_a_name_never_becomes_empty() {
        let found = |ip: &str| Ok(vec![ip.parse().unwrap()]);
        let (timeout, none) = (|| Err("timed out".to_owned()), || Ok(Vec::new()));
        let mut known = BTreeSet::new();
        for (v4, v6, expected) in [
            (found("10.0.0.1"), found("fd00::1"), "10.0.0.1 fd00::1"),
            (timeout(), timeout(), "cannot resolve db: timed out"),
            (none(), none(), "cannot resolve db: it has no addresses"),
            (found("10.0.0.2"), timeout(), "10.0.0.2 fd00::1"),
            (found("10.0.0.2"), none(), "10.0.0.2"),
        ] {
            let update = DnsAnswer { v4, v6 }.into_update(&"db".into(), &mut known);
            let list = |all: Vec<_>| Vec::from_iter(all.iter().map(Endpoint::to_string)).join(" ");
            assert_eq!(update.endpoints.map_or_else(|why| why, list), expected);
        }
    }
}
