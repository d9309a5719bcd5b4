//! Writes the table and the chains of a service with second chance.

use super::{
    InstalledService, extents,
    ids::BackendIds,
    owners::{SlotOwners, Standing, Wait},
};
use crate::{
    kernel::{Maps, maps},
    plane::Chains,
    snapshot::ServiceSnapshot,
};
use maglev_packet::state::{
    ServiceAddress,
    backend::{BackendId, KeptFlows},
    chain::{self, Chain},
    service::ServiceSettings,
};
use std::{collections::HashMap, time::Duration};

/// How long balancers may differ over a change, beyond what their health checks add.
const SKEW: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct SecondChance {
    pub slots: Vec<SlotOwners>,
    /// When the slots that are waiting may move.
    pub settles_at: Option<u32>,
    /// How often a slot has forgotten an owner for lack of room.
    pub overflows: u64,
    /// The slots know of owners that packets do not name yet.
    pub has_news: bool,
    moving: u64,
}

impl SecondChance {
    /// Carries on from what packets are being told now.
    pub fn adopt(maps: &Maps, settings: &ServiceSettings) -> Self {
        let slot = |index| {
            let mut slot = SlotOwners::default();
            slot.owner = settings.table.owner(maps, index);
            if settings.chains != 0 {
                let chain = Chain::of(maps, settings.chains, index);
                let mut ids: Vec<_> = chain.ids().collect();
                let doubtful = ids.split_off(ids.len().saturating_sub(chain.doubtful()));
                let next = if chain.names_next() { ids.pop() } else { None };
                // The chain does not say how recent the doubtful ones are. As the latest, they are
                // the last to be forgotten.
                slot.remember(doubtful.into_iter().chain(ids), |_| Standing::NotServing);
                slot.named = next.unwrap_or_default();
            }
            slot
        };
        Self { slots: (0..settings.table.size).map(slot).collect(), ..Self::default() }
    }

    pub fn is_due(&self, now: u32) -> bool {
        self.has_news || self.settles_at.is_some_and(|at| at <= now)
    }

    pub fn report(&self) -> Chains {
        Chains { moving_slots: self.moving, forgotten_owners: self.overflows }
    }

    pub fn write(
        &mut self,
        maps: &Maps,
        standings: &Standings,
        new: &InstalledService,
        service: &ServiceSnapshot,
        now: u32,
    ) {
        let standing = |id| standings.of(id);
        let wait = match self.settles_at {
            None => Wait::Idle,
            Some(at) if at > now => Wait::Running,
            Some(_) => Wait::Over,
        };
        self.slots.resize(new.layout.settings.table.size as usize, SlotOwners::default());
        let [table, _, _, chains] = extents(&new.layout.settings).map(|rows| maps.arena(rows));
        let (mut ids, before) = (Vec::new(), self.overflows);
        let places = chains.chunks(chain::WORDS_PER_SLOT);
        for ((index, slot), place) in self.slots.iter_mut().enumerate().zip(places) {
            let wanted =
                service.slots().get(index).map_or(BackendId::NONE, |&n| new.ids[usize::from(n)]);
            self.overflows += u64::from(slot.follow(wanted, wait, standing));
            let walk = service.table.iter().flat_map(|table| table.walk(index as u64));
            let mut serving = walk.filter(|&n| service.backends[n].serving).map(|n| new.ids[n]);
            let successor = serving.find(|&id| id != slot.owner).unwrap_or(BackendId::NONE);
            slot.chain(successor, standing, &mut ids);
            // An agent passes a packet on in the outer header that it came in.
            let first = ids
                .first()
                .copied()
                .filter(|_| slot.owner == BackendId::NONE)
                .unwrap_or(slot.owner);
            ids.retain(|&id| maps.backend(id).family() == maps.backend(first).family());
            let doubtful = ids.iter().filter(|&&id| standing(id) > Standing::NotServing).count();
            let names_next = ids.contains(&slot.named) && slot.earlier().all(|id| id != slot.named);
            maps::fill(place, chain::pack(slot.owner, &ids, doubtful, names_next));
        }
        // A slot's owner serves, so it is among the service's backends, or nobody has any slot.
        let places: HashMap<_, u16> = new.ids.iter().copied().zip(0..).collect();
        let owners: Vec<_> =
            self.slots.iter().filter_map(|slot| places.get(&slot.owner).copied()).collect();
        new.layout.settings.table.write(table, &new.ids, &owners);

        let checks =
            service.config.pool.health.as_ref().map_or(Duration::ZERO, |health| health.interval);
        // The clock counts whole seconds, so one more makes sure of the wait.
        let end = now + (SKEW + checks).as_secs() as u32 + 1;
        let running = self.settles_at.filter(|_| wait == Wait::Running);
        self.moving = self.slots.iter().filter(|slot| slot.is_waiting()).count() as u64;
        self.settles_at = (self.moving > 0).then(|| running.unwrap_or(end));
        self.has_news = false;
        if self.overflows > before {
            let (name, count) = (&service.config.name, self.overflows - before);
            tracing::warn!(
                "service {name:?}: {count} slots have had more owners than a packet can name, \
                 so flows on the oldest may break"
            );
        }
    }
}

/// The standing of every id.
pub struct Standings(Vec<Standing>);

impl Standings {
    pub fn new(
        backend_ids: &BackendIds,
        listener: &ServiceAddress,
        service: &ServiceSnapshot,
        ids: &[BackendId],
    ) -> Self {
        let mut all = vec![Standing::Gone; BackendId::COUNT as usize];
        let listed: HashMap<_, _> = ids.iter().zip(&service.backends).collect();
        for (id, known) in backend_ids.of(listener) {
            all[usize::from(id.0)] = match listed.get(&id) {
                _ if known.kept_flows == KeptFlows::Nothing => Standing::Gone,
                Some(backend) if backend.serving => Standing::Serving,
                _ if service.is_silent(known.address()) => Standing::Silent,
                Some(backend) if backend.down => Standing::Down,
                Some(_) => Standing::NotServing,
                None => Standing::Removed,
            };
        }
        Self(all)
    }

    pub fn of(&self, id: BackendId) -> Standing {
        self.0[usize::from(id.0)]
    }
}
