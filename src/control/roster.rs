//! Who a service's backends are: the file's, as changed by commands, with DNS names expanded.

use super::{lookup::Lookups, loops::Loops, overrides::Override};
use crate::config::{self, Backend, Name, Target};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
};

/// A backend or a DNS name, with its override applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub backend: Backend,
    /// Its weight were it not overridden.
    pub listed_weight: u32,
    pub drained: bool,
    pub removed: bool,
    pub by_command: bool,
    /// It is left out, since it would send flows back to this service.
    pub loops: bool,
    /// The name under which its override is filed, if it has one.
    pub overridden_as: Option<Name>,
    /// The index of the DNS name's entry that it came from.
    source: Option<usize>,
}

impl Entry {
    fn new(backend: Backend) -> Self {
        let listed_weight = backend.weight;
        Self {
            backend,
            listed_weight,
            drained: false,
            removed: false,
            by_command: false,
            loops: false,
            overridden_as: None,
            source: None,
        }
    }

    /// Its address, if it belongs in the service's table.
    pub fn member(&self) -> Option<SocketAddr> {
        self.backend.target.address().filter(|_| !self.removed && !self.loops)
    }

    pub fn is_from_dns(&self) -> bool {
        self.source.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    pub entries: Vec<Entry>,
    /// What had to be left out, and why.
    pub warnings: Vec<String>,
}

impl Roster {
    /// Fails if the overrides ask for more than the service's table can hold.
    pub fn new(
        service: &config::Service,
        overrides: &BTreeMap<Name, Override>,
        lookups: &Lookups,
    ) -> Result<Self, String> {
        let unlisted =
            |name: &Name| service.backends.binary_search_by(|b| b.name.cmp(name)).is_err();
        let strays = overrides.iter().filter(|(name, _)| unlisted(name));
        let strays = strays.map(|(name, change)| (&change.address, name)).collect();
        let mut draft =
            Draft { service, overrides, strays, roster: Self::default(), taken: Taken::default() };
        for backend in &service.backends {
            draft.admit(Entry::new(backend.clone()))?;
        }
        for (name, change) in overrides.iter().filter(|(_, change)| change.added) {
            match Backend::new(service, &change.address, None) {
                Ok(plain) => {
                    let backend = Backend { name: name.clone(), backup: change.backup, ..plain };
                    draft.admit(Entry { by_command: true, ..Entry::new(backend) })?;
                }
                Err(why) => draft.roster.warnings.push(format!("{name:?} is left out: {why}")),
            }
        }
        for index in 0..draft.roster.entries.len() {
            draft.expand(index, lookups);
        }
        Ok(draft.roster)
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
    pub fn find(&self, service: &config::Service, text: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| &*entry.backend.name == text).or_else(|| {
            let target = service.target(text.trim()).ok()?;
            self.entries.iter().find(|entry| entry.backend.target == target)
        })
    }

    /// The DNS name's entry that this one came from.
    pub fn source_of(&self, entry: &Entry) -> Option<&Entry> {
        entry.source.map(|index| &self.entries[index])
    }

    /// The address of the backend with this name, or those of the DNS name.
    pub fn addresses_of(&self, name: &Name) -> Vec<SocketAddr> {
        let named = |entry: &Entry| entry.backend.name == *name;
        let entries =
            self.entries.iter().filter(|e| named(e) || self.source_of(e).is_some_and(named));
        entries.filter_map(|entry| entry.backend.target.address()).collect()
    }

    /// The DNS names to keep looking up.
    pub fn hosts(&self) -> impl Iterator<Item = &Name> {
        self.entries.iter().filter(|entry| !entry.removed).filter_map(|e| e.backend.target.host())
    }
}

struct Draft<'a> {
    service: &'a config::Service,
    overrides: &'a BTreeMap<Name, Override>,
    /// The names of overrides that match no name in the file, by address.
    strays: HashMap<&'a Name, &'a Name>,
    roster: Roster,
    taken: Taken,
}

#[derive(Default)]
struct Taken {
    names: HashSet<Name>,
    targets: HashSet<Target>,
    members: usize,
    weight: u64,
}

impl Draft<'_> {
    /// The first claim on a name or an address wins: the file's, then a command's, then DNS's.
    fn admit(&mut self, mut entry: Entry) -> Result<(), String> {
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
            self.service.can_hold(members, weight)?;
            (taken.members, taken.weight) = (members, weight);
        }
        taken.names.insert(backend.name.clone());
        taken.targets.insert(backend.target.clone());
        self.roster.entries.push(entry);
        Ok(())
    }

    fn override_for(&self, backend: &Backend) -> Option<(&Name, &Override)> {
        let stray = || {
            let address = (!self.strays.is_empty()).then(|| backend.target.name())?;
            self.overrides.get_key_value(*self.strays.get(&address)?)
        };
        self.overrides.get_key_value(&backend.name).or_else(stray)
    }

    /// Admits a backend for each address of the entry at `index`, if that is a DNS name.
    fn expand(&mut self, index: usize, lookups: &Lookups) {
        let parent = &self.roster.entries[index];
        let Target::Host(host, port) = &parent.backend.target else { return };
        let Some((host, lookup)) = lookups.get_key_value(host) else { return };
        let (parent, port) = (parent.clone(), *port);
        let mut warning =
            lookup.failure.as_ref().map(|why| format!("cannot resolve {host}: {why}"));
        let mut unusable = Vec::new();
        for &ip in &lookup.addresses {
            let address = SocketAddr::new(ip, port);
            if let Err(why) = self.service.can_reach(address) {
                // A name may well have addresses of both families.
                if ip.is_ipv4() == self.service.listen.is_ipv4() {
                    warning = Some(format!("an address of {host} is left out: {why}"));
                }
                unusable.push(why);
                continue;
            }
            let target = Target::Address(address);
            let backend = Backend { name: target.name(), target, ..parent.backend.clone() };
            let (drained, removed) = (parent.drained, parent.removed);
            let entry = Entry { drained, removed, source: Some(index), ..Entry::new(backend) };
            if let Err(why) = self.admit(entry) {
                warning = Some(format!("some addresses of {host} are left out: {why}"));
                break;
            }
        }
        if let Some(why) = unusable.first().filter(|_| unusable.len() == lookup.addresses.len()) {
            warning = Some(format!("no address of {host} can be used: {why}"));
        }
        self.roster.warnings.extend(warning);
    }
}
