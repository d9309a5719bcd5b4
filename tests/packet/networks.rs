//! What real networks do: narrow links, fragments, jumbo frames, and hosts that change.

use crate::{site::*, under};
use maglev_testkit::{
    Backend, Balancer, Host, greeting,
    lab::Family::{self, V4, V6},
    udp_identity, wait_until,
};
use std::{net::SocketAddr, time::Duration};

under!(an_upload_that_no_longer_fits_is_told_so:
    ipip_tc = "ipip" "tc", gue_xdp = "gue" "xdp", gre_tc = "gre" "tc");

fn an_upload_that_no_longer_fits_is_told_so(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    let balancer = site.start(&site.services(forward == "gre"));
    // The answer is made from a packet that still awaits its own checksum.
    site.host().sh("ethtool -K eth0 tx off");
    site.lab.set_mtu(1500);
    for family in Family::BOTH {
        wait_until("the client has learnt the MTU", || {
            let (stream, _) = site.connect(family);
            stream.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
            assert_echoes(&stream, 1 << 20);
            site.lab.client.ip(&format!("route get {}", family.service().ip())).contains("mtu 14")
        });
    }
    assert!(drops(&balancer, "too_big") >= 2);
}

under!(a_routers_too_big_reaches_the_sender: l2 = "l2" "xdp", gue = "gue" "tc", nat_tc = "nat" "tc", nat_xdp = "nat" "xdp");

