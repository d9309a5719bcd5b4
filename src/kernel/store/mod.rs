//! Writes snapshots into the packet path's arrays. It touches nothing but those arrays.
//!
//! A change is first [staged](Store::stage), which finds ids and room and can fail, and then
//! [published](Store::publish), which writes new tables beside the old and swaps one word. The
//! old ones' rows are used again only after [`Store::reclaim`].

mod directory;
pub mod ids;
mod layout;
mod owners;
mod second_chance;
mod sharing;
mod space;
mod usage;

pub use directory::{HostAddresses, stop};
pub use sharing::SharedOwners;
pub use usage::LONGEST_FLOW;

const _: () = assert!(config::limits::SERVICES < counters::SERVICE_NUMBERS as usize);

use super::{Maps, flow_count::FlowCount, maps};
use crate::{
    config,
    plane::Chains,
    snapshot::{ServiceSnapshot, Snapshot},
};
use directory::DraftDirectory;
use ids::{BackendIds, KnownBackend};
use layout::{Layout, extents, histories, lay_out, mark_moves, same_slots, source_addresses};
use maglev_packet::state::{
    Arrays, ServiceAddress,
    backend::{BackendId, BackendIdentity},
    counters,
    directory::Directory,
    service::Flags,
    slots::SlotTable,
};
use second_chance::{SecondChance, Standings};
use space::Space;
use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

/// A service that is in the arena.
#[derive(Clone, Default)]
struct InstalledService {
    layout: Layout,
    /// What it was made from; nothing if it was adopted.
    service: Option<Arc<ServiceSnapshot>>,
    /// The id of each of that service's backends.
    ids: Arc<[BackendId]>,
    /// Its table is an earlier run's.
    is_adopted: bool,
    /// It begins to track flows, and the flow table may hold entries for its traffic already.
    inherits: bool,
}

pub struct Store {
    pub backend_ids: BackendIds,
    services: HashMap<ServiceAddress, InstalledService>,
    second_chances: HashMap<ServiceAddress, SecondChance>,
    space: Space,
    /// Rows that packets in flight may still read, oldest first.
    retired: Vec<Range<u32>>,
}

/// A change that has its ids and its rows. It is valid only until the store next changes.
pub struct Staged {
    /// Whether any service gains or loses a backend, or a source address.
    pub has_other_backends: bool,
    services: HashMap<ServiceAddress, InstalledService>,
    directory: DraftDirectory,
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
        let rows = waiting.filter_map(|InstalledService { service, ids, .. }| {
            let size = service.as_ref()?.config.pool.table_size.get();
            Some(SlotTable::new(size, ids.len(), |_| 0).extent().end)
        });
        rows.sum()
    }
}

