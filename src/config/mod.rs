//! The checked configuration: every value here has passed the rules, and every default is filled in.

mod admin;
pub mod affinity;
mod allow;
mod backend;
mod fleet;
mod health;
pub mod limits;
mod proxy;
mod reader;
mod service;
#[cfg(test)]
mod tests;

pub use admin::{Admin, usual_sockets};
pub use allow::{Allow, network};
pub use backend::{Backend, Target, unbracket};
pub use fleet::Fleet;
pub use health::{Check, Health, Http, Passive, Trust};
pub use maglev_packet::{HashOn, Protocol};
pub use proxy::{Proxy, ProxyOptions, ProxyProtocol};
pub use reader::Keyword;
pub use service::{Algorithm, Forward, OnDown, Service};

use anyhow::{Context, ensure};
use reader::{Fault, Section, Value};
use serde::{Deserialize, Deserializer, Serialize};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::File,
    io::Read,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};
use unicode_normalization::UnicodeNormalization;

/// A service's or a backend's name.
pub type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub admin: Admin,
    pub proxy: Proxy,
    pub packet: Packet,
    pub fleet: Fleet,
    /// The `[dns]` section's servers. With none, the host's are used.
    pub name_servers: Vec<SocketAddr>,
    pub services: Vec<Arc<Service>>,
}

impl Config {
    /// Checks a config that has no file. Relative paths stay as they are.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        Source { path: None, text: text.into() }.check()
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Source::read(path)?.check()
    }

    /// The DNS names among the backends.
    pub fn hosts(&self) -> BTreeSet<&Name> {
        self.services.iter().flat_map(|s| &s.backends).filter_map(|b| b.target.host()).collect()
    }

    fn read(file: &mut Section) -> reader::Result<Self> {
        file.refuse(true, &["health"], "it belongs to one service: write [service.health]")?;
        let settings = Self::read_settings(file)?;
        let services = file.require("service", |list| read_services(list, settings.admin.http))?;
        Ok(Self { services, ..settings })
    }

    fn read_settings(file: &mut Section) -> reader::Result<Self> {
        Ok(Self {
            admin: file.section("admin", Admin::read)?,
            proxy: file.section("proxy", Proxy::read)?,
            packet: file.section("packet", Packet::read)?,
            fleet: file.section("fleet", Fleet::read)?,
            name_servers: file.section("dns", |dns| {
                Ok(dns.get("servers", |v| v.list(name_server))?.unwrap_or_default())
            })?,
            services: Vec::new(),
        })
    }
}

/// The default settings, with no services.
impl Default for Config {
    fn default() -> Self {
        let empty = Section::new("file", 0..0, None, Path::new(""));
        empty.read(Self::read_settings).expect("every setting has a default")
    }
}

/// A config's text, and the file that it came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub path: Option<PathBuf>,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            bytes.len() as u64 <= limits::FILE_BYTES,
            "{} is larger than the limit of {} MiB",
            path.display(),
            limits::FILE_BYTES >> 20
        );
        let text = String::from_utf8(bytes)
            .with_context(|| format!("{} must be saved as UTF-8", path.display()))?;
        Ok(Self { path: Some(std::path::absolute(path)?), text })
    }

    pub fn check(&self) -> anyhow::Result<Config> {
        let folder = self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let read = || {
            let file = toml::de::DeTable::parse(&self.text).map_err(Fault::from)?;
            Section::new("file", 0..0, Some(file.get_ref()), folder).read(Config::read)
        };
        read().map_err(|fault| self.locate(fault).into())
    }

    fn locate(&self, fault: Fault) -> Error {
        let before = &self.text[..self.text.floor_char_boundary(fault.span.start)];
        let line_start = before.rsplit('\n').next().unwrap_or_default();
        Error {
            file: self.path.clone().unwrap_or_else(|| "config".into()),
            line: before.matches('\n').count() + 1,
            column: line_start.trim_start_matches('\u{feff}').chars().count() + 1,
            message: fault.message,
        }
    }
}

/// Why a config was refused, and where.
#[derive(Debug)]
pub struct Error {
    pub file: PathBuf,
    pub line: usize,
    pub column: usize,
    pub message: String,
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}:{}: {}", self.file.display(), self.line, self.column, self.message)
    }
}

