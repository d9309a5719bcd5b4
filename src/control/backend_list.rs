//! Who a service's backends are: the file's, as changed by commands, with DNS names expanded.

use super::{Endpoint, EndpointState, loops::Loops, overrides::Override, sources::Sources};
use crate::config::{self, BackendConfig, BackendTarget, EndpointSource, Name, limits};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
};

/// A backend or a DNS name, with its override applied.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedBackend {
    pub backend: BackendConfig,
    /// Its weight were it not overridden.
    pub listed_weight: u32,
    pub drained: bool,
    pub removed: bool,
    pub by_command: bool,
    /// What its source says about it. A backend with no source is ready.
    pub state: EndpointState,
    /// It is left out, since it would send flows back to this service.
    pub loops: bool,
    /// The name under which its override is filed, if it has one.
    pub overridden_as: Option<Name>,
    /// The index of the DNS name's entry that it came from.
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
        service: &config::ServiceConfig,
        overrides: &BTreeMap<Name, Override>,
        sources: &Sources,
    ) -> Result<Self, String> {
        let unlisted =
            |name: &Name| service.pool.backends.binary_search_by(|b| b.name.cmp(name)).is_err();
        let strays = overrides.iter().filter(|(name, _)| unlisted(name));
        let strays = strays.map(|(name, change)| (&change.address, name)).collect();
        let mut draft = ListBuilder {
            service,
            overrides,
            strays,
            list: Self::default(),
            taken: Taken::default(),
        };
        for backend in &service.pool.backends {
            draft.admit(ListedBackend::new(backend.clone()))?;
        }
        for (name, change) in overrides.iter().filter(|(_, change)| change.added) {
            match service.target(&change.address).map(BackendConfig::new) {
                Ok(plain) => {
                    let backend =
                        BackendConfig { name: name.clone(), backup: change.backup, ..plain };
                    draft
                        .admit(ListedBackend { by_command: true, ..ListedBackend::new(backend) })?;
                }
                Err(why) => draft.list.warnings.push(format!("{name:?} is left out: {why}")),
            }
        }
        for index in 0..draft.list.entries.len() {
            draft.expand(index, sources);
        }
        Ok(draft.list)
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
    pub fn find(&self, service: &config::ServiceConfig, text: &str) -> Option<&ListedBackend> {
        self.entries.iter().find(|entry| &*entry.backend.name == text).or_else(|| {
            let target = service.target(text.trim()).ok()?;
            self.entries.iter().find(|entry| entry.backend.target == target)
        })
    }

    /// The DNS name's entry that this one came from.
    pub fn source_of(&self, entry: &ListedBackend) -> Option<&ListedBackend> {
        entry.source.map(|index| &self.entries[index])
    }

    /// The address of the backend with this name, or those of the DNS name.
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
    service: &'a config::ServiceConfig,
    overrides: &'a BTreeMap<Name, Override>,
    /// The names of overrides that match no name in the file, by address.
    strays: HashMap<&'a Name, &'a Name>,
    list: BackendList,
    taken: Taken,
}

#[derive(Default)]
struct Taken {
    names: HashSet<Name>,
    targets: HashSet<BackendTarget>,
    members: usize,
    weight: u64,
}

impl ListBuilder<'_> {
    /// The first claim on a name or an address wins: the file's, then a command's, then DNS's.
    fn admit(&mut self, mut entry: ListedBackend) -> Result<(), String> {
        if let Some((key, change)) = self.override_for(&entry.backend) {
            entry.backend.weight = change.weight.unwrap_or(entry.backend.weight);
            entry.drained |= change.drained;
            entry.removed |= change.removed;
            entry.overridden_as = Some(key.clone());
        }
        let (taken, backend) = (&mut self.taken, &entry.backend);
        if taken.names.contains(&backend.name) || taken.targets.contains(&backend.target) {
            return Ok(());
        }
        if entry.member().is_some() {
            let (members, weight) =
                (taken.members + 1, taken.weight + u64::from(backend.weight.max(1)));
            self.service.pool.can_hold(members, weight)?;
            (taken.members, taken.weight) = (members, weight);
        }
        taken.names.insert(backend.name.clone());
        taken.targets.insert(backend.target.clone());
        self.list.entries.push(entry);
        Ok(())
    }

    fn override_for(&self, backend: &BackendConfig) -> Option<(&Name, &Override)> {
        let stray = || {
            let address = (!self.strays.is_empty()).then(|| backend.target.name())?;
            self.overrides.get_key_value(*self.strays.get(&address)?)
        };
        self.overrides.get_key_value(&backend.name).or_else(stray)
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
