//! How a packet path begins, with whatever an earlier run left, and how it ends.

use super::Engine;
use crate::{
    config::{
        Config,
        affinity::{self, Usage},
    },
    host::{Interfaces, announce::Announcer, netlink::Netlink},
    kernel::{
        Capacity, Steering, agent,
        attach::{self, Attachments, HostView},
        flow_count::{FlowCount, FlowCounter},
        maps,
        pinned::{self, PinnedMaps},
        pins::{InUse, Pins},
        programs::{self, Programs},
        sessions,
        store::{self, Store},
    },
};
use anyhow::Context;
use maglev_packet::state::{Arrays, Map};
use std::{cell::LazyCell, collections::BTreeSet, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

impl Engine {
    /// Takes over whatever an earlier run left. Nothing is attached until [`Self::apply`].
    pub fn start(config: &Config, steering: Arc<Steering>) -> anyhow::Result<Self> {
        programs::check_privileges()?;
        let (config, netlink) = (config.packet.clone(), Netlink::open()?);
        let interfaces = Interfaces::read(&netlink)?;
        let pins = Pins::open(config.pin_dir.as_deref())?;
        pins.clear_abandoned();
        let attached = attach::find_attached(&netlink, &interfaces, Some(&pins));
        if let Some((name, id)) = attached
            && let Err(error) = pinned::follow_program(&pins, name, id)
            && !pinned::holds_flows(&pins)
        {
            return Err(error.context(
                "an earlier run's packet path is attached, and its pins are not under `pin_dir`. \
                 Put that key back, or end its flows with `maglev detach`",
            ));
        }

        let found = PinnedMaps::open(&pins)?;
        let mut capacity = Capacity::of(|map| found.rows(map));
        capacity.cpus = capacity.cpus.max(programs::cpus()?);
        let programs = Programs::load(&capacity, &pins)?;
        // An earlier run's checks are over. Wait for any packet that still reads its retired tables.
        maps::fill(programs.maps.words(Map::Probes), std::iter::repeat(0));
        if capacity.arena_rows > 1 {
            programs.barrier.wait()?;
        }
        let mut store = Store::adopt(&programs.maps);
        store.catch_up(
            &programs.maps,
            attached.is_some() && programs.maps.root_row().pauses_at().is_none(),
        );
        store.backend_ids.random_ports = true;
        store.backend_ids.has_connections_to_end = attached.is_some();
        let host = HostView { netlink: &netlink, interfaces: &interfaces, pins: &pins };
        Ok(Self {
            attachments: Attachments::choose(&host, &config),
            is_inherited: attached.is_some() || !store.listeners().is_empty(),
            snapshot: Arc::default(),
            faults: Vec::new(),
            errors: sessions::IcmpErrors::adopt(&programs.maps, &store),
            flow_counter: FlowCounter::new(programs.maps.clone(), false).into(),
            sized_for: Default::default(),
            hops: Default::default(),
            announcer: Announcer::default(),
            compared_with: None,
            addresses: Default::default(),
            config,
            steering,
            programs,
            store,
            capacity,
            pins,
            netlink,
            interfaces,
        })
    }

    /// For a config that has no service for the packet path. Finds a packet path that must be
    /// removed: one that an earlier run of this balancer left, or one that would take its traffic.
    pub fn leftover(config: &Config, steering: Arc<Steering>) -> anyhow::Result<Option<Self>> {
        // A proxy must also run where there is no netlink, and then there is no packet path.
        let is_attached = Netlink::open().is_ok_and(|netlink| {
            let interfaces = Interfaces::read(&netlink).unwrap_or_default();
            attach::find_attached(&netlink, &interfaces, None).is_some()
                || interfaces.iter().any(|interface| interface.xdp.is_some())
                    && Pins::holds_xdp(config.packet.pin_dir.as_deref())
        });
        if !is_attached {
            return Ok(None);
        }
        if programs::check_privileges().is_err() {
            tracing::warn!(
                "a packet path is attached on this host, and takes its services' traffic first. \
                 If no balancer runs it any more, run `maglev detach` as root"
            );
            return Ok(None);
        }
        let engine = match Self::start(config, steering) {
            Err(error) if error.is::<InUse>() => return Ok(None),
            engine => engine?,
        };
        let is_ours = [0, owner(config)].contains(&engine.maps().root_row().owner());
        let is_in_the_way =
            affinity::keeps_flows(&engine.store.serving(), config, |_| Usage::InUse).is_err();
        Ok((is_ours || is_in_the_way).then_some(engine))
    }

    /// Fails if `config` would break the flows that an earlier run left.
    pub fn check_inheritance(&self, config: &Config) -> anyhow::Result<()> {
        let count = LazyCell::new(|| FlowCount::of_all_rows(self.maps()));
        affinity::keeps_flows(&self.store.serving(), config, |service| self.usage(&count, service))
            .context("the kernel holds flows of an earlier run, which `maglev detach` would end")
    }

    /// Notes whose packet path this is, now that it serves that balancer's config.
    pub(super) fn claim(&self, config: &Config) {
        self.maps().root_row().set_owner(owner(config));
        self.pins.set_stopped(false);
    }

    /// Takes no more flows. Those that are open go on for `shutdown_timeout`, with no daemon.
    /// After that their packets are dropped, and not left for the host to answer with resets, so
    /// that the next start can resume them.
    pub fn stop(self) -> anyhow::Result<()> {
        // A start that fails must not end the forwarding that it found.
        if self.is_inherited {
            return Ok(());
        }
        let count = FlowCount::of_all_rows(self.maps());
        if self.store.serving().iter().all(|service| self.usage(&count, service) == Usage::Idle) {
            return clear(&self.netlink, self.pins);
        }
        let removed = remove_addresses(&self.netlink, &Interfaces::read(&self.netlink)?);
        let grace = self.snapshot.config.proxy.shutdown_timeout.as_secs() as u32;
        self.maps().root_row().set_pauses_at(Some(self.maps().now() + grace));
        store::stop(self.maps());
        self.pins.set_stopped(true);
        removed
    }

    /// Ends every flow and leaves nothing behind, since no service is left for the packet path.
    pub fn retire(mut self) -> anyhow::Result<()> {
        self.steering.set(None);
        let maps = self.programs.maps.clone();
        for listener in self.store.listeners() {
            self.store.backend_ids.retire(&listener, false, maps.now());
            self.store.backend_ids.evict(&maps, &listener);
        }
        sessions::end_evicted(&maps);
        clear(&self.netlink, self.pins)
    }
}

/// Balancers on one host differ in their control sockets.
fn owner(config: &Config) -> u32 {
    (xxhash_rust::xxh64::xxh64(config.admin.socket.as_os_str().as_bytes(), 0) as u32).max(1)
}

fn remove_addresses(netlink: &Netlink, interfaces: &Interfaces) -> anyhow::Result<()> {
    Announcer::default().keep(netlink, interfaces, &BTreeSet::new()).pop().map_or(Ok(()), Err)
}

/// Takes our addresses, programs and pins off the host.
fn clear(netlink: &Netlink, pins: Pins) -> anyhow::Result<()> {
    let interfaces = &Interfaces::read(netlink)?;
    remove_addresses(netlink, interfaces)?;
    attach::detach(&HostView { netlink, interfaces, pins: &pins }, |_, _| false)?;
    pins.clear()
}

/// Clears all that a balancer or an agent has left in this network namespace.
pub fn detach(pin_dir: Option<&Path>) -> anyhow::Result<()> {
    programs::check_privileges()?;
    let netlink = Netlink::open()?;
    clear(&netlink, Pins::open(pin_dir)?)?;
    agent::detach(&netlink, &Interfaces::read(&netlink)?)
}
