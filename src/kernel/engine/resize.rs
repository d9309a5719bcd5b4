//! Gives the flow tables the size that `flows` asks for, under live traffic.

use super::Engine;
use crate::kernel::{
    Capacity, SessionMove, TableSizes,
    flow_count::FlowCount,
    programs::{PROBE, TC, XDP},
};
use anyhow::{Context, ensure};
use maglev_packet::wire::BackendMode;

impl Engine {
    /// A table whose flows cannot be moved keeps its size, and that is an error.
    pub(super) fn resize_tables(&mut self) -> anyhow::Result<()> {
        let (flows, has) = (self.snapshot.config.packet.flows, self.capacity.tables);
        let wanted = TableSizes::new(flows, has.flows > 0, has.sessions > 0);
        if wanted == has {
            return Ok(());
        }
        let count = FlowCount::of_all_rows(self.maps());
        let [direct, nat] = [false, true].map(|is_nat| {
            let backends = self.store.backend_ids.backends();
            let of_mode =
                backends.filter(|(_, known)| (known.identity.mode == BackendMode::Nat) == is_nat);
            of_mode.map(|(id, _)| count.live(self.maps(), id)).sum::<u64>()
        });
        let tables = TableSizes {
            // Direct return's entries hold too little of their hash to be placed in another table.
            flows: if direct == 0 { wanted.flows } else { has.flows },
            sessions: if nat <= flows.into() { wanted.sessions } else { has.sessions },
        };
        if tables != has {
            self.replace_tables(Capacity { tables, ..self.capacity })?;
        }
        ensure!(
            tables.sessions == wanted.sessions,
            "NAT has {nat} open flows, which would not fit"
        );
        ensure!(
            tables.flows == wanted.flows,
            "direct return has {direct} open flows, which cannot be moved"
        );
        Ok(())
    }

    fn replace_tables(&mut self, capacity: Capacity) -> anyhow::Result<()> {
        let mut programs = self.load(&capacity)?;
        // The verifier is slow, so it runs before any new flow has to wait.
        for name in [TC, XDP, PROBE].into_iter().filter(|name| self.programs.is_verified(name)) {
            programs.get(name)?;
        }
        let barrier = programs.barrier.clone();
        let mut moving = (capacity.tables.sessions != self.capacity.tables.sessions)
            .then(|| SessionMove::begin(self.maps().clone(), programs.maps.clone()));
        if let Some(moving) = &mut moving {
            barrier.wait()?;
            moving.copy_again().context("NAT keeps its table")?;
        }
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
