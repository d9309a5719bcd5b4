//! UDP through the proxy.

use crate::site::*;
use maglev_testkit::{
    Backend, Balancer, Host, PATIENCE, Signal, free_address, pattern, udp_identity, uninterrupted,
    wait_until,
};
use std::{collections::BTreeSet, net::UdpSocket, time::Duration};

pub const UDP: &str = r#"protocol = "udp""#;

#[track_caller]
pub fn assert_gets(socket: &UdpSocket, expected: &[u8]) {
    let mut got = vec![0; 1 << 16];
    let len = uninterrupted(|| socket.recv(&mut got)).unwrap();
    assert!(&got[..len] == expected, "got {len} other bytes for {}", expected.len());
}

#[test]
fn datagrams_of_every_size_arrive_whole() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer = site.start(&backends, UDP);
    let client = site.client.udp(site.service);
    for len in [0, 1, 1501, 65_507, 0] {
        let datagram = pattern(len as u64, len);
        client.send(&datagram).unwrap();
        assert_gets(&client, &datagram);
    }
    wait_until("all is counted", || {
        let traffic = &service(&balancer)["traffic"];
        let counted = ["packets_in", "packets_out", "bytes_in", "bytes_out", "flows"];
        counted.map(|key| traffic[key].as_u64().unwrap()) == [5, 5, 67_009, 67_009, 1]
    });
}

#[test]
fn a_burst_from_many_clients_keeps_each_ones_order() {
    let site = Site::loopback();
    let backends = site.backends(3);
    let balancer = site.start(&backends, UDP);
    let clients: Vec<_> = (0..3).map(|_| site.client.udp(site.service)).collect();
    let datagram = |client: usize, n: usize| pattern((client * 100 + n) as u64, 1 + n / 4);
    // The proxy is stopped for a moment, so that it finds several full batches waiting.
    balancer.process.signal(Signal::STOP);
    for n in 0..40 {
        for (index, client) in clients.iter().enumerate() {
            client.send(&datagram(index, n)).unwrap();
        }
    }
    balancer.process.signal(Signal::CONT);
    for (index, client) in clients.iter().enumerate() {
        (0..40).for_each(|n| assert_gets(client, &datagram(index, n)));
    }
}

#[test]
fn sessions_keep_their_backend_through_a_reload_beside_tcp_on_the_same_port() {
    let site = Site::loopback();
    let backends = site.backends(4);
    let config = |backends: &[Backend]| {
        site.config(backends, UDP) + &site.config(backends, "").replace("\"test\"", "\"tcp\"")
    };
    let balancer = Balancer::start(MAGLEV, &config(&backends[..3]));
    let clients: Vec<_> = (0..30).map(|_| site.client.udp(site.service)).collect();
    let ask_all = || clients.iter().map(|client| udp_identity(client).unwrap()).collect::<Vec<_>>();
    let before = ask_all();
    assert!(before.iter().map(|met| &met.name).collect::<BTreeSet<_>>().len() > 1);
    balancer.reload(&config(&backends[3..]));
    assert_eq!(ask_all(), before);
    assert_eq!(udp_identity(&site.client.udp(site.service)).unwrap().name, "3");
    assert_eq!(site.greeted().1, "3");
}

#[test]
fn a_session_leaves_a_backend_that_is_down() {
    let site = Site::loopback();
    let port = maglev_testkit::free_port();
    let start =
        |name, n, port| Backend::start(&site.servers, name, &[([127, 8, 0, n], port).into()]);
    let data_port = maglev_testkit::free_port();
    let backends = [start("0", 1, data_port), start("1", 2, data_port)];
    let mut probed = vec![start("0", 1, port), start("1", 2, port)];
    let health = format!(
        r#"health = {{ kind = "tcp", port = {port}, interval = "100ms", timeout = "10s", fall = 1 }}"#
    );
    let _balancer = site.start(&backends, &format!("{UDP}\n{health}"));
    let client = site.client.udp(site.service);
    let first = udp_identity(&client).unwrap().name;
    probed.retain(|backend| backend.name != first);
    // The answer that is on its way as the session ends is lost.
    client.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    wait_until("the session moves", || udp_identity(&client).is_ok_and(|met| met.name != first));
}

#[test]
fn a_closed_backend_port_ends_the_session_and_is_counted() {
    let site = Site::loopback();
    let balancer = site.start([free_address()], UDP);
    site.client.udp(site.service).send(b"anyone?").unwrap();
    wait_until("it is counted", || service(&balancer)["traffic"]["connect_failures"] == 1);
    wait_for_live_flows(&balancer, 0);
}

