//! Real TCP and UDP through every forward mode, while backends change.

use crate::{site::*, under};
use maglev_testkit::{
    Load, LoadShape, Nginx, Process, Signal,
    lab::Family::{self, V4},
    packets::{ACK, Ip, SYN, Segment},
    udp_identity, wait_until,
};
use socket2::{Domain, Protocol, Socket, Type};
use std::{collections::BTreeSet, net::SocketAddr, thread, time::Duration};

under!(every_family_flows_both_ways_in_well_formed_packets:
    l2_tc = "l2" "tc", l2_xdp = "l2" "xdp", ipip_tc = "ipip" "tc", ipip_xdp = "ipip" "xdp",
    gre_tc = "gre" "tc", gre_xdp = "gre" "xdp", gue_tc = "gue" "tc", gue_xdp = "gue" "xdp",
    nat_tc = "nat" "tc", nat_xdp = "nat" "xdp");

fn every_family_flows_both_ways_in_well_formed_packets(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let balancer = site.start(&site.services(false));
    let pairings = || [false, true].into_iter().take(if site.agents.is_empty() { 1 } else { 2 });
    for mixed in pairings() {
        balancer.reload(&site.config(&site.services(mixed)));
        site.assert_carries(4 << 20);
    }
    site.assert_little_was_lost();

    // Without offloads, what is captured is what a wire would carry.
    site.host().sh("ethtool -K eth0 tx off tso off gso off");
    let file = balancer.folder().join("sent.pcap").display().to_string();
    let sent =
        ["-i", "lb0", "-Q", "in", "-B", "16384", "--immediate-mode", "-Z", "root", "-w", &file];
    let mut capture = Process::spawn(site.lab.router.command("tcpdump").args(sent));
    wait_until("tcpdump listens", || capture.output().contains("listening"));
    for mixed in pairings() {
        balancer.reload(&site.config(&site.services(mixed)));
        // GRO is on for XDP, and must find no two segments to join.
        site.assert_carries(if hook == "xdp" { 4 * 1200 } else { 200_000 });
    }
    capture.signal(Signal::INT);
    capture.wait();
    let fields = site.lab.router.sh(&format!(
        "tshark -r {file} -n -Y 'tcp or udp' -T fields -e frame.protocols -e _ws.expert.message \
         -o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE -o udp.check_checksum:TRUE \
         -o udp.ignore_ipv6_zero_checksum:TRUE -o tcp.analyze_sequence_numbers:FALSE \
         -d tcp.port==80,data -d udp.port==80,data -d udp.port==6080,data"
    ));
    assert!(fields.lines().count() > 50, "{fields}");
    let faults = ["checksum", "malformed", "length", "bogus"];
    let faulty = fields
        .lines()
        .filter(|line| faults.iter().any(|fault| line.to_lowercase().contains(fault)));
    assert_eq!(faulty.take(5).collect::<Vec<_>>(), [""; 0]);
}

under!(curl_and_wrk_reach_nginx:
    l2_tc = "l2" "tc", l2_xdp = "l2" "xdp", ipip_tc = "ipip" "tc", ipip_xdp = "ipip" "xdp", nat = "nat" "auto");

fn curl_and_wrk_reach_nginx(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let address = |n| if site.is_direct() { V4.service() } else { V4.backend(n) };
    let _nginx = [0, 1].map(|n| Nginx::http(&site.lab.backends[n], &n.to_string(), &[address(n)]));
    let _balancer = site.start(&site.service(V4, 0..2, "health.kind = \"http\""));
    let url = format!("http://{}/", V4.service());
    let answers = site
        .lab
        .client
        .sh(&format!("curl -sS -m 20 --noproxy '*' -H Connection:close '{url}[1-30]'"));
    let client = if site.is_direct() { V4.client() } else { V4.balancer(0) };
    assert_eq!(
        BTreeSet::from_iter(answers.lines()),
        [&*format!("0 {client}"), &format!("1 {client}")].into()
    );
    let report = site.lab.client.sh(&format!("wrk -t1 -c16 -d1s --timeout 20s {url}"));
    assert!(
        report.contains("Requests/sec")
            && !report.contains("errors")
            && !report.contains("Non-2xx"),
        "{report}"
    );
}

under!(no_connection_breaks_in_a_hundred_reloads:
    l2_tc = "l2" "tc", l2_xdp = "l2" "xdp", ipip_tc = "ipip" "tc", ipip_xdp = "ipip" "xdp", nat_xdp = "nat" "xdp");

