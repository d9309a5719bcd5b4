//! Which clients a service serves.

use ipnet::IpNet;
use std::net::IpAddr;

/// The only networks that a service serves.
#[derive(Clone, Debug, PartialEq)]
pub struct AllowList(Vec<IpNet>);

impl AllowList {
    pub fn new(networks: Vec<IpNet>) -> Self {
        Self(IpNet::aggregate(&networks))
    }

    /// The networks are sorted, and no two overlap.
    pub fn networks(&self) -> &[IpNet] {
        &self.0
    }

    pub fn contains(&self, client: IpAddr) -> bool {
        let after = self.0.partition_point(|network| network.addr() <= client);
        self.0[..after].last().is_some_and(|network| network.contains(&client))
    }
}

/// Parses a network, or one host's address. A network with host bits set, such as `10.0.0.1/8`, is
/// refused, because the writer could have meant either.
pub fn network(text: &str) -> Result<IpNet, String> {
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