impl std::error::Error for Error {}

/// Reads every service, and applies the rules that span services.
fn read_services(list: Value, admin: Option<SocketAddr>) -> reader::Result<Vec<Arc<Service>>> {
    let mut names = HashSet::new();
    let mut by_port: HashMap<_, Vec<Arc<Service>>> = HashMap::new();
    let (mut backends, mut slots) = (0, 0);
    list.list(|value| {
        value.section(|section| {
            let service = Arc::new(Service::read(section)?);
            if !names.insert(service.name.clone()) {
                let message = format!("another service is named {:?}: rename one", service.name);
                return Err(section.fault("name", message));
            }
            let neighbours = by_port.entry((service.protocol, service.listen.port())).or_default();
            if let Some(other) = neighbours.iter().find(|other| other.overlaps(&service)) {
                let (name, listen) = (&other.name, other.listen_text());
                let message = format!(
                    "service {name:?} already takes this traffic, on {listen}: change one of them"
                );
                return Err(section.fault("listen", message));
            }
            neighbours.push(service.clone());
            if let Some(admin) = admin.filter(|&admin| service.takes_tcp_to(admin)) {
                let message =
                    format!("the admin address is {admin}: change this, or `http` under [admin]");
                return Err(section.fault("listen", message));
            }

            backends += service.backends.len();
            slots += u64::from(service.table_size.get());
            for (what, count, limit) in [
                ("services", names.len() as u64, limits::SERVICES as u64),
                ("backends", backends as u64, limits::BACKENDS as u64),
                ("table slots", slots, limits::SLOTS),
            ] {
                if count > limit {
                    return Err(value.fault(format!("over the limit of {limit} {what} in all")));
                }
            }
            Ok(service)
        })
    })
}

fn name_server(value: Value) -> reader::Result<SocketAddr> {
    value.parsed(|text| {
        text.parse()
            .or_else(|_| text.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53)))
            .map_err(|_| format!("{text:?} is not an IP address, with or without a port"))
    })
}

/// Checks a service's or a backend's name.
fn name(text: &str) -> Result<Name, String> {
    if text.is_empty() || text.len() > limits::NAME_BYTES {
        return Err(format!("a name has 1 to {} bytes", limits::NAME_BYTES));
    }
    Ok(normal(text))
}

/// A name as it is stored. Names are hashed, so two that look alike must be the same bytes.
pub fn normal(name: &str) -> Name {
    name.nfc().collect::<String>().into()
}

/// Reads a name out of a request.
pub fn deserialize_name<'de, D: Deserializer<'de>>(request: D) -> Result<String, D::Error> {
    String::deserialize(request).map(|name| normal(&name).to_string())
}

/// The `[packet]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    /// When absent, the host's routes decide.
    pub interfaces: Option<Vec<String>>,
    pub hook: Hook,
    /// How many flows the flow table is sized for.
    pub flows: u32,
    pub pin_dir: Option<PathBuf>,
}

impl Packet {
    fn read(section: &mut Section) -> reader::Result<Self> {
        let mut seen = HashSet::new();
        let interface = |value: Value| match value.text()?.trim() {
            name if !(1..libc::IFNAMSIZ).contains(&name.len()) => {
                Err(value.fault(format!("{name:?} is not an interface's name")))
            }
            name if !seen.insert(name.to_owned()) => {
                Err(value.fault(format!("{name:?} is listed twice")))
            }
            name => Ok(name.to_owned()),
        };
        Ok(Self {
            interfaces: section.get("interfaces", |v| v.list(interface))?,
            hook: section.get("hook", Value::keyword)?.unwrap_or(Hook::Auto),
            flows: section.get("flows", |v| v.number(1024..=256_000_000))?.unwrap_or(2_000_000),
            pin_dir: section.get("pin_dir", Value::path)?,
        })
    }
}

/// Where the packet path attaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Auto,
    Xdp,
    Tc,
}

impl Keyword for Hook {
    const WORDS: &[(&str, Self)] = &[("auto", Self::Auto), ("xdp", Self::Xdp), ("tc", Self::Tc)];
}
