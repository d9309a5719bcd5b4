//! The rules that services must pass, whether they come from a file or from a program.
//!
//! The types already make most wrong combinations impossible. The rules here are the rest: ranges,
//! rules that join two parts of a service, and rules that span services.

use super::{
    BackendConfig, Check, DirectOptions, Forwarding, HashOn, Health, Listener, Name, Pool,
    PoolAlgorithm, Protocol, ProxyOptions, ServiceConfig,
    backend::check_one_host,
    limits::{self, InRange},
};
use KeyPath::{Backend, HealthKey, Key};
use maglev_hash::TableSize;
use std::{
    collections::{HashMap, HashSet},
    fmt::{self, Display},
    net::SocketAddr,
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

pub(super) const PROXY_ONLY: &str =
    "only the proxy can honour this: remove it, or set forward = \"proxy\"";
pub(super) const TCP_ONLY: &str = "needs protocol = \"tcp\"";
pub(super) const NEEDS_TCP_PROXY: &str = "needs a proxied TCP service";
pub(super) const CANNOT_EJECT: &str = "needs a proxied TCP service, or a UDP one on one port";

/// Why a service was refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Invalid {
    pub path: KeyPath,
    pub reason: String,
}

/// The part of a service that breaks a rule, named by the config file's keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyPath {
    Service,
    Key(&'static str),
    HealthKey(&'static str),
    /// The backend at this index as the pool was given, or one of its keys.
    Backend(usize, Option<&'static str>),
}

impl Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.path {
            KeyPath::Service => write!(f, "service"),
            Key(key) => write!(f, "{key}"),
            HealthKey(key) => write!(f, "health.{key}"),
            Backend(index, None) => write!(f, "backends[{index}]"),
            Backend(index, Some(key)) => write!(f, "backends[{index}].{key}"),
        }?;
        write!(f, ": {}", self.reason)
    }
}

impl std::error::Error for Invalid {}

type Validity = Result<(), Invalid>;

impl KeyPath {
    fn invalid(self, reason: impl Display) -> Invalid {
        Invalid { path: self, reason: reason.to_string() }
    }

    fn refuse_if(self, is_broken: bool, reason: impl Display) -> Validity {
        if is_broken { Err(self.invalid(reason)) } else { Ok(()) }
    }

    /// Checks a value's range, if there is a value.
    fn within<T: InRange>(self, value: impl Into<Option<T>>, range: RangeInclusive<T>) -> Validity {
        let value = value.into().map(|value| value.within(&range)).transpose();
        value.map(drop).map_err(|reason| self.invalid(reason))
    }
}

/// A list of services that are each valid, and that can all run together.
#[derive(Default)]
pub struct ValidServices {
    services: Vec<Arc<ServiceConfig>>,
    admin: Option<SocketAddr>,
    names: HashSet<Name>,
    by_port: HashMap<(Protocol, u16), Vec<Arc<ServiceConfig>>>,
    backends: usize,
    slots: u64,
}

impl ValidServices {
    /// An empty list. No service may take the traffic of the `admin` address.
    pub fn new(admin: Option<SocketAddr>) -> Self {
        Self { admin, ..Self::default() }
    }

    /// Adds a service, or leaves the list as it was and says why not.
    pub fn add(&mut self, mut service: ServiceConfig) -> Validity {
        check_service(&service)?;
        self.check_conflicts(&service)?;
        let backends = self.backends + service.pool.backends.len();
        let slots = self.slots + u64::from(service.pool.table_size.get());
        for (what, count, limit) in [
            ("services", self.services.len() as u64 + 1, limits::SERVICES as u64),
            ("backends", backends as u64, limits::BACKENDS as u64),
            ("table slots", slots, limits::SLOTS),
        ] {
            let reason = format_args!("over the limit of {limit} {what} in all");
            KeyPath::Service.refuse_if(count > limit, reason)?;
        }

        // Sorted, two pools that list the same backends in another order are equal.
        service.pool.backends.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let (listener, service) = (service.listener, Arc::new(service));
        (self.backends, self.slots) = (backends, slots);
        self.names.insert(service.name.clone());
        self.by_port.entry((listener.protocol, listener.port())).or_default().push(service.clone());
        self.services.push(service);
        Ok(())
    }

    /// The services in the order that they were added, for [`super::Config::services`].
    pub fn finish(self) -> Vec<Arc<ServiceConfig>> {
        self.services
    }

