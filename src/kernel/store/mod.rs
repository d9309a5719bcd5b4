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
mod usage;

pub use directory::{Addresses, stop};
pub use sharing::Owners;
pub use usage::LONGEST_FLOW;

use super::{Maps, census::Census, maps};
use crate::{
    config,
    plane::Chains,
    snapshot::{ServiceSnapshot, Snapshot},
};
use directory::Draft;
use layout::{Layout, extents, histories, lay_out, mark_moves, same_slots, source_addresses};
use maglev_packet::{
    Tables,
    backend::{Id, Identity},
    service::{Directory, Flags, Listener},
    table::Table,
};
use roster::{Member, Roster};
use second_chance::{SecondChance, Standings};
use space::Space;
use std::{collections::HashMap, ops::Range, sync::Arc};

/// A service as the arena has it.
#[derive(Clone, Default)]
struct Installed {
    layout: Layout,
    /// What it was made from; nothing if it was adopted.
    service: Option<Arc<ServiceSnapshot>>,
    /// The id of each of that service's backends.
    ids: Arc<[Id]>,
    /// Its table is an earlier run's.
    is_adopted: bool,
    /// It begins to track flows, and the flow table may hold entries for its traffic already.
    inherits: bool,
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
    /// Whether any service gains or loses a backend, or a source address.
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
            let size = service.as_ref()?.config.pool.table_size.get();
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

    /// Prepares to serve `snapshot`.
    pub fn stage(
        &mut self,
        maps: &Maps,
        snapshot: &Snapshot,
        local: &Addresses,
    ) -> anyhow::Result<Staged> {
        let (now, mut space, mut services) = (maps.now(), self.space.clone(), HashMap::new());
        for service in &snapshot.services {
            let Some(mode) = roster::mode(service.config.mode()) else { continue };
            let listener = roster::listener(&service.config);
            let old = self.services.get(&listener).cloned().unwrap_or_default();
            let mut new =
                Installed { service: Some(service.clone()), inherits: false, ..old.clone() };
            let is_due = self.second_chances.get(&listener).is_some_and(|s| s.is_due(now));
            if is_due || !old.is_of(service) {
                let enlist = |backend: &crate::snapshot::BackendSnapshot| {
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
                    new.inherits = service.config.uses_flow_table()
                        && !old.layout.settings.flags.has(Flags::TRACKING)
                        && self.roster.has_carried_part_of(maps, &listener);
                    let before = &old.layout.settings;
                    new.layout.settings =
                        lay_out(maps, &mut space, before, service, &new.ids, new.inherits);
                }
                new.layout.place_allow(maps, &mut space, &service.config);
            }
            new.layout.keep_earlier(&old.layout.settings, now);
            let own = !service
                .config
                .forwarding
                .source_addresses()
                .iter()
                .any(|source| local.all.contains(source));
            let own = own && new.layout.settings.sources != 0;
            new.layout.settings.flags = new.layout.settings.flags.with(Flags::OWN_SOURCES, own);
            services.insert(listener, new);
        }

        let layouts = services.iter().map(|(listener, installed)| (listener, &installed.layout));
        let directory = Draft::new(&mut space, layouts, &snapshot.config, local);
        let is_same = |(listener, new): (_, &Installed)| {
            self.services
                .get(listener)
                .is_some_and(|old| old.ids == new.ids && old.sources() == new.sources())
        };
        let has_other_backends =
            services.len() != self.services.len() || !services.iter().all(is_same);
        Ok(Staged { has_other_backends, services, directory, space, now })
    }

    /// Makes a staged change live. The arena must have [`Staged::rows`].
    pub fn publish(&mut self, maps: &Maps, staged: Staged) {
        let Staged { services, directory, space, now, .. } = staged;
        let mut old = std::mem::replace(&mut self.services, services);
        let mut changed = Vec::new();
        for (listener, new) in &self.services {
            let old = old.remove(listener).unwrap_or_default();
            let service = new.service.as_ref().expect("it was staged from one");
            if !old.is_of(service) {
                self.roster.follow(maps, listener, service, &new.ids, now);
                changed.push(*listener);
            }
            let (before, after) = (&old.layout.settings, &new.layout.settings);
            let [table, _, sources, _] = extents(after);
            if after.sources != before.sources {
                let addresses = source_addresses(&service.config).into_iter();
                maps::fill(maps.arena(sources), addresses.flat_map(|a| [a.high, a.low]));
            }
            if new.layout.extras.allow != old.layout.extras.allow {
                new.layout.write_allow(maps, &service.config);
            }
            if after.chains == 0 || !same_slots(before, after) {
                self.second_chances.remove(listener);
            }
            if after.table != before.table && after.chains != 0 {
                let standings = Standings::new(&self.roster, listener, service, &new.ids);
                let adopt = || match same_slots(before, after) {
                    true => SecondChance::adopt(maps, before),
                    false => SecondChance::default(),
                };
                let state = self.second_chances.entry(*listener).or_insert_with(adopt);
                state.write(maps, &standings, new, service, now);
            } else if after.table != before.table {
                after.table.write(maps.arena(table), &new.ids, service.slots());
            }
            if after.table != before.table || new.inherits {
                mark_moves(maps, before, after, new.inherits, now);
            }
            let is_kept = |rows: &Range<u32>| new.layout.parts().any(|kept| kept == *rows);
            self.retired.extend(old.layout.parts().filter(|rows| !is_kept(rows)));
        }
        for (listener, removed) in old {
            let goes_on = self.services.keys().any(|other| roster::overlap(other, &listener));
            self.roster.retire(&listener, goes_on, now);
            changed.push(listener);
            self.second_chances.remove(&listener);
            self.retired.extend(removed.layout.parts());
        }

        self.retired.push(directory.publish(maps));
        maps.head().set_pauses_at(None);
        // Only now, or the old table would send new flows to a backend that ends them.
        changed.iter().for_each(|listener| self.roster.evict(maps, listener));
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
            || self.services.values().any(|installed| installed.layout.has_stale_earlier(now))
    }

    /// Frees the ids that nothing refers to.
    pub fn tidy(&mut self, maps: &Maps, census: &Census) {
        let slots = self.second_chances.values().flat_map(|second_chance| &second_chance.slots);
        let mut in_chains = vec![false; Id::COUNT as usize];
        slots.flat_map(|slot| slot.earlier()).for_each(|id| in_chains[usize::from(id.0)] = true);
        maps.head().set_swept_at(census.began);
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

    /// Every backend that has an id, with its service's config if that is still served. Removed
    /// ones come first.
    pub fn backends(&self) -> impl Iterator<Item = (Id, &Member, Option<&config::ServiceConfig>)> {
        let members =
            |removed| self.roster.members().filter(move |(_, m)| m.retired.is_some() == removed);
        members(true).chain(members(false)).map(|(id, member)| {
            let service =
                self.services.get(&member.identity.service).and_then(|i| i.service.as_ref());
            (id, member, service.map(|service| &*service.config))
        })
    }
}

impl Installed {
    fn sources(&self) -> Option<&[std::net::IpAddr]> {
        self.service.as_ref().map(|service| service.config.forwarding.source_addresses())
    }

    fn is_of(&self, service: &Arc<ServiceSnapshot>) -> bool {
        self.service.as_ref().is_some_and(|own| Arc::ptr_eq(own, service))
    }
}
