//! The read-only address, the control socket and the metrics.

use super::*;
use maglev_testkit::{PATIENCE, free_address};
use std::{
    fs, io,
    net::{Shutdown, TcpListener},
    os::unix::{fs::PermissionsExt, net::UnixStream},
};

fn request(mut stream: impl Read + Write, line: &str, body: &str) -> String {
    let head = format!("{line} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}", body.len());
    write!(stream, "{head}\r\n\r\n").unwrap();
    // The server may refuse, and hang up, before all of it is sent.
    let _ = stream.write_all(body.as_bytes());
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply);
    String::from_utf8(reply).unwrap()
}

#[test]
fn only_the_control_socket_changes_anything_and_only_its_owner_can_open_it() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a, &b], ""));
    let path = balancer.folder().join("control.sock");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let http = |line, body| request(Host::local().connect(balancer.http()).unwrap(), line, body);
    let socket = |line, body| request(UnixStream::connect(&path).unwrap(), line, body);
    let drain = r#"{"action": "drain", "service": "web", "backend": "a"}"#;

    for line in ["POST /v1/backend", "POST /v1/reload", "POST /v1/plan"] {
        assert!(http(line, drain).starts_with("HTTP/1.1 404"));
    }
    assert_has(&http("GET /v1/status?service=web", ""), r#""state":"up""#);
    let oversized = " ".repeat((16 << 20) + 1);
    for (line, body, status) in [
        ("GET /v1/backend", drain, "405"),
        ("POST /v1/backend", "{", "400"),
        ("POST /v1/backend", r#"{"action": "drain", "service": "web", "backend": "z"}"#, "422"),
        ("POST /v1/plan", &oversized, "413"),
        ("GET /v1/explain?service=web", "", "400"),
    ] {
        let reply = socket(line, body);
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{line}: {reply}");
        assert_has(&reply, r#"{"error":"#);
    }
    assert_eq!(answering(listen), "a b");
    assert_has(&socket("POST /v1/backend", drain), r#""drained":true"#);
    assert_eq!(answering(listen), "b");
}

/// The status of a request for /v1/status with these header lines.
fn status_with(host: &Host, address: SocketAddr, headers: &str) -> String {
    let mut stream = host.connect(address).unwrap();
    write!(stream, "GET /v1/status HTTP/1.0\r\n{headers}\r\n").unwrap();
    io::read_to_string(stream).unwrap().split(' ').nth(1).unwrap().into()
}

#[test]
fn a_loopback_admin_address_refuses_a_foreign_host_header() {
    let a = Backend::local("a");
    let balancer = Balancer::start(MAGLEV, &web(free_address(), &[&a], ""));
    let status = |headers: &str| status_with(&Host::local(), balancer.http(), headers);
    assert_eq!(status(""), "200");
    for name in ["localhost", "LocalHost.:1", "lb.localhost", "127.0.0.1:9", "[::1]:9", "10.0.0.1"]
    {
        assert_eq!(status(&format!("Host: {name}\r\n")), "200", "{name}");
    }
    for name in ["a.example", "localhost.example:80", "127.0.0.1.example", "notlocalhost", "a b"] {
        assert_eq!(status(&format!("Host: {name}\r\n")), "403", "{name}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_wildcard_admin_address_answers_to_any_name_and_ipv6_loopback_does_not() {
    let file = service("web", free_address(), &[format!("\"{}\"", free_address())], "");
    for (bound, status) in [("0.0.0.0:9900", "200"), ("[::]:9900", "200"), ("[::1]:9900", "403")] {
        let (host, bound) = (Host::namespace(), bound.parse().unwrap());
        let mut balancer = Balancer::spawn_at(&host, bound, MAGLEV, &file);
        balancer.wait_until_ready();
        assert_eq!(status_with(&host, bound, "Host: maglev:9900\r\n"), status, "{bound}");
    }
}

/// On the control socket, where a stalled reader's time does not run out during the test.
#[test]
fn readers_that_stall_do_not_hold_up_a_scrape() {
    let backends: Vec<_> = (1..=1000).map(|port| format!("\"127.0.0.2:{port}\"")).collect();
    let balancer = Balancer::start(MAGLEV, &service("web", free_address(), &backends, UNCHECKED));
    let begin_scrape = |_| {
        let mut stream = UnixStream::connect(balancer.folder().join("control.sock")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_exact(&mut [0]).expect("a reply begins");
        stream
    };
    for stream in Vec::from_iter((0..12).map(begin_scrape)) {
        let reply = io::read_to_string(stream).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        assert_has(head, &format!("content-length: {}\r", body.len()));
        assert!(body.len() > 512 << 10, "a socket's buffer would hold it");
    }
}

#[test]
fn healthz_waits_for_the_first_checks() {
    let slow = TcpListener::bind(free_address()).unwrap();
    let address = format!("\"{}\"", slow.local_addr().unwrap());
    let file = service("web", free_address(), &[address], &format!("{QUICK}expect = \"ok\""));
    let mut balancer = Balancer::spawn(&Host::local(), MAGLEV, &file);
    let (mut probe, _) = slow.accept().unwrap();
    assert_eq!(Host::local().get(balancer.http(), "/healthz").unwrap(), (503, "starting\n".into()));
    probe.write_all(b"ok").unwrap();
    balancer.wait_until_ready();
}

#[test]
fn slow_and_oversized_requests_do_not_block_healthz() {
    let a = Backend::local("a");
    let balancer = Balancer::start(MAGLEV, &web(free_address(), &[&a], ""));
    let open = || Host::local().connect(balancer.http()).unwrap();
    let mut idlers: Vec<_> = (0..300).map(|_| open()).collect();
    for idler in &mut idlers {
        // The oldest have been shown the door already.
        let _ = idler.write_all(b"GET /metrics HTTP/1.1\r\nhost:");
    }
    let mut large = open();
    let _ = write!(large, "GET / HTTP/1.1\r\nx: {}", "x".repeat(1 << 20));
    let ended = io::read_to_string(large);
    assert!(
        ended
            .as_ref()
            .map_or_else(|e| e.kind() == io::ErrorKind::ConnectionReset, |r| r.contains("431"))
    );

    assert_eq!(Host::local().get(balancer.http(), "/healthz").unwrap().0, 200);
    idlers[299].set_read_timeout(Some(PATIENCE)).unwrap();
    assert!(!io::read_to_string(&idlers[299]).unwrap().contains("200"));
}

#[test]
fn counters_match_the_traffic_and_survive_a_reload_and_a_removed_backends_series_go() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let balancer = Balancer::start(MAGLEV, &web(listen, &[&a], ""));
    let (mut stream, _) = connect(listen);
    stream.write_all(&[7; 10_000]).unwrap();
    stream.read_exact(&mut [0; 10_000]).unwrap();
    let sent = |name| balancer.metric(name, &[("service", "web"), ("direction", "in")]);
    wait_until("the bytes are counted", || sent("maglev_backend_bytes_total") == 10_000.0);

    balancer.reload(&web(listen, &[&b], ""));
    assert_eq!(backend(&balancer, "a").state, BackendState::Removed);
    assert_eq!(balancer.metric("maglev_backend_live_flows", &[("backend", "a")]), 1.0);
    stream.shutdown(Shutdown::Both).unwrap();
    wait_until("a's series are gone", || !balancer.metrics().contains("backend=\"a\""));
    assert_eq!(sent("maglev_service_bytes_total"), 10_000.0);
    assert_eq!(balancer.metric("maglev_service_flows_total", &[]), 1.0);
    assert_eq!(balancer.metric("maglev_service_slots_moved_total", &[]), 65537.0);
}

#[test]
fn names_stay_text_in_metrics_logs_and_status() {
    let name = "a\"} 1\nfake_metric 2 <b>\\\"\\n\u{1b}[2J";
    let quoted = serde_json::to_string(name).unwrap();
    let dead = format!("{{ address = \"{}\", name = {quoted} }}", free_address());
    let file = service("web", free_address(), &[dead], "").replace("\"web\"", &quoted);
    let balancer = Balancer::start(MAGLEV, &file);
    balancer.ask(&["backend", "drain", name, name]);

    let label = "\"a\\\"} 1\\nfake_metric 2 <b>\\\\\\\"\\\\n\u{1b}[2J\"";
    let metrics = balancer.metrics();
    assert_has(
        &metrics,
        &format!("maglev_backend_draining{{service={label},backend={label}}} 1\n"),
    );
    assert!(
        metrics.lines().all(|l| l.is_empty() || l.starts_with("maglev_") || l.starts_with('#'))
    );
    wait_until("the drain is logged", || balancer.process.output().contains("drain"));
    for text in [balancer.ask(&["status"]), balancer.ask(&["reload"]), balancer.process.output()] {
        assert_has(&text, "fake_metric");
        assert!(!text.contains("\nfake_metric") && !text.contains('\u{1b}'), "{text}");
    }
    assert_eq!(&*first_service(&balancer).name, name);
}

#[test]
fn the_manual_lists_every_metric() {
    let a = Backend::local("a");
    let metrics = Balancer::start(MAGLEV, &web(free_address(), &[&a], "")).metrics();
    let names = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let manual = include_str!("../../docs/metrics.md");
    let missing: Vec<_> = names.filter(|name| !manual.contains(&format!("`{name}`"))).collect();
    assert_eq!(missing, [""; 0]);
}
