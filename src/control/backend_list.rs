//! A service's list of backends: those in the config, changed by the operator's commands, plus one
//! for each endpoint of a source.

use super::{Endpoint, EndpointState, loops::Loops, sources::Sources};
use crate::config::{BackendConfig, BackendTarget, EndpointSource, Name, ServiceConfig, limits};
use maglev_api::Override;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
};

/// A backend or a source, with its override applied.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedBackend {
    pub backend: BackendConfig,
    /// Its weight without the override.
    pub listed_weight: u32,
    pub drained: bool,
    pub removed: bool,
    pub by_command: bool,
    /// What its source says about it. A backend with no source is ready.
    pub state: EndpointState,
    /// It is left out, since it would send flows back to this service.
    pub loops: bool,
    /// The key of its override, if it has one.
    pub overridden_as: Option<Name>,
    /// If it came from a source, the index of that source's entry.
    source: Option<usize>,
}

impl ListedBackend {
    fn new(backend: BackendConfig) -> Self {
        let listed_weight = backend.weight;
        Self {
            backend,
            listed_weight,
            drained: false,
            removed: false,
            by_command: false,
            state: EndpointState::Ready,
            loops: false,
            overridden_as: None,
            source: None,
        }
    }

    /// The entry for one endpoint of this source, which is at `index` in the list.
    fn discovered(&self, index: usize, target: BackendTarget, endpoint: &Endpoint) -> Self {
        let weight = self.backend.weight.saturating_mul(endpoint.weight).min(limits::WEIGHT);
        let backend = BackendConfig { name: target.name(), target, weight, ..self.backend };
        let Self { drained, removed, .. } = *self;
        Self { drained, removed, state: endpoint.state, source: Some(index), ..Self::new(backend) }
    }

    /// Its address, if it belongs in the service's table.
    pub fn member(&self) -> Option<SocketAddr> {
        self.backend.target.address().filter(|_| !self.removed && !self.loops)
    }

