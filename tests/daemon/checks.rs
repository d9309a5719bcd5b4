//! Each kind of health check against real sockets, and what a verdict does to flows.

use super::*;
use maglev_testkit::{free_address, udp_identity};
use std::{
    io::ErrorKind,
    net::{Shutdown, TcpListener, UdpSocket},
    sync::mpsc,
    thread,
};

/// The first verdict on a backend at `address`: `None` if it is up, or else why it is down.
#[track_caller]
fn failure(address: SocketAddr, keys: &str, health: &str) -> Option<String> {
    let rest = format!("{keys}\n[service.health]\ninterval = \"1h\"\n{health}");
    let file = service("web", free_address(), &[format!("\"{address}\"")], &rest);
    let balancer = Balancer::start(MAGLEV, &file);
    first_service(&balancer).backends[0].failure.as_deref().map(Into::into)
}

/// Runs `check` against a server that reads up to a blank line and answers `reply`.
/// Returns the verdict, and what the server was sent.
fn exchange(
    reply: &str,
    check: impl FnOnce(SocketAddr) -> Option<String>,
) -> (Option<String>, String) {
    let listener = TcpListener::bind(free_address()).unwrap();
    let (address, reply) = (listener.local_addr().unwrap(), reply.to_owned());
    let (sender, request) = mpsc::channel();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") || request.len() == 4 {
            let mut byte = [0];
            stream.read_exact(&mut byte).unwrap();
            request.extend(byte);
        }
        sender.send(String::from_utf8(request).unwrap()).unwrap();
        // The probe hangs up as soon as it has seen enough.
        let _ = stream.write_all(reply.as_bytes());
    });
    (check(address), request.try_recv().unwrap())
}

#[test]
fn an_http_check_asks_for_its_path_and_host_and_judges_the_status() {
    let http = |status: u16, keys: &str| {
        let reply = format!("HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n");
        exchange(&reply, |at| failure(at, "", &format!("kind = \"http\"\n{keys}")))
    };
    let (verdict, request) = http(204, "path = \"/ready?deep=1\"\nhost = \"www.example.com\"");
    assert_eq!(verdict, None);
    assert_has(&request, "GET /ready?deep=1 HTTP/1.1\r\nhost: www.example.com\r\n");
    assert_eq!(http(503, "").0.unwrap(), "HTTP status 503");
    assert_eq!(http(401, "status = [\"200-299\", 401]").0, None);
    assert_eq!(http(302, "status = 200").0.unwrap(), "HTTP status 302");
}

#[test]
fn an_http_check_looks_in_the_body_as_far_as_its_limit() {
    let http = |reply: &str| {
        exchange(reply, |at| failure(at, "", "kind = \"http\"\nexpect = \"ready\"")).0
    };
    let chunked =
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nre\r\n3\r\nady\r\n0\r\n\r\n";
    assert_eq!(http(chunked), None);
    assert_eq!(http("HTTP/1.0 200 OK\r\n\r\nbusy\n").unwrap(), r#"expected "ready", got "busy\n""#);
    assert!(http(&format!("HTTP/1.0 200 OK\r\n\r\n{}ready", "x".repeat(20_000))).is_some());
    assert!(http("ready, but no HTTP\r\n\r\n").is_some());
}

#[test]
fn a_check_of_the_traffic_port_opens_with_the_services_proxy_header() {
    let request = |keys: &str, health: &str| {
        let health = format!("kind = \"http\"\n{health}");
        exchange("HTTP/1.0 200 OK\r\n\r\n", |at| failure(at, keys, &health)).1
    };
    assert!(request("send_proxy = \"v1\"", "").starts_with("PROXY UNKNOWN\r\nGET /"));
    assert!(request("send_proxy = \"v2\"", "").starts_with("\r\n\r\n\0\r\nQUIT\n \0\0\0GET /"));
    assert!(request("send_proxy = \"v2\"", "send_proxy = false").starts_with("GET /"));
}

#[test]
fn tcp_and_udp_checks_send_and_expect() {
    let echo = Backend::local("echo");
    for kind in ["tcp", "udp"] {
        let check = |keys| failure(echo.address, "", &format!("kind = \"{kind}\"\n{keys}"));
        assert_eq!(check("send_hex = \"70 69 6E67\"\nexpect = \"ing\"\ntimeout = \"20s\""), None);
        assert!(check("send = \"ping\"\nexpect = \"pong\"\ntimeout = \"200ms\"").is_some());
    }
    let tcp = |at| failure(at, "", "send = \"PING\\r\\n\\r\\n\"\nexpect = \"+PONG\"");
    assert_eq!(exchange("-LOADING", tcp).0.unwrap(), r#"expected "+PONG", got "-LOADING""#);
}

#[test]
fn silence_and_refusal_both_fail_a_udp_check() {
    let udp = |at, timeout| {
        failure(at, "", &format!("kind = \"udp\"\nsend = \"x\"\ntimeout = \"{timeout}\""))
    };
    let silent = UdpSocket::bind(free_address()).unwrap();
    assert_eq!(udp(silent.local_addr().unwrap(), "50ms").unwrap(), "no answer within 50ms");
    assert_has(&udp(free_address(), "20s").unwrap(), "refused");
}

#[test]
fn a_check_that_times_out_says_what_it_was_told() {
    let verdict = |reply: &'static str, keys: &str| {
        let listener = TcpListener::bind(free_address()).unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            assert_ne!(stream.read(&mut [0; 999]).unwrap(), 0);
            stream.write_all(reply.as_bytes()).unwrap();
            drop(stream.read_to_end(&mut Vec::new()));
        });
        failure(address, "", &format!("{keys}\nexpect = \"ready\"\ntimeout = \"2s\"")).unwrap()
    };
    let wrong = r#"expected "ready", got "busy""#;
    assert_eq!(verdict("busy", "send = \"?\""), wrong);
    assert_eq!(verdict("HTTP/1.0 200 OK\r\n\r\nbusy", "kind = \"http\""), wrong);
    assert_eq!(verdict("", "send = \"?\""), "connected, but got no complete answer within 2s");
}

