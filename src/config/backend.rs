//! A service's backends, and the rules that they obey wherever they come from.

use super::{
    Algorithm, Forward, Keyword, Name, Service, limits,
    reader::{self, Value},
};
use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub name: Name,
    pub target: Target,
    pub weight: u32,
    pub backup: bool,
    pub max_connections: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Address(SocketAddr),
    /// One backend for each A and AAAA record.
    Host(Name, u16),
}

impl Target {
    pub fn address(&self) -> Option<SocketAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }

    pub fn host(&self) -> Option<&Name> {
        if let Self::Host(host, _) = self { Some(host) } else { None }
    }

    /// The identity of a backend that has no name of its own.
    pub fn name(&self) -> Name {
        match self {
            Self::Address(address) if address.port() == 0 => address.ip().to_string().into(),
            Self::Address(address) => address.to_string().into(),
            Self::Host(host, 0) => host.clone(),
            Self::Host(host, port) => format!("{host}:{port}").into(),
        }
    }
}

impl Backend {
    /// A backend of `service` at `address`, with weight 1.
    pub fn new(service: &Service, address: &str, name: Option<&str>) -> Result<Self, String> {
        let target = service.target(address)?;
        let name = match (name, &target) {
            (None, _) => target.name(),
            (Some(name), Target::Address(_)) => super::name(name)?,
            (Some(_), Target::Host(..)) => {
                return Err("a DNS name's backends go by their addresses: remove `name`".into());
            }
        };
        Ok(Self { name, target, weight: 1, backup: false, max_connections: None })
    }

    pub(super) fn read(value: Value, service: &Service) -> reader::Result<Self> {
        if !value.is_table() {
            return value.parsed(|address| Self::new(service, address, None));
        }
        value.section(|s| {
            let name = s.get("name", |v| v.parsed(super::name))?;
            let new = |address: &str| Self::new(service, address, name.as_deref());
            let plain = s.require("address", |v| v.parsed(new))?;
            Ok(Self {
                weight: s.get("weight", |v| v.number(0..=limits::WEIGHT))?.unwrap_or(1),
                backup: s.get("backup", Value::flag)?.unwrap_or(false),
                max_connections: s.refusing(
                    service.forward.is_packet(),
                    super::service::PROXY_ONLY,
                    |s| s.get("max_connections", |v| v.number(1..=u32::MAX)),
                )?,
                ..plain
            })
        })
    }
}

impl Service {
    /// The IP address of each backend that the file lists by address.
    pub fn listed_hosts(&self) -> impl Iterator<Item = IpAddr> {
        self.backends.iter().filter_map(|backend| Some(backend.target.address()?.ip()))
    }

    /// Reads a backend's address as this service needs it.
    pub fn target(&self, text: &str) -> Result<Target, String> {
        let (host, port) = split_port(text)?;
        let ip = host.parse::<IpAddr>().ok();
        if ip.is_none() && !is_host_name(host) {
            return Err(format!("{host:?} is neither an IP address nor a DNS name"));
        }
        let own_port = self.listen.port();
        let port = match port {
            Some(_) if own_port == 0 => {
                return Err(format!("a service on every port keeps ports: write just {host:?}"));
            }
            Some(port) if port != own_port && self.forward.is_direct_return() => {
                let forward = self.forward.word();
                return Err(format!(
                    "{forward} cannot change the port: use {own_port}, or forward = \"nat\""
                ));
            }
            Some(port) => port,
            None if own_port == 0 || self.forward.is_direct_return() => own_port,
            None => {
                return Err(format!(
                    "{text:?} has no port: write IP:PORT, [IPV6]:PORT or HOST:PORT"
                ));
            }
        };
        let Some(ip) = ip else { return Ok(Target::Host(host.to_lowercase().into(), port)) };
        let address = SocketAddr::new(ip.to_canonical(), port);
        self.can_reach(address).map(|()| Target::Address(address))
    }

    /// Whether this service could forward to `address`.
    pub fn can_reach(&self, address: SocketAddr) -> Result<(), String> {
        let ip = address.ip();
        if ip.is_unspecified() || ip.is_multicast() {
            return Err(format!("{ip} is not one host's address"));
        }
        if matches!(self.forward, Forward::L2 | Forward::Nat)
            && ip.is_ipv4() != self.listen.is_ipv4()
        {
            let forward = self.forward.word();
            return Err(format!("{forward} needs backends of the service's address family"));
        }
        let reaches_listener = ip == self.listen.ip()
            || ip.is_loopback() && super::service::covers(self.listen.ip(), ip);
        if reaches_listener && address.port() == self.listen.port() {
            return Err(format!("{address} is the service's own address, so flows would loop"));
        }
        Ok(())
    }

    /// Whether this service's table can hold `count` backends whose weights add up to `weight`.
    pub fn can_hold(&self, count: usize, weight: u64) -> Result<(), String> {
        let size = u64::from(self.table_size.get());
        if count > limits::BACKENDS_PER_SERVICE {
            return Err(format!("over the limit of {} backends", limits::BACKENDS_PER_SERVICE));
        }
        self.table_size.check_fits(count).map_err(|error| error.to_string())?;
        match self.algorithm {
            Algorithm::Ring | Algorithm::Nginx
                if weight * u64::from(self.points) > limits::RING_POINTS =>
            {
                Err(format!(
                    "the ring would pass the limit of {} points: use smaller weights",
                    limits::RING_POINTS
                ))
            }
            Algorithm::Rendezvous if count as u64 * size > limits::RENDEZVOUS_SCORES => {
                Err(format!(
                    "table_size × backends passes rendezvous's limit of {}: use maglev",
                    limits::RENDEZVOUS_SCORES
                ))
            }
            _ => Ok(()),
        }
    }
}

/// Splits `HOST`, `HOST:PORT`, `IPV6`, `[IPV6]` or `[IPV6]:PORT`.
fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains([':', '[']) => {
            let port = port.parse().ok().filter(|&port| port != 0);
            let form = || format!("{text:?} is not ADDRESS:PORT with a port from 1 to 65535");
            (host, Some(port.ok_or_else(form)?))
        }
        _ => (text, None),
    };
    Ok((unbracket(host), port))
}

/// An IPv6 address without the brackets that set it apart from a port.
pub fn unbracket(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// A last label of digits is a mistyped IP address (RFC 3696, section 2).
fn is_host_name(host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    let last = host.rsplit('.').next().unwrap_or_default();
    host.len() <= 253 && host.split('.').all(is_label) && !last.bytes().all(|b| b.is_ascii_digit())
}
