//! A `[[service]]` section.

use super::{
    Allow, Backend, HashOn, Health, Keyword, Name, Passive, Protocol, ProxyOptions,
    backend::unbracket,
    health,
    limits::{self, DAY, HOUR, SECOND},
    reader::{Result, Section, Value},
};
use maglev_hash::{Ring, TableSize};
use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: Name,
    /// Port 0 stands for `ADDR:*`, every port, which only the packet path serves.
    pub listen: SocketAddr,
    pub protocol: Protocol,
    pub forward: Forward,
    pub algorithm: Algorithm,
    pub hash_on: HashOn,
    pub table_size: TableSize,
    pub points: u32,
    pub idle_timeout: Duration,
    pub fail_open: bool,
    pub on_down: OnDown,
    /// How long a draining or removed backend keeps its flows.
    pub drain_timeout: Option<Duration>,
    pub tracking: bool,
    pub second_chance: bool,
    pub preserve_client: bool,
    pub source_addresses: Vec<IpAddr>,
    pub announce_address: bool,
    /// The only clients served, or `None` for everyone.
    pub allow: Option<Allow>,
    pub proxy: ProxyOptions,
    pub health: Option<Arc<Health>>,
    pub passive: Option<Passive>,
    /// The file's, by name. Data planes use the snapshot's backends instead.
    pub backends: Vec<Backend>,
}

pub(super) const PROXY_ONLY: &str =
    "only the proxy can honour this: remove it, or set forward = \"proxy\"";

impl Service {
    pub fn allows(&self, client: IpAddr) -> bool {
        self.allow.as_ref().is_none_or(|allow| allow.contains(client))
    }

    /// Whether its flows go by the table and its chains, and are never recorded.
    pub fn has_second_chance(&self) -> bool {
        self.second_chance && self.protocol == Protocol::Tcp
    }

    /// Whether a data plane keeps an entry for each flow. Under second chance, an entry could name
    /// a backend that only passes the flow on.
    pub fn counts_flows(&self) -> bool {
        self.tracking && !self.has_second_chance()
    }

    /// Whether its flows are in the flow table of direct return.
    pub fn uses_flow_table(&self) -> bool {
        self.forward.is_direct_return() && self.counts_flows()
    }

    pub(super) fn read(s: &mut Section) -> Result<Self> {
        let name = s.require("name", |v| v.parsed(super::name))?;
        let listen = s.require("listen", |v| v.parsed(listen_address))?;
        let backends = s.require("backends", Ok)?;
        let protocol = s.get("protocol", Value::keyword)?.unwrap_or(Protocol::Tcp);
        let forward = s.get("forward", Value::keyword)?.unwrap_or(Forward::Proxy);
        let algorithm = s.get("algorithm", Value::keyword)?.unwrap_or(Algorithm::Maglev);
        let usual_key =
            if algorithm == Algorithm::Nginx { HashOn::Source } else { HashOn::FiveTuple };
        let usual_idle = if protocol == Protocol::Tcp { HOUR } else { 60 * SECOND };
        let size = s.get("table_size", |v| v.number(2..=limits::TABLE_SIZE))?;
        s.refuse(s.is_flag("health"), &["health"], "write a table, such as { kind = \"none\" }")?;
        let (health, passive) =
            s.section("health", |s| health::read(s, listen, protocol, forward))?;
        let mut service = Self {
            name,
            listen,
            protocol,
            forward,
            algorithm,
            hash_on: s.get("hash_on", Value::keyword)?.unwrap_or(usual_key),
            table_size: size
                .map_or(Ok(TableSize::DEFAULT), TableSize::new)
                .map_err(|error| s.fault("table_size", error))?,
            points: s.get("points", |v| v.number(1..=100_000))?.unwrap_or(Ring::DEFAULT_POINTS),
            idle_timeout: s
                .get("idle_timeout", |v| v.duration(SECOND..=DAY))?
                .unwrap_or(usual_idle),
            fail_open: s.get("fail_open", Value::flag)?.unwrap_or(false),
            on_down: s.get("on_down", Value::keyword)?.unwrap_or(OnDown::Keep),
            drain_timeout: s.get("drain_timeout", |v| v.duration(Duration::ZERO..=30 * DAY))?,
            tracking: s.get("tracking", Value::flag)?.unwrap_or(true),
            second_chance: s.get("second_chance", Value::flag)?.unwrap_or(false),
            preserve_client: s.get("preserve_client", Value::flag)?.unwrap_or(false),
            source_addresses: s
                .get("source_addresses", |v| v.list(|v| v.parsed(host_address)))?
                .unwrap_or_default(),
            announce_address: s.get("announce_address", Value::flag)?.unwrap_or(false),
            allow: None,
            proxy: s.refusing(forward.is_packet(), PROXY_ONLY, |s| {
                ProxyOptions::read(s, protocol, algorithm)
            })?,
            health: health.map(Arc::new),
            passive,
            backends: Vec::new(),
        };
        service.refuse_what_cannot_be_honoured(s)?;
        service.backends = service.read_backends(backends)?;
        service.allow = Allow::read(s, forward)?;
        Ok(service)
    }

