//! A pool's configured backends, and which addresses a service can forward to.

use super::{Keyword, Name, ServiceConfig};
use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

#[derive(Clone, Debug, PartialEq)]
pub struct BackendConfig {
    pub name: Name,
    pub target: BackendTarget,
    pub weight: u32,
    pub backup: bool,
    pub max_connections: Option<u32>,
}

/// Where a configured backend is. The port is 0 under a service that has every port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BackendTarget {
    Address(SocketAddr),
    /// One backend for each endpoint of the source. The port is for endpoints that have none.
    Source(EndpointSource, u16),
}

/// Something outside the config that supplies a changing set of backends.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EndpointSource {
    /// The A and AAAA records of a DNS name.
    Dns(Name),
}

impl EndpointSource {
    /// The host name that an HTTP check asks its endpoints for.
    pub fn host_name(&self) -> &Name {
        let Self::Dns(host) = self;
        host
    }
}

impl fmt::Display for EndpointSource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.host_name())
    }
}

impl BackendTarget {
    pub fn address(&self) -> Option<SocketAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }

    pub fn source(&self) -> Option<&EndpointSource> {
        if let Self::Source(source, _) = self { Some(source) } else { None }
    }

    fn port(&self) -> u16 {
        match self {
            Self::Address(address) => address.port(),
            Self::Source(_, port) => *port,
        }
    }

    /// The name of a backend that was not given one.
    pub fn name(&self) -> Name {
        if self.port() == 0 {
            return self.without_port().into();
        }
        match self {
            Self::Address(address) => address.to_string().into(),
            Self::Source(source, port) => format!("{source}:{port}").into(),
        }
    }

    fn without_port(&self) -> String {
        match self {
            Self::Address(address) => address.ip().to_string(),
            Self::Source(source, _) => source.to_string(),
        }
    }
}

impl BackendConfig {
    /// A backend with weight 1, named after its address.
    pub fn new(target: BackendTarget) -> Self {
        Self { name: target.name(), target, weight: 1, backup: false, max_connections: None }
    }

    /// The same, but with `name` if one is given.
    pub fn named(target: BackendTarget, name: Option<&str>) -> Result<Self, String> {
        let Some(name) = name else { return Ok(Self::new(target)) };
        if target.source().is_some() {
            return Err("a DNS name's backends are named by their addresses: remove `name`".into());
        }
        let name = super::name(name)?;
        Ok(Self { name, target, weight: 1, backup: false, max_connections: None })
    }
}

impl ServiceConfig {
    /// Parses a backend's address, and checks that this service can forward to it.
    pub fn target(&self, text: &str) -> Result<BackendTarget, String> {
        let target = self.parse_target(text)?;
        self.can_reach(&target).map(|()| target)
    }

    /// Parses a backend's address. Under direct return, the port defaults to the listener's.
    pub(super) fn parse_target(&self, text: &str) -> Result<BackendTarget, String> {
        let (host, port) = split_port(text)?;
        let default_port = if self.mode().is_direct_return() { self.listener.port() } else { 0 };
        let port = port.unwrap_or(default_port);
        Ok(match host.parse::<IpAddr>() {
            Ok(ip) => BackendTarget::Address(SocketAddr::new(ip.to_canonical(), port)),
            Err(_) => {
                BackendTarget::Source(EndpointSource::Dns(host.to_ascii_lowercase().into()), port)
            }
        })
    }

    /// Fails if this service cannot forward to `target`.
    pub fn can_reach(&self, target: &BackendTarget) -> Result<(), String> {
        match target {
            BackendTarget::Source(EndpointSource::Dns(host), _) if !is_host_name(host) => {
                Err(format!("{host:?} is neither an IP address nor a DNS name"))
            }
            BackendTarget::Source(..) => self.check_port(target),
            BackendTarget::Address(address) => {
                self.check_port(target).and_then(|()| self.check_address(*address))
            }
        }
    }

    fn check_port(&self, target: &BackendTarget) -> Result<(), String> {
        let (host, mode) = (|| target.without_port(), self.mode());
        match (self.listener.port(), target.port()) {
            (0, 1..) => {
                Err(format!("a service on every port keeps ports: write just {:?}", host()))
            }
            (1.., 0) => {
                Err(format!("{:?} has no port: write IP:PORT, [IPV6]:PORT or HOST:PORT", host()))
            }
            (own, port) if own != port && mode.is_direct_return() => Err(format!(
                "{} cannot change the port: use {own}, or forward = \"nat\"",
                mode.word()
            )),
            _ => Ok(()),
        }
    }

    fn check_address(&self, address: SocketAddr) -> Result<(), String> {
        let (ip, listener, mode) = (address.ip(), self.listener, self.mode());
        check_one_host(ip)?;
        if !mode.can_change_family() && ip.is_ipv4() != listener.address.is_ipv4() {
            return Err(format!("{} needs backends of the service's address family", mode.word()));
        }
        let is_own = ip == listener.ip() || ip.is_loopback() && listener.is_wildcard_for(ip);
        if is_own && address.port() == listener.port() {
            return Err(format!("{address} is the service's own address, so flows would loop"));
        }
        Ok(())
    }
}

pub(super) fn check_one_host(ip: IpAddr) -> Result<(), String> {
    match ip.is_unspecified() || ip.is_multicast() || ip != ip.to_canonical() {
        true => Err(format!("{ip} is not one host's address")),
        false => Ok(()),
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

/// Removes the brackets around an IPv6 address.
pub fn unbracket(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// A name whose last label is all digits is taken for a mistyped IP address (RFC 3696, section 2).
fn is_host_name(host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    let last = host.rsplit('.').next().unwrap_or_default();
    host.len() <= 253 && host.split('.').all(is_label) && !last.bytes().all(|b| b.is_ascii_digit())
}
