//! Which clients a service serves.

use ipnet::IpNet;
use maglev_packet::wire::Address;
use std::net::IpAddr;

/// The clients that a service serves, from its `allow` and `deny`.
///
/// Each family has sorted *edges*: the first address of each allowed range, and the first after it.
/// A client is allowed if an odd number of edges are at or below it.
#[derive(Clone, Debug, PartialEq)]
pub struct AllowList {
    v4: Vec<u128>,
    v6: Vec<u128>,
}

impl AllowList {
    /// The longest network that holds a client decides. With no `allow`, other clients are served.
    pub fn new(allow: Option<&[IpNet]>, deny: &[IpNet]) -> Result<Self, String> {
        let verdicts = allow.into_iter().flatten().map(|&network| (network, true));
        let mut rules: Vec<_> =
            verdicts.chain(deny.iter().map(|&network| (network, false))).collect();
        rules.sort_by_key(|(network, _)| (network.network(), network.prefix_len()));
        rules.dedup();
        if let Some(both) = rules.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(format!("\"{}\" is in `allow` too: remove it from one of them", both[0].0));
        }
        let (v4, v6) =
            rules.split_at(rules.partition_point(|(network, _)| network.addr().is_ipv4()));
        Ok(Self { v4: edges(v4, allow.is_none()), v6: edges(v6, allow.is_none()) })
    }

    /// The edges for the family of `like`. An IPv4 address is in its IPv4-mapped form.
    pub fn edges(&self, like: IpAddr) -> &[u128] {
        if like.is_ipv4() { &self.v4 } else { &self.v6 }
    }

    pub fn contains(&self, client: IpAddr) -> bool {
        self.edges(client).partition_point(|&edge| edge <= number(client)) % 2 == 1
    }
}

fn number(ip: IpAddr) -> u128 {
    let Address { high, low } = ip.into();
    u128::from(high) << 64 | u128::from(low)
}

/// `rules` are of one family, and sorted so that a network comes before those inside it.
fn edges(rules: &[(IpNet, bool)], is_open: bool) -> Vec<u128> {
    let mut edges = Vec::from_iter(is_open.then_some(0));
    let mut from = |start: u128, is_allowed: bool| {
        if is_allowed != (edges.len() % 2 == 1) && edges.pop_if(|last| *last == start).is_none() {
            edges.push(start);
        }
    };
    // The networks that hold the present address: each one's last address, and its verdict.
    let mut around: Vec<(u128, bool)> = Vec::new();
    for rule in rules.iter().map(Some).chain([None]) {
        let start = rule.map_or(u128::MAX, |(network, _)| number(network.network()));
        while let Some((last, _)) = around.pop_if(|(last, _)| *last < start) {
            from(last + 1, around.last().map_or(is_open, |&(_, is_allowed)| is_allowed));
        }
        if let Some(&(network, is_allowed)) = rule {
            from(start, is_allowed);
            around.push((number(network.broadcast()), is_allowed));
        }
    }
    edges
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_network_that_holds_a_client_decides() {
        let mut random = fastrand::Rng::with_seed(14);
        // The ends of both families' ranges are where sums overflow.
        let addresses: [fn(u8) -> IpAddr; 4] = [
            |n| [0, 0, 0, n].into(),
            |n| [255, 255, 255, n].into(),
            |n| u128::from(n).to_be_bytes().into(),
            |n| (!u128::from(n)).to_be_bytes().into(),
        ];
        for _ in 0..300 {
            let mut rules = std::collections::BTreeMap::new();
            for _ in 0..random.usize(1..30) {
                let ip = addresses[random.usize(..4)](random.u8(..));
                let longest = IpNet::from(ip).prefix_len();
                let length = if random.u8(..20) == 0 { 0 } else { longest - random.u8(..9) };
                rules.insert(IpNet::new(ip, length).unwrap().trunc(), random.bool());
            }
            let with = |verdict| {
                Vec::from_iter(rules.iter().filter(|rule| *rule.1 == verdict).map(|rule| *rule.0))
            };
            let allow = Some(with(true)).filter(|allow| !allow.is_empty());
            let list = AllowList::new(allow.as_deref(), &with(false)).unwrap();
            for ip in addresses.iter().flat_map(|address| (0..=255).map(address)) {
                let holding = rules.iter().filter(|(network, _)| network.contains(&ip));
                let longest = holding.max_by_key(|(network, _)| network.prefix_len());
                assert_eq!(
                    list.contains(ip),
                    longest.map_or(allow.is_none(), |rule| *rule.1),
                    "{ip} in {rules:?}"
                );
            }
        }
    }
}
