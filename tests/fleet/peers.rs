//! Balancers that differ: one is fresh, has missed a change, or makes it late.

use crate::site::{Site, UNCHECKED, echo, service, services, settle};
use maglev_testkit::{
    Balancer,
    lab::Family::{self, V4},
};
use serde_json::json;
use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread,
};

fn with_peers(services: &str, count: usize) -> String {
    let peers: Vec<_> = (0..count).map(|n| V4.admin(n).to_string()).collect();
    format!("{services}[fleet]\npeers = {peers:?}\n")
}

fn fingerprint(balancer: &Balancer) -> f64 {
    balancer.metric("maglev_service_table_fingerprint", &[("service", "V4")])
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_fresh_balancer_learns_of_a_removed_backend_from_its_peer() {
    let site = Site::new(3, 2);
    let _servers = site.servers();
    let first = site.start(0, &services(&[0], UNCHECKED));
    site.lab.route_services(0..1);
    let streams = Family::BOTH.map(|family| site.connect(family).0);
    let after = services(&[1], UNCHECKED);
    first.reload(&after);

    // The list holds the balancer itself, and one that is not running.
    let informed = site.start(1, &with_peers(&after, 3));
    site.lab.route_services(1..2);
    streams.iter().for_each(|stream| echo(stream, 1000).unwrap());
    let log = informed.process.output();
    assert!(log.contains("owners from 10.0.0.2:") && log.contains("peer 10.0.0.4:"), "{log}");
    assert!(!log.contains("10.0.0.3:9900:") && !log.contains("from 10.0.0.3"), "{log}");

    let _uninformed = site.start(2, &after);
    site.lab.route_services(2..3);
    streams.iter().for_each(|stream| drop(echo(stream, 1000).unwrap_err()));
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_restarted_balancer_learns_what_it_missed() {
    let site = Site::new(2, 3);
    let _servers = site.servers();
    let config = |n| with_peers(&services(&[n], UNCHECKED), 2);
    let [steady, mut restarted] = [0, 1].map(|n| site.start(n, &config(0)));
    site.lab.route_services(0..1);
    restarted.kill();
    steady.reload(&config(1));
    let (stream, _) = site.connect(V4);
    steady.reload(&config(2));
    restarted.write_config(&config(2));
    restarted.restart();
    site.lab.route_services(1..2);
    echo(&stream, 1000).unwrap();
}

#[test]
#[ignore = "needs root and outside programs"]
fn connections_cross_between_balancers_that_disagree() {
    let site = Site::new(2, 5);
    let _servers = site.servers();
    let config =
        |backends| service(V4, V4, backends, &format!("algorithm = \"modulo\"\n{UNCHECKED}"));
    let balancers = [0, 1].map(|n| site.start(n, &config(&[0, 1, 2, 3])));
    let mut streams = Vec::new();
    let mut cross = |from: usize| {
        site.lab.route_services(from..from + 1);
        streams.extend((0..40).map(|_| site.connect(V4).0));
        site.lab.route_services(1 - from..2 - from);
        streams.iter().for_each(|stream| echo(stream, 100).unwrap());
    };
    // One has taken a backend out, and the other has not yet.
    balancers[0].ask(&["backend", "drain", "V4", "0"]);
    assert_ne!(fingerprint(&balancers[0]), fingerprint(&balancers[1]));
    (0..2).for_each(&mut cross);

    // Both know of a new backend, and one may move its slots before the other.
    balancers[1].ask(&["backend", "drain", "V4", "0"]);
    balancers.iter().for_each(|balancer| balancer.reload(&config(&[0, 1, 2, 3, 4])));
    (0..2).for_each(&mut cross);
    settle(&balancers[0]);
    (0..2).for_each(&mut cross);
    assert_eq!(fingerprint(&balancers[0]), fingerprint(&balancers[1]));
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_peer_that_answers_badly_is_reported_and_holds_nothing_up() {
    let site = Site::new(5, 1);
    let _servers = site.servers();
    let reply = |slots: Vec<Vec<u16>>| {
        let (listen, backends) = (V4.service(), [V4.backend(0)]);
        json!({"instance": 0, "listen": listen, "hash_on_source": false, "backends": backends, "slots": slots}).to_string()
    };
    let bad = [
        (Some("<html>".into()), "cannot read"),
        (Some(reply(vec![vec![0]; 7])), "differs"),
        (Some(reply(vec![vec![1]; 1009])), "no listed backend"),
        (None, "no answer"),
    ];
    let listen = |n: usize| site.lab.balancers[n].run(|| TcpListener::bind(V4.admin(n))).unwrap();
    let listeners = [0, 1, 2, 3].map(listen);
    for (listener, (body, _)) in listeners.iter().zip(&bad) {
        let (listener, Some(body)) = (listener.try_clone().unwrap(), body.clone()) else {
            continue;
        };
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}").unwrap();
        });
    }
    let balancer = site.start(4, &with_peers(&service(V4, V4, &[0], UNCHECKED), 4));
    let log = balancer.process.output();
    for (n, (_, complaint)) in bad.iter().enumerate() {
        let peer = V4.admin(n).to_string();
        assert!(log.lines().any(|line| line.contains(&peer) && line.contains(complaint)), "{log}");
    }
    site.lab.route_services(4..5);
    echo(&site.connect(V4).0, 1000).unwrap();
}
