//! What a backend must be given, service by service, as shell commands.

use crate::{
    config::{Config, ForwardMode, Keyword, ServiceConfig},
    host::{
        Interfaces,
        netlink::Netlink,
        routes::{Route, RouteQuery},
    },
};
use maglev_packet::wire::gue;
use std::{collections::BTreeSet, fmt::Write, net::IpAddr};

const GUE_PORT: u16 = gue::PORT;

/// A script for the backends of every service in `config`. It is read, not run, by its user.
pub fn backend_setup(config: &Config) -> anyhow::Result<String> {
    let netlink = Netlink::open()?;
    let interfaces = Interfaces::read(&netlink)?;
    let mut text = String::new();
    for service in &config.services {
        let backends: BTreeSet<_> = service.pool.listed_hosts().collect();
        let routed = backends
            .iter()
            .filter_map(|&to| Route::of(&netlink, &interfaces, RouteQuery { to, from: None }).ok());
        let mut senders: BTreeSet<_> = routed.map(|route| route.source).collect();
        senders.extend(service.forwarding.source_addresses());
        let peers = config.fleet.peers.iter().filter(|_| service.mode().is_direct_return());
        senders.extend(peers.map(|peer| peer.ip()));
        let (name, forward) = (&service.name, service.mode().word());
        writeln!(text, "# Service {name:?} (forward = \"{forward}\"), on each of its backends:")?;
        steps(service, &backends, &senders).iter().try_for_each(|step| writeln!(text, "{step}"))?;
        text.push('\n');
    }
    Ok(text)
}

fn steps(
    service: &ServiceConfig,
    backends: &BTreeSet<IpAddr>,
    senders: &BTreeSet<IpAddr>,
) -> Vec<String> {
    let words = |addresses: &BTreeSet<IpAddr>| {
        addresses.iter().map(|a| format!(" {a}")).collect::<String>()
    };
    if service.forwarding.preserves_client() {
        let routes =
            senders.iter().map(|balancer| format!("ip route replace default via {balancer}"));
        return ["# Replies must pass through the balancer.".into()]
            .into_iter()
            .chain(routes)
            .collect();
    }
    if !service.mode().is_direct_return() {
        return vec!["# Nothing: they see ordinary connections from the balancer.".into()];
    }
    let address = service.listener.ip();
    let mut steps = vec![
        format!("# Hold the service's address, and listen on it ({}).", service.listener),
        format!("ip address replace {address} dev lo"),
    ];
    if address.is_ipv4() {
        steps.push("# Leave ARP for it to the balancer.".into());
        steps.push(
            "sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2".into(),
        );
        steps.push(
            "# Clients' packets come in by another way than replies go out, which a strict".into(),
        );
        steps.push("# reverse-path filter drops in silence.".into());
        steps.push("sysctl -w net.ipv4.conf.all.rp_filter=2".into());
    }
    if service.mode() == ForwardMode::L2 {
        return steps;
    }
    let agent = format!("maglev agent --interface IFACE --allow{}", words(senders));
    if service.has_second_chance() {
        steps.push(
            "# Second chance needs the agent. Allow every balancer and every backend.".into(),
        );
        steps.push(agent + &words(backends));
        return steps;
    }
    steps.push("# Unwrap the tunnel, with the kernel's own device:".into());
    let families: BTreeSet<_> = backends.iter().map(IpAddr::is_ipv6).collect();
    steps.extend(families.into_iter().flat_map(|v6| device(service.mode(), v6, address)));
    steps.push(format!("# or instead, allowing every balancer: {agent}"));
    steps
}

/// Linux's own way to unwrap a tunnel from any sender.
fn device(forward: ForwardMode, outer_is_v6: bool, service: IpAddr) -> Vec<String> {
    let (module, device) = match (forward, outer_is_v6) {
        (ForwardMode::Gre, false) => ("ip_gre", "gre0"),
        (ForwardMode::Gre, true) => ("ip6_gre", "ip6gre0"),
        (_, true) => ("ip6_tunnel", "ip6tnl0"),
        (_, false) if service.is_ipv4() => ("ipip", "tunl0"),
        (_, false) => ("sit", "sit0"),
    };
    let mut steps = vec![format!("modprobe {module}")];
    if device == "ip6tnl0" {
        steps.push("ip -6 tunnel change ip6tnl0 mode any".into());
    }
    steps.push(format!("ip link set {device} up"));
    if service.is_ipv4() {
        // Even a loose filter drops what arrives by a device that has no address.
        steps.push(format!("ip address replace {service} dev {device}"));
    }
    if forward == ForwardMode::Gue {
        let (module, family) = if outer_is_v6 { ("fou6", " -6") } else { ("fou", "") };
        steps.extend([
            format!("modprobe {module}"),
            format!("ip fou del port {GUE_PORT}{family} 2>/dev/null || true"),
            format!("ip fou add port {GUE_PORT} gue{family}"),
        ]);
    }
    steps
}
