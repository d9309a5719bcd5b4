//! Reads `forward`, and the keys that belong to the mode that it names.

use super::reader::{Result, Section, TomlValue};
use crate::config::{
    DirectOptions, Encapsulation, ForwardMode, Forwarding, NatOptions, NatSource, Protocol,
    ProxyOptions, limits, network,
    validate::{PROXY_ONLY, TCP_ONLY},
};
use std::net::IpAddr;

pub fn read(s: &mut Section, protocol: Protocol) -> Result<Forwarding> {
    let forwarding = match s.get("forward", TomlValue::keyword)?.unwrap_or(ForwardMode::Proxy) {
        ForwardMode::Proxy => {
            // Validation cannot tell that these two were given, because they have defaults.
            s.refuse(protocol != Protocol::Tcp, &["connect_timeout", "retries"], TCP_ONLY)?;
            Forwarding::Proxy(proxy(s)?)
        }
        ForwardMode::Nat => Forwarding::Nat(nat(s)?),
        ForwardMode::L2 => direct(Encapsulation::L2, s)?,
        ForwardMode::Ipip => direct(Encapsulation::Ipip { sources: sources(s)? }, s)?,
        ForwardMode::Gre => direct(Encapsulation::Gre { sources: sources(s)? }, s)?,
        ForwardMode::Gue => {
            let second_chance = s.get("second_chance", TomlValue::flag)?.unwrap_or(false);
            direct(Encapsulation::Gue { sources: sources(s)?, second_chance }, s)?
        }
    };
    explain_keys_of_other_modes(s).map(|()| forwarding)
}

/// A key that the mode has not read would be refused as unknown. This gives a better error for a
/// key that belongs to another mode, and accepts a flag that only states its default.
fn explain_keys_of_other_modes(s: &mut Section) -> Result<()> {
    s.refuse_unread("direct return sees no replies: remove this", replies)?;
    s.refuse_unread(PROXY_ONLY, proxy)?;
    s.refuse_unread_flag("tracking", true, "proxy and nat always track flows: remove this")?;
    s.refuse_unread_flag("second_chance", false, "needs forward = \"gue\"")?;
    s.refuse_unread_flag("preserve_client", false, "needs forward = \"nat\"")?;
    s.refuse_unread("needs forward = \"nat\", \"ipip\", \"gre\" or \"gue\"", sources)?;
    let why = "only the packet path answers for an address: remove this, or set `forward`";
    s.refuse_unread_flag("announce_address", false, why)
}

fn proxy(s: &mut Section) -> Result<ProxyOptions> {
    let default = ProxyOptions::default();
    let connect_timeout = s.get("connect_timeout", |v| v.duration(limits::TIMEOUT))?;
    Ok(ProxyOptions {
        connect_timeout: connect_timeout.unwrap_or(default.connect_timeout),
        retries: s.get("retries", |v| v.number(limits::RETRIES))?.unwrap_or(default.retries),
        send_proxy: s.get("send_proxy", TomlValue::keyword)?,
        accept_proxy: s.get("accept_proxy", |v| v.list(|v| v.parsed(network)))?.unwrap_or_default(),
        slow_start: s.get("slow_start", |v| v.duration(limits::SLOW_START))?,
        load_bound: s.get("load_bound", TomlValue::float)?,
        max_connections: s.get("max_connections", |v| v.number(limits::POSITIVE))?,
        keepalive: s.get("keepalive", |v| v.duration(limits::KEEPALIVE))?,
        replies: replies(s)?,
        free_bind: s.get("free_bind", TomlValue::flag)?.unwrap_or(default.free_bind),
    })
}

fn nat(s: &mut Section) -> Result<NatOptions> {
    let source = if s.get("preserve_client", TomlValue::flag)?.unwrap_or(false) {
        let why = "preserve_client keeps the client's address as the source: remove one of them";
        s.refuse_unread(why, sources)?;
        NatSource::Client
    } else {
        NatSource::Balancer(sources(s)?)
    };
    Ok(NatOptions { source, replies: replies(s)?, announce_address: announce_address(s)? })
}

fn direct(encapsulation: Encapsulation, s: &mut Section) -> Result<Forwarding> {
    Ok(Forwarding::Direct(DirectOptions {
        encapsulation,
        tracking: s.get("tracking", TomlValue::flag)?.unwrap_or(true),
        announce_address: announce_address(s)?,
    }))
}

fn replies(s: &mut Section) -> Result<Option<u32>> {
    s.get("replies", |v| v.number(limits::POSITIVE))
}

fn announce_address(s: &mut Section) -> Result<bool> {
    Ok(s.get("announce_address", TomlValue::flag)?.unwrap_or(false))
}

fn sources(s: &mut Section) -> Result<Vec<IpAddr>> {
    let address = |text: &str| {
        let ip = text.parse().map(|ip: IpAddr| ip.to_canonical());
        ip.map_err(|_| format!("{text:?} is not a host's IP address"))
    };
    Ok(s.get("source_addresses", |v| v.list(|v| v.parsed(address)))?.unwrap_or_default())
}
