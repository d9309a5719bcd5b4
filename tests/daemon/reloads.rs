//! Reloads change everything they should, at once, or nothing.

use super::*;
use maglev_testkit::{Load, LoadShape, Signal, free_address, free_port};
use std::{net::TcpListener, thread};

#[test]
fn the_same_backends_give_the_same_table_whatever_the_order_or_history() {
    let [a, b, c] = ["a", "b", "c"].map(Backend::local);
    let direct = Balancer::start(MAGLEV, &web(free_address(), &[&a, &b, &c], ""));
    let listen = free_address();
    let roundabout = Balancer::start(MAGLEV, &web(listen, &[&c], "table_size = 251"));
    let fingerprint = |balancer| first_service(balancer).fingerprint.unwrap();
    assert_ne!(fingerprint(&roundabout), fingerprint(&direct));
    roundabout.reload(&web(listen, &[&b, &c], ""));
    roundabout.reload(&web(listen, &[&c, &a, &b], ""));
    assert_eq!(fingerprint(&roundabout), fingerprint(&direct));
}

#[test]
fn weight_0_takes_no_new_flows_and_keeps_its_old_ones() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let idle_b = service("web", listen, &[a.toml(), with(&b, "weight = 0")], "");
    let balancer = Balancer::start(MAGLEV, &idle_b);
    assert_eq!(answering(listen), "a");
    balancer.reload(&web(listen, &[&a, &b], ""));
    let old = connect_to(listen, "b");
    balancer.reload(&idle_b);
    assert_eq!(answering(listen), "a");
    assert!(echoes(&old));
    assert_eq!(backend(&balancer, "b").state, BackendState::Draining);
}

#[test]
fn a_backend_that_is_down_through_a_reload_gets_its_share_once_it_passes() {
    let ([a, b, c], listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let after = web(listen, &[&a, &b, &c], &format!("retries = 0\n{QUICK}rise = 3"));
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], QUICK));
    let address = b.address;
    drop(b);
    wait_for_state(&balancer, "b", BackendState::Down);
    balancer.reload(&after);
    assert_eq!(answering(listen), "a c");

    let _b = Backend::start(&Host::local(), "b", &[address]);
    wait_for_state(&balancer, "b", BackendState::Up);
    assert_eq!(answering(listen), "a b c");
    assert!((backend(&balancer, "b").share - 1.0 / 3.0).abs() < 0.001);
}

#[test]
fn reloads_without_pause_break_no_connection_and_show_no_half_table() {
    let ([a, b, c, d], listen) = (["a", "b", "c", "d"].map(Backend::local), free_address());
    let files = [
        web(listen, &[&a, &b], "retries = 0"),
        web(listen, &[&c, &d], "retries = 0\ntable_size = 251"),
        web(listen, &[&a, &b, &c, &d], "retries = 0\nalgorithm = \"ring\""),
    ];
    let balancer = Balancer::start(MAGLEV, &files[0]);
    let load = Load::start(&Host::local(), listen, LoadShape::default());
    load.wait_for_progress();
    thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            for file in files.iter().cycle().take(60) {
                balancer.write_config(file);
                balancer.process.signal(Signal::HUP);
                client(&balancer).reload().unwrap();
            }
        });
        while !reloads.is_finished() {
            let total: f64 = first_service(&balancer).backends.iter().map(|b| b.share).sum();
            assert!((total - 1.0).abs() < 1e-9, "shares add up to {total}");
        }
    });
    load.wait_for_progress();
    load.finish().assert_clean();
    assert_eq!(first_service(&balancer).algorithm, "ring");
}

#[test]
fn a_reload_that_replaces_a_backend_makes_one_change() {
    let (all, listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&all[0], &all[1]], ""));
    let generation = || client(&balancer).status(None).unwrap().generation;
    let mut others = [&all[2], &all[1]].into_iter().cycle();
    // On a busy machine a first check can miss its head start.
    wait_until("a reload is one change", || {
        let before = generation();
        balancer.reload(&web(listen, &[&all[0], others.next().unwrap()], ""));
        generation() == before + 1
    });
}

