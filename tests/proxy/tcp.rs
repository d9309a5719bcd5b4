//! What the TCP proxy does beyond carrying bytes: retries, timeouts, evictions, listeners, shutdown.

use crate::site::*;
use maglev_testkit::{
    Backend, Balancer, Host, Signal, free_address, free_port, greeting, pattern, wait_until,
};
use socket2::{Domain, SockRef, Socket, Type};
use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

#[test]
fn a_refused_connect_is_retried_with_the_request_intact() {
    let site = Site::loopback();
    let alive = Backend::local("alive");
    let backends = [free_address(), free_address(), alive.address];
    let balancer = site.start(backends, r#"health = { kind = "none", eject_after = 0 }"#);
    for _ in 0..30 {
        let mut stream = site.connect();
        stream.write_all(b"early").unwrap();
        assert_eq!(greeting(&stream).unwrap().name, "alive");
        assert_receives(&stream, b"early");
    }
    assert!(service(&balancer)["retries"].as_u64() > Some(0));
    assert_eq!(service(&balancer)["traffic"]["bytes_in"], 30 * 5);
}

/// A listener with a full queue, which ignores further SYNs.
fn black_hole() -> (SocketAddr, Socket, TcpStream) {
    let (address, listener) =
        (free_address(), Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    listener.set_reuse_address(true).unwrap();
    listener.bind(&address.into()).unwrap();
    listener.listen(0).unwrap();
    (address, listener, TcpStream::connect(address).unwrap())
}

#[test]
fn a_silent_backend_is_given_up_after_connect_timeout() {
    let (site, hole, alive) = (Site::loopback(), black_hole(), Backend::local("alive"));
    let backends = [format!(r#"{{ address = "{}", weight = 1000 }}"#, hole.0), alive.toml()];
    let balancer = site.start(backends, &format!("connect_timeout = \"300ms\"\n{UNCHECKED}"));
    wait_until("a connect has timed out", || {
        assert_eq!(site.greeted().1, "alive");
        service(&balancer)["retries"] == 1
    });
}

#[test]
fn a_client_is_reset_when_every_connect_fails() {
    let site = Site::loopback();
    let balancer = site.start([free_address(), free_address()], UNCHECKED);
    site.assert_refused();
    let service = service(&balancer);
    assert_eq!(service["drops"]["connect_failed"], 1);
    assert_eq!(service["traffic"]["connect_failures"], 2);
}

#[test]
fn failed_connects_eject_a_backend_without_failing_a_client() {
    let (site, alive) = (Site::loopback(), Backend::local("alive"));
    let dead = format!(r#"{{ address = "{}", name = "dead" }}"#, free_address());
    let balancer =
        site.start([alive.toml(), dead], r#"health = { kind = "none", eject_after = 3 }"#);
    wait_until("the dead backend is ejected", || {
        assert_eq!(site.greeted().1, "alive");
        service(&balancer)["backends"][1]["state"] == "ejected"
    });
}

#[test]
fn an_idle_connection_is_reset_and_a_busy_one_is_not() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let _balancer = site.start(&backends, r#"idle_timeout = "1s""#);
    let (busy, start) = (site.greeted().0, Instant::now());
    let idle = site.greeted().0;
    wait_until("the idle connection is reset", || {
        assert_echoes(&busy);
        idle.take_error().unwrap().is_some()
    });
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_echoes(&busy);
}

#[test]
fn a_reply_still_in_the_proxy_outlives_its_senders_reset() {
    let site = Site::loopback();
    let (balancer, listener) = site.start_bare("");
    let (mut client, server) = site.pair(&listener);
    let bytes = pattern(4, 32 << 20);
    fill(&server, &bytes);
    let taken = service(&balancer)["traffic"]["bytes_out"].as_u64().unwrap() as usize;
    reset(server);
    let mut got = Vec::new();
    assert_eq!(
        client.read_to_end(&mut got).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
    assert!(got.len() >= taken && bytes.starts_with(&got), "{} of {taken} bytes", got.len());
}

#[test]
fn a_reset_in_the_middle_of_a_bulk_upload_is_never_passed_on_as_a_clean_end() {
    let site = Site::loopback();
    let (_balancer, listener) = site.start_bare("");
    let bytes = vec![0; 1 << 20];
    for round in 0..300 {
        let (mut client, server) = site.pair(&listener);
        let error = thread::scope(|scope| {
            scope.spawn(move || {
                std::io::copy(&mut (&server).take(500_000 + round * 5000), &mut std::io::sink())
                    .unwrap();
                reset(server);
            });
            std::iter::repeat_with(|| client.write_all(&bytes)).find_map(Result::err).unwrap()
        });
        // After a FIN, the same reset would read as a broken pipe.
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "round {round}");
    }
}

#[test]
fn a_reset_in_the_middle_of_a_bulk_download_is_never_passed_on_as_a_clean_end() {
    let site = Site::loopback();
    let (_balancer, listener) = site.start_bare("");
    let bytes = &vec![0; 2 << 20];
    for round in 0..300 {
        let (mut client, mut server) = site.pair(&listener);
        let read = thread::scope(|scope| {
            scope.spawn(move || {
                server.write_all(&bytes[..500_000 + round * 5000]).unwrap();
                reset(server);
            });
            std::io::copy(&mut client, &mut std::io::sink()).map_err(|error| error.kind())
        });
        assert_eq!(read, Err(std::io::ErrorKind::ConnectionReset), "round {round}");
    }
}

#[track_caller]
fn assert_urgent(stream: &std::net::TcpStream, expected: u8) {
    let (mut byte, flags) = ([0], rustix::net::RecvFlags::OOB);
    wait_until("an urgent byte comes", || rustix::net::recv(stream, &mut byte, flags).is_ok());
    assert_eq!(byte, [expected]);
}

#[test]
fn urgent_data_arrives_in_its_place_and_as_urgent() {
    let site = Site::loopback();
    let (balancer, listener) = site.start_bare("");
    for before in [3, 40_000] {
        let (mut client, server) = site.pair(&listener);
        let before = pattern(5, before);
        // The proxy is stopped for a moment, so that it finds the urgent mark in the middle of the
        // waiting bytes.
        balancer.process.signal(Signal::STOP);
        client.write_all(&before).unwrap();
        SockRef::from(&client).send_out_of_band(b"!").unwrap();
        client.write_all(b"after").unwrap();
        balancer.process.signal(Signal::CONT);
        assert_receives(&server, &before);
        assert_urgent(&server, b'!');
        assert_receives(&server, b"after");
        SockRef::from(&server).send_out_of_band(b"?").unwrap();
        assert_urgent(&client, b'?');
    }
}

#[test]
fn bulk_flows_both_ways_at_once_and_is_counted_exactly() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer = site.start(&backends, "");
    let bytes = pattern(6, 8 << 20);
    thread::scope(|scope| {
        for _ in 0..4 {
            let (reader, bytes) = (site.greeted().0, &bytes);
            let mut writer = reader.try_clone().unwrap();
            scope.spawn(move || writer.write_all(bytes).unwrap());
            scope.spawn(move || assert_receives(&reader, bytes));
        }
    });
    wait_for_live_flows(&balancer, 0);
    let traffic = &service(&balancer)["traffic"];
    assert_eq!((&traffic["bytes_in"], &traffic["flows"]), (&(32 << 20).into(), &4.into()));
}

#[test]
fn a_backend_that_goes_down_keeps_its_connections_unless_told_to_close() {
    for on_down in ["keep", "close"] {
        let site = Site::loopback();
        let (backends, probed) = (site.backends(1), Backend::local("probed"));
        let port = probed.address.port();
        let health = format!(
            r#"health = {{ port = {port}, interval = "100ms", timeout = "10s", fall = 1 }}"#
        );
        let balancer = site.start(&backends, &format!("on_down = {on_down:?}\n{health}"));
        let stream = site.greeted().0;
        drop(probed);
        wait_until("it is down", || service(&balancer)["backends"][0]["state"] == "down");
        if on_down == "keep" { assert_echoes(&stream) } else { assert_reset(&stream) }
    }
}

#[test]
fn a_drain_deadline_resets_only_that_backends_connections() {
    let site = Site::loopback();
    let backends = site.backends(2);
    let balancer =
        site.start(&backends, "algorithm = \"least-connections\"\ndrain_timeout = \"200ms\"");
    let [(drained, name), (kept, _)] = [site.greeted(), site.greeted()];
    balancer.ask(&["backend", "drain", "test", &name]);
    assert_reset(&drained);
    assert_echoes(&kept);
}

#[test]
fn a_reload_moves_a_listener_and_keeps_its_connections() {
    let (old, new) = (Site::loopback(), Site::loopback());
    let backends = old.backends(1);
    let balancer = old.start(&backends, "");
    let stream = old.greeted().0;
    balancer.reload(&new.config(&backends, ""));
    new.greeted();
    old.assert_refused();
    balancer.reload(&new.config(&backends, "").replace("\"test\"", "\"renamed\""));
    new.greeted();
    assert_echoes(&stream);
}

#[test]
fn a_second_balancer_cannot_take_half_of_a_port() {
    for protocol in ["tcp", "udp"] {
        let site = Site::loopback();
        let config = site.config([free_address()], &format!("protocol = {protocol:?}"));
        let _first = Balancer::start(MAGLEV, &config);
        let mut second = Balancer::spawn(&Host::local(), MAGLEV, &config);
        assert!(!second.process.wait().success());
        assert!(second.process.output().contains("stop the program that holds it"));
    }
}

#[test]
fn sigterm_stops_accepting_and_lets_connections_finish() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let mut balancer = site.start(&backends, "");
    let stream = site.greeted().0;
    balancer.process.signal(Signal::TERM);
    wait_until("it stops listening", || TcpStream::connect(site.service).is_err());
    assert_echoes(&stream);
    stream.shutdown(Shutdown::Write).unwrap();
    assert_ends(&stream);
    assert!(balancer.process.wait().success());
}

#[test]
fn the_shutdown_deadline_resets_what_is_left() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let mut balancer = site.start(&backends, "[proxy]\nshutdown_timeout = \"100ms\"");
    let stream = site.greeted().0;
    assert!(balancer.stop().success());
    assert_reset(&stream);
}

#[test]
#[ignore = "needs root"]
fn one_listener_serves_both_families_from_a_backend_of_either() {
    let host = Host::namespace();
    let port = free_port();
    let backend = Backend::start(&host, "six", &["[::1]:7".parse().unwrap()]);
    let config = format!(
        "[[service]]\nname = \"test\"\nlisten = \"[::]:{port}\"\nbackends = [{}]\nallow = [\"127.0.0.1\", \"::1\"]",
        backend.toml()
    );
    let _balancer = Balancer::start_on(&host, MAGLEV, &config);
    for ip in ["127.0.0.1", "[::1]"] {
        let stream = host.connect(format!("{ip}:{port}").parse().unwrap()).unwrap();
        assert_eq!(greeting(&stream).unwrap().name, "six");
    }
}

#[test]
#[ignore = "needs root"]
fn free_bind_listens_on_an_address_that_comes_later() {
    for (ip, listen) in [("10.9.0.1", "10.9.0.1:80"), ("fd09::1", "[fd09::1]:80")] {
        let mut site = Site::namespaces("proxy");
        (site.client, site.service) = (site.middle.clone(), listen.parse().unwrap());
        let backends = site.backends(1);
        let mut strict = Balancer::spawn(&site.middle, MAGLEV, &site.config(&backends, ""));
        assert!(!strict.process.wait().success());
        assert!(strict.process.output().contains("free_bind = true"));

        let _balancer = site.start(&backends, "free_bind = true");
        site.middle.address("lo", ip);
        wait_until("the address works", || site.client.connect(site.service).is_ok());
        assert_eq!(site.greeted().1, "0");
    }
}

#[test]
#[ignore = "needs root"]
fn keepalive_is_on_for_both_sides_and_follows_a_reload() {
    let site = Site::namespaces("proxy");
    let backends = site.backends(1);
    let balancer = site.start(&backends, "");
    let timers =
        || site.middle.sh("ss --tcp --options state established").matches("keepalive").count();
    let _without = site.greeted();
    assert_eq!(timers(), 0);
    balancer.reload(&site.config(&backends, r#"keepalive = "1m""#));
    let _with = site.greeted();
    wait_until("both sockets have a keepalive timer", || timers() == 2);
}
