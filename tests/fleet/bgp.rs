//! Routes, from the kernel's table through real BIRD to a router, with the configs in deploy/.

use crate::site::{CHECKED, MAGLEV, Site, UNCHECKED, services};
use maglev_testkit::{
    Balancer, Host, Load, LoadShape, Process, Signal,
    lab::Family::{self, V4},
    stdout_of, wait_until,
};
use tempfile::TempDir;

const FLEET: &str = "[fleet]\nroute_table = 100\nwithdraw_delay = \"1s\"\n";

fn bird(host: &Host, config: &str) -> (Process, TempDir) {
    let folder = TempDir::new().unwrap();
    let [file, socket] = ["bird.conf", "bird.ctl"].map(|name| folder.path().join(name));
    std::fs::write(&file, config.replace("log syslog", "log stderr")).unwrap();
    (
        Process::spawn(host.command("bird").arg("-f").arg("-c").arg(file).arg("-s").arg(socket)),
        folder,
    )
}

/// Leaves BGP as the router's only way to the services.
fn birds(site: &Site) -> Vec<(Process, TempDir)> {
    site.lab.router.sh("ip route delete 10.100.0.0/16; ip route delete fd64::/64");
    let mut all = vec![bird(&site.lab.router, include_str!("../../deploy/bird/router.conf"))];
    for (n, host) in site.lab.balancers.iter().enumerate() {
        let config = include_str!("../../deploy/bird/bird.conf");
        all.push(bird(host, &config.replace("10.0.0.2", &V4.balancer(n).to_string())));
    }
    all
}

/// The balancers to which the router sends a family's service.
fn next_hops(site: &Site, family: Family) -> Vec<usize> {
    let flag = if family == V4 { "-4" } else { "-6" };
    let route = site.lab.router.ip(&format!("{flag} route show {}", family.service().ip()));
    let is_hop = |&n: &usize| route.contains(&format!("via {} ", family.balancer(n)));
    (0..site.lab.balancers.len()).filter(is_hop).collect()
}

#[track_caller]
fn wait_for_hops(site: &Site, balancers: &[usize]) {
    wait_until(&format!("the router sends to {balancers:?}"), || {
        Family::BOTH.iter().all(|&family| next_hops(site, family) == balancers)
    });
}

fn routes(host: &Host) -> usize {
    host.ip("route show table all proto 109").lines().count()
}

#[test]
#[ignore = "needs root and bird2"]
fn routes_come_and_go_with_health_and_outlive_a_killed_daemon() {
    let site = Site::new(1, 2);
    let _birds = birds(&site);
    let mut balancer = site.start(0, &(services(&[0, 1], CHECKED) + FLEET));
    assert_eq!(routes(&site.lab.balancers[0]), 0);
    let server = site.lab.server(0, true);
    wait_for_hops(&site, &[0]);
    drop(server);
    wait_for_hops(&site, &[]);
    let _server = site.lab.server(1, true);
    wait_for_hops(&site, &[0]);

    balancer.ask(&["backend", "drain", "V4", "1"]);
    assert_eq!(balancer.metric("maglev_announced_addresses", &[]), 2.0);
    balancer.ask(&["backend", "enable", "V4", "1"]);

    balancer.kill();
    assert_eq!(Family::BOTH.map(|family| site.connect(family).1), [1, 1]);
    balancer.restart();
    assert!(!balancer.process.output().contains("withdrew"));
    balancer.kill();
    stdout_of(site.lab.balancers[0].command(MAGLEV).arg("detach"));
    wait_for_hops(&site, &[]);
}

