//! Connections whose slot has changed owner, through one stateless balancer.

use crate::site::{CHECKED, Site, UNCHECKED, echo, service, services, settle, sockets};
use maglev_testkit::{
    PATIENCE, greeting,
    lab::Family::{self, V4, V6},
    packets::{ACK, Ip, Segment},
    wait_until,
};
use socket2::{Domain, Protocol, Socket, Type};
use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
};

#[test]
#[ignore = "needs root and outside programs"]
fn connections_outlive_six_changes_of_owner_and_a_seventh_is_reported() {
    let site = Site::new(1, 8);
    let _servers = site.servers();
    for over in [[V4, V6], [V6, V4]] {
        let only =
            |n| service(V4, over[0], &[n], UNCHECKED) + &service(V6, over[1], &[n], UNCHECKED);
        let (balancer, mut streams) = (site.start(0, &only(0)), Vec::new());
        let forgotten = || balancer.metric("maglev_service_forgotten_owners_total", &[]);
        for owner in 0..7 {
            balancer.reload(&only(owner));
            for (stream, backend) in Family::BOTH.map(|family| site.connect(family)) {
                assert_eq!(backend, owner);
                streams.push(stream);
            }
            streams.iter().for_each(|stream| echo(stream, 50_000).unwrap());
        }
        assert_eq!(forgotten(), 0.0);
        balancer.reload(&only(7));
        assert_eq!(forgotten(), 2.0 * 1009.0);
        let alive: Vec<_> = streams.iter().map(|stream| echo(stream, 1).is_ok()).collect();
        assert_eq!(alive, [[false; 2].as_slice(), &[true; 12]].concat());
    }
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_handshake_ends_where_it_began_with_or_without_syn_cookies() {
    let site = Site::new(1, 2);
    let _servers = site.servers();
    let balancer = site.start(0, &services(&[0], UNCHECKED));
    for (first, cookies) in [(0, "0"), (1, "2")] {
        let host = &site.lab.backends[first];
        host.sysctl("net/ipv4/tcp_syncookies", cookies);
        site.lab.router.sh("nft 'table inet hold { chain acks {
                type filter hook forward priority 0; iifname front tcp flags & syn == 0 drop
            }; }'");
        let streams = Family::BOTH.map(|family| site.lab.client.connect(family.service()).unwrap());
        assert_eq!(sockets(host, "established"), 0);
        balancer.reload(&services(&[1 - first], UNCHECKED));
        site.lab.router.sh("nft flush ruleset");
        for mut stream in &streams {
            stream.write_all(b"x").unwrap();
            assert_eq!(greeting(stream).unwrap().name, first.to_string());
        }
        assert_eq!(host.counter("TcpExtSyncookiesRecv"), if cookies == "2" { 2 } else { 0 });
    }
}

