//! The manual's recipe for an active and a standby host, with real keepalived on both.

use crate::{MAGLEV, manual::blocks};
use maglev_testkit::{Backend, Balancer, Host, Process, greeting, wait_for, wait_until};
use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    time::Duration,
};

/// A port of host `n` on the manual's network.
fn address(n: u8, port: u16) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, n), port).into()
}

const SERVICE: u8 = 10;

/// The manual's only block in `language` that contains `text`.
#[track_caller]
fn block(language: &str, text: &str) -> String {
    let found: Vec<_> = blocks(language).into_iter().filter(|b| b.contains(text)).collect();
    let [block] = found.try_into().expect("one such block in the manual");
    block
}

struct Node {
    keepalived: Process,
    balancer: Balancer,
    host: Host,
    ip: IpAddr,
}

impl Node {
    fn start(host: Host, ip: IpAddr, config: &str) -> Self {
        let mut balancer = Balancer::spawn_at(&host, ([127, 0, 0, 1], 9900).into(), MAGLEV, config);
        balancer.wait_until_ready();
        let folder = balancer.folder();
        fs::write(folder.join("keepalived.conf"), block("keepalived", "vrrp_instance")).unwrap();
        let mut command = host.command("keepalived");
        command.args(["--dont-fork", "--vrrp", "--log-console", "--no-syslog"]);
        for (option, file) in [("-f", "keepalived.conf"), ("-p", "main.pid"), ("-r", "vrrp.pid")] {
            command.arg(option).arg(folder.join(file));
        }
        Self { keepalived: Process::spawn(&mut command), balancer, host, ip }
    }

    fn has_address(&self) -> bool {
        self.host.ip("address show").contains(&format!(" {}/", address(SERVICE, 0).ip()))
    }

    /// Starts the balancer again, and waits until keepalived has seen that.
    fn recover(&mut self) {
        let successes = |node: &Self| node.keepalived.output().matches("succeeded").count();
        let before = successes(self);
        self.balancer.restart();
        wait_until("keepalived's check passes", || successes(self) > before);
    }
}

#[track_caller]
fn wait_until_served_by(client: &Host, active: &Node, standby: &Node) {
    wait_until("only the right host has the address", || {
        active.has_address() && !standby.has_address()
    });
    let limit = Duration::from_secs(1);
    let seen = wait_for("a client is served", || {
        let stream =
            client.run(|| TcpStream::connect_timeout(&address(SERVICE, 80), limit)).ok()?;
        stream.set_read_timeout(Some(limit)).unwrap();
        greeting(&stream).ok()
    });
    assert_eq!(seen.client.ip(), active.ip);
}

fn fails_over(config: &str) {
    let switch = Host::namespace();
    switch.bridge("lan");
    let join = |n: u8| {
        let host = Host::namespace();
        switch.plug("lan", &format!("port{n}"), &host, "eth0");
        host.address("eth0", &format!("{}/24", address(n, 0).ip()));
        host
    };
    let (client, backends) = (join(100), join(11));
    backends.address("eth0", "192.0.2.12/24");
    let _server = Backend::start(&backends, "web", &[address(11, 80), address(12, 80)]);
    let mut nodes = [1, 2].map(|n| Node::start(join(n), address(n, 0).ip(), config));
    let active = wait_for("a host has the address", || nodes.iter().position(Node::has_address));
    nodes.swap(0, active);
    let [first, second] = &mut nodes;
    wait_until_served_by(&client, first, second);

    first.balancer.stop();
    wait_until_served_by(&client, second, first);
    first.recover();

    second.balancer.kill();
    wait_until_served_by(&client, first, second);
    second.recover();

    // The active balancer still runs, but it reaches no backend.
    backends.ip(&format!("route add blackhole {}", first.ip));
    wait_until_served_by(&client, second, first);
    assert_eq!(first.host.get(first.balancer.http(), "/healthz").unwrap().0, 200);
}

const FREE_BIND: &str = "free_bind = true";

#[test]
#[ignore = "needs root, keepalived and curl"]
fn the_address_leaves_a_proxy_that_stops_crashes_or_is_not_ready() {
    fails_over(&block("toml", FREE_BIND));
}

#[test]
#[ignore = "needs root, keepalived and curl"]
fn the_address_leaves_a_nat_balancer_that_stops_crashes_or_is_not_ready() {
    let config =
        block("toml", FREE_BIND).replace(FREE_BIND, "forward = \"nat\"\nallow = \"everyone\"");
    fails_over(&format!("{config}[packet]\nflows = 16384\n"));
}
