//! Writes snapshots into the packet path's arrays. It touches nothing but those arrays.
//!
//! A change is first [staged](Store::stage), which finds ids and room and can fail, and then
//! [published](Store::publish), which writes new tables beside the old and swaps one word. The
//! old ones' rows are used again only after [`Store::reclaim`].

mod directory;
mod layout;
mod owners;
pub mod roster;
mod second_chance;
mod sharing;
mod space;

pub use sharing::Owners;

use super::{Maps, census::Census, maps};
use crate::{
    plane::Chains,
    snapshot::{Service, Snapshot},
};
use directory::Draft;
use layout::{Layout, extents, histories, lay_out, mark_moves, same_slots, source_addresses};
use maglev_packet::{
    Tables,
    backend::{Id, Identity},
    service::{Directory, Flags, Listener},
    table::Table,
};
use roster::Roster;
use second_chance::{SecondChance, Standings};
use space::Space;
use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    ops::Range,
    sync::Arc,
};

/// A service as the arena has it.
#[derive(Clone, Default)]
struct Installed {
    layout: Layout,
    /// What it was made from; nothing if it was adopted.
    service: Option<Arc<Service>>,
    /// The id of each of that service's backends.
    ids: Arc<[Id]>,
    /// Its table is an earlier run's.
    is_adopted: bool,
}

pub struct Store {
    pub roster: Roster,
    services: HashMap<Listener, Installed>,
    second_chances: HashMap<Listener, SecondChance>,
    space: Space,
    /// Rows that packets in flight may still read, oldest first.
    retired: Vec<Range<u32>>,
}

/// A change that has its ids and its rows. It holds only until the store next changes.
pub struct Staged {
    /// Whether any service gains or loses a backend.
    pub has_other_backends: bool,
    services: HashMap<Listener, Installed>,
    directory: Draft,
    space: Space,
    now: u32,
}

impl Staged {
    /// The rows that the arena must have.
    pub fn rows(&self) -> u32 {
        self.space.end()
    }

    /// The rows that services which have no table yet will want once their checks are in.
    pub fn awaited_rows(&self) -> u32 {
        let waiting =
            self.services.values().filter(|installed| installed.layout.settings.table.size == 0);
        let rows = waiting.filter_map(|Installed { service, ids, .. }| {
            let size = service.as_ref()?.config.table_size.get();
            Some(Table::new(size, ids.len(), |_| 0).extent().end)
        });
        rows.sum()
    }
}

impl Store {
    /// Carries on from whatever `maps` holds, which may be nothing.
    pub fn adopt(maps: &Maps) -> Self {
        let adopt = |layout| Installed { layout, is_adopted: true, ..Default::default() };
        let services: HashMap<_, _> =
            directory::read(maps).map(|(listener, layout)| (listener, adopt(layout))).collect();
        let used = services.values().flat_map(|installed| installed.layout.parts());
        let directory = Directory::published(maps.head());
        Self {
            roster: Roster::adopt(maps),
            space: Space::around(used.chain(Some(directory.extent()))),
            services,
            second_chances: HashMap::new(),
            retired: Vec::new(),
        }
    }

    /// Prepares to serve `snapshot`. `local` holds the host's own addresses.
    pub fn stage(
        &mut self,
        maps: &Maps,
        snapshot: &Snapshot,
        local: &HashSet<IpAddr>,
    ) -> anyhow::Result<Staged> {
        let (now, mut space, mut services) = (maps.now(), self.space.clone(), HashMap::new());
        for service in &snapshot.services {
            let Some(mode) = roster::mode(service.config.forward) else { continue };
            let listener = roster::listener(&service.config);
            let old = self.services.get(&listener).cloned().unwrap_or_default();
            let mut new = Installed { service: Some(service.clone()), ..old.clone() };
            let is_due = self.second_chances.get(&listener).is_some_and(|s| s.is_due(now));
            if is_due || !old.is_of(service) {
                let enlist = |backend: &crate::snapshot::Backend| {
                    let (address, port) = (backend.address.ip().into(), backend.address.port());
                    self.roster.enlist(
                        maps,
                        Identity { service: listener, address, port, mode },
                        now,
                    )
                };
                new.ids = service.backends.iter().map(enlist).collect::<Result<_, _>>()?;
                // Until its first checks are in, a service keeps the table that it had, or none.
                // A restart while DNS is down must not take that table away either.
                if !(service.starting || old.is_adopted && service.backends.is_empty()) {
                    new.is_adopted = false;
                    new.layout.settings =
                        lay_out(maps, &mut space, &old.layout.settings, service, &new.ids);
                }
                new.layout.place_allow(maps, &mut space, &service.config);
            }
            let own = !service.config.source_addresses.iter().any(|source| local.contains(source));
            let own = own && new.layout.settings.sources != 0;
            new.layout.settings.flags = new.layout.settings.flags.with(Flags::OWN_SOURCES, own);
            services.insert(listener, new);
        }

        let layouts = services.iter().map(|(listener, installed)| (listener, &installed.layout));
        let directory = Draft::new(&mut space, layouts, local);
        let is_same = |(listener, new): (_, &Installed)| {
            self.services.get(listener).is_some_and(|old| old.ids == new.ids)
        };
        let has_other_backends =
            services.len() != self.services.len() || !services.iter().all(is_same);
        Ok(Staged { has_other_backends, services, directory, space, now })
    }