    pub fn is_discovered(&self) -> bool {
        self.source.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BackendList {
    pub entries: Vec<ListedBackend>,
    /// What had to be left out, and why.
    pub warnings: Vec<String>,
}

impl BackendList {
    /// Fails if the overrides ask for more than the service's table can hold.
    pub(super) fn new(
        service: &ServiceConfig,
        overrides: &BTreeMap<Name, Override>,
        sources: &Sources,
    ) -> Result<Self, String> {
        let unlisted =
            |name: &Name| service.pool.backends.binary_search_by(|b| b.name.cmp(name)).is_err();
        let by_old_address = overrides.iter().filter(|(name, _)| unlisted(name));
        let by_old_address = by_old_address.map(|(name, change)| (&change.address, name)).collect();
        let mut builder = ListBuilder {
            service,
            overrides,
            by_old_address,
            list: Self::default(),
            claimed: Claimed::default(),
        };
        for backend in &service.pool.backends {
            builder.admit(ListedBackend::new(backend.clone()))?;
        }
        for (name, change) in overrides.iter().filter(|(_, change)| change.added) {
            match service.target(&change.address).map(BackendConfig::new) {
                Ok(plain) => {
                    let backend =
                        BackendConfig { name: name.clone(), backup: change.backup, ..plain };
                    builder
                        .admit(ListedBackend { by_command: true, ..ListedBackend::new(backend) })?;
                }
                Err(why) => builder.list.warnings.push(format!("{name:?} is left out: {why}")),
            }
        }
        for index in 0..builder.list.entries.len() {
            builder.expand(index, sources);
        }
        Ok(builder.list)
    }

    pub(super) fn leave_out(&mut self, loops: &Loops) {
        for entry in self.entries.iter_mut().filter(|_| !loops.is_empty()) {
            let Some(why) = entry.member().and_then(|address| loops.get(&address)) else {
                continue;
            };
            entry.loops = true;
            self.warnings.push(format!("{:?} is left out: {why}", entry.backend.name));
        }
    }

    /// The entry with this name, or else at this address.
    pub fn find(&self, service: &ServiceConfig, text: &str) -> Option<&ListedBackend> {
        self.entries.iter().find(|entry| &*entry.backend.name == text).or_else(|| {
            let target = service.target(text.trim()).ok()?;
            self.entries.iter().find(|entry| entry.backend.target == target)
        })
    }

    /// The entry of the source that `entry` came from.
    pub fn source_of(&self, entry: &ListedBackend) -> Option<&ListedBackend> {
        entry.source.map(|index| &self.entries[index])
    }

    /// The address of the backend with this name. For a source, the addresses of all its backends.
    pub fn addresses_of(&self, name: &Name) -> Vec<SocketAddr> {
        let named = |entry: &ListedBackend| entry.backend.name == *name;
        let entries =
            self.entries.iter().filter(|e| named(e) || self.source_of(e).is_some_and(named));
        entries.filter_map(|entry| entry.backend.target.address()).collect()
    }

    /// The sources to follow.
    pub fn sources(&self) -> impl Iterator<Item = &EndpointSource> {
        self.entries.iter().filter(|entry| !entry.removed).filter_map(|e| e.backend.target.source())
    }
}

struct ListBuilder<'a> {
    service: &'a ServiceConfig,
    overrides: &'a BTreeMap<Name, Override>,
    /// Overrides whose name is not in the config, by address. With these, an override still applies
    /// to a backend that the config has renamed.
    by_old_address: HashMap<&'a Name, &'a Name>,
    list: BackendList,
    claimed: Claimed,
}

#[derive(Default)]
struct Claimed {
    names: HashSet<Name>,
    targets: HashSet<BackendTarget>,
    members: usize,
    weight: u64,
}

impl ListBuilder<'_> {
    /// Adds an entry, unless an earlier one has its name or its address. The config's backends are
    /// added first, then those of commands, then those of sources.
    fn admit(&mut self, mut entry: ListedBackend) -> Result<(), String> {
        if let Some((key, change)) = self.override_for(&entry.backend) {
            entry.backend.weight = change.weight.unwrap_or(entry.backend.weight);
            entry.drained |= change.drained;
            entry.removed |= change.removed;
            entry.overridden_as = Some(key.clone());
        }
        let (claimed, backend) = (&mut self.claimed, &entry.backend);
        if claimed.names.contains(&backend.name) || claimed.targets.contains(&backend.target) {
            return Ok(());
        }
        if entry.member().is_some() {
            let (members, weight) =
                (claimed.members + 1, claimed.weight + u64::from(backend.weight.max(1)));
            self.service.pool.can_hold(members, weight)?;
            (claimed.members, claimed.weight) = (members, weight);
        }
        claimed.names.insert(backend.name.clone());
        claimed.targets.insert(backend.target.clone());
        self.list.entries.push(entry);
        Ok(())
    }

    fn override_for(&self, backend: &BackendConfig) -> Option<(&Name, &Override)> {
        let renamed = || {
            let address = (!self.by_old_address.is_empty()).then(|| backend.target.name())?;
            self.overrides.get_key_value(*self.by_old_address.get(&address)?)
        };
        self.overrides.get_key_value(&backend.name).or_else(renamed)
    }

    /// Adds a backend for each endpoint of the entry at `index`, if that entry is a source.
    fn expand(&mut self, index: usize, sources: &Sources) {
        let parent = self.list.entries[index].clone();
        let BackendTarget::Source(source, default_port) = &parent.backend.target else { return };
        let Some(known) = sources.get(source) else { return };
        let mut warning = known.failure.clone();
        let mut unusable = Vec::new();
        for endpoint in known.endpoints() {
            let ip = endpoint.ip.to_canonical();
            let target =
                BackendTarget::Address((ip, endpoint.port.unwrap_or(*default_port)).into());
            if let Err(why) = self.service.can_reach(&target) {
                // It is normal for a source to have addresses of the other family too.
                if ip.is_ipv4() == self.service.listener.address.is_ipv4() {
                    warning = Some(format!("an address of {source} is left out: {why}"));
                }
                unusable.push(why);
            } else if let Err(why) = self.admit(parent.discovered(index, target, endpoint)) {
                warning = Some(format!("some addresses of {source} are left out: {why}"));
                break;
            }
        }
        if let Some(why) = unusable.first().filter(|_| unusable.len() == known.endpoints().len()) {
            warning = Some(format!("no address of {source} can be used: {why}"));
        }
        self.list.warnings.extend(warning);
    }
}
