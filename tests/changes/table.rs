//! The changes that the walk makes, and what each may do to flows. A new key needs a row here.
//!
//! Backends 0 and 1 are drained and still have flows, 2 and 3 serve, and 4 is a spare host.

use crate::config::{
    Config,
    Mode::{self, *},
};

pub const ALL: &[Mode] = &[Proxy, Nat, Tracked, Untracked, SecondChance];
const PACKET: &[Mode] = &[Nat, Tracked, Untracked, SecondChance];
const DIRECT: &[Mode] = &[Tracked, Untracked, SecondChance];

#[derive(Clone, Debug)]
pub struct Change {
    pub name: String,
    pub modes: Vec<Mode>,
    /// Edits to the mode's config that the change needs first.
    given: String,
    edits: String,
    pub direction: Direction,
    pub may_be_refused: bool,
    /// Why the change is meant to end flows, if it is.
    pub ends_flows: Option<&'static str>,
    /// Whether new clients must no longer reach the TCP service afterwards.
    pub closes_service: bool,
    moves_slots: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// Both directions are alike, so the walk goes there and back in turn.
    Either,
    /// The directions differ, so the walk makes each in every way.
    Both,
    /// Another row or another mode has the way back.
    Forward,
}

/// A change that must be harmless or refused.
fn change(name: &str, modes: &[Mode], edits: &str) -> Change {
    Change {
        name: name.into(),
        modes: modes.into(),
        given: String::new(),
        edits: edits.into(),
        direction: Direction::Either,
        may_be_refused: true,
        ends_flows: None,
        closes_service: false,
        moves_slots: false,
    }
}

/// A change that operators make every day. It must be accepted, and harmless.
fn daily(name: &str, modes: &[Mode], edits: &str) -> Change {
    Change { may_be_refused: false, ..change(name, modes, edits) }
}

/// A change that must be accepted, and may end flows.
fn ending(name: &str, modes: &[Mode], edits: &str, why: &'static str) -> Change {
    Change { ends_flows: Some(why), ..daily(name, modes, edits).one_way() }
}

impl Change {
    fn given(self, edits: &str) -> Self {
        Self { given: edits.into(), ..self }
    }

    fn both_ways(self) -> Self {
        Self { direction: Direction::Both, ..self }
    }

    fn one_way(self) -> Self {
        Self { direction: Direction::Forward, ..self }
    }

    fn moving_slots(self) -> Self {
        Self { moves_slots: true, ..self }
    }

    fn closing(self) -> Self {
        Self { closes_service: true, ..self }
    }

    /// The configs before and after.
    pub fn configs(&self, mode: Mode) -> (Config, Config) {
        let before = Config::new(mode).with(&self.given);
        let after = before.with(&self.edits);
        (before, after)
    }
}

/// The changes that apply in `mode`.
pub fn changes(mode: Mode) -> Vec<Change> {
    let all = [backends(), health(), services(), forwarding(), proxy(), settings(), endings()];
    let mut changes: Vec<_> =
        all.concat().into_iter().filter(|c| c.modes.contains(&mode)).collect();
    for change in changes.iter_mut().filter(|change| change.moves_slots && mode == Untracked) {
        change.ends_flows = Some("with tracking = false, a flow goes wherever its slot goes");
    }
    changes
}

fn backends() -> Vec<Change> {
    let on_spare = |n: u8| {
        format!(
            "tcp.backends.{n}.address = '10.0.0.105:80'; udp.backends.{n}.address = '10.0.0.105:53'"
        )
    };
    let moving = [
        daily("backend-added", ALL, &format!("{}; service.backends.4.name = '4'", on_spare(4))),
        daily("backend-removed", ALL, "service.backends = { 0 = '-', 2 = '-' }"),
        daily("backend-address", ALL, &on_spare(2)),
        daily("backend-name", ALL, "service.backends = { 0.name = 'a', 2.name = 'b' }"),
        daily("backend-weight", ALL, "service.backends.2.weight = 5"),
        daily("backend-weight-zero", ALL, "service.backends.2.weight = 0"),
        daily("backend-backup", ALL, "service.backends.2.backup = true"),
    ];
    let limit =
        daily("backend-max_connections", &[Proxy], "service.backends.2.max_connections = 1");
    moving.map(Change::moving_slots).into_iter().chain([limit]).collect()
}

