//! Gives the flow tables the size that `flows` asks for, under live traffic.

use super::Engine;
use crate::kernel::{
    Capacity, SessionMove, TableSizes,
    flow_count::FlowCount,
    programs::{PROBE, TC, XDP},
};
use anyhow::ensure;
use maglev_packet::wire::BackendMode;
use std::sync::{Arc, Weak};

const DIRECT_IS_IN_USE: &str = "direct return has open flows, which cannot be moved";

impl Engine {
    /// Tries once for each config that is read. A table whose flows cannot be moved keeps its size.
    pub fn resize_tables(&mut self) {
        let config = Arc::downgrade(&self.snapshot.config);
        if !Weak::ptr_eq(&std::mem::replace(&mut self.sized_for, config), &self.sized_for)
            && let Err(error) = self.try_to_resize()
        {
            tracing::warn!(
                "`flows` is not in effect yet, and the next reload tries again: {error:#}"
            );
        }
    }

    fn try_to_resize(&mut self) -> anyhow::Result<()> {
        let has = self.capacity.tables;
        let wanted =
            TableSizes::new(self.snapshot.config.packet.flows, has.flows > 0, has.sessions > 0);
        let is_stuck = wanted.flows != has.flows && self.has_direct_flows();
        let tables = if is_stuck { TableSizes { flows: has.flows, ..wanted } } else { wanted };
        if tables != has {
            self.replace_tables(Capacity { tables, ..self.capacity })?;
        }
        ensure!(!is_stuck, DIRECT_IS_IN_USE);
        Ok(())
    }

    /// Direct return's entries hold too little of their flow's hash to be placed in another table.
    fn has_direct_flows(&self) -> bool {
        let (count, mut backends) =
            (FlowCount::of_all_rows(self.maps()), self.store.backend_ids.backends());
        backends.any(|(id, known)| {
            known.identity.mode != BackendMode::Nat && count.live(self.maps(), id) > 0
        })
    }

    fn replace_tables(&mut self, capacity: Capacity) -> anyhow::Result<()> {
        let mut programs = self.load(&capacity)?;
        // The verifier is slow, so it runs before any new flow has to wait.
        for name in [TC, XDP, PROBE].into_iter().filter(|name| self.programs.is_verified(name)) {
            programs.get(name)?;
        }
        let barrier = programs.barrier.clone();
        let mut moving = (capacity.tables.sessions != self.capacity.tables.sessions)
            .then(|| SessionMove::begin(self.maps().clone(), programs.maps.clone()))
            .transpose()?;
        if let Some(moving) = &mut moving {
            barrier.wait()?;
            moving.copy_again()?;
        }
        // A flow may have begun since the first look.
        ensure!(
            capacity.tables.flows == self.capacity.tables.flows || !self.has_direct_flows(),
            DIRECT_IS_IN_USE
        );
        // Freeing the old programs and their tables is slow too, so that comes last.
        let _old = self.switch_to(programs, capacity);
        let wanted = self.wanted(&self.snapshot);
        let attached = self.keep_programs(&wanted);
        let waited = barrier.wait();
        moving.into_iter().for_each(SessionMove::finish);
        self.steer();
        self.store.backend_ids.has_connections_to_end = true;
        let mut faults = attached?;
        faults.extend(self.keep_addresses(&wanted));
        self.settle(wanted, faults);
        waited
    }
}
