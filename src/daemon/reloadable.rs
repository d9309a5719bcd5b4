//! What a reload or an upgrade may change.

use crate::config::{Config, Forward, Keyword, Protocol, Service};
use anyhow::{bail, ensure};
use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

const WILDCARDS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

/// Refuses a config that differs in what only a new process can change.
pub fn check_settings(old: &Config, new: &Config) -> anyhow::Result<()> {
    let in_kernel = |config: &Config| config.services.iter().any(|s| s.forward.is_packet());
    let fixed = [
        ("[admin]", old.admin != new.admin),
        ("`threads`", old.proxy.threads != new.proxy.threads),
        ("`access_log`", old.proxy.access_log != new.proxy.access_log),
        ("`route_table`", old.fleet.route_table != new.fleet.route_table),
        ("[packet]", old.packet != new.packet && in_kernel(old) && in_kernel(new)),
    ];
    match fixed.into_iter().find(|&(_, changed)| changed) {
        Some((what, _)) => bail!("a reload cannot change {what}: restart, or use `maglev upgrade`"),
        None => Ok(()),
    }
}

/// Refuses a config that would break the connections of a service that it keeps. `is_in_use` says
/// whether a running service may have any.
pub fn check_connections(
    old: &Config,
    new: &Config,
    is_in_use: impl Fn(&Service) -> bool,
) -> anyhow::Result<()> {
    let before: HashMap<_, _> = tcp_services(old).collect();
    for (listen, new) in tcp_services(new) {
        // A proxy on a wildcard must name its address to move to the packet path.
        let mut wildcards =
            WILDCARDS.iter().filter_map(|&ip| before.get(&(ip, listen.port()).into()));
        let same = before.get(&listen).or_else(|| wildcards.find(|old| old.name == new.name));
        let Some(old) = same else { continue };
        ensure!(
            !(old.has_second_chance() && new.has_second_chance())
                || (old.table_size, old.hash_on) == (new.table_size, new.hash_on),
            "under second chance, a new `table_size` or `hash_on` would break the connections to \
             {listen}: restart the balancers to do that, or start a service on another address"
        );
        ensure!(
            carries_over(old.forward, new.forward) || !is_in_use(old),
            "going from {} to {} would break the connections to {listen}: drain its backends \
             first, or remove the service in one reload and add it in the next",
            old.forward.word(),
            new.forward.word()
        );
    }
    Ok(())
}

fn tcp_services(config: &Config) -> impl Iterator<Item = (SocketAddr, &Service)> {
    let tcp = config.services.iter().filter(|service| service.protocol == Protocol::Tcp);
    tcp.map(|service| (service.listen, &**service))
}

/// NAT leaves the host's own connections to it, and direct return's modes share a flow table.
fn carries_over(old: Forward, new: Forward) -> bool {
    old == new
        || (old, new) == (Forward::Proxy, Forward::Nat)
        || old.is_direct_return() && new.is_direct_return()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_of_mode_that_breaks_connections_in_use_is_refused() {
        let config = |(ip, forward): (&str, &str)| {
            let keys = format!(
                "listen = '{ip}:80'\nforward = '{forward}'\nallow = 'everyone'\nbackends = '10.0.0.2:80'"
            );
            Config::parse(&format!("[[service]]\nname = 'web'\n{keys}")).unwrap()
        };
        let (own, other) = ("10.0.0.1", "10.0.0.9");
        for (old, new, is_safe) in [
            ((own, "proxy"), (own, "nat"), true),
            ((own, "l2"), (own, "gue"), true),
            ((own, "proxy"), (other, "l2"), true),
            ((own, "nat"), (own, "proxy"), false),
            ((own, "ipip"), (own, "nat"), false),
            (("0.0.0.0", "proxy"), (own, "l2"), false),
        ] {
            let check = |in_use| check_connections(&config(old), &config(new), |_| in_use).is_ok();
            assert_eq!((check(true), check(false)), (is_safe, true), "{old:?} to {new:?}");
        }
    }
}