    /// A key that merely states its default is fine in any mode.
    fn refuse_what_cannot_be_honoured(&self, s: &Section) -> Result<()> {
        let packet = self.forward.is_packet();
        let nat = self.forward == Forward::Nat;
        let nginx = self.algorithm == Algorithm::Nginx;
        let sources = &self.source_addresses;
        let rules = [
            (
                "listen",
                !packet && self.listen.port() == 0,
                "only the packet path serves every port: name one, or set `forward`",
            ),
            (
                "listen",
                packet && self.listen.ip().is_unspecified(),
                "the packet path needs the service's own address, not a wildcard",
            ),
            (
                "algorithm",
                packet && (nginx || self.algorithm == Algorithm::LeastConnections),
                PROXY_ONLY,
            ),
            (
                "hash_on",
                nginx && self.hash_on != HashOn::Source,
                "nginx hashes the client's address alone: remove this",
            ),
            (
                "table_size",
                nginx && self.table_size != TableSize::DEFAULT,
                "nginx's ring has no table: remove this",
            ),
            (
                "points",
                self.algorithm != Algorithm::Ring && self.points != Ring::DEFAULT_POINTS,
                "needs algorithm = \"ring\"",
            ),
            (
                "tracking",
                !self.tracking && !self.forward.is_direct_return(),
                "proxy and nat always track flows: remove this",
            ),
            (
                "drain_timeout",
                !self.tracking && !self.has_second_chance(),
                "untracked flows cannot be ended: remove this, or set tracking = true",
            ),
            (
                "second_chance",
                self.second_chance && self.forward != Forward::Gue,
                "needs forward = \"gue\"",
            ),
            ("preserve_client", self.preserve_client && !nat, "needs forward = \"nat\""),
            (
                "source_addresses",
                matches!(self.forward, Forward::Proxy | Forward::L2),
                "needs forward = \"nat\", \"ipip\", \"gre\" or \"gue\"",
            ),
            (
                "source_addresses",
                self.preserve_client,
                "preserve_client keeps the client's address as the source: remove one of them",
            ),
            (
                "source_addresses",
                nat && sources.iter().any(|ip| ip.is_ipv4() != self.listen.is_ipv4()),
                "nat needs addresses of the service's family",
            ),
            (
                "source_addresses",
                sources.iter().collect::<HashSet<_>>().len() < sources.len(),
                "an address is listed twice",
            ),
            (
                "announce_address",
                self.announce_address && !packet,
                "only the packet path answers for an address: remove this, or set `forward`",
            ),
        ];
        rules.into_iter().try_for_each(|(key, broken, why)| s.refuse(broken, &[key], why))
    }

    fn read_backends(&self, list: Value) -> Result<Vec<Backend>> {
        let (mut names, mut targets) = (HashSet::new(), HashSet::new());
        let mut backends = Vec::new();
        for value in list.items() {
            let backend = Backend::read(value, self)?;
            if !targets.insert(backend.target.clone()) {
                let target = backend.target.name();
                return Err(value.fault(format!("{target} is listed twice: give it a weight")));
            }
            if !names.insert(backend.name.clone()) {
                let name = &backend.name;
                return Err(value.fault(format!("another backend is named {name:?}: rename one")));
            }
            backends.push(backend);
        }
        if backends.is_empty() {
            return Err(list.fault("a service needs at least one backend"));
        }
        let weight = backends.iter().map(|backend| u64::from(backend.weight.max(1))).sum();
        self.can_hold(backends.len(), weight).map_err(|why| list.fault(why))?;
        // The file's order means nothing, so that reordering it is no change.
        backends.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(backends)
    }

