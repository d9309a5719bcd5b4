//! The packet path's life: checks through the tunnel, crashes, restarts, and what it tells people.

use crate::{site::*, under};
use maglev_testkit::{
    Backend, Balancer, Load, LoadShape, Process, Signal, greeting,
    lab::Family::{self, V4, V6},
    stdout_of, wait_until,
};

under!(a_check_goes_the_way_that_traffic_goes: l2 = "l2" "tc", ipip = "ipip" "xdp", gue = "gue" "tc");

fn a_check_goes_the_way_that_traffic_goes(forward: &'static str, hook: &'static str) {
    let mut site = Site::new(forward, hook, 2);
    let (family, over) = if forward == "gue" { (V6, V4) } else { (V4, V4) };
    // The balancer may hold the service's address itself.
    site.host().address("lo", &family.service().ip().to_string());
    let servers = site.servers();
    // These answer a check of the backends' own addresses, whatever becomes of the service's.
    let _decoys = [0, 1].map(|n| site.lab.server(n, false));
    let balancer = site.start(&site.weighted(family, over, &[(0, 1), (1, 1)], CHECKS));
    (0..2).for_each(|n| wait_for_state(&balancer, n, "up"));
    let address = |change| {
        drop(site.lab.backends[0].ip(&format!("address {change} {} dev lo", family.service().ip())))
    };
    address("delete");
    wait_for_state(&balancer, 0, "down");
    assert!((0..10).all(|_| site.connect(family).1.name == "1"));
    address("add");
    wait_for_state(&balancer, 0, "up");
    wait_until("checks leave no connection behind", || servers[1].open() == 0);
    if let Some(agent) = site.agents.last_mut() {
        agent.signal(Signal::TERM);
        assert!(agent.wait().success());
        wait_for_state(&balancer, 1, "down");
    }
}

under!(a_killed_daemon_forwards_on_and_the_next_adopts_its_flows:
    ipip_xdp = "ipip" "xdp", l2_tc = "l2" "tc", nat = "nat" "tc");

fn a_killed_daemon_forwards_on_and_the_next_adopts_its_flows(
    forward: &'static str,
    hook: &'static str,
) {
    let site = Site::new(forward, hook, 3);
    let _servers = site.servers();
    let mut balancer = site.start(&site.service(V4, 0..2, ""));
    let programs = attached(site.host()).lines().count();
    let load = Load::start(&site.lab.client, V4.service(), LoadShape::default());
    balancer.reload(&site.config(&site.service(V4, 1..3, "")));
    for keys in ["", "table_size = 5003", "table_size = 655373"] {
        balancer.kill();
        load.wait_for_progress();
        balancer.write_config(&site.config(&site.service(V4, 1..3, keys)));
        balancer.restart();
        load.wait_for_progress();
    }
    assert_eq!(attached(site.host()).lines().count(), programs);
    let removed = backend(&balancer, 2);
    assert!(
        removed["state"] == "removed" && removed["traffic"]["live_flows"].as_u64() > Some(20),
        "{removed}"
    );

    // A start that fails leaves the forwarding alone.
    balancer.kill();
    let local = site.config(&site.service(V4, [0], "")).replace("10.0.0.101", "10.0.0.2");
    let mut failing = Balancer::spawn(site.host(), MAGLEV, &local);
    assert!(!failing.process.wait().success());
    load.wait_for_progress();
    load.finish().assert_clean();
}

#[test]
#[ignore = "needs root"]
fn flows_are_adopted_even_if_the_pins_died_with_the_daemon() {
    let site = Site::new("l2", "tc", 2);
    let _servers = site.servers();
    let mut balancer = site.start(&site.service(V4, [0], ""));
    let (stream, _) = site.connect(V4);
    balancer.reload(&site.config(&site.service(V4, [1], "")));
    balancer.kill();
    let pins = site.host().run(|| maglev_lb::kernel::pin_folder(None)).unwrap();
    std::fs::remove_dir_all(pins).unwrap();
    assert_echoes(&stream, 10);
    balancer.restart();
    assert_echoes(&stream, 10);
    let client = stream.local_addr().unwrap().to_string();
    assert!(balancer.ask(&["explain", "tcp-V4", &client]).contains("stays on \"10.0.0.101:80\""));
}

under!(an_upgrade_breaks_no_connection: gre = "gre" "xdp", nat = "nat" "tc");

fn an_upgrade_breaks_no_connection(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], ""));
    let load = Load::start(&site.lab.client, V4.service(), LoadShape::default());
    balancer.reload(&site.config(&site.service(V4, [1], "")));
    let mut counted = 1.0;
    for _ in 0..3 {
        let mut upgrade = Process::spawn(&mut balancer.command(&["upgrade"]));
        wait_until("the upgrade is over", || {
            let before =
                std::mem::replace(&mut counted, balancer.metric("maglev_service_bytes_total", &[]));
            assert!(counted >= before, "the count of bytes fell from {before} to {counted}");
            upgrade.exited().is_some()
        });
        assert!(upgrade.wait().success());
        load.wait_for_progress();
    }
    load.finish().assert_clean();
}