/// Every check here passes. A row may change several keys, since none of them may be refused.
fn health() -> Vec<Change> {
    let check = |name: &str, keys: &str| {
        daily(&format!("health-{name}"), ALL, &format!("service.health = {{ {keys} }}"))
    };
    let https = "service.health = { kind = 'https', port = 8443, host = 'backend.test' }";
    vec![
        check("timing", "interval = '1s', jitter = '0s', timeout = '9s', rise = 1, fall = 5"),
        check("none", "kind = 'none', port = '-', timeout = '-'"),
        check("text", "send = 'ping', expect = 'ping'"),
        check("udp", "kind = 'udp', send_hex = '0102', expect_hex = '0102'"),
        check("http", "kind = 'http', port = 8080, path = '/up', host = 'a.test', status = 200"),
        check("trust", "verify = '-', ca = '{files}/cert.pem'")
            .given(&format!("{https}; service.health.verify = false")),
        daily("health-eject", &[Proxy], "tcp.health = { eject_after = 1, eject_for = '1s' }"),
        daily("health-send_proxy", &[Proxy], "tcp.health.send_proxy = true")
            .given("tcp.send_proxy = 'v1'"),
    ]
}

fn services() -> Vec<Change> {
    let (keeping, size) = (&[Proxy, Nat, Tracked, SecondChance], "service.table_size = 1009");
    vec![
        // The drains belong to the old names, so the slots move back.
        change("name", ALL, "tcp.name = 'web'; udp.name = 'dns'").one_way(),
        daily("algorithm", ALL, "service.algorithm = 'rendezvous'").moving_slots(),
        daily("algorithm-nginx", &[Proxy], "service.algorithm = 'nginx'")
            .given("service.table_size = '-'"),
        daily("algorithm-least", &[Proxy], "service.algorithm = 'least-connections'"),
        daily("points", ALL, "service.points = 40")
            .given("service.algorithm = 'ring'")
            .moving_slots(),
        daily("table_size", &[Proxy, Nat, Tracked, Untracked], size).moving_slots(),
        change("table_size", &[SecondChance], size),
        change("hash_on", ALL, "service.hash_on = 'source'").moving_slots(),
        change("idle_timeout-long", ALL, "service.idle_timeout = '2h'"),
        change("drain_timeout-long", keeping, "service.drain_timeout = '1h'"),
        change("fail_open", ALL, "service.fail_open = true"),
        change("on_down", ALL, "service.on_down = 'close'"),
        daily("deny", ALL, "service.deny = ['10.8.0.0/24']").both_ways(),
        daily("allow", ALL, "service.allow = ['10.9.0.0/24']").both_ways(),
        daily("service-added", ALL, OTHER_PACKET_SERVICE),
    ]
}

fn forwarding() -> Vec<Change> {
    let tunnels_and_nat = &[Nat, Tracked, Untracked, SecondChance];
    let sources = "service.source_addresses = ['10.0.0.50']";
    let mut changes = vec![
        change("forward-l2", &[Tracked, Untracked], "service.forward = 'l2'"),
        change("forward-ipip-gre", &[Tracked], "service.forward = 'gre'")
            .given("service.forward = 'ipip'"),
        change("forward-l2", &[SecondChance], "service = { forward = 'l2', second_chance = '-' }")
            .both_ways(),
        change("tracking", &[SecondChance], "service.tracking = false").both_ways(),
        change("preserve_client", &[Nat], "service.preserve_client = true").both_ways(),
        change("source_addresses", &[Nat], sources).both_ways(),
        change("source_addresses", DIRECT, sources),
        change("source_addresses-other", tunnels_and_nat, "service.source_addresses = '10.0.0.51'")
            .given(sources),
        change("announce_address", PACKET, "service.announce_address = true"),
    ];
    // From each mode to each other. This turns `tracking` and `second_chance` on and off too.
    changes.extend(ALL.iter().map(|&to| {
        let others: Vec<_> = ALL.iter().copied().filter(|&from| from != to).collect();
        change(&format!("forward-{to}"), &others, &to.edits()).one_way()
    }));
    changes
}

