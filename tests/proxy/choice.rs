//! The ways of choosing a backend that only the proxy has.

use crate::site::*;
use maglev_testkit::{Nginx, greeting, wait_until};
use std::net::TcpStream;

/// Opens `count` connections, and returns them with how many each of `N` backends got.
fn spread<const N: usize>(site: &Site, count: usize) -> (Vec<(TcpStream, String)>, [usize; N]) {
    let held: Vec<_> = (0..count).map(|_| site.greeted()).collect();
    let shares = std::array::from_fn(|n| held.iter().filter(|one| one.1 == n.to_string()).count());
    (held, shares)
}

/// The backend that each of 200 client addresses gets.
fn by_client(site: &Site) -> Vec<String> {
    let ask = |client| greeting(site.connect_from(([127, 2, 0, client], 0).into()).unwrap());
    (1..=200).map(|client| ask(client).unwrap().name).collect()
}

#[test]
fn least_connections_follows_weights_and_refills_the_emptiest() {
    let site = Site::loopback();
    let backends = site.backends(3);
    let listed =
        backends.iter().zip(1..).map(|(backend, n)| with(backend, &format!("weight = {n}")));
    let balancer = site.start(listed, r#"algorithm = "least-connections""#);
    let (mut held, shares) = spread(&site, 60);
    assert_eq!(shares, [10, 20, 30]);
    held.retain(|(_, name)| name != "1");
    wait_for_live_flows(&balancer, 40);
    assert_eq!(spread(&site, 20).1, [0, 20, 0]);
}

#[test]
fn a_load_bound_spills_one_hot_client_over_the_backends() {
    let site = Site::loopback();
    let backends = site.backends(4);
    let balancer = site.start(&backends, r#"hash_on = "source""#);
    assert!(spread::<4>(&site, 40).1.contains(&40));
    wait_for_live_flows(&balancer, 0);
    balancer.reload(&site.config(&backends, "hash_on = \"source\"\nload_bound = 1.25"));
    let shares = spread::<4>(&site, 80).1;
    assert_eq!(shares.iter().max(), Some(&25), "{shares:?}");
}

#[test]
fn slow_start_holds_clients_back_from_a_newcomer_and_then_lets_them_go() {
    let site = Site::loopback();
    let backends = site.backends(2);
    let options = |ramp| format!("hash_on = \"source\"\nslow_start = \"{ramp}\"");
    let balancer = site.start(&backends[..1], &options("1h"));
    balancer.reload(&site.config(&backends, &options("1h")));
    let newcomers_share = || by_client(&site).iter().filter(|name| *name == "1").count();
    assert!(newcomers_share() < 10);

    // While it is the only backend, it takes every client despite its slow start.
    balancer.ask(&["backend", "drain", "test", "0"]);
    assert_eq!(newcomers_share(), 200);

    balancer.ask(&["backend", "reset", "test", "0"]);
    balancer.reload(&site.config(&backends, &options("300ms")));
    wait_until("it has its share", || (80..120).contains(&newcomers_share()));
}

#[test]
#[ignore = "needs nginx"]
fn the_nginx_algorithm_keeps_each_client_on_the_backend_that_nginx_gives_it() {
    let (ours, theirs) = (Site::loopback(), Site::loopback());
    let backends = ours.backends(5);
    let weighted = || backends.iter().zip([1, 3, 1, 2, 1]);
    let servers: String =
        weighted().map(|(b, n)| format!("server {} weight={n};", b.address)).collect();
    let config = format!(
        "stream {{
            upstream pool {{ hash $remote_addr consistent; {servers} }}
            server {{ listen {}; proxy_pass pool; }}
        }}",
        theirs.service
    );
    let _nginx = Nginx::start(&theirs.middle, 1, &config);
    let listed = weighted().map(|(backend, n)| with(backend, &format!("weight = {n}")));
    let _balancer = ours.start(listed, r#"algorithm = "nginx""#);
    assert_eq!(by_client(&ours), by_client(&theirs));
}
