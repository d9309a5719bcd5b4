//! Reads the sections that are not services.

use super::reader::{Result, Section, TomlValue};
use crate::config::{
    AdminSettings, Config, FleetSettings, Hook, PacketSettings, ProxySettings,
    limits::{DAY, POSITIVE, SECOND},
    settings::default_state_dir,
};
use maglev_api::default_sockets;
use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZero,
    thread,
    time::Duration,
};

/// A config with the file's settings and no services.
pub fn read(file: &mut Section) -> Result<Config> {
    Ok(Config {
        admin: file.section("admin", admin)?,
        proxy: file.section("proxy", proxy)?,
        packet: file.section("packet", packet)?,
        fleet: file.section("fleet", fleet)?,
        name_servers: file.section("dns", |dns| {
            Ok(dns.get("servers", |v| v.list(name_server))?.unwrap_or_default())
        })?,
        services: Vec::new(),
    })
}

fn admin(s: &mut Section) -> Result<AdminSettings> {
    let http = s.get("http", |v| v.unless_false(|v| socket_address(v, "127.0.0.1:9900")))?;
    let socket = s.get("socket", TomlValue::path)?.unwrap_or_else(|| default_sockets().remove(0));
    Ok(AdminSettings {
        http: http.unwrap_or(Some((Ipv4Addr::LOCALHOST, 9900).into())),
        state_dir: s
            .get("state_dir", TomlValue::path)?
            .unwrap_or_else(|| default_state_dir(&socket)),
        socket,
    })
}

fn proxy(s: &mut Section) -> Result<ProxySettings> {
    let cores = || thread::available_parallelism().map_or(1, NonZero::get);
    let log = |v: TomlValue| if v.text()? == "-" { Ok("-".into()) } else { v.path() };
    Ok(ProxySettings {
        threads: s.get("threads", |v| v.number(1..=1024))?.unwrap_or_else(cores),
        shutdown_timeout: s
            .get("shutdown_timeout", |v| v.duration(Duration::ZERO..=DAY))?
            .unwrap_or(30 * SECOND),
        access_log: s.get("access_log", log)?,
    })
}

fn packet(s: &mut Section) -> Result<PacketSettings> {
    let mut seen = HashSet::new();
    let interface = |value: TomlValue| match value.text()?.trim() {
        name if !(1..libc::IFNAMSIZ).contains(&name.len()) => {
            Err(value.error(format!("{name:?} is not an interface's name")))
        }
        name if !seen.insert(name.to_owned()) => {
            Err(value.error(format!("{name:?} is listed twice")))
        }
        name => Ok(name.to_owned()),
    };
    Ok(PacketSettings {
        interfaces: s.get("interfaces", |v| v.list(interface))?,
        hook: s.get("hook", TomlValue::keyword)?.unwrap_or(Hook::Auto),
        flows: s.get("flows", |v| v.number(1024..=256_000_000))?.unwrap_or(2_000_000),
        pin_dir: s.get("pin_dir", TomlValue::path)?,
    })
}

fn fleet(s: &mut Section) -> Result<FleetSettings> {
    let table = |value: TomlValue| match value.number(POSITIVE)? {
        253..=255 => Err(value.error("the host routes by tables 253 to 255: choose another")),
        table => Ok(table),
    };
    let route_table = s.get("route_table", table)?;
    s.refuse(route_table.is_none(), &["withdraw_delay"], "needs `route_table`")?;
    let delay = s.get("withdraw_delay", |v| v.duration(Duration::ZERO..=60 * SECOND))?;
    let peers = s.get("peers", |v| v.list(|v| socket_address(v, "10.0.0.2:9900")))?;
    Ok(FleetSettings {
        route_table,
        withdraw_delay: delay.unwrap_or(3 * SECOND),
        peers: peers.unwrap_or_default(),
    })
}

fn socket_address(value: TomlValue, example: &str) -> Result<SocketAddr> {
    value.parsed(|text| {
        text.parse().map_err(|_| format!("{text:?} is not IP:PORT, such as {example:?}"))
    })
}

fn name_server(value: TomlValue) -> Result<SocketAddr> {
    value.parsed(|text| {
        text.parse()
            .or_else(|_| text.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53)))
            .map_err(|_| format!("{text:?} is not an IP address, with or without a port"))
    })
}