    /// Whether two services on one protocol and port would compete for traffic.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.competes_for(other.listen.ip(), !other.forward.is_packet())
    }

    /// Whether it would compete with another TCP listener of this host.
    pub(super) fn takes_tcp_to(&self, other: SocketAddr) -> bool {
        (self.protocol, self.listen.port()) == (Protocol::Tcp, other.port())
            && other.port() != 0
            && self.competes_for(other.ip(), true)
    }

    /// Wildcards clash only between two sockets.
    fn competes_for(&self, other: IpAddr, by_socket: bool) -> bool {
        let (own, both_bind) = (self.listen.ip(), by_socket && !self.forward.is_packet());
        own == other || both_bind && (covers(own, other) || covers(other, own))
    }

    /// `listen` as the file spells it.
    pub fn listen_text(&self) -> String {
        let text = self.listen.to_string();
        text.strip_suffix(":0").map(|host| format!("{host}:*")).unwrap_or(text)
    }
}

/// Whether a listener on `wildcard` also takes traffic for `ip`. `[::]` takes both families.
pub(super) fn covers(wildcard: IpAddr, ip: IpAddr) -> bool {
    wildcard.is_unspecified() && (wildcard.is_ipv6() || ip.is_ipv4())
}

fn listen_address(text: &str) -> std::result::Result<SocketAddr, String> {
    let mut address = match text.strip_suffix(":*") {
        Some(host) => unbracket(host).parse().ok().map(|ip| SocketAddr::new(ip, 0)),
        None => text.parse().ok().filter(|address: &SocketAddr| address.port() != 0),
    }
    .filter(|address| !address.ip().is_multicast())
    .ok_or_else(|| {
        format!(r#"{text:?} is not IP:PORT with a port from 1, such as "0.0.0.0:443" or "[2001:db8::1]:443""#)
    })?;
    address.set_ip(address.ip().to_canonical());
    Ok(address)
}

fn host_address(text: &str) -> std::result::Result<IpAddr, String> {
    let ip = text.parse().ok().map(|ip: IpAddr| ip.to_canonical());
    ip.filter(|ip| !ip.is_unspecified() && !ip.is_multicast())
        .ok_or_else(|| format!("{text:?} is not a host's IP address"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Forward {
    Proxy,
    Nat,
    L2,
    Ipip,
    Gre,
    Gue,
}

impl Forward {
    /// Whether the packet path carries the service.
    pub fn is_packet(self) -> bool {
        self != Self::Proxy
    }

    /// Whether backends hold the service's address and answer clients directly.
    pub fn is_direct_return(self) -> bool {
        !matches!(self, Self::Proxy | Self::Nat)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    Maglev,
    Ring,
    Rendezvous,
    Modulo,
    Nginx,
    LeastConnections,
}

/// What happens to a backend's TCP flows when it goes down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDown {
    Keep,
    Close,
}

impl Keyword for Forward {
    const WORDS: &[(&str, Self)] = &[
        ("proxy", Self::Proxy),
        ("nat", Self::Nat),
        ("l2", Self::L2),
        ("ipip", Self::Ipip),
        ("gre", Self::Gre),
        ("gue", Self::Gue),
    ];
}

impl Keyword for Algorithm {
    const WORDS: &[(&str, Self)] = &[
        ("maglev", Self::Maglev),
        ("ring", Self::Ring),
        ("rendezvous", Self::Rendezvous),
        ("modulo", Self::Modulo),
        ("nginx", Self::Nginx),
        ("least-connections", Self::LeastConnections),
    ];
}

impl Keyword for OnDown {
    const WORDS: &[(&str, Self)] = &[("keep", Self::Keep), ("close", Self::Close)];
}

impl Keyword for Protocol {
    const WORDS: &[(&str, Self)] = &[("tcp", Self::Tcp), ("udp", Self::Udp)];
}

impl Keyword for HashOn {
    const WORDS: &[(&str, Self)] = &[("5-tuple", Self::FiveTuple), ("source", Self::Source)];
}