    fn check_conflicts(&self, service: &ServiceConfig) -> Validity {
        let ServiceConfig { name, listener, .. } = service;
        let reason = format_args!("another service is named {name:?}: rename one");
        Key("name").refuse_if(self.names.contains(name), reason)?;

        let is_socket = |service: &ServiceConfig| !service.mode().is_packet();
        let competes = |other: Listener, other_is_socket: bool| {
            // A wildcard conflicts with an address only if both are bound as sockets.
            let overlap =
                listener.is_wildcard_for(other.ip()) || other.is_wildcard_for(listener.ip());
            (listener.protocol, listener.port()) == (other.protocol, other.port())
                && (listener.ip() == other.ip() || overlap && other_is_socket && is_socket(service))
        };
        let mut others =
            self.by_port.get(&(listener.protocol, listener.port())).into_iter().flatten();
        if let Some(other) = others.find(|other| competes(other.listener, is_socket(other))) {
            return Err(Key("listen").invalid(format!(
                "service {:?} already takes this traffic, on {}: change one of them",
                other.name, other.listener
            )));
        }
        // On port 0, the kernel gives the admin address a free port.
        let Some(address) = self.admin.filter(|admin| admin.port() != 0) else { return Ok(()) };
        Key("listen").refuse_if(
            competes(Listener { protocol: Protocol::Tcp, address }, true),
            format_args!("the admin address is {address}: change this, or `http` under [admin]"),
        )
    }
}

fn check_service(service: &ServiceConfig) -> Validity {
    let ServiceConfig { name, listener, idle_timeout, pool, forwarding, allow: _ } = service;
    check_name(name).map_err(|reason| Key("name").invalid(reason))?;
    if !listener.ip().is_unspecified() {
        check_one_host(listener.ip()).map_err(|reason| Key("listen").invalid(reason))?;
    }
    Key("idle_timeout").within(*idle_timeout, limits::IDLE_TIMEOUT)?;
    Key("replies").within(forwarding.replies(), limits::POSITIVE)?;
    let is_tcp = listener.protocol == Protocol::Tcp;
    Key("replies")
        .refuse_if(is_tcp && forwarding.replies().is_some(), "needs protocol = \"udp\"")?;
    match forwarding {
        Forwarding::Proxy(options) => check_proxy(options, *listener, pool)?,
        Forwarding::Nat(_) => {
            check_packet_path(service)?;
            let mut sources = forwarding.source_addresses().iter();
            Key("source_addresses").refuse_if(
                sources.any(|ip| ip.is_ipv4() != listener.address.is_ipv4()),
                "nat needs addresses of the service's family",
            )?;
        }
        Forwarding::Direct(DirectOptions { tracking, .. }) => {
            check_packet_path(service)?;
            Key("drain_timeout").refuse_if(
                pool.drain_timeout.is_some() && !tracking && !service.has_second_chance(),
                "untracked flows cannot be ended: remove this, or set tracking = true",
            )?;
        }
    }
    check_pool(pool)?;
    check_health_fits(service)?;
    check_backends(service)
}

fn check_name(name: &str) -> Result<(), String> {
    super::check_name_length(name)?;
    match unicode_normalization::is_nfc(name) {
        true => Ok(()),
        false => Err(format!("{name:?} is not in Unicode's composed form (NFC)")),
    }
}

fn check_proxy(options: &ProxyOptions, listener: Listener, pool: &Pool) -> Validity {
    Key("listen").refuse_if(
        listener.has_every_port(),
        "only the packet path serves every port: name one, or set `forward`",
    )?;
    Key("connect_timeout").within(options.connect_timeout, limits::TIMEOUT)?;
    Key("retries").within(options.retries, limits::RETRIES)?;
    Key("slow_start").within(options.slow_start, limits::SLOW_START)?;
    Key("max_connections").within(options.max_connections, limits::POSITIVE)?;
    Key("keepalive").within(options.keepalive, limits::KEEPALIVE)?;
    if let Some(bound) = options.load_bound {
        let is_in_range = (1.0..=100.0).contains(&bound);
        Key("load_bound").refuse_if(!is_in_range, "must be from 1 to 100; 1.25 is usual")?;
        Key("load_bound").refuse_if(
            pool.algorithm == PoolAlgorithm::LeastConnections,
            "least-connections evens the load already: remove this",
        )?;
    }
    match listener.protocol {
        Protocol::Tcp => Ok(()),
        Protocol::Udp => {
            Key("send_proxy").refuse_if(options.send_proxy.is_some(), TCP_ONLY)?;
            Key("accept_proxy").refuse_if(!options.accept_proxy.is_empty(), TCP_ONLY)?;
            Key("keepalive").refuse_if(options.keepalive.is_some(), TCP_ONLY)
        }
    }
}

fn check_packet_path(service: &ServiceConfig) -> Validity {
    use PoolAlgorithm::{LeastConnections, Nginx};
    let ServiceConfig { listener, pool, forwarding, .. } = service;
    Key("listen").refuse_if(
        listener.ip().is_unspecified(),
        "the packet path needs the service's own address, not a wildcard",
    )?;
    Key("algorithm").refuse_if(matches!(pool.algorithm, Nginx | LeastConnections), PROXY_ONLY)?;
    if let Some(index) = pool.backends.iter().position(|one| one.max_connections.is_some()) {
        return Err(Backend(index, Some("max_connections")).invalid(PROXY_ONLY));
    }
    let (key, mut seen) = (Key("source_addresses"), HashSet::new());
    forwarding.source_addresses().iter().try_for_each(|&ip| {
        check_one_host(ip).map_err(|reason| key.invalid(reason))?;
        key.refuse_if(!seen.insert(ip), "an address is listed twice")
    })
}

