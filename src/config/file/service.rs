//! Reads the `[[service]]` sections, has them validated, and finds each error's place in the file.

use super::{
    forwarding, health,
    reader::{ReadError, Result, Section, TomlValue},
};
use crate::config::{
    self, AllowList, BackendConfig, ForwardMode, HashOn, Invalid, KeyPath, Listener, Pool,
    PoolAlgorithm, Protocol, ServiceConfig, ValidServices, limits, network,
};
use maglev_hash::TableSize;
use std::{net::SocketAddr, sync::Arc};

const EVERYONE: &str = "everyone";

const NAT_NEEDS_ALLOW: &str = "forward = \"nat\" sends packets on before this host's firewall sees \
    them, and the backends' firewalls see only this host. So say who may connect: allow = \
    [\"10.0.0.0/8\"] for some networks, or allow = \"everyone\"";

pub fn read_all(list: TomlValue, admin: Option<SocketAddr>) -> Result<Vec<Arc<ServiceConfig>>> {
    let mut services = ValidServices::new(admin);
    list.list(|value| {
        value.section(|s| {
            let service = read(s)?;
            let mode = service.mode();
            services.add(service).map_err(|invalid| locate(invalid, value))?;
            if mode == ForwardMode::Nat {
                s.require_because("allow", NAT_NEEDS_ALLOW, Ok)?;
            }
            Ok(())
        })
    })?;
    Ok(services.finish())
}

/// Points an error at the key that it is about. If the file leaves that key out, the error points
/// at the table that would hold it.
fn locate(Invalid { path, reason }: Invalid, service: TomlValue) -> ReadError {
    match path {
        KeyPath::Service => service.error(reason),
        KeyPath::Key(key) => service.error_at(key, reason),
        KeyPath::HealthKey(key) => service.child("health").unwrap_or(service).error_at(key, reason),
        KeyPath::Backend(index, key) => {
            let backend = service.child("backends").and_then(|list| list.items().nth(index));
            let backend = backend.unwrap_or(service);
            key.and_then(|key| backend.child(key)).unwrap_or(backend).error(reason)
        }
    }
}

fn read(s: &mut Section) -> Result<ServiceConfig> {
    let name = s.require("name", |v| v.parsed(config::name))?;
    let address = s.require("listen", |v| v.parsed(Listener::parse_address))?;
    let backends = s.require("backends", Ok)?;
    let protocol = s.get("protocol", TomlValue::keyword)?.unwrap_or(Protocol::Tcp);
    let (forwarding, pool) = (forwarding::read(s, protocol)?, read_pool(s)?);
    let mut service = ServiceConfig::new(name, Listener { protocol, address }, pool, forwarding);

    let idle_timeout = s.get("idle_timeout", |v| v.duration(limits::IDLE_TIMEOUT))?;
    service.idle_timeout = idle_timeout.unwrap_or(service.idle_timeout);
    let allow = s.get("allow", read_allow)?.flatten();
    let with_deny = s.get("deny", |deny| {
        AllowList::new(allow.as_deref(), &deny.list(|v| v.parsed(network))?)
            .map_err(|why| deny.error(why))
    })?;
    service.allow = with_deny.or_else(|| AllowList::new(Some(allow.as_deref()?), &[]).ok());
    s.refuse(s.is_flag("health"), &["health"], "write a table, such as { kind = \"none\" }")?;
    s.section("health", |s| health::read(s, &mut service))?;
    service.pool.backends =
        backends.items().map(|value| read_backend(value, &service)).collect::<Result<_>>()?;
    Ok(service)
}

/// Reads a pool's keys, except its backends and checks.
fn read_pool(s: &mut Section) -> Result<Pool> {
    let default = Pool::default();
    let mut algorithm = s.get("algorithm", TomlValue::keyword)?.unwrap_or(default.algorithm);
    match (&mut algorithm, s.get("points", |v| v.number(limits::POINTS))?) {
        (PoolAlgorithm::Ring { points }, Some(given)) => *points = given,
        (_, None | Some(maglev_hash::Ring::DEFAULT_POINTS)) => {}
        (_, Some(_)) => return Err(s.error("points", "needs algorithm = \"ring\"")),
    }
    let hash_on = if algorithm == PoolAlgorithm::Nginx { HashOn::Source } else { default.hash_on };
    let table_size = |v: TomlValue| {
        TableSize::new(v.number(2..=limits::TABLE_SIZE)?).map_err(|error| v.error(error))
    };
    Ok(Pool {
        algorithm,
        hash_on: s.get("hash_on", TomlValue::keyword)?.unwrap_or(hash_on),
        table_size: s.get("table_size", table_size)?.unwrap_or(default.table_size),
        fail_open: s.get("fail_open", TomlValue::flag)?.unwrap_or(default.fail_open),
        on_down: s.get("on_down", TomlValue::keyword)?.unwrap_or(default.on_down),
        drain_timeout: s.get("drain_timeout", |v| v.duration(limits::DRAIN_TIMEOUT))?,
        ..default
    })
}

fn read_backend(value: TomlValue, service: &ServiceConfig) -> Result<BackendConfig> {
    if !value.is_table() {
        return value.parsed(|address| service.parse_target(address).map(BackendConfig::new));
    }
    value.section(|s| {
        let name = s.get("name", |v| v.parsed(config::name))?;
        let new = |text: &str| BackendConfig::named(service.parse_target(text)?, name.as_deref());
        let plain = s.require("address", |v| v.parsed(new))?;
        Ok(BackendConfig {
            weight: s.get("weight", |v| v.number(0..=limits::WEIGHT))?.unwrap_or(plain.weight),
            backup: s.get("backup", TomlValue::flag)?.unwrap_or(plain.backup),
            max_connections: s.get("max_connections", |v| v.number(limits::POSITIVE))?,
            ..plain
        })
    })
}

/// `None` means everyone.
fn read_allow(value: TomlValue) -> Result<Option<Vec<ipnet::IpNet>>> {
    let item = |text: &str| match text.eq_ignore_ascii_case(EVERYONE) {
        true if value.items().count() > 1 => {
            Err(format!("write {EVERYONE:?} alone, or only networks"))
        }
        true => Ok(None),
        false => network(text).map(Some),
    };
    Ok(value.list(|v| v.parsed(item))?.into_iter().collect())
}