fn no_connection_breaks_in_a_hundred_reloads(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 5);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, 0..3, ""));
    let shape =
        LoadShape { connections: 1000, pause: Duration::from_millis(100), ..LoadShape::default() };
    let load = Load::start(&site.lab.client, V4.service(), shape);
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..100 {
        // Each is removed, drained or weighted afresh, but one always serves.
        let weight = |n| {
            if n == round % 5 {
                Some(1)
            } else {
                random.choice([None, Some(0), Some(1), Some(3)])?
            }
        };
        let backends: Vec<_> =
            (0..5).map(weight).enumerate().filter_map(|(n, w)| Some((n, w?))).collect();
        balancer.reload(&site.config(&site.weighted(V4, V4, &backends, "")));
        if round % 20 == 0 {
            load.wait_for_progress();
        }
    }
    let report = load.finish();
    report.assert_clean();
    assert_eq!((report.held.values().sum::<usize>(), report.short.len()), (1000, 5));
    wait_until("no flow is left", || balancer.status()["flow_table"]["used"] == 0);
}

under!(a_flood_breaks_no_connection: ipip_xdp = "ipip" "xdp", l2_tc = "l2" "tc", nat = "nat" "tc");

fn a_flood_breaks_no_connection(forward: &'static str, hook: &'static str) {
    const FLOWS: u32 = 2048;
    let site = Site::new(forward, hook, 3);
    let _servers = site.servers();
    // The forged clients lie in a network that the router swallows.
    site.lab.router.ip("route add blackhole 10.64.0.0/12");
    let config = |backends| {
        site.config(&site.service(V4, 0..backends, "")).replace("16384", &FLOWS.to_string())
    };
    let balancer = maglev_testkit::Balancer::start_on(site.host(), MAGLEV, &config(2));
    let quiet: Vec<_> = (0..100).map(|_| site.connect(V4).0).collect();
    let load = Load::start(
        &site.lab.client,
        V4.service(),
        LoadShape { newcomers: 0, ..LoadShape::default() },
    );

    let raw = site
        .lab
        .client
        .run(|| Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(255))))
        .unwrap();
    let flood = |clients: std::ops::Range<u32>| {
        for (n, flags) in clients.flat_map(|n| [(2 * n, SYN), (2 * n + 1, ACK)]) {
            let from = SocketAddr::from(((0x0a40_0000 + n).to_be_bytes(), 5000));
            let packet = Ip::tcp(from, V4.service(), &Segment::new(flags, n, n));
            raw.send_to(&packet.bytes(), &V4.service().into()).unwrap();
            if n % 1000 == 0 {
                assert_echoes(&site.connect(V4).0, 10);
            }
        }
    };
    flood(0..5 * FLOWS);
    thread::scope(|scope| {
        scope.spawn(|| balancer.reload(&config(3)));
        flood(5 * FLOWS..7 * FLOWS);
    });
    flood(7 * FLOWS..12 * FLOWS);
    let arrived = balancer.status()["services"][0]["traffic"]["packets_in"].as_u64().unwrap();
    assert!(
        arrived + drops(&balancer, "unknown_flow") > 20 * u64::from(FLOWS),
        "only {arrived} arrived"
    );
    quiet.iter().for_each(|stream| assert_echoes(stream, 10));
    load.finish().assert_clean();
    wait_until("the new backend is reached", || site.connect(V4).1.name == "2");
}

under!(a_reused_port_reaches_a_live_backend_at_once: ipip = "ipip" "tc", nat = "nat" "tc");

fn a_reused_port_reaches_a_live_backend_at_once(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, 0..2, ""));
    for port in 20_000..20_005 {
        let (stream, first) = site.connect_from(port);
        balancer.ask(&["backend", "drain", "tcp-V4", &first.name]);
        reset(stream);
        assert_ne!(site.connect_from(port).1.name, first.name);
        balancer.ask(&["backend", "reset", "tcp-V4", &first.name]);
    }
    assert_eq!(site.lab.client.counter("TcpExtTCPSynRetrans"), 0);
}

under!(a_handshake_survives_a_change: ipip = "ipip" "tc", nat = "nat" "tc");