fn a_routers_too_big_reaches_the_sender(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 3);
    let _servers = site.servers();
    let _balancer = site.start(&site.services(false));
    for family in Family::BOTH {
        site.lab.router.ip(&format!("route add {} dev front mtu lock 1300", family.client()));
        let (stream, identity) = site.connect(family);
        assert_echoes(&stream, 1 << 20);
        let backend = &site.lab.backends[identity.name.parse::<usize>().unwrap()];
        let from = if site.is_direct() {
            format!("from {}", family.service().ip())
        } else {
            String::new()
        };
        assert!(
            backend.ip(&format!("route get {} {from}", identity.client.ip())).contains("mtu 1300")
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_too_big_that_comes_by_another_balancer_reaches_the_flows_backend() {
    let lab = maglev_testkit::lab::Lab::new(2, 3);
    lab.hold_services();
    let site = Site { lab, forward: "l2", hook: "tc", agents: Vec::new() };
    let _servers = site.servers();
    let config = site.config(&site.service(V4, 0..3, ""));
    let balancers = [0, 1].map(|n| Balancer::start_on(&site.lab.balancers[n], MAGLEV, &config));
    site.lab.route_services(0..1);
    site.lab.router.sh("ip route add 10.9.0.2 dev front mtu lock 1300
        ip route add 10.100.0.1 via 10.0.0.3 table 7; ip rule add iif lo to 10.100.0.1 table 7");
    assert_echoes(&site.connect(V4).0, 1 << 20);
    assert!(balancers[1].status()["services"][0]["traffic"]["packets_in"].as_u64() > Some(0));
}

under!(a_fragmented_datagram_goes_where_whole_ones_do:
    l2 = "l2" "tc", ipip = "ipip" "xdp", gue = "gue" "tc", nat_tc = "nat" "tc", nat_xdp = "nat" "xdp");

fn a_fragmented_datagram_goes_where_whole_ones_do(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 3);
    // Backends make fragments that fit the client's link.
    for (host, family) in site.lab.backends.iter().flat_map(|host| Family::BOTH.map(|f| (host, f)))
    {
        let (client, balancer) = (family.client(), family.balancer(0));
        let router = if family == V4 { "10.0.0.1" } else { "fd00::1" };
        host.sh(&format!(
            "ip route add {client} via {router} mtu 1500; ip route add {balancer} dev eth0 mtu 1500"
        ));
    }
    let _servers = site.servers();
    let balancer = site.start(&site.services(false));
    for family in Family::BOTH {
        for len in [1600, 4000, 9001, 20_000, 65_000] {
            assert_udp_echoes(&site.lab.client.udp(family.service()), len);
        }
    }
    assert_eq!(drops(&balancer, "fragment_out_of_order"), 0);
}

under!(jumbo_frames_pass: gre_xdp = "gre" "xdp", nat_tc = "nat" "tc");

fn jumbo_frames_pass(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    site.lab.set_mtu(9100);
    site.lab.router.ip("link set front mtu 9000");
    site.lab.client.ip("link set eth0 mtu 9000");
    let _servers = site.servers();
    let _balancer = site.start(&site.services(false));
    site.assert_carries(1 << 20);
    assert_udp_echoes(&site.lab.client.udp(V6.service()), 8900);
    assert_eq!(site.lab.client.counter("Ip6FragCreates"), 0);
}

#[test]
#[ignore = "needs root and ethtool"]
fn uploads_are_whole_with_each_offload_on_or_off() {
    for forward in ["ipip", "gue", "nat"] {
        let site = Site::new(forward, "tc", 1);
        let _servers = site.servers();
        let _balancer = site.start(&site.services(false));
        // In turn: batches from GRO, batches cut up on the way out, and finished checksums.
        for (router, balancer) in [
            ("tso off gso off", "gro on"),
            ("tso on gso on", "tx off"),
            ("tx off", "gro on"),
            ("tx off", "gro off tx on"),
        ] {
            site.lab.router.sh(&format!("ethtool -K lb0 {router}"));
            site.host().sh(&format!("ethtool -K eth0 {balancer}"));
            site.assert_carries(2 << 20);
        }
        site.assert_little_was_lost();
        for host in [&site.lab.client, &site.lab.backends[0]] {
            assert_eq!(host.counter("TcpInCsumErrors"), 0, "{forward}");
        }
    }
}

under!(next_hops_follow_the_host: ipip_tc = "ipip" "tc", nat_xdp = "nat" "xdp");

fn next_hops_follow_the_host(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let (backend, host) = (&site.lab.backends[0], site.host());
    let _servers = site.servers();
    // With no checks, nothing else makes the host resolve the backend.
    let balancer = site.start(&site.service(V4, [0], "health.kind = \"none\""));
    let (stream, _) = site.connect(V4);
    assert_eq!(drops(&balancer, "no_next_hop"), 0);

    // A new address that is announced, then one that the host must ask for.
    backend.sysctl("net/ipv4/conf/eth0/arp_notify", "1");
    backend.ip("link set eth0 address 02:00:00:00:01:01");
    assert_echoes(&stream, 1000);
    backend.sysctl("net/ipv4/conf/eth0/arp_notify", "0");
    backend.ip("link set eth0 address 02:00:00:00:01:02");
    host.ip("neighbour flush dev eth0");
    assert_echoes(&stream, 1000);

    host.ip("route add unreachable 10.0.0.101");
    wait_until("packets are dropped", || {
        drop(site.lab.client.run(|| {
            std::net::TcpStream::connect_timeout(&V4.service(), Duration::from_millis(20))
        }));
        drops(&balancer, "no_next_hop") > 0
    });
    // By way of the router, which counts them.
    let forwarded = site.lab.router.counter("IpForwDatagrams");
    host.ip("route replace 10.0.0.101 via 10.0.0.1");
    assert_echoes(&stream, 1000);
    assert!(site.lab.router.counter("IpForwDatagrams") > forwarded);
}

under!(a_second_interface_is_used_and_may_be_made_again: l2_tc = "l2" "tc", nat_xdp = "nat" "xdp");

fn a_second_interface_is_used_and_may_be_made_again(forward: &'static str, hook: &'static str) {
    let (site, far) = (Site::new(forward, hook, 0), Host::namespace());
    let plug = || {
        site.host().veth("back", &far, "eth0");
        far.sh("ip address add 10.2.0.2/24 dev eth0; ethtool -K eth0 tx off gro on");
        site.host().address("back", "10.2.0.1/24");
    };
    plug();
    let mut address = SocketAddr::from(([10, 2, 0, 2], 80));
    if site.is_direct() {
        address = V4.service();
        site.lab.router.plug("lan", "far", &far, "eth1");
        far.sh("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore; ip address add 10.100.0.1 dev lo
            ip address add 10.0.0.50/24 dev eth1; ip route add default via 10.0.0.1");
    }
    let _server = Backend::start(&far, "far", &[address]);
    let service = site.service(V4, [0], "").replace("10.0.0.101", "10.2.0.2");
    let _balancer = Balancer::start_on(
        site.host(),
        MAGLEV,
        &(site.config(&service) + "interfaces = [\"eth0\"]"),
    );
    let (stream, _) = site.connect(V4);
    assert_echoes(&stream, 100_000);
    site.host().ip("link delete back");
    plug();
    assert_echoes(&stream, 100_000);
}

#[test]
#[ignore = "needs root"]
fn an_announced_address_is_answered_for_until_a_clean_exit() {
    let site = Site::new("nat", "auto", 1);
    let _servers = site.servers();
    let addresses = Family::BOTH.map(|family| SocketAddr::new(family.balancer(70), 80));
    let service = |(family, address): (Family, SocketAddr)| {
        site.service(family, [0], "announce_address = true")
            .replace(&family.service().to_string(), &address.to_string())
    };
    // The router remembers another holder of each, and must be told.
    for address in addresses {
        site.lab.router.ip(&format!(
            "neighbour add {} lladdr 02:00:00:00:09:09 nud stale dev lan",
            address.ip()
        ));
    }
    let mut balancer =
        site.start(&Family::BOTH.into_iter().zip(addresses).map(service).collect::<String>());
    wait_until("the router is told", || !site.lab.router.ip("neighbour").contains("09:09"));
    balancer.kill();
    site.lab.router.ip("neighbour flush dev lan");
    for (family, address) in Family::BOTH.into_iter().zip(addresses) {
        let identity = greeting(site.lab.client.connect(address).unwrap()).unwrap();
        assert_eq!(identity.client.ip(), family.balancer(0));
    }
    balancer.restart();
    assert!(balancer.stop().success());
    let left = site.host().ip("address");
    assert!(!left.contains("10.0.0.72") && !left.contains("fd00::72"), "{left}");
}

#[test]
#[ignore = "needs root"]
fn a_service_on_all_ports_keeps_the_port() {
    let site = Site::new("nat", "auto", 1);
    let _server = Backend::start(
        &site.lab.backends[0],
        "0",
        &[81, 82].map(|port| (V4.backend(0).ip(), port).into()),
    );
    let service =
        site.service(V4, [0], "protocol = \"udp\"").replace("0.1:80", "0.1:*").replace(":80", "");
    let _balancer = site.start(&service);
    let ask = |port| udp_identity(&site.lab.client.udp((V4.service().ip(), port).into()));
    assert!(ask(81).is_ok() && ask(82).is_ok());
    assert_eq!(ask(83).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
}
