//! `maglev backend`, `plan` and `explain`.

use super::*;
use maglev_api::{Explanation, Plan};
use maglev_testkit::{Process, free_address};
use std::fs;

#[test]
fn each_command_is_live_when_it_returns() {
    let ([a, b, c], listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    let add = format!("add web {} --name c", c.address);
    for (command, expected) in [
        ("drain web a", "b"),
        (&add, "b c"),
        ("remove web b", "c"),
        ("enable web a", "a c"),
        ("weight web c 0", "a"),
        ("reset web b", "a b"),
    ] {
        balancer.ask(&["backend"].into_iter().chain(command.split(' ')).collect::<Vec<_>>());
        assert_eq!(answering(listen), expected, "after {command}");
    }
    let typo = refusal(&mut balancer.command(&["backend", "drain", "web", "d"]));
    assert_has(&typo, "service \"web\" has no backend \"d\"");
}

#[test]
fn overrides_are_listed_and_survive_a_reload_and_a_crash() {
    let ([a, b, c], listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let mut balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    balancer.ask(&["backend", "drain", "web", "a"]);
    balancer.ask(&["backend", "add", "web", &c.address.to_string(), "3", "--name", "c"]);
    for listing in [balancer.ask(&["reload"]), balancer.ask(&["status"])] {
        assert_has(&listing, "web  a  drained\n");
        assert_has(&listing, "web  c  added, weight 3\n");
    }
    balancer.restart();
    assert_eq!(answering(listen), "b c");
    assert!((backend(&balancer, "c").share - 0.75).abs() < 0.01);
    balancer.write_config(&web(listen, &[&b], ""));
    assert_has(&balancer.ask(&["reload"]), "drained (no such backend now)");
}

/// Where a balancer with one override has stored it.
fn stored(balancer: &Balancer) -> std::path::PathBuf {
    let mut folders = fs::read_dir(balancer.folder().join("state")).unwrap();
    folders.next().unwrap().unwrap().path().join("overrides.json")
}

#[test]
fn version_1_of_the_override_file_opens_and_a_damaged_one_stops_the_start() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let mut balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    balancer.ask(&["backend", "drain", "web", "a"]);
    let version_1 = r#"{"version": 1, "overrides": {"web": {
        "b": {"address": "127.0.0.1:1", "drained": true, "weight": 2},
        "old": {"address": "127.0.0.1:2", "removed": true},
        "spare": {"address": "127.0.0.1:3", "added": true, "backup": true}}}}"#;
    let version_1 = version_1.replace("127.0.0.1:3", &free_address().to_string());
    fs::write(stored(&balancer), &version_1).unwrap();
    balancer.restart();
    assert_eq!(answering(listen), "a");
    assert!(backend(&balancer, "spare").backup && backend(&balancer, "b").weight == 2);

    balancer.kill();
    for (text, cause) in [(&version_1[..40], "EOF"), (r#"{"version": 2}"#, "it is version 2")] {
        fs::write(stored(&balancer), text).unwrap();
        let mut run = Command::new(MAGLEV);
        run.env("STATE_DIRECTORY", balancer.folder().join("state"));
        let said = refusal(run.args(["run", "-c"]).arg(balancer.folder().join("maglev.toml")));
        assert_has(&said, "overrides.json");
        assert_has(&said, cause);
    }
}

#[test]
fn a_command_that_cannot_be_saved_is_refused() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    fs::write(balancer.folder().join("state"), "in the way").unwrap();
    assert_has(&refusal(&mut balancer.command(&["backend", "drain", "web", "a"])), "cannot save");
    assert_eq!(answering(listen), "a b");
}

#[test]
fn drain_wait_returns_when_the_last_flow_ends_and_not_before() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    let (held, _other) = (connect_to(listen, "a"), connect_to(listen, "b"));
    let drain = || balancer.command(&["backend", "drain", "--wait", "web", "a"]);
    let mut waiting = Process::spawn(&mut drain());
    assert_has(&refusal(drain().args(["--timeout", "300ms"])), "remain");
    assert!(waiting.exited().is_none() && echoes(&held));
    drop(held);
    assert!(waiting.wait().success());
    assert_has(&waiting.output(), "no flows are left");
}

#[test]
fn drain_wait_counts_the_flows_at_an_address_that_has_left_the_file() {
    let ([old, new], listen) = (["a", "a"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&old], ""));
    let (held, _) = connect(listen);
    balancer.reload(&web(listen, &[&new], ""));
    let drain = |backend: &str| balancer.command(&["backend", "drain", "--wait", "web", backend]);
    let mut waiting = Process::spawn(&mut drain("a"));
    for backend in [&old.address.to_string(), "a"] {
        assert_has(&refusal(drain(backend).args(["--timeout", "1ms"])), "1 flows remain");
    }
    drop(held);
    assert!(waiting.wait().success());
}

#[test]
fn a_backend_that_is_added_and_cannot_serve_draws_a_warning() {
    let (a, closed) = (Backend::local("a"), free_address().to_string());
    let balancer = Balancer::start(MAGLEV, &web(free_address(), &[&a], ""));
    let output = balancer.command(&["backend", "add", "web", &closed]).output().unwrap();
    assert_has(&String::from_utf8_lossy(&output.stderr), &format!("{closed} is down: "));
    assert_has(&balancer.ask(&["backend", "remove", "web", &closed]), ": removed");
}