#[test]
fn a_bad_file_changes_nothing() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a], ""));
    let (held, _) = connect(listen);
    let generation = client(&balancer).status(None).unwrap().generation;
    let (spare, taken) = (free_address(), TcpListener::bind(free_address()).unwrap());
    let next = web(listen, &[&b], "") + &service("spare", spare, &[b.toml()], "");
    let clash = service("clash", taken.local_addr().unwrap(), &[b.toml()], "");
    let reload = || refusal(&mut balancer.command(&["reload"]));

    for (file, cause) in [
        (next[..next.len() - 9].to_owned(), "maglev.toml:"),
        (String::new(), "service: missing"),
        (next.clone() + "table_size = 10", "is not prime: use 11"),
        (next.clone() + &clash, "in use"),
        (next.clone() + "[proxy]\nthreads = 1000", "cannot change `threads`"),
    ] {
        balancer.write_config(&file);
        assert_has(&reload(), cause);
    }
    let path = balancer.folder().join("maglev.toml");
    std::fs::write(&path, b"\xff\xfe[\0").unwrap();
    assert_has(&reload(), "UTF-8");
    std::fs::remove_file(&path).unwrap();
    assert_has(&reload(), "cannot read");

    assert_eq!(client(&balancer).status(None).unwrap().generation, generation);
    assert_eq!(answering(listen), "a");
    assert!(echoes(&held) && TcpStream::connect(spare).is_err());
    assert_has(&balancer.ask(&["status"]), "the last reload was refused");
    assert_eq!(balancer.metric("maglev_reloads_total", &[("result", "failure")]), 7.0);
    assert_eq!(balancer.metric("maglev_last_reload_successful", &[]), 0.0);

    balancer.reload(&next);
    assert_eq!((answering(listen), answering(spare)), ("b".into(), "b".into()));
    assert_eq!(balancer.metric("maglev_last_reload_successful", &[]), 1.0);
}

#[test]
fn sighup_reloads_and_logs_a_refusal() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a], ""));
    balancer.write_config("nonsense");
    balancer.process.signal(Signal::HUP);
    wait_until("the refusal is logged", || balancer.process.output().contains("reload refused"));
    balancer.write_config(&web(listen, &[&b], ""));
    balancer.process.signal(Signal::HUP);
    wait_until("b answers", || connect(listen).1 == "b");
}

#[test]
fn five_hundred_services_on_one_pool_need_one_probe_and_one_table() {
    let ([a, b], port) = (["a", "b"].map(Backend::local), free_port());
    let listen = |n: u16| SocketAddr::from(([127, 7, (n / 250) as u8, (n % 250) as u8 + 1], port));
    let file = |rest: &str| -> String {
        let one = |n| service(&format!("s{n}"), listen(n), &[a.toml(), b.toml()], rest);
        (0..500).map(one).collect()
    };
    let quick = file(QUICK);
    // A check that expects something is accepted, and so can be counted.
    let balancer = Balancer::start(MAGLEV, &file("health = { interval = '1h', expect = ':' }"));
    wait_until("the probes are seen", || a.accepted() > 0 && b.accepted() > 0);
    assert_eq!((a.accepted(), b.accepted()), (1, 1));

    balancer.reload(&quick);
    let generation = client(&balancer).status(None).unwrap().generation;
    drop(b);
    wait_for_state(&balancer, "b", BackendState::Down);
    let status = client(&balancer).status(None).unwrap();
    assert_eq!(status.generation, generation + 1);
    assert!(status.services.iter().all(|service| service.backends[0].share == 1.0));
    assert_eq!(balancer.metric("maglev_table_build_duration_seconds_count", &[]), 1.0);
    assert_eq!(answering(listen(499)), "a");
}
