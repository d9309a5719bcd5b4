//! What other tools do to the host under a running balancer.

use crate::{site::*, under};
use maglev_testkit::{
    Backend, Balancer, Host, Process, greeting,
    lab::Family::{self, V4},
    wait_until,
};
use std::path::PathBuf;

const UNCHECKED: &str = "health.kind = 'none'";

fn pins(site: &Site) -> PathBuf {
    site.host().run(|| maglev_lb::kernel::pin_folder(None)).unwrap()
}

fn filters(host: &Host) -> String {
    host.sh("tc filter show dev eth0 ingress")
}

fn is_ready(balancer: &Balancer) -> bool {
    balancer.command(&["ready"]).output().unwrap().status.success()
}

under!(losing_an_address_or_a_route_detaches_nothing: l2_xdp = "l2" "xdp", nat_tc = "nat" "tc");

fn losing_an_address_or_a_route_detaches_nothing(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], UNCHECKED));
    let (host, (stream, _)) = (site.host(), site.connect(V4));
    let programs =
        || host.sh("ip link show eth0 | grep xdp || true; tc filter show dev eth0 ingress");
    let before = programs();
    let monitor = Process::spawn(host.command("tc").arg("monitor"));

    // A container's bridge comes, and the card loses its addresses, as it does with its carrier.
    host.sh("ip address flush dev eth0; ip link add docker0 up type bridge");
    host.address("docker0", "172.17.0.1/16");
    wait_until("the bridge is served", || {
        host.sh("tc filter show dev docker0 ingress").contains("maglev")
    });
    assert_eq!(programs(), before);
    host.sh("ip link delete docker0; ip address add 10.0.0.2/24 dev eth0");
    assert_echoes(&stream, 1000);
    assert_eq!(programs(), before);

    // Nor does a new process move it, though it finds no address there.
    host.sh("ip address flush dev eth0; ip link add other up type bridge");
    host.address("other", "172.17.0.1/16");
    if hook == "tc" {
        balancer.ask(&["upgrade"]);
        assert!(programs().contains("maglev"));
    }
    assert!(
        !monitor.output().lines().any(|l| l.starts_with("deleted filter") && l.contains("eth0"))
    );
}

under!(a_removed_program_is_attached_again: l2_xdp = "l2" "xdp", nat_tc = "nat" "tc");

fn a_removed_program_is_attached_again(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], CHECKS));
    let (host, (stream, _)) = (site.host(), site.connect(V4));
    let programs = || attached(host).matches(" id ").count();
    let before = programs();
    for damage in [
        "tc qdisc del dev eth0 clsact",
        "tc filter del dev eth0 ingress",
        "tc filter del dev eth0 egress",
        "ip link set eth0 xdp off",
    ] {
        host.sh(damage);
        wait_until("every program is back", || programs() == before);
        assert_echoes(&stream, 1000);
    }
    wait_until("nothing is wrong", || balancer.metric("maglev_faults", &[]) == 0.0);
    wait_for_state(&balancer, 0, "up");
}

#[test]
#[ignore = "needs root"]
fn another_tools_filter_does_not_hide_the_packet_path_or_the_agent() {
    let site = Site::new("ipip", "tc", 1);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], UNCHECKED));
    let (stream, _) = site.connect(V4);
    // Each takes every packet, so that no later filter runs.
    let (u32, bpf) = ("u32 match u32 0 0 classid 1:1", "bpf bytecode '1,6 0 0 65535' classid 1:1");
    let hide = |host: &Host, priority, kind| {
        host.sh(&format!("tc filter add dev eth0 ingress prio {priority} {kind}"));
    };
    for (host, priority, kind) in
        [(site.host(), 20, u32), (&site.lab.backends[0], 20, u32), (site.host(), 1, bpf)]
    {
        hide(host, priority, kind);
        assert_echoes(&stream, 1000);
        wait_until("there is one filter of ours", || filters(host).matches("0x6d67").count() == 1);
    }
    // Nothing can come before this one.
    site.host().sh("tc filter add dev eth0 ingress prio 1 handle 7 bpf bytecode '1,6 0 0 0'");
    wait_until("status says so", || balancer.ask(&["status"]).contains("priority 1 on eth0"));
}

#[test]
#[ignore = "needs root"]
fn a_packet_path_that_is_not_in_place_is_not_ready_and_announces_nothing() {
    let site = Site::new("l2", "tc", 1);
    let _servers = site.servers();
    let config = site.config(&site.service(V4, [0], UNCHECKED)) + "interfaces = 'eth0'\n";
    let config = config + "[fleet]\nroute_table = 100";
    let (host, balancer) = (site.host(), Balancer::start_on(site.host(), MAGLEV, &config));
    let is_announced = || !host.ip("route show table all proto 109").is_empty();
    assert!(is_ready(&balancer) && is_announced());

    host.ip("route flush table 100");
    wait_until("the route is back", is_announced);

    host.sh("ip link set eth0 down; ip link set eth0 name other up");
    wait_until("it has stepped back", || !is_ready(&balancer) && !is_announced());
    assert!(balancer.ask(&["status"]).contains("NOT READY: no interface is named \"eth0\""));
    assert_eq!(host.get(balancer.http(), "/healthz").unwrap().0, 200);
    host.sh("ip link set other down; ip link set other name eth0 up");
    wait_until("it is back", || is_ready(&balancer) && is_announced());
    assert_echoes(&site.connect(V4).0, 1000);
}