fn check_pool(pool: &Pool) -> Validity {
    Key("table_size").within(u64::from(pool.table_size.get()), 2..=limits::TABLE_SIZE)?;
    Key("points").within(pool.algorithm.ring_points(), limits::POINTS)?;
    Key("drain_timeout").within(pool.drain_timeout, limits::DRAIN_TIMEOUT)?;
    if pool.algorithm == PoolAlgorithm::Nginx {
        Key("hash_on").refuse_if(
            pool.hash_on != HashOn::Source,
            "nginx hashes the client's address alone: remove this",
        )?;
        let has_size = pool.table_size != TableSize::DEFAULT;
        Key("table_size").refuse_if(has_size, "nginx's ring has no table: remove this")?;
    }
    if let Some(ejection) = pool.ejection {
        HealthKey("eject_after").within(ejection.failures, limits::RESULTS_IN_A_ROW)?;
        HealthKey("eject_for").within(ejection.period, limits::TIMEOUT)?;
    }
    pool.health.as_deref().map_or(Ok(()), check_health)
}

fn check_health(health: &Health) -> Validity {
    HealthKey("port").within(health.port, limits::PORT)?;
    HealthKey("interval").within(health.interval, limits::CHECK_INTERVAL)?;
    HealthKey("timeout").within(health.timeout, limits::TIMEOUT)?;
    HealthKey("jitter").within(health.jitter, Duration::ZERO..=health.interval)?;
    HealthKey("rise").within(health.rise, limits::RESULTS_IN_A_ROW)?;
    HealthKey("fall").within(health.fall, limits::RESULTS_IN_A_ROW)?;
    let length =
        |key, bytes: &[u8]| check_payload(bytes).map_err(|reason| HealthKey(key).invalid(reason));
    match &health.check {
        Check::Tcp { send, expect } => length("send", send).and(length("expect", expect)),
        Check::Udp { send, expect } => {
            let reason = "a UDP check needs `send` or `send_hex`, to get a reply";
            HealthKey("kind").refuse_if(send.is_empty(), reason)?;
            let reason = "needs a check over TCP";
            HealthKey("send_proxy").refuse_if(health.send_proxy.is_some(), reason)?;
            length("send", send).and(length("expect", expect))
        }
        Check::Http(http) => {
            let reason = "no status would pass the check";
            HealthKey("status").refuse_if(http.status.iter().all(|r| r.is_empty()), reason)?;
            length("expect", &http.expect)
        }
        Check::Neighbour => {
            Err(HealthKey("kind").invalid("a pool gets the neighbour check by having no check"))
        }
    }
}

/// Checks the length of what a check sends or expects.
pub(super) fn check_payload(bytes: &[u8]) -> Result<(), String> {
    match bytes.len() > limits::CHECK_BYTES {
        true => Err(format!("over the limit of {} bytes", limits::CHECK_BYTES)),
        false => Ok(()),
    }
}

/// Checks that the pool's checks can work with the service's listener and forwarding.
fn check_health_fits(service: &ServiceConfig) -> Validity {
    let ejects = service.pool.ejection.is_some();
    HealthKey("eject_after").refuse_if(ejects && !service.can_eject(), CANNOT_EJECT)?;
    let Some(health) = &service.pool.health else { return Ok(()) };
    HealthKey("send_proxy")
        .refuse_if(health.send_proxy.is_some() && !service.is_tcp_proxy(), NEEDS_TCP_PROXY)?;
    HealthKey("port").refuse_if(
        service.listener.has_every_port() && health.port.is_none(),
        "a service on every port needs one to check, in [service.health], or kind = \"none\"",
    )
}

fn check_backends(service: &ServiceConfig) -> Validity {
    let backends = &service.pool.backends;
    let (mut names, mut targets) = (HashSet::new(), HashSet::new());
    for (index, backend) in backends.iter().enumerate() {
        let BackendConfig { name, target, weight, max_connections, backup: _ } = backend;
        let key = |key| Backend(index, Some(key));
        service.can_reach(target).map_err(|reason| key("address").invalid(reason))?;
        // A long DNS name with its port may be longer than a name that someone chooses.
        if target.source().is_none() {
            check_name(name).map_err(|reason| key("name").invalid(reason))?;
        }
        key("weight").within(*weight, 0..=limits::WEIGHT)?;
        key("max_connections").within(*max_connections, limits::POSITIVE)?;
        if !targets.insert(target) {
            let reason = format!("{} is listed twice: give it a weight", target.name());
            return Err(Backend(index, None).invalid(reason));
        }
        let reason = format_args!("another backend is named {name:?}: rename one");
        Backend(index, None).refuse_if(!names.insert(name), reason)?;
    }
    Key("backends").refuse_if(backends.is_empty(), "a service needs at least one backend")?;
    let weight = backends.iter().map(|backend| u64::from(backend.weight.max(1))).sum();
    service.pool.can_hold(backends.len(), weight).map_err(|reason| Key("backends").invalid(reason))
}
