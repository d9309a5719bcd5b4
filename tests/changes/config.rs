//! The configs that the walk moves between: one for each mode, and edits to it.

use maglev_testkit::{
    lab::{Family::V4, PORT},
    rig::{CHECK_PORT, UDP_PORT},
};
use std::collections::BTreeSet;
use toml::{Table, Value};

/// The kinds of forwarding that keep their flows in different ways.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    Proxy,
    Nat,
    /// `gue` with the flow table.
    Tracked,
    Untracked,
    SecondChance,
}

impl Mode {
    /// The edits that put the services in this mode, from any other.
    pub fn edits(self) -> String {
        let keys = match self {
            Self::Proxy => "forward = 'proxy'",
            Self::Nat => "forward = 'nat'; service.allow = 'everyone'",
            Self::Tracked => "forward = 'gue'",
            Self::Untracked => "forward = 'gue'; service.tracking = false",
            Self::SecondChance => "forward = 'gue'; service.second_chance = true",
        };
        format!("service.tracking = '-'; service.second_chance = '-'; service.{keys}")
    }
}

/// The services that carry the flows.
pub const SERVICES: [&str; 2] = ["tcp", "udp"];

/// A config file in a form that is easy to edit. Each service is a top-level table: `tcp`, `udp`
/// or `other`. Its backends are a table too, with the keys `0`, `1` and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct Config(Table);

impl Config {
    /// Two services with four backends each. `{folder}` and the like stand for the site's folders.
    pub fn new(mode: Mode) -> Self {
        let mut config = Self(Table::new()).with(
            "admin = { http = '127.0.0.1:9900', socket = '{folder}/control.sock' }
            admin.state_dir = '{folder}/state'
            packet = { flows = 16384, pin_dir = '{pins}/first' }
            proxy.threads = 2",
        );
        for (name, port) in SERVICES.into_iter().zip([PORT, UDP_PORT]) {
            let listen = format!("{}:{port}", V4.service().ip());
            config = config.with(&format!(
                "{name} = {{ name = '{name}', protocol = '{name}', listen = '{listen}' }}
                {name}.table_size = 251
                {name}.health = {{ kind = 'tcp', port = {CHECK_PORT}, timeout = '10s' }}"
            ));
            for n in 0..4 {
                let address = format!("{}:{port}", V4.backend(n).ip());
                let backend = format!("{{ name = '{n}', address = '{address}' }}");
                config = config.with(&format!("{name}.backends.{n} = {backend}"));
            }
        }
        config.with(&mode.edits())
    }

    /// Applies edits: TOML assignments, with a semicolon or a line break between them. The value
    /// `'-'` removes a key, and the table `service` stands for both [`SERVICES`].
    pub fn with(&self, edits: &str) -> Self {
        let mut config = self.0.clone();
        for edit in edits.split([';', '\n']) {
            let mut edit: Table = edit.parse().expect(edit);
            if let Some(both) = edit.remove("service") {
                edit.extend(SERVICES.map(|name| (name.into(), both.clone())));
            }
            merge(&mut config, edit);
        }
        Self(config)
    }

    /// This config, with one service as it is in `other`.
    pub fn with_service_of(&self, other: &Self, service: &str) -> Self {
        let mut config = self.0.clone();
        config.extend(other.0.get(service).map(|table| (service.into(), table.clone())));
        Self(config)
    }

    pub fn get(&self, section: &str, key: &str) -> Option<&Value> {
        self.0.get(section)?.get(key)
    }

    pub fn text(&self, section: &str, key: &str) -> &str {
        self.get(section, key).and_then(Value::as_str).unwrap_or_default()
    }

    /// Whether the service promises to keep a flow on its backend when the flow's slot moves.
    pub fn keeps_flows(&self, service: &str) -> bool {
        let flag = |key| self.get(service, key).and_then(Value::as_bool);
        flag("tracking") != Some(false) || service == "tcp" && flag("second_chance") == Some(true)
    }

    pub fn uses_proxy(&self) -> bool {
        SERVICES.iter().any(|service| self.text(service, "forward") == "proxy")
    }

    pub fn file(&self) -> String {
        let mut file = self.0.clone();
        let mut services: Vec<_> =
            ["tcp", "udp", "other"].iter().filter_map(|name| file.remove(*name)).collect();
        for service in &mut services {
            let backends = service["backends"].as_table().unwrap().values().cloned().collect();
            service["backends"] = Value::Array(backends);
        }
        file.insert("service".into(), Value::Array(services));
        file.to_string()
    }

    /// The keys whose values differ, such as `service.health.rise`. A service or a backend that
    /// only one config has does not count as a change of its keys.
    pub fn changed_keys(&self, other: &Self) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        compare("", &self.0, &other.0, &mut keys);
        keys
    }
}

fn merge(table: &mut Table, edits: Table) {
    for (key, edit) in edits {
        match edit {
            Value::String(text) if text == "-" => drop(table.remove(&key)),
            Value::Table(edits) => {
                let inner = table.entry(key).or_insert(Table::new().into());
                merge(inner.as_table_mut().unwrap(), edits);
            }
            value => drop(table.insert(key, value)),
        }
    }
}

fn compare(section: &str, a: &Table, b: &Table, changed: &mut BTreeSet<String>) {
    let empty = Table::new();
    for key in a.keys().chain(b.keys()).filter(|&key| a.get(key) != b.get(key)) {
        let (path, is_list_item) = match (section, key.as_str()) {
            ("", "tcp" | "udp" | "other") => ("service".into(), true),
            ("service.backends", number) if number.parse::<u8>().is_ok() => (section.into(), true),
            ("", _) => (key.clone(), false),
            _ => (format!("{section}.{key}"), false),
        };
        let [a, b] = [a, b].map(|table| table.get(key).and_then(Value::as_table));
        if !is_list_item || a.is_some() && b.is_some() {
            compare(&path, a.unwrap_or(&empty), b.unwrap_or(&empty), changed);
        }
        changed.insert(path);
    }
}
