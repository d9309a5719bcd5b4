//! `/readyz` and `maglev ready`: whether the balancer should be given traffic.

use super::*;
use maglev_testkit::{Signal, free_address};
use std::net::TcpListener;

#[track_caller]
fn assert_ready(host: &Host, balancer: &Balancer) {
    assert_eq!(host.get(balancer.http(), "/readyz").unwrap(), (200, "ready\n".into()));
    assert_eq!(balancer.ask(&["ready"]), "ready\n");
}

#[track_caller]
fn assert_not_ready(host: &Host, balancer: &Balancer, reason: &str) {
    let (status, body) = host.get(balancer.http(), "/readyz").unwrap();
    assert_eq!(status, 503);
    assert_has(&body, reason);
    assert_has(&refusal(&mut balancer.command(&["ready"])), reason);
}

#[test]
fn a_balancer_is_ready_while_any_service_has_a_live_backend() {
    let (host, a) = (Host::local(), Backend::local("a"));
    let dead = service("dead", free_address(), &[format!("\"{}\"", free_address())], QUICK);
    let balancer = Balancer::start(MAGLEV, &dead);
    assert_not_ready(&host, &balancer, "no service has a live backend");
    assert_eq!(host.get(balancer.http(), "/healthz").unwrap().0, 200);

    balancer.reload(&(web(free_address(), &[&a], QUICK) + &dead));
    assert_ready(&host, &balancer);
    balancer.ask(&["backend", "drain", "web", "a"]);
    assert_ready(&host, &balancer);

    drop(a);
    wait_until("it is not ready", || host.get(balancer.http(), "/readyz").unwrap().0 == 503);
    assert_not_ready(&host, &balancer, "no service has a live backend");
}

#[test]
fn a_balancer_is_not_ready_while_it_starts_or_stops_or_once_it_has_ended() {
    let (host, listen) = (Host::local(), free_address());
    let slow = TcpListener::bind(free_address()).unwrap();
    let address = format!("\"{}\"", slow.local_addr().unwrap());
    let file = service("web", listen, &[address], &format!("{QUICK}expect = \"ok\""));
    let mut balancer = Balancer::spawn(&host, MAGLEV, &file);
    let _unanswered_check = slow.accept().unwrap();
    assert_not_ready(&host, &balancer, "starting");

    let a = Backend::local("a");
    balancer.reload(&web(listen, &[&a], ""));
    assert_ready(&host, &balancer);

    let _held = connect(listen);
    balancer.process.signal(Signal::TERM);
    wait_until("it stops accepting", || TcpStream::connect(listen).is_err());
    assert_not_ready(&host, &balancer, "stopping");

    balancer.stop();
    assert_has(&refusal(&mut balancer.command(&["ready"])), "no answer from a balancer");
}

#[test]
#[ignore = "needs root"]
fn a_withdrawn_balancer_is_not_ready() {
    let host = Host::namespace();
    let backend = free_address();
    let _listening = host.run(move || TcpListener::bind(backend)).unwrap();
    let fleet = "[fleet]\nroute_table = 100\nwithdraw_delay = \"1ms\"";
    let file = service("web", free_address(), &[format!("\"{backend}\"")], fleet);
    let balancer = Balancer::start_on(&host, MAGLEV, &file);
    balancer.ask(&["withdraw"]);
    assert_not_ready(&host, &balancer, "withdrawn");
    balancer.ask(&["announce"]);
    assert_ready(&host, &balancer);
}