#[test]
#[ignore = "needs root"]
fn a_change_of_mode_is_refused_while_it_would_break_connections() {
    let site = Site::new("nat", "tc", 1);
    let _servers = site.servers();
    let nat = site.config(&site.service(V4, [0], "health.kind = \"none\""));
    let balancer = Balancer::start_on(site.host(), MAGLEV, &nat);
    let (stream, _) = site.connect(V4);
    balancer.write_config(&nat.replace("\"nat\"", "\"l2\""));
    for command in ["reload", "upgrade"] {
        let output = balancer.command(&[command]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains("going from nat to l2 would break"), "{said}");
        assert_echoes(&stream, 10);
    }
    drop(stream);
    balancer.ask(&["backend", "drain", "--wait", "tcp-V4", "0"]);
    balancer.ask(&["reload"]);
    assert_eq!(balancer.status()["services"][0]["forward"], "l2");
}

#[test]
#[ignore = "needs root"]
fn a_client_on_the_balancer_reaches_a_nat_service_on_an_announced_address() {
    let site = Site::new("nat", "tc", 1);
    let _servers = site.servers();
    let service = site.service(V4, [0], "announce_address = true\nhealth.kind = \"none\"");
    let _balancer = site.start(&service.replace("10.100.0.1", "10.0.0.50"));
    let stream = site.host().connect(([10, 0, 0, 50], 80).into()).unwrap();
    assert_eq!(greeting(stream).unwrap().name, "0");
}

#[test]
#[ignore = "needs root and ethtool"]
fn a_restart_resumes_flows_and_detach_clears_all() {
    let mut site = Site::new("l2", "xdp", 2);
    let _servers = site.servers();
    let mut balancer = site.start(&site.service(V4, [0], ""));
    let (stream, _) = site.connect(V4);
    let refusal = site.host().command(MAGLEV).arg("detach").output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("stop it first"));
    assert!(balancer.stop().success());

    // Neither another hook nor another size loses the flow.
    site.hook = "tc";
    balancer.write_config(&site.config(&site.service(V4, [1], "")).replace("16384", "4096"));
    balancer.restart();
    assert_echoes(&stream, 10);
    wait_until("it says so", || balancer.process.output().contains("is not in effect yet"));
    assert!(!attached(site.host()).contains("xdp"));
    balancer.kill();
    assert!(attached(site.host()).contains("maglev"));
    stdout_of(site.host().command(MAGLEV).arg("detach"));
    assert_eq!(attached(site.host()), "");
    assert!(!site.host().run(|| maglev_lb::kernel::pin_folder(None)).unwrap().exists());
}

#[test]
#[ignore = "needs root"]
fn pins_that_hold_no_flow_are_not_left_behind() {
    let site = Site::new("l2", "tc", 1);
    let pins = site.host().run(|| maglev_lb::kernel::pin_folder(None)).unwrap();
    let mut balancer = site.start(&site.service(V4, [0], "health.kind = \"none\""));
    assert!(pins.exists() && balancer.stop().success() && !pins.exists());
    assert_eq!(attached(site.host()), "");

    let abandoned = std::path::PathBuf::from(format!("{}-abandoned", pins.display()));
    site.host().sh(&format!("mkdir {0}; touch -d '2 days ago' {0}", abandoned.display()));
    balancer.restart();
    wait_until("another namespace's old pins are freed", || !abandoned.exists());
}

#[test]
#[ignore = "needs root"]
fn other_traffic_goes_to_the_host_and_flows_are_counted_until_they_expire() {
    let site = Site::new("l2", "auto", 1);
    let _servers = site.servers();
    let keys = "protocol = \"udp\"\nidle_timeout = \"2s\"";
    let balancer = site.start(&(site.service(V4, [0], keys) + &site.service(V4, [0], "")));
    for family in Family::BOTH {
        let own = Backend::start(site.host(), "host", &[(family.balancer(0), 80).into()]);
        assert_eq!(greeting(site.lab.client.connect(own.address).unwrap()).unwrap().name, "host");
    }
    (0..5).for_each(|_| assert_udp_echoes(&site.lab.client.udp(V4.service()), 100));
    let of = |name| balancer.metric(name, &[("service", "udp-V4"), ("backend", "0")]);
    let traffic = backend(&balancer, 0)["traffic"].take();
    assert_eq!([&traffic["flows"], &traffic["packets_in"], &traffic["bytes_in"]], [5, 5, 5 * 128]);
    let (_stream, _) = site.connect(V4);
    wait_until("the UDP flows expire", || of("maglev_backend_live_flows") == 0.0);
    assert_eq!(balancer.status()["flow_table"]["used"], 1);
    assert!(balancer.metrics().contains("reason=\"no_next_hop\"} 0"));
}