#[test]
fn a_server_never_accepts_the_default_check() {
    for keys in ["", "send_proxy = \"v2\""] {
        let listener = TcpListener::bind(free_address()).unwrap();
        listener.set_nonblocking(true).unwrap();
        assert_eq!(failure(listener.local_addr().unwrap(), keys, "timeout = \"20s\""), None);
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock, "{keys}");
    }
}

#[test]
fn a_check_reads_the_whole_answer_and_closes_without_a_reset() {
    for (keys, status) in [("kind = 'http'", 200), ("kind = 'http'", 503), ("send = '?'", 200)] {
        let listener = TcpListener::bind(free_address()).unwrap();
        let backend = format!("\"{}\"", listener.local_addr().unwrap());
        let rest = format!("[service.health]\ninterval = '1h'\nexpect = 'xx'\n{keys}");
        let file = service("web", free_address(), &[backend], &rest);
        let _balancer = Balancer::spawn(&Host::local(), MAGLEV, &file);
        let (mut stream, _) = listener.accept().unwrap();
        assert_ne!(stream.read(&mut [0; 999]).unwrap(), 0);
        write!(stream, "HTTP/1.0 {status} X\r\n\r\n").unwrap();
        stream.write_all(&vec![b'x'; 1 << 20]).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0, "{keys}");
        assert!(stream.take_error().unwrap().is_none(), "{keys}");
    }
}

#[test]
fn a_check_can_use_another_port() {
    let (up, closed) = (Backend::local("a"), free_address());
    assert_eq!(failure(closed, "", &format!("port = {}", up.address.port())), None);
    assert_has(&failure(up.address, "", &format!("port = {}", closed.port())).unwrap(), "refused");
}

#[test]
fn failed_connects_eject_a_backend_that_no_check_has_noticed() {
    let (a, listen) = (Backend::local("a"), free_address());
    let dead = format!("{{ address = \"{}\", name = \"b\" }}", free_address());
    let rest = "[service.health]\nkind = \"none\"\neject_for = \"1h\"";
    let balancer = Balancer::start(MAGLEV, &service("web", listen, &[a.toml(), dead], rest));
    assert_eq!(answering(listen), "a");
    wait_for_state(&balancer, "b", BackendState::Ejected);
    let retries = first_service(&balancer).retries;
    assert_eq!(answering(listen), "a");
    assert_eq!(first_service(&balancer).retries, retries);
}

#[test]
fn a_backup_takes_over_and_hands_back() {
    let ([a, spare], listen) = (["a", "spare"].map(Backend::local), free_address());
    let file = service("web", listen, &[a.toml(), with(&spare, "backup = true")], QUICK);
    let balancer = Balancer::start(MAGLEV, &file);
    assert_eq!(answering(listen), "a");
    let address = a.address;
    drop(a);
    wait_for_state(&balancer, "spare", BackendState::Up);
    let (held, _) = connect(listen);
    let _a = Backend::start(&Host::local(), "a", &[address]);
    wait_for_state(&balancer, "spare", BackendState::Standby);
    assert_eq!(answering(listen), "a");
    assert!(echoes(&held));
}

/// A balancer whose one backend works, but fails its check once the returned agent is dropped.
fn false_alarm(listen: SocketAddr, a: &Backend, keys: &str) -> (Balancer, Backend) {
    let agent = Backend::local("agent");
    let rest = format!("{keys}\n{QUICK}kind = \"tcp\"\nport = {}", agent.address.port());
    (Balancer::start(MAGLEV, &web(listen, &[a], &rest)), agent)
}

#[test]
fn what_a_false_alarm_does_to_old_and_new_connections() {
    for (keys, old_goes_on, new_is_served) in
        [("", true, false), ("on_down = \"close\"", false, false), ("fail_open = true", true, true)]
    {
        let (a, listen) = (Backend::local("a"), free_address());
        let (balancer, agent) = false_alarm(listen, &a, keys);
        let (old, _) = connect(listen);
        drop(agent);
        wait_for_state(&balancer, "a", BackendState::Down);
        assert_eq!(echoes(&old), old_goes_on, "{keys}");
        assert_eq!(
            Host::local().connect(listen).and_then(greeting).is_ok(),
            new_is_served,
            "{keys}"
        );
    }
}

#[test]
fn a_udp_flow_leaves_a_backend_that_is_down() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let rest = format!("protocol = \"udp\"\n{QUICK}kind = \"udp\"\nsend = \"ping\"");
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], &rest));
    let flow = Host::local().udp(listen);
    let (gone, left) = if udp_identity(&flow).unwrap().name == "a" { (a, b) } else { (b, a) };
    let name = gone.name.clone();
    drop(gone);
    wait_for_state(&balancer, &name, BackendState::Down);
    assert_eq!(udp_identity(&flow).unwrap().name, left.name);
}

#[test]
fn the_drain_deadline_resets_the_connections_that_remain() {
    let ([a, b, c], listen) = (["a", "b", "c"].map(Backend::local), free_address());
    let balancer =
        Balancer::start(MAGLEV, &web(listen, &[&a, &b, &c], "drain_timeout = \"100ms\""));
    let [kept, drained, removed] = ["a", "b", "c"].map(|name| connect_to(listen, name));
    balancer.ask(&["backend", "drain", "web", "b"]);
    balancer.ask(&["backend", "remove", "web", "c"]);
    for mut stream in [drained, removed] {
        assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    assert!(echoes(&kept));
}