    /// Makes a staged change live. The arena must have [`Staged::rows`].
    pub fn publish(&mut self, maps: &Maps, staged: Staged) {
        let Staged { services, directory, space, now, .. } = staged;
        let mut old = std::mem::replace(&mut self.services, services);
        for (listener, new) in &self.services {
            let old = old.remove(listener).unwrap_or_default();
            let service = new.service.as_ref().expect("it was staged from one");
            if !old.is_of(service) {
                self.roster.follow(maps, listener, Some((service, &new.ids)), now);
            }
            let [table, _, sources, _] = extents(&new.layout.settings);
            if new.layout.settings.sources != old.layout.settings.sources {
                let addresses = source_addresses(&service.config).into_iter();
                maps::fill(maps.arena(sources), addresses.flat_map(|a| [a.high, a.low]));
            }
            if new.layout.settings.chains == 0 {
                self.second_chances.remove(listener);
            }
            if new.layout.settings.table != old.layout.settings.table
                && new.layout.settings.chains != 0
            {
                if !same_slots(&old.layout.settings, &new.layout.settings) {
                    if old.layout.settings.chains != 0 {
                        let name = &service.config.name;
                        tracing::warn!("service {name:?} has new slots, so open flows may break");
                    }
                    self.second_chances.insert(*listener, SecondChance::default());
                }
                let standings = Standings::new(maps, &self.roster, listener, service, &new.ids);
                let state = self.second_chances.entry(*listener);
                let state =
                    state.or_insert_with(|| SecondChance::adopt(maps, &old.layout.settings));
                state.write(maps, &standings, new, service, now);
            } else if new.layout.settings.table != old.layout.settings.table {
                new.layout.settings.table.write(maps.arena(table), &new.ids, service.slots());
                mark_moves(maps, &old.layout.settings, &new.layout.settings, now);
            }
            if new.layout.extras.allow != old.layout.extras.allow {
                new.layout.write_allow(maps, &service.config);
            }
            let is_kept = |rows: &Range<u32>| new.layout.parts().any(|kept| kept == *rows);
            self.retired.extend(old.layout.parts().filter(|rows| !is_kept(rows)));
        }
        for (listener, removed) in old {
            self.roster.follow(maps, &listener, None, now);
            self.second_chances.remove(&listener);
            self.retired.extend(removed.layout.parts());
        }

        self.retired.push(directory.publish(maps));
        self.retired.retain(|rows| !rows.is_empty());
        self.space = space;
    }

    /// How many runs of rows wait for [`Self::reclaim`].
    pub fn retired(&self) -> usize {
        self.retired.len()
    }

    /// Frees the first `count` of them. Every packet from before their retirement must be done.
    pub fn reclaim(&mut self, count: usize) {
        self.retired.drain(..count).for_each(|rows| self.space.give_back(rows));
    }

    /// Whether the same snapshot should be published again, since time has passed.
    pub fn is_due(&self, now: u32) -> bool {
        self.second_chances.values().any(|second_chance| second_chance.is_due(now))
    }

    /// Frees the ids that nothing refers to.
    pub fn tidy(&mut self, maps: &Maps, census: &Census) {
        let slots = self.second_chances.values().flat_map(|second_chance| &second_chance.slots);
        let mut in_chains = vec![false; Id::COUNT as usize];
        slots.flat_map(|slot| slot.earlier()).for_each(|id| in_chains[usize::from(id.0)] = true);
        self.roster.collect(maps, census, |id, member| {
            let adopted = self.services.get(&member.identity.service).is_some_and(|i| i.is_adopted);
            adopted || in_chains[usize::from(id.0)]
        });
    }

    /// How many of a service's slots wait to move, and how often one has forgotten an owner.
    pub fn chains(&self, listener: &Listener) -> Option<Chains> {
        self.second_chances.get(listener).map(SecondChance::report)
    }

    pub fn listeners(&self) -> Vec<Listener> {
        self.services.keys().copied().collect()
    }

    /// Forgets a service's marks that have run out.
    pub fn age(&self, maps: &Maps, listener: &Listener) {
        if let Some(histories) =
            self.services.get(listener).and_then(|s| histories(maps, &s.layout.settings))
        {
            histories.age(maps, maps.now());
        }
    }

    /// Every backend that a service has now.
    pub fn backends(&self) -> impl Iterator<Item = (&Arc<Service>, &crate::snapshot::Backend, Id)> {
        let services = self.services.values().filter_map(|i| Some((i.service.as_ref()?, &i.ids)));
        services.flat_map(|(service, ids)| {
            service
                .backends
                .iter()
                .zip(ids.iter())
                .map(move |(backend, &id)| (service, backend, id))
        })
    }
}

impl Installed {
    fn is_of(&self, service: &Arc<Service>) -> bool {
        self.service.as_ref().is_some_and(|own| Arc::ptr_eq(own, service))
    }
}
