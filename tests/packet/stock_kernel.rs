//! What only a distribution's kernel can show: its stricter verifier, and its own tunnel and VLAN
//! devices. `scripts/test-stock-kernel` runs this on Debian's Linux 6.1.
#![expect(dead_code, reason = "the shared modules also serve the other tests")]

mod bench;
mod fixtures;
mod site;
mod verifier;

use maglev_packet::state::{Arrays, Map, backend::BackendId};
use maglev_testkit::{
    Backend, Balancer,
    lab::Family::{self, V4},
    stdout_of,
};
use site::*;

const TUNNELS: [&str; 3] = ["ipip", "gre", "gue"];

/// Every tunnel over either family. `prepare` readies the backend for the balancer's config.
fn tunnels_carry(mut site: Site, prepare: impl Fn(&Site, &Balancer)) {
    let _servers = site.servers();
    let balancer = site.start(&site.services(false));
    for (forward, mixed) in
        TUNNELS.into_iter().flat_map(|forward| [(forward, false), (forward, true)])
    {
        println!("{forward}, mixed families: {mixed}");
        site.forward = forward;
        balancer.write_config(&site.config(&site.services(mixed)));
        prepare(&site, &balancer);
        balancer.ask(&["reload"]);
        maglev_testkit::wait_until("the checks pass", || {
            let services = balancer.status()["services"].take();
            services
                .as_array()
                .unwrap()
                .iter()
                .all(|service| service["backends"][0]["state"] == "up")
        });
        site.assert_carries(400_000);
    }
}

#[test]
fn the_kernels_own_devices_unwrap_as_check_sets_them_up() {
    tunnels_carry(Site::without_agents("ipip", "tc", 1), |site, balancer| {
        let mut check = site.host().command(MAGLEV);
        let script = stdout_of(
            check.args(["check", "--backend", "-c"]).arg(balancer.folder().join("maglev.toml")),
        );
        site.lab.backends[0].sh(&script);
    });
}

#[test]
fn the_agent_unwraps_either_family_from_the_other() {
    tunnels_carry(Site::new("ipip", "xdp", 1), |_, _| {});
}

#[test]
fn nat_forwards_between_vlans_at_both_hooks() {
    let mut site = Site::new("nat", "xdp", 1);
    let (router, host, backend) = (&site.lab.router, site.host().clone(), &site.lab.backends[0]);
    // Clients come by VLAN 5, and the backend is on VLAN 6. Tags are stripped, as cards do.
    for (on, parent, id, n) in [
        (router, "lan", 5, 1),
        (&host, "eth0", 5, 2),
        (&host, "eth0", 6, 2),
        (backend, "eth0", 6, 3),
    ] {
        on.sh(&format!(
            "ip link add v{id} link {parent} up type vlan id {id}; ip address add 10.{id}.0.{n}/24 dev v{id}"
        ));
    }
    router.sh("ip route add 10.100.0.1 via 10.5.0.2");
    let _servers =
        (site.servers(), Backend::start(backend, "tagged", &[([10, 6, 0, 3], 80).into()]));
    for (hook, interfaces) in [("xdp", "\"eth0\""), ("tc", "\"eth0\""), ("tc", "\"v5\", \"v6\"")] {
        site.hook = hook;
        let services = site.service(V4, [0], "").replace("10.0.0.101", "10.6.0.3");
        let services = services + &site.service(Family::V6, [0], "");
        let config = format!("{}interfaces = [{interfaces}]", site.config(&services));
        let _balancer = Balancer::start_on(&host, MAGLEV, &config);
        let (stream, identity) = site.connect(V4);
        assert_eq!((&*identity.name, identity.client.ip()), ("tagged", [10, 6, 0, 2].into()));
        assert_echoes(&stream, 200_000);
        assert_echoes(&site.connect(Family::V6).0, 200_000);
    }
}

#[test]
fn lro_is_turned_off_and_stays_off() {
    let site = Site::new("nat", "tc", 1);
    let host = site.host();
    host.sh("ip link add bond0 up type bond; ip address add 10.7.0.1/24 dev bond0");
    let has_lro = || host.sh("ethtool -k bond0").contains("large-receive-offload: on");
    assert!(has_lro());
    let _balancer = site.start(&site.service(V4, [0], "health.kind = 'none'"));
    assert!(!has_lro());
    host.sh("ethtool -K bond0 lro on");
    maglev_testkit::wait_until("it is off again", || !has_lro());
}

/// The guest has room for more CPUs than it has.
#[test]
fn only_cpus_that_are_online_have_counters() {
    let config = bench::service(V4.service(), [V4.backend(0)], "forward = 'l2'");
    let maps = bench::Bench::new(bench::Place::Tc, 1024, &config).path.maps;
    let online = std::thread::available_parallelism().unwrap().get();
    assert!(aya::util::nr_cpus().unwrap() > online);
    let rows = maps.rows(Map::Counters);
    assert_eq!(rows, online as u32 * BackendId::COUNT);
}
