//! Limits that the operator sets, and those that the host does.

use crate::site::*;
use maglev_testkit::{Balancer, Host, greeting, wait_until};
use std::{fs, net::TcpStream, thread, time::Duration};

#[test]
fn a_full_service_refuses_until_a_connection_ends() {
    let site = Site::loopback();
    let backends = site.backends(2);
    let balancer = site.start(&backends, "max_connections = 3");
    let mut held: Vec<_> = (0..3).map(|_| site.greeted()).collect();
    site.assert_refused();
    assert_eq!(service(&balancer)["drops"]["service_full"], 1);
    held.pop();
    wait_for_live_flows(&balancer, 2);
    site.greeted();
}

#[test]
fn a_full_backend_passes_clients_to_the_next() {
    for algorithm in ["maglev", "least-connections"] {
        let site = Site::loopback();
        let backends = site.backends(2);
        let listed =
            [with(&backends[0], "max_connections = 1"), with(&backends[1], "max_connections = 3")];
        let balancer = site.start(listed, &format!("algorithm = {algorithm:?}"));
        let held: Vec<_> = (0..4).map(|_| site.greeted()).collect();
        assert_eq!(held.iter().filter(|(_, name)| name == "0").count(), 1);
        site.assert_refused();
        assert_eq!(service(&balancer)["drops"]["backends_full"], 1);
    }
}

#[test]
fn only_allowed_clients_reach_a_backend() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer = site.start(&backends, &format!("allow = [\"127.3.0.0/16\"]\n{UNCHECKED}"));
    site.assert_refused();
    greeting(site.connect_from(([127, 3, 0, 9], 0).into()).unwrap()).unwrap();
    assert_eq!(service(&balancer)["drops"]["not_allowed"], 1);
    assert_eq!(backends[0].accepted(), 1);
}

/// Connects until a client is turned away, and returns those that were served.
fn exhaust(site: &Site) -> Vec<TcpStream> {
    let served =
        || site.client.connect(site.service).ok().filter(|stream| greeting(stream).is_ok());
    let held: Vec<_> = std::iter::from_fn(served).take(1000).collect();
    assert!((1..1000).contains(&held.len()), "{} were served", held.len());
    held
}

/// CPU time in clock ticks, of which there are 100 a second.
fn busy_time(balancer: &Balancer) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", balancer.process.id())).unwrap();
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

fn assert_calm_in_a_shortage(site: &Site, balancer: &Balancer, reason: &str) {
    let held = exhaust(site);
    (0..50).for_each(|_| site.assert_refused());
    let before = busy_time(balancer);
    // A busy loop can be measured only over some time.
    thread::sleep(Duration::from_millis(300));
    assert!(busy_time(balancer) - before < 10, "it spins");
    held.iter().for_each(assert_echoes);

    let service = service(balancer);
    assert_eq!(service["drops"][reason], 51, "{service}");
    assert_eq!(service["traffic"]["connect_failures"], 0);
    assert_eq!(service["backends"][0]["state"], "up");
    let warnings = balancer.process.output().matches("refusing new flows").count();
    assert!((1..=3).contains(&warnings), "{warnings} warnings");

    held.into_iter().for_each(reset);
    wait_for_live_flows(balancer, 0);
    wait_until("it serves again", || site.client.connect(site.service).and_then(greeting).is_ok());
}

#[test]
fn running_out_of_descriptors_blames_no_backend_and_passes() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let folder = tempfile::tempdir().unwrap();
    let wrapper =
        script(folder.path(), "limited", &format!("ulimit -n 128; exec {MAGLEV:?} \"$@\""));
    let options =
        "health = { interval = \"100ms\", timeout = \"10s\", fall = 1 }\n[proxy]\nthreads = 2";
    let balancer = Balancer::start_on(&Host::local(), wrapper, &site.config(&backends, options));
    assert_calm_in_a_shortage(&site, &balancer, "out_of_descriptors");
}

#[test]
#[ignore = "needs root"]
fn running_out_of_source_ports_blames_no_backend_and_passes() {
    let site = Site::namespaces("proxy");
    site.middle.sysctl("net/ipv4/ip_local_port_range", "40000 40019");
    let backends = site.backends(1);
    let balancer =
        site.start(&backends, r#"health = { interval = "100ms", timeout = "10s", fall = 1 }"#);
    // A probe's port, freed in the middle of the test, would let one more client in.
    site.middle.sysctl("net/ipv4/tcp_max_tw_buckets", "0");
    assert_calm_in_a_shortage(&site, &balancer, "out_of_ports");
}

#[test]
fn an_idle_connection_holds_two_sockets_and_no_pipe() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer = site.start(&backends, "[proxy]\nthreads = 1");
    let pipes = || {
        let open = fs::read_dir(format!("/proc/{}/fd", balancer.process.id())).unwrap();
        let targets = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("pipe:")).count() / 2
    };
    let bytes = maglev_testkit::pattern(7, 1 << 20);
    let once_busy = |_| {
        let stream = site.greeted().0;
        thread::scope(|scope| {
            scope.spawn(|| std::io::Write::write_all(&mut &stream, &bytes).unwrap());
            assert_receives(&stream, &bytes);
        });
        stream
    };
    let _idle: Vec<_> = (0..20).map(once_busy).collect();
    assert!((1..=2).contains(&pipes()), "{} pipes for 20 connections", pipes());
}

#[test]
fn explain_knows_that_a_backend_or_a_service_is_full() {
    for (each, options, cause) in [(1, "", "every backend"), (9, "max_connections = 2", "service")]
    {
        let site = Site::loopback();
        let backends = site.backends(2);
        let listed = backends.iter().map(|one| with(one, &format!("max_connections = {each}")));
        let balancer = site.start(listed, &format!("hash_on = 'source'\n{options}"));
        let explain = || -> serde_json::Value {
            let text = balancer.ask(&["explain", "--json", "test", "127.0.0.1:1"]);
            serde_json::from_str(&text).unwrap()
        };
        let _held = [(); 2].map(|()| {
            let foretold = explain()["backend"]["name"].take();
            let (stream, name) = site.greeted();
            assert_eq!(foretold, name);
            stream
        });
        assert!(explain()["backend"].is_null(), "{}", explain());
        assert!(explain()["notes"].to_string().contains(&format!("{cause} is full")));
        site.assert_refused();
    }
}