#[test]
#[ignore = "needs root"]
fn the_agent_unwraps_only_for_service_addresses_and_from_allowed_networks() {
    let site = Site::without_agents("ipip", "tc", 1);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], CHECKS));
    for (arguments, state) in [
        ("--allow 10.0.0.2", "up"),
        ("--allow 10.0.0.3 fd00::/8", "down"),
        ("--allow 10.0.0.0/24 --service 10.100.0.0/24", "up"),
        ("--allow 10.0.0.0/24 --service 10.100.0.2", "down"),
    ] {
        let mut command = site.lab.backends[0].command(MAGLEV);
        let agent = Process::spawn(
            command.args(["agent", "--interface", "eth0"]).args(arguments.split(' ')),
        );
        wait_until("the agent is ready", || agent.output().contains("ready"));
        wait_for_state(&balancer, 0, state);
    }
}

#[test]
#[ignore = "needs root"]
fn a_refusal_names_the_cause_and_the_mend() {
    let site = Site::new("l2", "xdp", 1);
    site.host().sh("ip link add br0 up type bridge; ip route add 10.7.0.0/16 via 10.0.0.1");
    let good = site.config(&site.service(V4, [0], ""));
    let nat = good.replace("\"l2\"", "\"nat\"");
    site.host().sysctl("net/ipv4/ip_local_port_range", "1024 65535");
    for (config, cause, fix) in [
        (good.clone() + "interfaces = [\"br0\"]", "br0 (bridge)", "hook = \"tc\""),
        (good.clone() + "interfaces = [\"eth9\"]", "no interface is named \"eth9\"", "\"eth0\""),
        (good.clone() + "pin_dir = \"/tmp\"", "not in a BPF file system", "mount -t bpf"),
        (good.replace("10.0.0.101", "10.7.0.1"), "behind the router 10.0.0.1", "use a tunnel"),
        (good.replace("10.0.0.101", "10.0.0.2"), "it is on this host", "forward = \"proxy\""),
        (
            good.replace("forward", "announce_address = true\nforward"),
            "in no interface's subnet",
            "route it here",
        ),
        (nat, "the host takes 1024 to 65535", "ip_local_port_range"),
    ] {
        let mut balancer = Balancer::spawn(site.host(), MAGLEV, &config);
        assert!(!balancer.process.wait().success());
        let check = site
            .host()
            .command(MAGLEV)
            .args(["check", "-c"])
            .arg(balancer.folder().join("maglev.toml"))
            .output()
            .unwrap();
        assert!(!check.status.success());
        for text in [balancer.process.output(), String::from_utf8(check.stdout).unwrap()] {
            assert!(text.contains(cause) && text.contains(fix), "{text}");
        }
        assert_eq!(attached(site.host()), "");
    }
}

#[test]
#[ignore = "needs root"]
fn check_asks_for_headroom_and_prints_what_a_backend_needs() {
    let site = Site::without_agents("l2", "auto", 1);
    let backend = &site.lab.backends[0];
    backend.sh("ip address flush dev lo scope global");
    let balancer = site.start(&site.service(V4, [0], CHECKS));
    let check = |flags: &[&str]| {
        stdout_of(
            site.host()
                .command(MAGLEV)
                .args(["check", "-c"])
                .arg(balancer.folder().join("maglev.toml"))
                .args(flags),
        )
    };
    let script = check(&["--backend"]);
    assert!(script.contains("reverse-path filter") && script.contains("rp_filter=2"), "{script}");
    backend.sh(&script);
    let _server = Backend::start(backend, "0", &[V4.service()]);
    wait_for_state(&balancer, 0, "up");

    balancer.write_config(&site.config(&site.service(V4, [0], "")).replace("\"l2\"", "\"gre\""));
    assert!(!check(&[]).contains("warning"));
    site.lab.set_mtu(1500);
    assert!(check(&[]).contains("the MTU by eth0 is 1500, and gre needs 1524"));
}

#[test]
fn without_privileges_the_packet_path_says_what_it_needs() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("maglev.toml");
    std::fs::write(&file, "[[service]]\nname = \"a\"\nlisten = \"127.0.0.1:1\"\nforward = \"nat\"\nallow = \"everyone\"\nbackends = [\"127.0.0.1:2\"]").unwrap();
    let config = maglev_lb::config::Config::load(&file).unwrap();
    // Capabilities belong to a thread.
    let findings = std::thread::spawn(move || {
        let mut held = rustix::thread::capabilities(None).unwrap();
        held.effective = rustix::thread::CapabilitySet::empty();
        rustix::thread::set_capabilities(None, held).unwrap();
        maglev_lb::kernel::check::examine(&config).unwrap()
    });
    assert!(
        findings.join().unwrap().problems.iter().any(|problem| problem.contains("grant CAP_BPF"))
    );
}