impl Store {
    /// Carries on from whatever `maps` holds, which may be nothing.
    pub fn adopt(maps: &Maps) -> Self {
        let adopt = |layout| InstalledService { layout, is_adopted: true, ..Default::default() };
        let services: HashMap<_, _> =
            directory::read(maps).map(|(listener, layout)| (listener, adopt(layout))).collect();
        let used = services.values().flat_map(|installed| installed.layout.parts());
        let directory = Directory::published(maps.root_row());
        Self {
            backend_ids: BackendIds::adopt(maps),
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
        local: &HostAddresses,
    ) -> anyhow::Result<Staged> {
        let (now, mut space, mut services) = (maps.now(), self.space.clone(), HashMap::new());
        let taken: HashSet<_> =
            self.services.values().map(|old| old.layout.settings.number).collect();
        let mut free_numbers =
            (1..counters::SERVICE_NUMBERS as u16).filter(|number| !taken.contains(number));
        for service in &snapshot.services {
            let Some(mode) = ids::mode(service.config.mode()) else { continue };
            let listener = ids::listener(&service.config);
            let old = self.services.get(&listener).cloned().unwrap_or_default();
            let mut new =
                InstalledService { service: Some(service.clone()), inherits: false, ..old.clone() };
            let is_due = self.second_chances.get(&listener).is_some_and(|s| s.is_due(now));
            if is_due || !old.is_of(service) {
                let id_for = |backend: &crate::snapshot::BackendSnapshot| {
                    let (address, port) = (backend.address.ip().into(), backend.address.port());
                    self.backend_ids.id_for(
                        maps,
                        BackendIdentity { service: listener, address, port, mode },
                        now,
                    )
                };
                new.ids = service.backends.iter().map(id_for).collect::<Result<_, _>>()?;
                // Until its first checks are in, a service keeps the table that it had, or none.
                // A restart while DNS is down must not take that table away either.
                if !(service.starting || old.is_adopted && service.backends.is_empty()) {
                    new.is_adopted = false;
                    new.inherits = service.config.uses_flow_table()
                        && !old.layout.settings.flags.has(Flags::TRACKING)
                        && self.backend_ids.has_forwarded_traffic_for(maps, &listener);
                    let before = &old.layout.settings;
                    new.layout.settings =
                        lay_out(maps, &mut space, before, service, &new.ids, new.inherits);
                }
                new.layout.place_allow(maps, &mut space, &service.config);
            }
            new.layout.settings.number = match old.layout.settings.number {
                0 => free_numbers
                    .next()
                    .inspect(|&number| counters::reset_service(maps, number))
                    .unwrap_or(0),
                number => number,
            };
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
        let directory = DraftDirectory::new(&mut space, layouts, &snapshot.config, local);
        let is_same = |(listener, new): (_, &InstalledService)| {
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
                self.backend_ids.update(maps, listener, service, &new.ids, now);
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
                let standings = Standings::new(&self.backend_ids, listener, service, &new.ids);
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
            let goes_on = self.services.keys().any(|other| ids::overlap(other, &listener));
            self.backend_ids.retire(&listener, goes_on, now);
            changed.push(listener);
            self.second_chances.remove(&listener);
            self.retired.extend(removed.layout.parts());
        }

        self.retired.push(directory.publish(maps));
        maps.root_row().set_pauses_at(None);
        // Evict only now. The old table would have sent new flows to a backend that resets them.
        changed.iter().for_each(|listener| self.backend_ids.evict(maps, listener));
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
    pub fn tidy(&mut self, maps: &Maps, count: &FlowCount) {
        let slots = self.second_chances.values().flat_map(|second_chance| &second_chance.slots);
        let mut in_chains = vec![false; BackendId::COUNT as usize];
        slots.flat_map(|slot| slot.earlier()).for_each(|id| in_chains[usize::from(id.0)] = true);
        maps.root_row().set_swept_at(count.began);
        self.backend_ids.collect(maps, count, |id, known| {
            let adopted = self.services.get(&known.identity.service).is_some_and(|i| i.is_adopted);
            adopted || in_chains[usize::from(id.0)]
        });
    }

    /// How many of a service's slots wait to move, and how often one has forgotten an owner.
    pub fn chains(&self, listener: &ServiceAddress) -> Option<Chains> {
        self.second_chances.get(listener).map(SecondChance::report)
    }

    /// The number under which a service's drops are counted, or 0.
    pub fn number(&self, listener: &ServiceAddress) -> u16 {
        self.services.get(listener).map_or(0, |installed| installed.layout.settings.number)
    }

    pub fn listeners(&self) -> Vec<ServiceAddress> {
        self.services.keys().copied().collect()
    }

    /// Forgets a service's marks that have run out.
    pub fn age(&self, maps: &Maps, listener: &ServiceAddress) {
        if let Some(histories) =
            self.services.get(listener).and_then(|s| histories(maps, &s.layout.settings))
        {
            histories.age(maps, maps.now());
        }
    }

    /// Every backend that has an id, with its service's config if that is still served. Removed
    /// ones come first.
    pub fn backends(
        &self,
    ) -> impl Iterator<Item = (BackendId, &KnownBackend, Option<&config::ServiceConfig>)> {
        let backends = |removed| {
            self.backend_ids.backends().filter(move |(_, m)| m.retired.is_some() == removed)
        };
        backends(true).chain(backends(false)).map(|(id, known)| {
            let service =
                self.services.get(&known.identity.service).and_then(|i| i.service.as_ref());
            (id, known, service.map(|service| &*service.config))
        })
    }
}

impl InstalledService {
    fn sources(&self) -> Option<&[std::net::IpAddr]> {
        self.service.as_ref().map(|service| service.config.forwarding.source_addresses())
    }

    fn is_of(&self, service: &Arc<ServiceSnapshot>) -> bool {
        self.service.as_ref().is_some_and(|own| Arc::ptr_eq(own, service))
    }
}
