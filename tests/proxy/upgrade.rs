//! `maglev upgrade`: everything goes on in a new process, or in the old one if the new one fails.

use crate::{site::*, udp::UDP};
use maglev_testkit::{
    Backend, Balancer, Host, Load, LoadShape, free_address, pattern, udp_identity, wait_until,
};
use serde_json::Value;
use std::{
    fs,
    io::Write,
    net::{Shutdown, TcpListener},
    thread,
    time::{Duration, Instant},
};

fn pid(balancer: &Balancer) -> Value {
    balancer.status()["pid"].take()
}

fn is_running(pid: &Value) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn upgrade(balancer: &Balancer) {
    let old = pid(balancer);
    balancer.ask(&["upgrade"]);
    assert_ne!(pid(balancer), old);
    wait_until("the old process is gone", || !is_running(&old));
}

/// Asserts that an upgrade fails for `reason`, and that the same process serves on.
#[track_caller]
fn assert_upgrade_fails(balancer: &Balancer, reason: &str) {
    let old = pid(balancer);
    let output = balancer.command(&["upgrade"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains(reason), "{said}");
    assert_eq!(pid(balancer), old);
}

/// TCP and UDP on one port.
fn both_protocols(site: &Site, backends: &[Backend], threads: usize) -> String {
    let udp = site.config(backends, UDP).replace("\"test\"", "\"udp\"");
    format!("{}{udp}[proxy]\nthreads = {threads}", site.config(backends, ""))
}

#[test]
fn a_hundred_upgrades_under_load_lose_nothing() {
    let site = Site::loopback();
    let backends = site.backends(3);
    let balancer = Balancer::start(MAGLEV, &both_protocols(&site, &backends, 3));
    let start = |shape| Load::start(&site.client, site.service, shape);
    let bulk = LoadShape { connections: 2, newcomers: 0, message: 1 << 20, ..LoadShape::default() };
    let loads = [start(LoadShape { connections: 150, ..LoadShape::default() }), start(bulk)];
    let clients: Vec<_> = (0..20).map(|_| site.client.udp(site.service)).collect();
    // A backend sees the same source port only while the session is the same.
    let sessions =
        || clients.iter().map(|client| udp_identity(client).unwrap()).collect::<Vec<_>>();
    let before = sessions();
    for round in 0..100 {
        balancer.write_config(&both_protocols(&site, &backends, [1, 2, 4][round % 3]));
        thread::scope(|scope| {
            let upgrading = scope.spawn(|| upgrade(&balancer));
            while !upgrading.is_finished() {
                assert_eq!(sessions(), before);
                assert_eq!(site.client.get(balancer.http(), "/healthz").unwrap().0, 200);
                thread::sleep(Duration::from_millis(5));
            }
        });
    }
    let reports = loads.map(Load::finish);
    reports.iter().for_each(|report| report.assert_clean());
    wait_for_live_flows(&balancer, 0);
    let sent: u64 = reports.iter().map(|report| report.bytes).sum();
    assert_eq!(service(&balancer)["traffic"]["bytes_in"], sent);
}

#[test]
fn connections_are_handed_over_in_every_state() {
    let site = Site::loopback();
    let (balancer, listener) =
        site.start_bare("accept_proxy = [\"127.4.0.1\"]\nconnect_timeout = \"1m\"");
    let bytes = &pattern(8, 48 << 20);
    let (mut uploader, slow_server) = site.pair(&listener);
    let (slow_client, mut downloader) = site.pair(&listener);
    let sent = [&uploader, &downloader].map(|writer| fill(writer, bytes));
    let (asker, mut answerer) = site.pair(&listener);
    asker.shutdown(Shutdown::Write).unwrap();
    assert_ends(&answerer);
    let (quitter, survivor) = site.pair(&listener);
    let mut relayed = site.connect_from(([127, 4, 0, 1], 0).into()).unwrap();
    relayed.write_all(b"PROXY TCP4 198.51.").unwrap();
    wait_for_live_flows(&balancer, 5);

    upgrade(&balancer);
    upgrade(&balancer);

    assert_eq!(service(&balancer)["backends"][0]["traffic"]["live_flows"], 4);
    thread::scope(|scope| {
        scope.spawn(move || uploader.write_all(&bytes[sent[0]..]).unwrap());
        scope.spawn(move || downloader.write_all(&bytes[sent[1]..]).unwrap());
        for reader in [&slow_server, &slow_client] {
            assert_receives(reader, bytes);
            assert_ends(reader);
        }
    });
    answerer.write_all(b"late").unwrap();
    drop(answerer);
    assert_receives(&asker, b"late");
    assert_ends(&asker);
    reset(quitter);
    assert_reset(&survivor);
    relayed.write_all(b"100.7 203.0.113.9 1 2\r\npayload").unwrap();
    assert_receives(&listener.accept().unwrap().0, b"payload");
}

#[test]
fn health_overrides_and_the_flows_of_removed_services_carry_over() {
    let (site, other) = (Site::loopback(), Site::loopback());
    let mut backends = site.backends(3);
    let options = r#"health = { interval = "100ms", timeout = "10s", fall = 1, rise = 100 }"#;
    let config = site.config(&backends, options);
    let second = other.config(&backends[..1], "").replace("\"test\"", "\"other\"");
    let balancer = Balancer::start(MAGLEV, &format!("{config}{second}"));
    let orphan = other.greeted().0;
    let states = || [0, 1, 2].map(|n| service(&balancer)["backends"][n]["state"].take());
    balancer.ask(&["backend", "drain", "test", "1"]);
    let address = backends.pop().unwrap().address;
    wait_until("it is down", || states()[2] == "down");
    // A process without the saved state would accept this backend's first check as its verdict.
    let _back = Backend::start(&site.servers, "2", &[address]);

    balancer.write_config(&config);
    upgrade(&balancer);

    assert_eq!(states(), ["up", "draining", "down"]);
    assert_echoes(&orphan);
    other.assert_refused();
}

#[test]
fn the_old_process_serves_on_whenever_the_new_one_fails() {
    let site = Site::loopback();
    let backends = site.backends(2);
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("maglev");
    let install = |target: &std::path::Path| {
        std::os::unix::fs::symlink(target, folder.path().join("next")).unwrap();
        fs::rename(folder.path().join("next"), &link).unwrap();
    };
    let config = both_protocols(&site, &backends, 2);
    install(MAGLEV.as_ref());
    let balancer = Balancer::start(&link, &config);
    let load =
        Load::start(&site.client, site.service, LoadShape { connections: 300, ..<_>::default() });
    let client = site.client.udp(site.service);
    let session = udp_identity(&client).unwrap();

    // The commands that ask for the upgrade run through the same link.
    let broken = |name, body| {
        install(&script(
            folder.path(),
            name,
            &format!("[ $1 = run ] && {{ {body}; }}\nexec {MAGLEV:?} \"$@\""),
        ));
    };
    broken("dies", "exit 1");
    assert_upgrade_fails(&balancer, "the new process died");
    // This one gets as far as taking the frozen connections, and has no room for them all.
    broken("cramped", "ulimit -n 400");
    assert_upgrade_fails(&balancer, "raise the limit on open files");
    install(MAGLEV.as_ref());

    balancer.write_config(&config.replace("listen", "lisen"));
    assert_upgrade_fails(&balancer, "maglev.toml:");
    let taken = Site::loopback();
    let _squatter = TcpListener::bind(taken.service).unwrap();
    balancer.write_config(
        &(taken.config([free_address()], "").replace("\"test\"", "\"new\"") + &config),
    );
    assert_upgrade_fails(&balancer, "cannot listen on");

    load.wait_for_progress();
    balancer.write_config(&config);
    upgrade(&balancer);
    assert_eq!(udp_identity(&client).unwrap(), session);
    load.finish().assert_clean();
}

#[test]
fn an_upgrade_can_move_the_control_socket_and_an_idler_cannot_hold_the_old_process() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let mut balancer = site.start(&backends, "");
    let _idler = Host::local().connect(balancer.http()).unwrap();
    let file = balancer.folder().join("maglev.toml");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("control.sock", "moved.sock"))
        .unwrap();
    balancer.ask(&["upgrade"]);
    let start = Instant::now();
    assert!(balancer.process.wait().success());
    assert!(start.elapsed() < Duration::from_secs(4), "it waited for the idler's timeout");
    let exists = |name| balancer.folder().join(name).exists();
    assert!(exists("moved.sock") && !exists("control.sock"));
    site.greeted();
}