#[test]
#[ignore = "needs root and outside programs"]
fn too_big_follows_the_chain() {
    let site = Site::new(1, 3);
    let _servers = site.servers();
    let balancer = site.start(0, &services(&[0], UNCHECKED));
    let streams = Family::BOTH.map(|family| site.connect(family).0);
    balancer.reload(&services(&[1], UNCHECKED));
    balancer.reload(&services(&[2], UNCHECKED));
    for (family, stream) in Family::BOTH.into_iter().zip(&streams) {
        let client = family.client();
        site.lab.router.ip(&format!("route add {client} dev front mtu lock 1300"));
        echo(stream, 50_000).unwrap();
        let learnt = |host: &maglev_testkit::Host| {
            host.ip(&format!("route get {client}")).contains("mtu 1300")
        };
        assert_eq!(site.lab.backends.iter().map(learnt).collect::<Vec<_>>(), [true, false, false]);
    }
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_connection_that_the_server_closes_first_ends_without_a_reset() {
    let site = Site::new(1, 3);
    // Every chain ends at a host that is gone.
    let balancer = site.start(0, &services(&[2], UNCHECKED));
    balancer.reload(&services(&[0, 1], UNCHECKED));
    site.lab.router.ip("link set be2 nomaster");
    for family in Family::BOTH {
        let listen =
            |host: &maglev_testkit::Host| host.run(|| TcpListener::bind(family.service())).unwrap();
        let listeners: Vec<_> = site.lab.backends.iter().map(listen).collect();
        listeners.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        let mut stream = site.lab.client.connect(family.service()).unwrap();
        wait_until("it is accepted and closed", || listeners.iter().any(|l| l.accept().is_ok()));
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        let count =
            |state| site.lab.backends.iter().map(|host| sockets(host, state)).sum::<usize>();
        wait_until("the server waits for our FIN", || count("fin-wait-2") == 1);
        drop(stream);
        wait_until("it has ended", || sockets(&site.lab.client, "last-ack") == 0);
        assert_eq!((site.resets(), count("fin-wait-2")), (vec![0; 3], 0));
    }
}

#[test]
#[ignore = "needs root and outside programs"]
fn time_wait_does_not_capture_a_newer_connection_from_the_same_port() {
    let site = Site::new(1, 2);
    let listener = site.lab.backends[0].run(|| TcpListener::bind(V4.service())).unwrap();
    let _server = site.lab.server(1, true);
    let connect = || {
        let socket = site.lab.client.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.bind(&SocketAddr::new(V4.client(), 5000).into()).unwrap();
        socket.connect_timeout(&V4.service().into(), PATIENCE).unwrap();
        TcpStream::from(socket)
    };
    let balancer = site.start(0, &services(&[0], UNCHECKED));
    let mut old = connect();
    drop(listener.accept().unwrap());
    assert_eq!(old.read(&mut [0]).unwrap(), 0);
    old.shutdown(Shutdown::Write).unwrap();
    wait_until("the old one has ended", || {
        sockets(&site.lab.backends[0], "time-wait") == 1
            && sockets(&site.lab.client, "last-ack") == 0
    });

    balancer.reload(&services(&[1], UNCHECKED));
    let new = connect();
    assert_eq!(greeting(&new).unwrap().name, "1");
    balancer.reload(&services(&[0], UNCHECKED));
    echo(&new, 10_000).unwrap();

    // Its FIN gets past too, while its backend is known to run.
    balancer.reload(&services(&[0, 1], UNCHECKED));
    balancer.ask(&["backend", "drain", "V4", "1"]);
    new.shutdown(Shutdown::Write).unwrap();
    assert_eq!((&new).read(&mut [0]).unwrap(), 0);
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_packet_that_nobody_owns_draws_one_reset() {
    let site = Site::new(1, 4);
    let _servers = site.servers();
    let balancer = site.start(0, &services(&[0], UNCHECKED));
    (1..4).for_each(|n| balancer.reload(&services(&[n], UNCHECKED)));
    let explanation = balancer.ask(&["explain", "V4", "10.9.0.2:5000"]);
    assert!(explanation.contains(r#"try ["3", "2", "1", "0"] in turn"#), "{explanation}");
    for (sent, family) in (1..).zip(Family::BOTH) {
        let to = family.service();
        let stray = Ip::tcp((family.client(), 5000).into(), to, &Segment::new(ACK, 1, 1));
        let open = || Socket::new(Domain::for_address(to), Type::RAW, Some(Protocol::TCP));
        let socket = site.lab.client.run(open).unwrap();
        socket.send_to(&stray.payload, &SocketAddr::new(to.ip(), 0).into()).unwrap();
        wait_until("it is reset", || site.resets().iter().sum::<u64>() >= sent);
        assert_eq!(site.resets(), [sent, 0, 0, 0]);
    }
}

#[test]
#[ignore = "needs root and outside programs"]
fn connections_go_on_while_no_backend_takes_new_ones() {
    let site = Site::new(1, 2);
    let _servers = site.servers();
    let balancer = site.start(0, &services(&[0, 1], UNCHECKED));
    for family in Family::BOTH {
        let streams: Vec<_> = (0..20).map(|_| site.connect(family).0).collect();
        for backend in ["0", "1"] {
            balancer.ask(&["backend", "drain", &format!("{family:?}"), backend]);
        }
        streams.iter().for_each(|stream| echo(stream, 10_000).unwrap());
        let refusal = site.lab.client.connect(family.service()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_dead_host_does_not_hide_an_owner_from_before_it() {
    let site = Site::new(1, 3);
    let _servers = site.servers();
    let config = |backends| service(V4, V4, backends, CHECKED);
    let balancer = site.start(0, &config(&[0]));
    let (stream, _) = site.connect(V4);
    balancer.reload(&config(&[1]));
    settle(&balancer);
    site.lab.router.ip("link set be1 nomaster");
    balancer.reload(&config(&[1, 2]));
    wait_until("it is down", || balancer.metric("maglev_backend_up", &[("backend", "1")]) == 0.0);
    echo(&stream, 1000).unwrap();
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_drain_timeout_takes_a_backend_out_of_the_chains() {
    let site = Site::new(1, 2);
    let _servers = site.servers();
    let keys = format!("drain_timeout = \"500ms\"\n{UNCHECKED}");
    let balancer = site.start(0, &services(&[0], &keys));
    let (stream, _) = site.connect(V4);
    balancer.reload(&services(&[1], &keys));
    let error = maglev_testkit::wait_for("it is reset", || echo(&stream, 1).err());
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
#[ignore = "needs root and outside programs"]
fn chains_outlive_the_daemon_and_a_reload_may_not_lose_them() {
    let site = Site::new(1, 2);
    let _servers = site.servers();
    let mut balancer = site.start(0, &services(&[0], UNCHECKED));
    let (stream, _) = site.connect(V4);
    let config = services(&[1], UNCHECKED);
    balancer.reload(&config);
    balancer.kill();
    echo(&stream, 1000).unwrap();
    balancer.restart();
    for keys in ["table_size = 1013", "table_size = 1009\nhash_on = \"source\""] {
        balancer.write_config(&config.replace("table_size = 1009", keys));
        let refusal = balancer.command(&["reload"]).output().unwrap().stderr;
        assert!(String::from_utf8_lossy(&refusal).contains("would break the flows"));
    }
    echo(&stream, 1000).unwrap();
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_full_chain_keeps_a_removed_backend_through_upgrades_and_restarts() {
    let site = Site::new(1, 8);
    let _servers = site.servers();
    // The earlier owners stay listed, with no weight, so the removed one comes last in the chain.
    let config = |serving: &[usize], resting: usize| {
        let all: Vec<_> = (0..resting).chain(serving.iter().copied()).collect();
        let rest =
            |text: String, n| text.replace(&format!("\"{n}\","), &format!("\"{n}\", weight = 0,"));
        (0..resting).fold(service(V4, V4, &all, UNCHECKED), rest)
    };
    let mut balancer = site.start(0, &config(&[0], 0));
    (1..6).for_each(|n| balancer.reload(&config(&[n], n)));
    let (stream, backend) = site.connect(V4);
    assert_eq!(backend, 5);
    balancer.reload(&config(&[6, 7], 5));
    balancer.restart();
    echo(&stream, 100).unwrap();
    balancer.ask(&["upgrade"]);
    echo(&stream, 100).unwrap();
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_removed_host_that_is_off_hides_no_live_one() {
    for keys in [CHECKED, UNCHECKED] {
        let site = Site::new(1, 3);
        let _servers = site.servers();
        let balancer = site.start(0, &service(V4, V4, &[0], keys));
        let (stream, _) = site.connect(V4);
        for n in [1, 2] {
            balancer.reload(&service(V4, V4, &[n], keys));
            settle(&balancer);
        }
        site.lab.router.ip("link set be1 nomaster");
        echo(&stream, 100).unwrap();
    }
}
