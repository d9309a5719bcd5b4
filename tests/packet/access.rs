//! Who can reach what through the packet path.

use crate::{bench::*, site::*, under};
use maglev_testkit::{
    Backend, greeting,
    lab::Family::{self, V4},
    packets::*,
};
use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
};

const MODES: [&str; 4] = [
    "forward = 'nat'",
    "forward = 'l2'",
    "forward = 'ipip'\ntracking = false",
    "forward = 'gue'\nsecond_chance = true",
];

/// Random networks and clients, which lie close together.
fn the_packet_path_allows_whom_the_proxy_does(place: Place) {
    let mut random = fastrand::Rng::with_seed(2);
    for (mode, family) in MODES.into_iter().flat_map(|mode| Family::BOTH.map(|f| (mode, f))) {
        let address = |n: u16| -> IpAddr {
            let [high, low] = n.to_be_bytes();
            if family == V4 { [11, 0, high, low].into() } else { [1, 0, 0, n, 0, 0, 0, n].into() }
        };
        let config = |networks: &[String]| {
            service(
                family.service(),
                [family.backend(0)],
                &format!("{mode}\nallow = {networks:?}\ndeny = '{}'", address(900)),
            )
        };
        let mut bench = Bench::new(place, 65536, &config(&["everyone".into()]));
        let mut allowed = 0;
        for (round, count) in [1, 2, 7, 300, 3].into_iter().enumerate() {
            let network = |_| {
                let length = if family == V4 { 32 } else { 64 } - random.u8(..7);
                ipnet::IpNet::new(address(random.u16(..4000)), length).unwrap().trunc()
            };
            let mut networks: Vec<_> = (0..count).map(network).collect();
            networks.retain(|network| *network != address(900).into());
            let mut listed: Vec<_> = networks.iter().map(ToString::to_string).collect();
            listed.push(if family == V4 { "::/0" } else { "0.0.0.0/0" }.into());
            bench.reload(&config(&listed));
            let edges = networks.iter().flat_map(|network| [network.addr(), network.broadcast()]);
            for (n, ip) in edges.chain((0..4000).step_by(9).map(address)).enumerate() {
                let from = SocketAddr::new(ip, (round * 2000 + n) as u16);
                let is_listed =
                    ip != address(900) && networks.iter().any(|network| network.contains(&ip));
                assert_eq!(bench.snapshot().services[0].config.allows(ip), is_listed);
                for flags in [ACK, SYN] {
                    let fate =
                        bench.send(&Ip::tcp(from, family.service(), &Segment::new(flags, 1, 1)));
                    assert_eq!(fate != Fate::Dropped, is_listed, "{mode}: {ip} in {listed:?}");
                }
                allowed += usize::from(is_listed);
            }
        }
        assert!(allowed > 600 && bench.drops("not_allowed") > 2000);
    }
}

#[test]
fn allow_holds_natively() {
    the_packet_path_allows_whom_the_proxy_does(Place::Native);
}

#[test]
#[ignore = "needs root"]
fn allow_holds_in_the_kernel() {
    the_packet_path_allows_whom_the_proxy_does(Place::Xdp);
}

#[test]
fn a_new_list_holds_while_an_adopted_table_still_serves() {
    let config =
        |allow| service(V4.service(), [V4.backend(0)], &format!("forward = 'nat'\n{allow}"));
    let mut bench = Bench::new(Place::Native, 1024, &config("allow = '::/0'"));
    let open = Bench::new(Place::Native, 1024, &config("allow = 'everyone'")).snapshot();
    bench.apply(&open);
    bench.path.restart();
    bench.alter(|service| (service.starting, service.table) = (true, None));
    let syn = Ip::tcp(client(V4, 1), V4.service(), &Segment::new(SYN, 1, 0));
    assert_eq!(bench.send(&syn), Fate::Dropped);
}

under!(a_client_outside_allow_hears_nothing: nat = "nat" "tc", l2 = "l2" "xdp");

fn a_client_outside_allow_hears_nothing(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], "allow = '10.9.0.0/24'"));
    let (open, _) = site.connect(V4);
    balancer.reload(&site.config(&site.service(V4, [0], "allow = '10.8.0.0/24'")));
    let wait = std::time::Duration::from_millis(200);
    let attempt = site.lab.client.run(|| std::net::TcpStream::connect_timeout(&V4.service(), wait));
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(drops(&balancer, "not_allowed") > 0);
    assert_echoes(&open, 1000);
}

under!(an_announced_address_opens_only_what_is_configured: nat = "nat" "tc", l2 = "l2" "xdp");

fn an_announced_address_opens_only_what_is_configured(forward: &'static str, hook: &'static str) {
    for family in Family::BOTH {
        let site = Site::new(forward, hook, 1);
        let (host, client, address) = (site.host(), &site.lab.client, family.balancer(70));
        let _servers = site.lab.server(0, false);
        let any: IpAddr = if family == V4 { [0; 4].into() } else { [0_u16; 8].into() };
        let _own = Backend::start(host, "host", &[(any, 22).into()]);
        let announcing = site.service(family, [0], "announce_address = true\nhealth.kind = 'none'");
        let announcing =
            announcing.replace(&family.service().ip().to_string(), &address.to_string());
        let (listen, backend) = (SocketAddr::new(any, 443), family.backend(0));
        let proxied =
            format!("[[service]]\nname = 'p'\nlisten = '{listen}'\nbackends = '{backend}'");
        let _balancer = site.start(&(announcing + &proxied));

        let name = |ip, port| {
            Ok::<_, ErrorKind>(
                greeting(client.connect((ip, port).into()).map_err(|e| e.kind())?).unwrap().name,
            )
        };
        assert_eq!(name(address, 22), Err(ErrorKind::ConnectionRefused));
        let by_udp = maglev_testkit::udp_identity(&client.udp((address, 22).into()));
        assert_eq!(by_udp.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(name(family.balancer(0), 22).unwrap(), "host");
        assert_eq!(name(address, 443).unwrap(), "0");
        client.sh(&format!("ping -c1 -W20 {address}"));
    }
}