#[test]
fn plan_warns_of_a_reload_that_would_be_refused_and_of_overrides_left_behind() {
    let (a, listen) = (Backend::local("a"), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a], ""));
    balancer.ask(&["backend", "drain", "web", "a"]);
    balancer.write_config(&service("renamed", listen, &[a.toml()], "[proxy]\nthreads = 77"));
    let plan = balancer.ask(&["plan"]);
    assert_has(&plan, "its override of \"a\" (drained)");
    assert_has(&plan, "a reload would be refused: a reload cannot change `threads`");
}

#[test]
fn plan_says_what_a_reload_then_moves_and_changes_nothing_itself() {
    let ([a, b, c], listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    let file = balancer.folder().join("maglev.toml");
    let plan = ["plan", "-c", file.to_str().unwrap()];
    assert_has(&balancer.ask(&plan), "0 services would change");
    balancer.write_config(&web(listen, &[&a, &b, &c], ""));
    assert_has(&balancer.ask(&plan), "web: 33.");
    let json = balancer.ask(&[&plan[..], &["--json"]].concat());
    let moved = serde_json::from_str::<Plan>(&json).unwrap().services[0].moved;
    assert_eq!((answering(listen).as_str(), c.accepted()), ("a b", 0));

    balancer.ask(&["reload"]);
    assert_eq!(first_service(&balancer).slots_moved, (moved * 65537.0).round() as u64);
    balancer.write_config(&web(listen, &[&a], "points = 0"));
    assert_has(&refusal(&mut balancer.command(&plan)), "maglev.toml:5:10: points");
}

#[test]
fn explain_names_the_backend_that_a_client_really_gets() {
    let ([a, b, c], listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b, &c], ""));
    let explain = |stream: &TcpStream| -> Explanation {
        let client = stream.local_addr().unwrap().to_string();
        serde_json::from_str(&balancer.ask(&["explain", "web", &client, "--json"])).unwrap()
    };
    for (stream, name) in (0..10).map(|_| connect(listen)) {
        assert_eq!(*explain(&stream).backend.unwrap().name, name);
    }
    let stream = connect_to(listen, "a");
    let next = explain(&stream).fallbacks[0].name.clone();
    balancer.ask(&["backend", "drain", "web", "a"]);
    assert_eq!(explain(&stream).backend.unwrap().name, next);
    let text = balancer.ask(&["explain", "web", &stream.local_addr().unwrap().to_string()]);
    assert_has(&text, "a, which is draining");
    assert_has(&refusal(&mut balancer.command(&["explain", "mail", "10.0.0.1:1"])), "no service");
}

/// A service on every address and `port`, with one backend.
fn wildcard(name: &str, port: u16, backend: &str) -> String {
    service(name, ([0, 0, 0, 0], port).into(), &[format!("'{backend}'")], "health.kind = 'none'")
}

#[test]
#[ignore = "needs root"]
fn a_backend_that_is_the_hosts_own_wildcard_listener_is_refused_or_left_out() {
    let host = Host::namespace();
    host.address("lo", "10.0.0.1/32");
    let cause = "10.0.0.1:80 is the service's own address";
    let mut refused = Balancer::spawn(&host, MAGLEV, &wildcard("web", 80, "10.0.0.1:80"));
    assert!(!refused.process.wait().success());
    assert_has(&refused.process.output(), cause);
    let file = refused.folder().join("maglev.toml");
    assert_has(&refusal(host.command(MAGLEV).args(["check", "-c"]).arg(file)), cause);

    let balancer = Balancer::start_on(&host, MAGLEV, &wildcard("web", 80, "10.0.0.2:80"));
    assert_has(&refusal(&mut balancer.command(&["backend", "add", "web", "10.0.0.1:80"])), cause);
    balancer.write_config(&wildcard("web", 80, "10.0.0.1:80"));
    assert_has(&refusal(&mut balancer.command(&["reload"])), cause);

    host.address("lo", "10.0.0.2/32");
    wait_until("it is left out", || first_service(&balancer).backends.is_empty());
    assert_has(&first_service(&balancer).warnings[0], "flows would loop");
    host.ip("address delete 10.0.0.2/32 dev lo");
    wait_until("it is back", || first_service(&balancer).backends.len() == 1);
}

#[test]
fn a_service_may_name_another_unless_that_one_leads_back() {
    let (a, [front, back]) = (Backend::local("a"), [(); 2].map(|()| free_address()));
    let file = |last: SocketAddr| {
        service("front", front, &[format!("'{back}'")], "health.kind = 'none'")
            + &service("back", back, &[format!("'{last}'")], "health.kind = 'none'")
    };
    let balancer = Balancer::start(MAGLEV, &file(a.address));
    assert_eq!(connect(front).1, "a");
    let cause = "is service \"front\", which leads back here";
    let add = ["backend", "add", "back", &front.to_string()];
    assert_has(&refusal(&mut balancer.command(&add)), cause);
    balancer.write_config(&file(front));
    assert_has(&refusal(&mut balancer.command(&["reload"])), cause);
    let mut check = Command::new(MAGLEV);
    check.args(["check", "--file-only", "-c"]).arg(balancer.folder().join("maglev.toml"));
    assert_has(&refusal(&mut check), cause);
}
