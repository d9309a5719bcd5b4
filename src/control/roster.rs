//! Who a service's backends are: the file's, as changed by commands, with DNS names expanded.

use super::{lookup::Lookups, overrides::Override};
use crate::config::{self, Backend, Name, Target};
use std::{
    collections::{BTreeMap, HashSet},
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
            source: None,
        }
    }

    fn overridden(mut self, overrides: &BTreeMap<Name, Override>) -> Self {
        if let Some(change) = overrides.get(&self.backend.name) {
            self.backend.weight = change.weight.unwrap_or(self.backend.weight);
            self.drained |= change.drained;
            self.removed |= change.removed;
        }
        self
    }

    /// Its address, if it belongs in the service's table.
    pub fn member(&self) -> Option<SocketAddr> {
        self.backend.target.address().filter(|_| !self.removed)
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
        let mut draft = Draft { service, roster: Self::default(), taken: Taken::default() };
        for backend in &service.backends {
            draft.admit(Entry::new(backend.clone()).overridden(overrides))?;
        }
        for (name, change) in overrides {
            let Some(address) = &change.added else { continue };
            match Backend::new(service, address, None) {
                Ok(plain) => {
                    let backend = Backend { name: name.clone(), backup: change.backup, ..plain };
                    let entry = Entry { by_command: true, ..Entry::new(backend) };
                    draft.admit(entry.overridden(overrides))?;
                }
                Err(why) => draft.roster.warnings.push(format!("{name:?} is left out: {why}")),
            }
        }
        for index in 0..draft.roster.entries.len() {
            draft.expand(index, overrides, lookups);
        }
        Ok(draft.roster)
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
    fn admit(&mut self, entry: Entry) -> Result<(), String> {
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

    /// Admits a backend for each address of the entry at `index`, if that is a DNS name.
    fn expand(&mut self, index: usize, overrides: &BTreeMap<Name, Override>, lookups: &Lookups) {
        let parent = self.roster.entries[index].clone();
        let Target::Host(host, port) = &parent.backend.target else { return };
        let Some(lookup) = lookups.get(host) else { return };
        let mut warning =
            lookup.failure.as_ref().map(|why| format!("cannot resolve {host}: {why}"));
        let mut unusable = Vec::new();
        for &ip in &lookup.addresses {
            let address = SocketAddr::new(ip, *port);
            if let Err(why) = self.service.can_reach(address) {
                unusable.push(why);
                continue;
            }
            let target = Target::Address(address);
            let backend = Backend { name: target.name(), target, ..parent.backend.clone() };
            let (drained, removed) = (parent.drained, parent.removed);
            let entry = Entry { drained, removed, source: Some(index), ..Entry::new(backend) };
            if let Err(why) = self.admit(entry.overridden(overrides)) {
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
