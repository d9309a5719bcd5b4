//! Changes of config and of the host that must leave proxied flows alone.

use crate::{site::*, udp::UDP};
use maglev_testkit::{Balancer, Host, free_address, greeting, udp_identity, wait_until};
use std::net::{SocketAddr, TcpListener, UdpSocket};

/// The two ways to make a new config live.
const WAYS: [&str; 2] = ["reload", "upgrade"];

fn change(balancer: &Balancer, way: &str, config: &str) {
    balancer.write_config(config);
    balancer.ask(&[way]);
}

/// Who answers each client, and the source port that it sees.
fn sessions(clients: &[UdpSocket]) -> Vec<maglev_testkit::Identity> {
    clients.iter().map(|client| udp_identity(client).unwrap()).collect()
}

#[test]
fn a_renamed_service_keeps_counts_and_evicts_its_connections() {
    for way in WAYS {
        let site = Site::loopback();
        let backends = site.backends(2);
        let config = |n: usize| site.config(&backends[n..=n], "drain_timeout = '0s'");
        let balancer = Balancer::start(MAGLEV, &config(0));
        let (held, _) = site.greeted();
        change(&balancer, way, &config(0).replace("\"test\"", "'renamed'"));
        assert_echoes(&held);
        assert_eq!(service(&balancer)["backends"][0]["traffic"]["live_flows"], 1, "{way}");
        balancer.ask(&["backend", "drain", "renamed", "0"]);
        assert_reset(&held);
        wait_for_live_flows(&balancer, 0);
    }
}

#[test]
fn a_renamed_service_keeps_counts_and_evicts_its_sessions() {
    for way in WAYS {
        let site = Site::loopback();
        let backends = site.backends(2);
        let rest = format!("{UDP}\ndrain_timeout = '0s'\nhealth.kind = 'tcp'");
        let balancer = site.start(&backends, &rest);
        let clients: Vec<_> = (0..20).map(|_| site.client.udp(site.service)).collect();
        let before = sessions(&clients);
        change(&balancer, way, &site.config(&backends, &rest).replace("\"test\"", "'renamed'"));
        assert_eq!(service(&balancer)["traffic"]["live_flows"], 20, "{way}");
        assert_eq!(sessions(&clients), before, "{way}");
        balancer.ask(&["backend", "drain", "renamed", "0"]);
        assert!(sessions(&clients).iter().all(|met| met.name == "1"), "{way}");
    }
}

#[test]
fn flows_stay_with_their_address_when_two_services_swap_names() {
    for way in WAYS {
        let (site, other) = (Site::loopback(), Site::loopback());
        let backends = site.backends(2);
        let config = |[first, second]: [&str; 2]| {
            let rest = format!("{UDP}\ndrain_timeout = '0s'");
            site.config(&backends[..1], &rest).replace("\"test\"", first)
                + &other.config(&backends[1..], &rest).replace("\"test\"", second)
        };
        let balancer = Balancer::start(MAGLEV, &config(["'a'", "'b'"]));
        let clients = [&site, &other].map(|site| site.client.udp(site.service));
        let before = sessions(&clients);
        change(&balancer, way, &config(["'b'", "'a'"]));
        assert_eq!(sessions(&clients), before, "{way}");
    }
}

#[test]
#[ignore = "needs root"]
fn sessions_go_on_when_listen_changes_to_another_that_covers_their_address() {
    for way in WAYS {
        let host = Host::namespace();
        let backend = maglev_testkit::Backend::start(&host, "0", &[free_address()]);
        let config = |listen: &str| {
            let service = format!("name = 'dns'\nlisten = '{listen}:53'\n{UDP}");
            format!("[[service]]\n{service}\nbackends = [{}]\n[proxy]\nthreads = 3", backend.toml())
        };
        let balancer = Balancer::start_on(&host, MAGLEV, &config("127.0.0.2"));
        let clients: Vec<_> = (0..20).map(|_| host.udp(([127, 0, 0, 2], 53).into())).collect();
        let before = sessions(&clients);
        for listen in ["0.0.0.0", "[::]", "127.0.0.2", "[::]", "0.0.0.0", "127.0.0.2"] {
            change(&balancer, way, &config(listen));
            // A process that is exiting holds the old sockets until it is gone.
            let sockets = || host.sh("ss -Hlun sport = :53").lines().count();
            wait_until("only the new sockets are left", || sockets() == 3);
            assert_eq!(sessions(&clients), before, "{way} to {listen}");
            wait_for_live_flows(&balancer, 20);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn nat_serves_local_clients_once_the_host_has_the_address_and_the_port_is_free() {
    let mut site = Site::namespaces("nat");
    site.service.set_ip([10, 1, 0, 100].into());
    let backends = site.backends(1);
    let is_served = |listen: SocketAddr| site.middle.connect(listen).and_then(greeting).is_ok();
    let listens =
        |listen: SocketAddr| !site.middle.sh(&format!("ss -Hltn src {listen}")).is_empty();
    let taken = SocketAddr::from(([10, 1, 0, 1], site.service.port()));
    let holder = site.middle.run(|| TcpListener::bind(taken)).unwrap();
    let first = site.config(&backends, "");
    let second = first.replace("\"test\"", "'second'").replace("10.1.0.100", "10.1.0.1");
    let _balancer = Balancer::start_on(&site.middle, MAGLEV, &(first + &second));
    site.middle.address("front", "10.1.0.100/32");
    wait_until("it listens on the new address", || listens(site.service));
    assert!(is_served(site.service));
    drop(holder);
    wait_until("it serves the freed port", || is_served(taken));
}

#[test]
#[ignore = "needs root"]
fn nat_holds_its_local_clients_to_allow() {
    let site = Site::namespaces("nat");
    let backends = site.backends(1);
    let config = |allow: &str| site.config(&backends, "").replace("'everyone'", allow);
    let is_served = || site.middle.connect(site.service).and_then(greeting).is_ok();
    let balancer = Balancer::start_on(&site.middle, MAGLEV, &config("'10.1.0.2'"));
    assert!(!is_served());
    assert_eq!(service(&balancer)["drops"]["not_allowed"], 1);
    balancer.reload(&config("'10.1.0.0/24'"));
    assert!(is_served());
}