#[test]
fn beyond_the_cap_old_sessions_work_and_refusals_are_counted() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer = site.start(&backends, &format!("{UDP}\nmax_connections = 3"));
    let clients: Vec<_> = (0..8).map(|_| site.client.udp(site.service)).collect();
    let ask_old = || [0, 1, 2].map(|n| udp_identity(&clients[n]).unwrap());
    let before = ask_old();
    assert_eq!(ask_old(), before);
    clients[3..].iter().for_each(|late| drop(late.send(b"room?")));
    wait_until("five are refused", || service(&balancer)["drops"]["service_full"] == 5);
    assert_eq!(ask_old(), before);
}

#[test]
fn at_the_cap_only_a_session_that_has_had_its_one_answer_gives_way() {
    let (site, server) = (Site::loopback(), UdpSocket::bind(free_address()).unwrap());
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let balancer = site.start(
        [server.local_addr().unwrap()],
        &format!("{UDP}\nmax_connections = 4\n[proxy]\nthreads = 1"),
    );
    let ask =
        |client: &UdpSocket| client.send(b"?").and_then(|_| server.recv_from(&mut [0])).unwrap().1;
    let answer = |client: &UdpSocket, source| {
        server.send_to(b"!", source).and_then(|_| client.recv(&mut [0])).unwrap()
    };
    let [waiting, talking, oldest, newer, late] = [(); 5].map(|()| site.client.udp(site.service));
    let sources = [&waiting, &talking, &oldest, &newer].map(ask);
    answer(&talking, sources[1]);
    answer(&talking, ask(&talking));
    answer(&oldest, sources[2]);
    answer(&newer, sources[3]);
    let flows = || service(&balancer)["traffic"]["flows"].take();
    wait_until("a new client is let in", || late.send(b"?").is_ok() && flows() == 5);
    wait_for_live_flows(&balancer, 4);
    for (client, source) in [(&waiting, sources[0]), (&talking, sources[1]), (&newer, sources[3])] {
        answer(client, source);
    }
}

#[test]
fn an_idle_session_ends_and_the_next_datagram_opens_another() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer = site.start(&backends, &format!("{UDP}\nidle_timeout = \"1s\""));
    let client = site.client.udp(site.service);
    udp_identity(&client).unwrap();
    wait_for_live_flows(&balancer, 0);
    udp_identity(&client).unwrap();
    assert_eq!(service(&balancer)["traffic"]["flows"], 2);
}

#[test]
fn a_session_ends_once_every_request_has_its_replies() {
    let (site, server) = (Site::loopback(), UdpSocket::bind(free_address()).unwrap());
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let balancer = site.start([server.local_addr().unwrap()], &format!("{UDP}\nreplies = 1"));
    // A resolver asks for A and AAAA records from one port, without waiting in between.
    let client = site.client.udp(site.service);
    let sessions = [b"A", b"6"].map(|question| {
        client.send(question).unwrap();
        uninterrupted(|| server.recv_from(&mut [0; 8])).unwrap().1
    });
    for (session, left) in sessions.into_iter().zip([1, 0]) {
        server.send_to(b"answer", session).unwrap();
        assert_gets(&client, b"answer");
        wait_for_live_flows(&balancer, left);
    }
}

#[test]
#[ignore = "needs root"]
fn replies_on_a_wildcard_come_from_the_address_that_the_client_used() {
    let v4 = ["127.0.0.1:53", "127.0.0.2:53"];
    let both = [&v4[..], &["[::1]:53", "[fd00::2]:53"]].concat();
    for (listen, targets) in [("0.0.0.0:53", &v4[..]), ("[::]:53", &both)] {
        let host = Host::namespace();
        host.address("lo", "fd00::2");
        let backend = Backend::start(&host, "dns", &[free_address()]);
        let config = format!(
            "[[service]]\nname = \"test\"\nlisten = {listen:?}\n{UDP}\nbackends = [{}]",
            backend.toml()
        );
        let _balancer = Balancer::start_on(&host, MAGLEV, &config);
        // One socket for each family, so that the sessions differ only in the address used.
        let clients =
            ["127.0.0.9:0", "[::1]:0"].map(|own| host.run(|| UdpSocket::bind(own)).unwrap());
        for target in targets.iter().map(|target| target.parse::<std::net::SocketAddr>().unwrap()) {
            let client = &clients[usize::from(target.is_ipv6())];
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            client.send_to(b"hello", target).unwrap();
            assert_eq!(uninterrupted(|| client.recv_from(&mut [0; 8])).unwrap(), (5, target));
        }
    }
}