#[test]
#[ignore = "needs root"]
fn a_proxys_route_comes_back_with_its_interface() {
    let mut site = Site::new("nat", "tc", 1);
    site.forward = "proxy";
    let service = site.service(V4, [0], &format!("{UNCHECKED}\nfree_bind = true"));
    let _balancer = site.start(&(service + "[fleet]\nroute_table = 100"));
    for damage in ["route flush table 100", "link set maglev0 down", "link delete maglev0"] {
        site.host().ip(damage);
        wait_until("the route is back", || {
            site.host().ip("route show table all proto 109").contains("maglev0")
        });
    }
}

under!(deleted_pins_come_back_and_no_flow_is_lost: l2_xdp = "l2" "xdp", nat_tc = "nat" "tc");

fn deleted_pins_come_back_and_no_flow_is_lost(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], UNCHECKED));
    let (stream, _) = site.connect(V4);
    let count = || std::fs::read_dir(pins(&site)).map_or(0, Iterator::count);
    let before = count();
    std::fs::remove_dir_all(pins(&site)).unwrap();
    wait_until("the pins are back", || count() == before);

    // A larger table makes the programs load again.
    site.host().sh(&format!("rm {}/MAGLEV_*", pins(&site).display()));
    balancer.reload(&site.config(&site.service(
        V4,
        [1],
        &format!("{UNCHECKED}\ntable_size = 1000003"),
    )));
    assert_echoes(&stream, 1000);
    assert_eq!(site.connect(V4).1.name, "1");
}

#[test]
#[ignore = "needs root"]
fn a_second_balancer_and_detach_leave_a_running_one_alone() {
    let site = Site::new("nat", "tc", 1);
    let _servers = site.servers();
    let folder = maglev_testkit::rig::pin_dir();
    let pin_dir = folder.path();
    let config = site.config(&site.service(V4, [0], UNCHECKED));
    let mut first =
        Balancer::start_on(site.host(), MAGLEV, &format!("{config}pin_dir = {pin_dir:?}"));
    let (stream, _) = site.connect(V4);
    let mut second = Balancer::spawn(site.host(), MAGLEV, &config);
    assert!(!second.process.wait().success() && second.process.output().contains("stop it first"));
    assert!(!site.host().command(MAGLEV).arg("detach").output().unwrap().status.success());
    assert_echoes(&stream, 1000);

    // Nor does a proxy of its own clear the packet path, even once its daemon has died.
    first.kill();
    let proxy = "[[service]]\nname = 'a'\nlisten = '127.0.0.1:81'\nbackends = '127.0.0.1:82'";
    let _proxy = Balancer::start_on(site.host(), MAGLEV, proxy);
    assert_echoes(&stream, 1000);
}

#[test]
#[ignore = "needs root and tcpdump"]
fn an_address_is_announced_twice_and_again_whenever_its_link_changes() {
    let site = Site::new("nat", "tc", 1);
    let (host, router) = (site.host(), &site.lab.router);
    let filter = "arp and arp[14:4] = 0x0a000032 and arp[24:4] = 0x0a000032";
    let capture =
        Process::spawn(router.command("tcpdump").args(["-lni", "lan", "--immediate-mode", filter]));
    wait_until("tcpdump listens", || capture.output().contains("listening"));
    let service = site.service(V4, [0], &format!("{UNCHECKED}\nannounce_address = true"));
    let _balancer = site.start(&service.replace("10.100.0.1", "10.0.0.50"));
    let heard = || capture.output().matches("who-has").count();
    wait_until("it is announced twice", || heard() == 2);
    for (on, change) in [
        (host, "ip link set eth0 address 02:00:00:00:77:77"),
        (router, "ip link set lb0 down; ip link set lb0 up"),
        (host, "ip address delete 10.0.0.50/32 dev eth0"),
    ] {
        let before = heard();
        on.sh(change);
        wait_until("it is announced twice more", || heard() >= before + 2);
    }
}

#[test]
#[ignore = "needs root"]
fn nat_and_its_checks_take_the_route_of_their_source_address() {
    for family in Family::BOTH {
        let site = Site::new("nat", "tc", 1);
        // The client's host serves as a backend behind the router.
        let (host, far) = (site.host(), (family.client(), 80).into());
        let _server = Backend::start(&site.lab.client, "far", &[far]);
        let (source, router) =
            (family.balancer(5), if family == V4 { "10.0.0.1" } else { "fd00::1" });
        host.address("eth0", &source.to_string());
        let (ip, nowhere) = (if family == V4 { "ip -4" } else { "ip -6" }, family.backend(0).ip());
        host.sh(&format!(
            "{ip} route replace default via {nowhere}; {ip} route add default via {router} table 7
             {ip} rule add from {source} lookup 7"
        ));
        let config = |sources: String| {
            let service = site.service(family, [0], &format!("source_addresses = [{sources}]"));
            site.config(&service.replace(&family.backend(0).to_string(), &far.to_string()))
        };
        let balancer = Balancer::start_on(host, MAGLEV, &config(format!("'{source}'")));
        let seen = greeting(site.lab.client.connect(family.service()).unwrap()).unwrap();
        assert_eq!((&*seen.name, seen.client.ip()), ("far", source));

        balancer.write_config(&config(format!("'{source}', '{}'", family.balancer(0))));
        assert!(balancer.try_ask(&["reload"]).unwrap_err().contains("share a route"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_drivers_refusal_is_given_in_its_own_words() {
    let site = Site::new("l2", "xdp", 1);
    site.host().sh("ip link add other link eth0 up type macvlan");
    let config = site.config(&site.service(V4, [0], UNCHECKED)) + "interfaces = 'other'";
    let mut balancer = Balancer::spawn(site.host(), MAGLEV, &config);
    assert!(!balancer.process.wait().success());
    let said = balancer.process.output();
    assert!(
        said.contains("does not support XDP in native mode") && !said.contains("LRO"),
        "{said}"
    );
}