fn proxy() -> Vec<Change> {
    let key = |edit: &str| change(edit.split(['.', ' ']).nth(1).unwrap(), &[Proxy], edit);
    vec![
        key("tcp.connect_timeout = '9s'"),
        key("tcp.retries = 0"),
        key("tcp.send_proxy = 'v2'").both_ways(),
        key("tcp.accept_proxy = ['10.9.0.0/24']").both_ways(),
        key("tcp.keepalive = '1m'").both_ways(),
        key("service.max_connections = 1000").both_ways(),
        key("service.slow_start = '1m'").both_ways(),
        key("service.load_bound = 1.25").both_ways(),
        key("service.free_bind = true").both_ways(),
        key("proxy.threads = 1").both_ways(),
        key("proxy.shutdown_timeout = '1s'"),
        key("proxy.access_log = '{folder}/access.log'").both_ways(),
    ]
}

fn settings() -> Vec<Change> {
    let routes = "fleet = { route_table = 100, withdraw_delay = '0s' }";
    vec![
        change("admin-http", ALL, "admin.http = '127.0.0.1:9901'"),
        change("admin-socket", ALL, "admin.socket = '{folder}/other.sock'"),
        // The drains are in the old folder, so the slots move back.
        change("admin-state_dir", ALL, "admin.state_dir = '{folder}/other'").one_way(),
        change("dns-servers", ALL, "dns.servers = ['10.0.0.1']"),
        change("fleet-route_table", ALL, routes),
        change("fleet-withdraw_delay", ALL, "fleet.withdraw_delay = '10ms'").given(routes),
        change("fleet-peers", ALL, "fleet.peers = ['10.0.0.1:9900']"),
        change("packet-interfaces", PACKET, "packet.interfaces = ['eth0']"),
        change("packet-hook", PACKET, "packet = { hook = 'xdp' }")
            .given("packet = { hook = 'tc', interfaces = ['eth0'] }")
            .both_ways(),
        daily("packet-flows", PACKET, "packet.flows = 4096"),
        change("packet-pin_dir", PACKET, "packet.pin_dir = '{pins}/second'").one_way(),
    ]
}

const OTHER_PACKET_SERVICE: &str = "other = { name = 'other', listen = '10.100.0.9:80' }
    other = { forward = 'gue', table_size = 251, health.kind = 'none' }
    other.backends.0.address = '10.0.0.101'";
const OTHER_PROXIED_SERVICE: &str = "other = { name = 'other', listen = '127.0.0.1:7000' }
    other = { table_size = 251, health.kind = 'none' }
    other.backends.0.address = '10.0.0.101:80'";

/// The walk undoes each of these in the same way, and new flows must then be served.
fn endings() -> Vec<Change> {
    let keeping = &[Proxy, Nat, Tracked, SecondChance];
    let (moved, gone) = ("the flows' address is no longer served", "the service is gone");
    let only = |other: &str| format!("service = '-'; {other}");
    vec![
        ending("listen", ALL, "tcp.listen = '10.100.0.2:80'; udp.listen = '10.100.0.2:53'", moved)
            .closing(),
        ending("protocol", ALL, "tcp.protocol = 'udp'; udp.protocol = 'tcp'", moved).closing(),
        ending("allow-others", ALL, "service.allow = ['10.8.0.0/24']", "it bars the client")
            .closing(),
        ending("drain_timeout", keeping, "service.drain_timeout = '0s'", "it ends drained flows"),
        ending("idle_timeout", ALL, "service.idle_timeout = '1s'", "it ends silent flows"),
        ending("replies", &[Proxy, Nat], "udp.replies = 1", "it ends a session at its reply"),
        ending("service-removed", ALL, &only(OTHER_PACKET_SERVICE), gone).closing(),
        ending("last-packet-service-removed", PACKET, &only(OTHER_PROXIED_SERVICE), gone).closing(),
    ]
}
