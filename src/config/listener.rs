//! Where a service takes its traffic: a protocol, an address and a port.

use super::{Keyword, Protocol, unbracket};
use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener {
    pub protocol: Protocol,
    /// Port 0 means every port. The file writes that as `ADDRESS:*`.
    pub address: SocketAddr,
}

impl Listener {
    /// Parses the value of `listen`.
    pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
        let address = match text.strip_suffix(":*") {
            Some(host) => unbracket(host).parse().ok().map(|ip| SocketAddr::new(ip, 0)),
            None => text.parse().ok().filter(|address: &SocketAddr| address.port() != 0),
        };
        let mut address = address.ok_or_else(|| {
            format!(
                "{text:?} is not IP:PORT with a port from 1 to 65535, such as \"0.0.0.0:443\" or \
                 \"[2001:db8::1]:443\""
            )
        })?;
        address.set_ip(address.ip().to_canonical());
        Ok(address)
    }

    pub fn ip(self) -> IpAddr {
        self.address.ip()
    }

    pub fn port(self) -> u16 {
        self.address.port()
    }

    pub fn has_every_port(self) -> bool {
        self.port() == 0
    }

    /// Whether its address is a wildcard that includes `ip`. `[::]` includes both families.
    pub fn is_wildcard_for(self, ip: IpAddr) -> bool {
        self.ip().is_unspecified() && (self.address.is_ipv6() || ip.is_ipv4())
    }

    /// The listeners whose sockets could take traffic for `local`, in the kernel's order of
    /// preference: the address itself, then the wildcards.
    pub fn covering(protocol: Protocol, local: SocketAddr) -> impl Iterator<Item = Self> {
        let v4 = local.is_ipv4().then(|| (Ipv4Addr::UNSPECIFIED, local.port()).into());
        let addresses = [Some(local), v4, Some((Ipv6Addr::UNSPECIFIED, local.port()).into())];
        addresses.into_iter().flatten().map(move |address| Self { protocol, address })
    }
}

/// The address as `listen` spells it, without the protocol.
impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = self.address.to_string();
        match text.strip_suffix(":0") {
            Some(host) => write!(f, "{host}:*"),
            None => f.write_str(&text),
        }
    }
}

impl Keyword for Protocol {
    const WORDS: &[(&str, Self)] = &[("tcp", Self::Tcp), ("udp", Self::Udp)];
}
