//! UDP backends with no health check, and removed ones: ICMP errors and the neighbour probe.

use crate::{site::*, udp::UDP};
use maglev_testkit::{
    Backend, Balancer, free_address,
    lab::{Family, Lab},
    udp_identity, wait_for, wait_until,
};
use serde_json::Value;
use std::{
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

fn backend(balancer: &Balancer, address: SocketAddr) -> Value {
    let mut backends = service(balancer)["backends"].take();
    let mut all = backends.as_array_mut().unwrap().iter_mut();
    all.find(|one| one["address"] == address.to_string()).map(Value::take).unwrap_or_default()
}

/// Who answers `client`, if anyone does soon.
fn answerer(client: &UdpSocket) -> Option<String> {
    client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    udp_identity(client).ok().map(|met| met.name)
}

fn config(listen: SocketAddr, backends: &[SocketAddr], rest: &str) -> String {
    let backends: Vec<_> = backends.iter().map(Listed::toml).collect();
    let backends = backends.join(", ");
    format!(
        "[[service]]\nname = 'test'\nlisten = '{listen}'\n{UDP}\nbackends = [{backends}]\n{rest}"
    )
}

#[test]
fn senders_leave_the_backends_whose_ports_are_closed() {
    let site = Site::loopback();
    let alive = Backend::local("alive");
    let balancer = site.start([alive.address, free_address(), free_address()], UDP);
    assert_eq!(backend(&balancer, alive.address)["unchecked"], true);
    assert!(balancer.ask(&["status"]).contains("(unchecked)"));
    for client in (0..30).map(|_| site.client.udp(site.service)) {
        wait_until("the sender is served", || answerer(&client).is_some());
    }
}

#[test]
fn a_removed_backend_that_is_alive_keeps_its_session_beyond_the_idle_timeout() {
    let site = Site::loopback();
    let (backends, rest) = (site.backends(2), format!("{UDP}\nidle_timeout = '2s'"));
    let balancer = site.start(&backends[..1], &rest);
    let client = site.client.udp(site.service);
    let before = udp_identity(&client).unwrap();
    balancer.reload(&site.config(&backends[1..], &rest));
    // To let time pass, wait for two sessions to reach the idle timeout, one after the other.
    for _ in 0..2 {
        udp_identity(&site.client.udp(site.service)).unwrap();
        wait_until("the idle session ends", || {
            assert_eq!(udp_identity(&client).unwrap(), before);
            backend(&balancer, backends[1].address)["traffic"]["live_flows"] == 0
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_routers_host_unreachable_ejects_a_backend() {
    for family in Family::BOTH {
        let lab = Lab::new(1, 1);
        let (_server, lost) = (lab.server(0, false), family.backend(1));
        lab.router.ip(&format!("route add unreachable {}", lost.ip()));
        let (host, listen) = (&lab.client, free_address());
        let file = config(listen, &[family.backend(0), lost], "health.eject_after = 2");
        let balancer = Balancer::start_on(host, MAGLEV, &file);
        for client in (0..20).map(|_| host.udp(listen)) {
            wait_until("the sender is served", || answerer(&client).is_some());
        }
        assert_eq!(backend(&balancer, lost)["state"], "ejected");
    }
}

#[test]
#[ignore = "needs root"]
fn a_route_that_this_host_lacks_for_a_moment_ejects_no_backend() {
    let lab = Lab::new(1, 2);
    let (host, listen, backends) =
        (&lab.client, free_address(), [0, 1].map(|n| Family::V4.backend(n)));
    let _servers = [0, 1].map(|n| lab.server(n, false));
    let balancer = Balancer::start_on(host, MAGLEV, &config(listen, &backends, ""));
    host.ip("route delete default");
    (0..20).for_each(|_| drop(host.udp(listen).send(b"?")));
    wait_until("they are refused", || service(&balancer)["drops"]["connect_failed"] == 20);
    // The reply to a command comes after the events that were sent before it.
    balancer.ask(&["reload"]);
    assert!(backends.iter().all(|&address| backend(&balancer, address)["ejected"] == false));
}

/// Makes the host stop or resume answering, while its link stays up.
fn set_plugged(lab: &Lab, n: usize, plugged: bool) {
    lab.router.ip(&format!("link set be{n} {}", if plugged { "master lan" } else { "nomaster" }));
}

fn follows_its_host(forward: &str, family: Family) {
    let lab = Lab::new(1, 2);
    let (host, lost) = (&lab.balancers[0], family.backend(1));
    host.address("lo", &family.service().ip().to_string());
    let rest =
        format!("forward = '{forward}'\nallow = 'everyone'\n[packet]\nflows = 1024\nhook = 'tc'");
    let file = config(family.service(), &[family.backend(0), lost], &rest);
    let balancer = Balancer::start_on(host, MAGLEV, &file);
    assert_eq!(backend(&balancer, lost)["state"], "up");
    // The host has a neighbour entry for whomever it has sent to.
    host.connect(lost).unwrap_err();
    set_plugged(&lab, 1, false);
    wait_until("it is down", || backend(&balancer, lost)["state"] == "down");
    set_plugged(&lab, 1, true);
    wait_until("it is back", || backend(&balancer, lost)["state"] == "up");
    assert_eq!(backend(&balancer, family.backend(0))["health_changes"], 0);
}

#[test]
#[ignore = "needs root"]
fn an_unchecked_backend_is_down_while_its_host_is_off_in_every_mode() {
    use Family::{V4, V6};
    std::thread::scope(|scope| {
        for (forward, family) in
            [("proxy", V4), ("proxy", V6), ("nat", V4), ("l2", V6), ("gue", V4)]
        {
            scope.spawn(move || follows_its_host(forward, family));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn without_privileges_a_lost_host_is_still_noticed_and_found_again() {
    let (lab, folder) = (Lab::new(1, 1), tempfile::TempDir::new().unwrap());
    let (host, lost, listen) = (&lab.balancers[0], Family::V4.backend(0), free_address());
    let body = format!("exec setpriv --bounding-set=-net_admin {MAGLEV} \"$@\"");
    let binary = script(folder.path(), "maglev", &body);
    set_plugged(&lab, 0, false);
    let balancer = Balancer::start_on(host, binary, &config(listen, &[lost], ""));
    host.udp(listen).send(b"anyone?").unwrap();
    wait_until("it is down", || backend(&balancer, lost)["state"] == "down");
    set_plugged(&lab, 0, true);
    wait_until("it is back", || backend(&balancer, lost)["state"] == "up");
}

#[test]
#[ignore = "needs root"]
fn a_permanent_neighbour_entry_is_left_alone() {
    let lab = Lab::new(1, 0);
    let (host, [fixed, lost]) = (&lab.balancers[0], [0, 1].map(|n| Family::V4.backend(n)));
    for (backend, state) in [(fixed, "permanent"), (lost, "stale")] {
        let ip = backend.ip();
        host.ip(&format!("neighbour add {ip} lladdr 02:00:00:00:00:09 dev eth0 nud {state}"));
    }
    let balancer = Balancer::start_on(host, MAGLEV, &config(free_address(), &[fixed, lost], ""));
    wait_until("the other is down", || backend(&balancer, lost)["state"] == "down");
    assert_eq!(backend(&balancer, fixed)["state"], "up");
    assert!(host.ip(&format!("neighbour show {}", fixed.ip())).contains("PERMANENT"));
}

#[test]
#[ignore = "needs root"]
fn flows_leave_a_removed_backend_whose_host_goes_off() {
    let lab = Lab::new(1, 2);
    let (host, listen) = (&lab.balancers[0], free_address());
    let _servers = [0, 1].map(|n| lab.server(n, false));
    let rest = "idle_timeout = '1h'\nhealth.eject_after = 0";
    let file = |n| config(listen, &[Family::V4.backend(n)], rest);
    let balancer = Balancer::start_on(host, MAGLEV, &file(0));
    let client = host.udp(listen);
    assert_eq!(udp_identity(&client).unwrap().name, "0");
    balancer.reload(&file(1));
    // The new process learns of the removed backend only from its flows.
    balancer.ask(&["upgrade"]);
    assert_eq!(udp_identity(&client).unwrap().name, "0");
    set_plugged(&lab, 0, false);
    assert_eq!(wait_for("the flow is answered", || answerer(&client)), "1");
}
