//! The access log.

use crate::site::*;
use maglev_testkit::{Balancer, stdout_of, wait_for, wait_until};
use serde_json::{Value, json};
use std::{fs, io::Write, net::Shutdown, process::Command};

const LOGGED: &str = "[proxy]\naccess_log = \"{folder}/access.log\"";

fn lines(balancer: &Balancer, count: usize) -> Vec<Value> {
    wait_for(&format!("{count} lines are logged"), || {
        let text = fs::read_to_string(balancer.folder().join("access.log")).ok()?;
        let lines: Vec<_> =
            text.lines().map(serde_json::from_str).collect::<Result<_, _>>().ok()?;
        (lines.len() == count).then_some(lines)
    })
}

#[test]
fn a_line_tells_where_a_connection_went_and_why_it_ended() {
    let site = Site::loopback();
    let (balancer, listener) = site.start_bare(LOGGED);
    let (mut client, mut server) = site.pair(&listener);
    client.write_all(b"abc").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_receives(&server, b"abc");
    server.write_all(b"defgh").unwrap();
    drop(server);
    let mut line = lines(&balancer, 1).remove(0);
    humantime::parse_rfc3339(line["time"].take().as_str().unwrap()).unwrap();
    assert!(line["duration_ms"].take().as_f64() > Some(0.0));
    let backend = listener.local_addr().unwrap();
    let expected = json!({
        "time": null, "duration_ms": null, "service": "test", "protocol": "tcp",
        "client": client.local_addr().unwrap(), "local": site.service,
        "backend": backend, "backend_address": backend,
        "bytes_in": 3, "bytes_out": 5, "retries": 0, "end": "closed",
    });
    assert_eq!(line, expected);

    let (client, _server) = site.pair(&listener);
    reset(client);
    assert_eq!(lines(&balancer, 2)[1]["end"], "client_reset");
    let (_client, server) = site.pair(&listener);
    reset(server);
    assert_eq!(lines(&balancer, 3)[2]["end"], "backend_reset");
}

#[test]
fn names_stay_text_and_a_rotated_log_starts_afresh() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let listed = format!(r#"{{ address = "{}", name = "a\"\\<b>" }}"#, backends[0].address);
    let balancer = site.start([listed], LOGGED);
    site.greeted();
    assert_eq!(lines(&balancer, 1)[0]["backend"], "a\"\\<b>");
    fs::rename(balancer.folder().join("access.log"), balancer.folder().join("old.log")).unwrap();
    site.greeted();
    lines(&balancer, 1);
}

#[test]
fn a_blocked_log_loses_lines_and_never_stalls_traffic() {
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("log");
    stdout_of(Command::new("mkfifo").arg(&fifo));
    let _never_read = fs::File::options().read(true).write(true).open(&fifo).unwrap();
    let site = Site::loopback();
    let backends = site.backends(1);
    // Each refused datagram is a line, which fills the queue far faster than connections would.
    let noisy = site
        .config(&backends, "protocol = \"udp\"\nallow = [\"127.9.9.9\"]")
        .replace("\"test\"", "\"noisy\"");
    let mut balancer = site.start(&backends, &format!("{noisy}\n[proxy]\naccess_log = {fifo:?}"));
    let noise = site.client.udp(site.service);
    wait_until("lines are lost", || {
        (0..4000).for_each(|_| drop(noise.send(b"x")));
        assert_echoes(&site.greeted().0);
        balancer.status()["drops"]["access_log_line"].as_u64() > Some(0)
    });
    assert_echoes(&site.greeted().0);
    assert!(balancer.stop().success());
}