fn a_handshake_survives_a_change(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], ""));
    // Losing the SYN-ACK makes the client resend its SYN; losing the ACK parts it from its SYN.
    for (lost, next) in [
        ("oifname front tcp flags syn,ack / syn,ack", 1),
        ("iifname front tcp flags ack / syn,ack", 0),
    ] {
        let router = &site.lab.router;
        router.sh(&format!(
            "nft 'add table ip t; add chain ip t c {{ type filter hook forward priority 0; }}; add rule ip t c {lost} counter drop'"
        ));
        thread::scope(|scope| {
            let client = scope.spawn(|| assert_echoes(&site.connect(V4).0, 10));
            wait_until("a packet is lost", || {
                !router.sh("nft list table ip t").contains("packets 0")
            });
            balancer.reload(&site.config(&site.service(V4, [next], "")));
            router.sh("nft delete table ip t");
            client.join().unwrap();
        });
    }
}

under!(a_udp_stream_leaves_a_backend_that_dies: l2 = "l2" "xdp", gue = "gue" "tc", nat = "nat" "tc");

fn a_udp_stream_leaves_a_backend_that_dies(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let mut servers = site.servers();
    let _balancer = site.start(&site.service(V4, 0..2, &format!("protocol = \"udp\"\n{CHECKS}")));
    let socket = site.lab.client.udp(V4.service());
    let first = udp_identity(&socket).unwrap().name;
    servers.retain(|server| server.name != first);
    socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    wait_until("the stream has moved", || {
        udp_identity(&socket).is_ok_and(|seen| seen.name == servers[0].name)
    });
}

under!(with_no_backend_a_client_is_refused_at_once: gre_tc = "gre" "tc", nat_xdp = "nat" "xdp");

fn with_no_backend_a_client_is_refused_at_once(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let balancer = site.start(&site.services(false).replace("weight = 1", "weight = 0"));
    // The kernel then makes the checksums that a card would, from what the answer says of itself.
    site.host().sh("ethtool -K eth0 tx off");
    for family in Family::BOTH {
        let refused = std::io::ErrorKind::ConnectionRefused;
        assert_eq!(site.lab.client.connect(family.service()).unwrap_err().kind(), refused);
        assert_eq!(
            udp_identity(&site.lab.client.udp(family.service())).unwrap_err().kind(),
            refused
        );
        site.lab.client.sh(&format!("ping -c1 -W20 {}", family.service().ip()));
    }
    assert_eq!(drops(&balancer, "no_backend"), 4);
}

#[test]
#[ignore = "needs root"]
fn a_flow_has_the_same_backend_under_proxy_and_nat_and_survives_the_change() {
    let mut site = Site::new("nat", "auto", 4);
    let _servers = site.servers();
    site.host().ip("address add 10.100.0.1/32 dev lo");
    let names = |site: &Site| {
        let connect = |port| {
            let (stream, identity) = site.connect_from(port);
            reset(stream);
            identity.name
        };
        (20_000..20_040).map(connect).collect::<Vec<_>>()
    };
    site.forward = "proxy";
    let balancer = site.start(&site.service(V4, 0..4, ""));
    let (proxied, (held, _)) = (names(&site), site.connect(V4));
    site.forward = "nat";
    balancer.reload(&site.config(&site.service(V4, 0..4, "")));
    assert_eq!(names(&site), proxied);
    assert_echoes(&held, 100_000);
    assert!(balancer.status()["services"][0]["traffic"]["packets_out"].as_u64() > Some(40));

    // A client on the balancer's own host never passes the packet path.
    let local = site.host().connect(V4.service()).unwrap();
    maglev_testkit::greeting(&local).unwrap();
    assert_echoes(&local, 10);
}

#[test]
#[ignore = "needs root"]
fn preserve_client_shows_backends_the_clients_address() {
    let site = Site::new("nat", "auto", 1);
    let _servers = site.servers();
    let keys = "preserve_client = true";
    let balancer = site.start(&Family::BOTH.map(|family| site.service(family, [0], keys)).concat());
    for family in Family::BOTH {
        site.lab.backends[0].ip(&format!("route replace default via {}", family.balancer(0)));
        let (stream, identity) = site.connect(family);
        assert_eq!(identity.client, stream.local_addr().unwrap());
        assert_echoes(&stream, 100_000);
        let listed = balancer.ask(&["flows"]);
        assert!(
            listed
                .lines()
                .any(|l| l.contains(&identity.client.to_string()) && l.contains("established")),
            "{listed}"
        );
    }
}
