//! A service's `allow` key: which clients it serves.

use super::{
    Forward,
    reader::{Result, Section, Value},
};
use ipnet::IpNet;
use std::net::IpAddr;

const EVERYONE: &str = "everyone";

const NAT_NEEDS_IT: &str = "forward = \"nat\" sends packets on before this host's firewall sees \
    them, and the backends' firewalls see only this host. So say who may connect: allow = \
    [\"10.0.0.0/8\"] for some networks, or allow = \"everyone\"";

/// The only clients that a service serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Allow(Vec<IpNet>);

impl Allow {
    /// `None` stands for everyone.
    pub(super) fn read(section: &mut Section, forward: Forward) -> Result<Option<Self>> {
        let read = |value: Value| {
            let item = |text: &str| match text.eq_ignore_ascii_case(EVERYONE) {
                true if value.items().count() > 1 => {
                    Err(format!("write {EVERYONE:?} alone, or only networks"))
                }
                true => Ok(None),
                false => network(text).map(Some),
            };
            let networks: Option<Vec<_>> = value.list(|v| v.parsed(item))?.into_iter().collect();
            Ok(networks.map(|networks| Self(IpNet::aggregate(&networks))))
        };
        match forward {
            Forward::Nat => section.require_because("allow", NAT_NEEDS_IT, read),
            _ => Ok(section.get("allow", read)?.flatten()),
        }
    }

    /// In order, and no two overlap.
    pub fn networks(&self) -> &[IpNet] {
        &self.0
    }

    pub fn contains(&self, client: IpAddr) -> bool {
        let after = self.0.partition_point(|network| network.addr() <= client);
        self.0[..after].last().is_some_and(|network| network.contains(&client))
    }
}

/// Reads a network, or one host. One with host bits set could mean either, and is refused.
pub fn network(text: &str) -> std::result::Result<IpNet, String> {
    let network: IpNet = text
        .parse()
        .or_else(|_| text.parse().map(|ip: IpAddr| ip.to_canonical().into()))
        .map_err(|_| format!("{text:?} is not a network, such as \"10.0.0.0/8\""))?;
    if network != network.trunc() {
        let (whole, host) = (network.trunc(), network.addr());
        return Err(format!("write \"{whole}\" for the network, or \"{host}\" for one host"));
    }
    Ok(network)
}
