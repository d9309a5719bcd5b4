//! How flows end, and how they go on, when a backend is evicted or the balancer stops.

use crate::{site::*, under};
use maglev_testkit::{
    Backend, Balancer, Load, LoadShape, PATIENCE,
    lab::Family::{self, V4},
    udp_identity, wait_until,
};
use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, TcpListener},
    time::Duration,
};

under!(both_ends_of_an_evicted_connection_are_reset: nat_tc = "nat" "tc", nat_xdp = "nat" "xdp");

fn both_ends_of_an_evicted_connection_are_reset(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let keys = "health = { port = 81, interval = '100ms', fall = 1 }\non_down = 'close'\ndrain_timeout = '0s'";
    let backend = &site.lab.backends[0];
    let other = site.service(V4, [1], "protocol = 'udp'");
    for family in Family::BOTH {
        let listener = backend.run(|| TcpListener::bind(family.backend(0))).unwrap();
        for how in ["down", "drained", "removed with its service", "removed with the packet path"] {
            let check = Backend::start(backend, "check", &[(family.backend(0).ip(), 81).into()]);
            let balancer = site.start(&site.service(family, [0], keys));
            let mut client = site.lab.client.connect(family.service()).unwrap();
            let (mut server, _) = listener.accept().unwrap();
            server.set_read_timeout(Some(PATIENCE)).unwrap();
            client.write_all(b"?").unwrap();
            server.read_exact(&mut [0]).unwrap();
            match how {
                "down" => drop(check),
                "drained" => {
                    drop(balancer.ask(&["backend", "drain", &format!("tcp-{family:?}"), "0"]))
                }
                "removed with its service" => balancer.reload(&site.config(&other)),
                _ => balancer.reload(&other.replace("\"nat\"", "'proxy'\nfree_bind = true")),
            }
            for mut end in [client, server] {
                assert_eq!(
                    end.read(&mut [0]).unwrap_err().kind(),
                    ErrorKind::ConnectionReset,
                    "{how}"
                );
            }
        }
    }
}

under!(open_flows_outlive_a_stop_and_are_never_reset: nat = "nat" "tc", l2_xdp = "l2" "xdp");

fn open_flows_outlive_a_stop_and_are_never_reset(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    // A host that holds the address would answer the flows' packets with resets.
    site.host().address("lo", "10.100.0.1");
    let config =
        |grace| format!("{}[proxy]\nshutdown_timeout = '{grace}'", site.service(V4, [0], ""));
    let mut balancer = site.start(&config("1h"));
    let shape = LoadShape { newcomers: 0, ..LoadShape::default() };
    let load = Load::start(&site.lab.client, V4.service(), shape);
    assert!(balancer.stop().success());
    load.wait_for_progress();
    // New clients are the host's again.
    let own = Backend::start(site.host(), "host", &[V4.service()]);
    assert_eq!(site.connect(V4).1.name, "host");
    drop(own);

    balancer.write_config(&site.config(&config("0s")));
    balancer.restart();
    assert_eq!(site.connect(V4).1.name, "0");
    assert!(balancer.stop().success());
    let resent = || site.lab.client.counter("TcpRetransSegs");
    let before = resent();
    wait_until("the flows are held up", || resent() > before + 100);
    balancer.restart();
    load.finish().assert_clean();
    assert!(drops(&balancer, "stopped") > 0);
}

#[test]
#[ignore = "needs root"]
fn a_config_with_no_packet_service_leaves_no_program_behind() {
    for how in ["reload", "upgrade", "restart"] {
        let mut site = Site::new("nat", "xdp", 2);
        let _servers = site.servers();
        site.host().address("lo", "10.100.0.1");
        let mut balancer = site.start(&site.service(V4, [0], ""));
        site.forward = "proxy";
        balancer.write_config(&site.service(V4, [1], ""));
        if how == "restart" {
            balancer.restart()
        } else {
            drop(balancer.ask(&[how]))
        }
        assert_eq!((&*site.connect(V4).1.name, &*attached(site.host())), ("1", ""), "{how}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_start_that_would_break_flows_is_refused_until_they_are_detached() {
    let site = Site::new("nat", "tc", 1);
    let _servers = site.servers();
    let nat = site.config(&site.service(V4, [0], ""));
    let mut balancer = Balancer::start_on(site.host(), MAGLEV, &nat);
    let (stream, _) = site.connect(V4);
    balancer.kill();
    let mut next = Balancer::spawn(site.host(), MAGLEV, &nat.replace("\"nat\"", "'l2'"));
    assert!(!next.process.wait().success());
    let said = next.process.output();
    assert!(said.contains("going from nat to l2") && said.contains("maglev detach"), "{said}");
    assert_echoes(&stream, 1000);
    maglev_testkit::stdout_of(site.host().command(MAGLEV).arg("detach"));
    next.restart();
}

#[test]
#[ignore = "needs root"]
fn drain_waits_for_a_download_whose_client_has_finished_sending() {
    let site = Site::new("l2", "tc", 1);
    let listener = site.lab.backends[0].run(|| TcpListener::bind(V4.service())).unwrap();
    let balancer = site.start(&site.service(V4, [0], ""));
    let mut client = site.lab.client.connect(V4.service()).unwrap();
    let (mut server, _) = listener.accept().unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    server.write_all(&[0; 10_000]).unwrap();
    client.read_exact(&mut [0; 10_000]).unwrap();
    let waited =
        balancer.try_ask(&["backend", "drain", "--wait", "--timeout", "5s", "tcp-V4", "0"]);
    assert!(waited.unwrap_err().contains("1 flows remain"));
}

#[test]
#[ignore = "needs root"]
fn udp_under_nat_leaves_a_closed_port_and_a_removed_host_that_is_off() {
    let site = Site::new("nat", "tc", 4);
    let _servers = [0, 2, 3].map(|n| site.lab.server(n, false));
    let config = |backends: [usize; 2]| {
        site.config(&site.service(V4, backends, "protocol = \"udp\"\nidle_timeout = '1h'"))
    };
    let balancer = Balancer::start_on(site.host(), MAGLEV, &config([0, 1]));
    let clients: Vec<_> = (0..20).map(|_| site.lab.client.udp(V4.service())).collect();
    let all_reach = |wanted: &[&str]| {
        for client in &clients {
            client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
            wait_until(&format!("the sender reaches one of {wanted:?}"), || {
                udp_identity(client).is_ok_and(|seen| wanted.contains(&&*seen.name))
            });
        }
    };
    all_reach(&["0"]);
    balancer.reload(&config([2, 3]));
    all_reach(&["0"]);
    site.lab.router.ip("link set be0 nomaster");
    all_reach(&["2", "3"]);
}