#[test]
#[ignore = "needs root and bird2"]
fn a_balancer_is_taken_out_and_brought_back_under_load() {
    let site = Site::new(3, 4);
    let (_servers, _birds) = (site.servers(), birds(&site));
    let peers = [0, 1, 2].map(|n| V4.admin(n).to_string());
    let config = |backends| format!("{}{FLEET}peers = {peers:?}", services(backends, CHECKED));
    let mut balancers = [0, 1, 2].map(|n| site.start(n, &config(&[0, 1, 2])));
    wait_for_hops(&site, &[0, 1, 2]);
    let shape = LoadShape { pause: std::time::Duration::from_millis(100), ..LoadShape::default() };
    let loads = Family::BOTH.map(|family| Load::start(&site.lab.client, family.service(), shape));
    let progress = || loads.iter().for_each(Load::wait_for_progress);

    assert!(balancers[0].ask(&["withdraw"]).contains("withdrawn"));
    wait_for_hops(&site, &[1, 2]);
    // It comes back from maintenance with no memory, after a backend has been replaced.
    assert!(balancers[0].stop().success());
    stdout_of(site.lab.balancers[0].command(MAGLEV).arg("detach"));
    balancers[1..].iter().for_each(|balancer| balancer.reload(&config(&[1, 2, 3])));
    progress();
    balancers[0].write_config(&config(&[1, 2, 3]));
    balancers[0].restart();
    assert_eq!(balancers[0].metric("maglev_withdrawn", &[]), 1.0);
    assert_eq!(routes(&site.lab.balancers[0]), 0);
    assert_eq!(balancers[0].ask(&["announce"]), "announcing 10.100.0.1, fd64::1\n");
    wait_for_hops(&site, &[0, 1, 2]);
    progress();

    balancers[1].process.signal(Signal::TERM);
    wait_for_hops(&site, &[0, 2]);
    assert!(balancers[1].process.wait().success());
    progress();
    loads.into_iter().for_each(|load| load.finish().assert_clean());
}

#[test]
#[ignore = "needs root and bird2"]
fn a_proxys_routes_outlive_an_upgrade_but_not_its_process() {
    let site = Site::new(1, 1);
    let (host, _birds) = (&site.lab.balancers[0], birds(&site));
    let proxied = |family: Family| {
        let (listen, backend) = (family.service(), family.backend(0));
        host.address("lo", &listen.ip().to_string());
        format!(
            "[[service]]\nname = \"{listen}\"\nlisten = \"{listen}\"\nbackends = [\"{backend}\"]\n{UNCHECKED}\n"
        )
    };
    let mut balancer = site.start(0, &(Family::BOTH.map(proxied).concat() + FLEET));
    wait_for_hops(&site, &[0]);
    balancer.ask(&["upgrade"]);
    balancer.process.wait();
    assert_eq!(routes(host), 2);
    wait_for_hops(&site, &[0]);
    balancer.kill();
    wait_for_hops(&site, &[]);
}

#[test]
fn a_bad_fleet_section_is_refused_with_its_place() {
    for (keys, complaint) in [
        ("route_table = 254", ":2:15: route_table: the host routes by"),
        ("withdraw_delay = \"1s\"", ":2:18: withdraw_delay: needs `route_table`"),
        ("peers = [\"10.0.0.2\"]", ":2:10: peers: \"10.0.0.2\" is not IP:PORT"),
    ] {
        let text = format!("[fleet]\n{keys}\n{}", services(&[0], ""));
        let error = maglev_lb::config::Config::parse(&text).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn withdrawing_is_refused_where_nothing_is_announced() {
    let (listen, backend) = (maglev_testkit::free_address(), maglev_testkit::free_address());
    let config =
        format!("[[service]]\nname = \"a\"\nlisten = \"{listen}\"\nbackends = [\"{backend}\"]");
    let output = Balancer::start(MAGLEV, &config).command(&["withdraw"]).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("route_table"));
}

#[test]
#[ignore = "needs root"]
fn the_example_passes_the_check_and_one_that_peers_cannot_reach_does_not() {
    let (site, file) = (Site::new(1, 0), tempfile::NamedTempFile::new().unwrap());
    let check = |config: &str| {
        std::fs::write(&file, config).unwrap();
        let mut command = site.lab.balancers[0].command(MAGLEV);
        String::from_utf8(command.args(["check", "-c"]).arg(file.path()).output().unwrap().stdout)
    };
    let example = include_str!("../../deploy/examples/fleet.toml");
    assert!(check(example).unwrap().contains("this host can run it"));
    assert!(check(&example.replace("0.0.0.0", "127.0.0.1")).unwrap().contains("peers cannot read"));
}
