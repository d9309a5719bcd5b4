//! Compares the host with what the packet path needs of it, and repairs the difference.
//!
//! Nothing here relies on what was done before: each pass asks the kernel again. A pass runs when
//! the kernel reports a change, and every second or two for what it does not report.

use super::{Engine, HostNeeds};
use crate::{
    host::{self, Interfaces, netlink::HostChange},
    kernel::{attach::HostView, programs},
    plane::Fault,
};
use maglev_packet::state::Arrays;

impl Engine {
    /// One pass. Routes are looked up again only if `news` says that they may have changed.
    pub fn repair(&mut self, news: HostChange) -> anyhow::Result<()> {
        if news == HostChange::Neighbours {
            return self.follow_neighbours();
        }
        let snapshot = self.snapshot.clone();
        self.interfaces = Interfaces::read(&self.netlink)?;
        if news == HostChange::Anything {
            self.hops.route(
                &self.netlink,
                &self.interfaces,
                &self.store.backend_ids,
                &snapshot,
                true,
            );
            self.follow_neighbours()?;
        }
        self.hops.solicit(&self.netlink);
        let wanted = self.wanted(&snapshot);
        let mut faults = self.keep_programs(&wanted)?;
        faults.extend(self.keep_addresses(&wanted));
        self.settle(wanted, faults);
        let is_stale = self.addresses != self.addresses_under(&snapshot)
            || self.capacity.cpus < programs::cpus()?
            || self.store.is_due(self.maps().now());
        if is_stale { self.apply(&snapshot) } else { Ok(()) }
    }

    fn follow_neighbours(&mut self) -> anyhow::Result<()> {
        self.hops.read_neighbours(&self.netlink)?;
        self.write_hops();
        Ok(())
    }

    /// Keeps the programs attached and pinned, and tells them which ports are the host's.
    pub(super) fn keep_programs(&mut self, wanted: &HostNeeds) -> anyhow::Result<Vec<Fault>> {
        if self.capacity.tables.sessions > 0 {
            let (first, last) = host::own_ports()?;
            self.maps().root_row().set_host_ports(first, last);
        }
        let pinning = self.pins.repair().and_then(|()| self.programs.pin_maps(&self.pins));
        let interfaces = Interfaces::read(&self.netlink)?;
        let view = HostView { netlink: &self.netlink, interfaces: &interfaces, pins: &self.pins };
        let mut faults =
            self.attachments.keep(&view, &mut self.programs, &wanted.exits, wanted.probes);
        let is_whole = faults.iter().all(|fault| !fault.refuses_start);
        if is_whole && self.compared_with.as_ref().is_none_or(|old| old.probes != wanted.probes) {
            self.attachments.prune(&view, wanted.probes)?;
        }
        let pinning = pinning.and_then(|()| {
            self.attachments.repair_pins(&mut self.programs, &self.pins, wanted.probes)
        });
        let about = |error: anyhow::Error| error.context("flows would not survive a restart");
        faults.extend(pinning.err().map(|error| Fault::warning(&about(error))));
        Ok(faults)
    }

    pub(super) fn keep_addresses(&mut self, wanted: &HostNeeds) -> Vec<Fault> {
        let errors = match Interfaces::read(&self.netlink) {
            Ok(interfaces) => self.announcer.keep(&self.netlink, &interfaces, &wanted.announced),
            Err(error) => vec![error.into()],
        };
        errors.iter().map(Fault::outage).collect()
    }

    /// Notes the outcome of a comparison.
    pub(super) fn settle(&mut self, wanted: HostNeeds, faults: Vec<Fault>) {
        (self.compared_with, self.faults) = (Some(wanted), faults);
    }
}
