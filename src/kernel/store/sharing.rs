//! Slots' earlier owners, as a balancer tells them to its peers and its operator.

use super::{
    Store, ids,
    second_chance::{SecondChance, Standings},
};
use crate::{
    config::{self, HashOn, Name},
    kernel::Maps,
};
use anyhow::{Context, ensure};
use maglev_packet::{
    state::{
        Arrays,
        backend::{BackendId, BackendIdentity, KeptFlows},
        chain::{self, Chain},
    },
    wire::BackendMode,
};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, net::SocketAddr};

/// The backends that may hold flows of each of a service's slots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedOwners {
    pub listen: SocketAddr,
    pub hash_on_source: bool,
    pub backends: Vec<SocketAddr>,
    /// Indices into `backends`: the owner, then earlier ones from the latest.
    pub slots: Vec<Vec<u16>>,
}

impl Store {
    /// What a service with second chance remembers, once it has a table of its own.
    pub fn owners(&self, maps: &Maps, service: &config::ServiceConfig) -> Option<SharedOwners> {
        let listener = ids::listener(service);
        let backends = self.backend_ids.of(&listener);
        let backends =
            backends.filter(|(id, _)| maps.backend(*id).kept_flows() != KeptFlows::Nothing);
        let (ids, backends): (Vec<_>, _) = backends.map(|(id, m)| (id, m.address())).unzip();
        let index: HashMap<BackendId, u16> = ids.into_iter().zip(0..).collect();
        let slots = self.second_chances.get(&listener)?.slots.iter().map(|slot| {
            let owners = [slot.owner].into_iter().chain(slot.earlier());
            owners.filter_map(|id| index.get(&id).copied()).collect()
        });
        let hash_on_source = service.pool.hash_on == HashOn::Source;
        Some(SharedOwners {
            listen: service.listener.address,
            hash_on_source,
            backends,
            slots: slots.collect(),
        })
    }

    /// The backends that a slot's packets try, in order.
    pub fn chain(&self, maps: &Maps, service: &config::ServiceConfig, hash: u64) -> Vec<Name> {
        let installed = self.services.get(&ids::listener(service));
        let Some(settings) = installed.map(|i| i.layout.settings).filter(|s| s.chains != 0) else {
            return Vec::new();
        };
        let slot = (hash % u64::from(settings.table.size)) as u32;
        let owner = settings.table.owner(maps, slot);
        let ids = [owner].into_iter().chain(Chain::of(maps, settings.chains, slot).ids());
        ids.filter_map(|id| Some(self.backend_ids.get(id)?.name.clone())).collect()
    }

    /// Adds a peer's owners to those remembered. Packets name them from the next publication.
    pub fn learn(
        &mut self,
        maps: &Maps,
        service: &config::ServiceConfig,
        theirs: &SharedOwners,
    ) -> anyhow::Result<()> {
        let listener = ids::listener(service);
        let installed = self.services.get(&listener).and_then(|i| Some((i.service.as_ref()?, i)));
        let ((current, installed), state): (_, &mut SecondChance) = installed
            .zip(self.second_chances.get_mut(&listener))
            .context("it has no chains here any more")?;
        ensure!(
            theirs.listen == service.listener.address
                && theirs.slots.len() == state.slots.len()
                && theirs.hash_on_source == (service.pool.hash_on == HashOn::Source),
            "its `listen`, `table_size` or `hash_on` differs from this balancer's"
        );
        let mut named = vec![false; theirs.backends.len()];
        for owners in &theirs.slots {
            ensure!(owners.len() <= chain::MAX_LEN + 1, "a slot has too many owners");
            for &index in owners {
                *named.get_mut(usize::from(index)).context("a slot names no listed backend")? =
                    true;
            }
        }
        let id_for = |(backend, named): (&SocketAddr, bool)| {
            let (address, port) = (backend.ip().into(), backend.port());
            let identity =
                BackendIdentity { service: listener, address, port, mode: BackendMode::Gue };
            if named {
                self.backend_ids.id_for(maps, identity, maps.now())
            } else {
                Ok(BackendId::NONE)
            }
        };
        let ids: Vec<_> =
            theirs.backends.iter().zip(named).map(id_for).collect::<Result<_, _>>()?;
        let standings = Standings::new(&self.backend_ids, &listener, current, &installed.ids);
        for (slot, owners) in state.slots.iter_mut().zip(&theirs.slots) {
            let owners = owners.iter().map(|&index| ids[usize::from(index)]);
            state.overflows += u64::from(slot.remember(owners, |id| standings.of(id)));
        }
        state.has_news = true;
        Ok(())
    }
}
