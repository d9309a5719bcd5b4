//! What flows the store holds: for judging a change, and after a time with no daemon.

use super::{Store, ids, layout};
use crate::{
    config::{
        ForwardMode, HashOn, Protocol,
        affinity::{Affinity, FlowNeeds, SlotMapping, Usage},
    },
    kernel::{Maps, flow_count::FlowCount, maps},
};
use maglev_packet::state::{
    Arrays, Map, ServiceAddress,
    flows::{self, Overdue},
    service::{Flags, ServiceSettings},
};
use std::net::SocketAddr;

/// In seconds: beyond the longest idle timeout.
pub const LONGEST_FLOW: u32 = 25 * 3600;

impl Store {
    /// The published services, each with the settings that its open flows depend on.
    pub fn serving(&self) -> Vec<FlowNeeds> {
        let services = self.services.iter().filter(|(_, i)| i.layout.settings.table.size != 0);
        let serving = |(listener, installed): (&ServiceAddress, &super::InstalledService)| {
            let ServiceSettings { flags, table, chains, .. } = installed.layout.settings;
            let by_source = flags.has(Flags::HASH_ON_SOURCE);
            let hash_on = if by_source { HashOn::Source } else { HashOn::FiveTuple };
            let slots = SlotMapping { count: table.size, hash_on };
            let affinity = match chains {
                1.. => Affinity::Chain(slots),
                _ if flags.has(Flags::NAT) => Affinity::Session,
                _ if flags.has(Flags::TRACKING) => Affinity::Entry(slots),
                _ => Affinity::Slot,
            };
            let modes = self.backend_ids.of(listener).map(|(_, known)| known.forward());
            let mut modes =
                modes.filter(|mode| (*mode == ForwardMode::Nat) == flags.has(Flags::NAT));
            let is_tcp = listener.protocol == Protocol::Tcp as u8;
            FlowNeeds {
                listener: crate::config::Listener {
                    address: SocketAddr::new(listener.address.into(), listener.port),
                    protocol: if is_tcp { Protocol::Tcp } else { Protocol::Udp },
                },
                mode: modes.next().unwrap_or(ForwardMode::Nat),
                affinity,
            }
        };
        services.map(serving).collect()
    }

    /// Where flows are not counted, a service that has carried a packet may have some.
    pub fn usage(&self, maps: &Maps, count: &FlowCount, service: &FlowNeeds) -> Usage {
        let listener = ids::listener_at(service.listener.address, service.listener.protocol);
        let Some(installed) = self.services.get(&listener) else { return Usage::Idle };
        let (settings, now) = (&installed.layout.settings, maps.now());
        let has_flows = if settings.flags.has(Flags::NAT.or(Flags::TRACKING)) {
            self.backend_ids.of(&listener).any(|(id, _)| count.live(maps, id) > 0)
        } else {
            let has_lapsed =
                maps.root_row().pauses_at().is_some_and(|at| at + settings.idle_timeout < now);
            !has_lapsed && self.backend_ids.has_forwarded_traffic_for(maps, &listener)
        };
        let has_moved = layout::histories(maps, settings).is_some_and(|all| all.any_is_marked(now));
        match (has_flows, has_moved) {
            (false, _) => Usage::Idle,
            (true, false) => Usage::OnTheirSlots,
            (true, true) => Usage::InUse,
        }
    }

    /// Clears what expired while no daemon swept, and would seem alive since its time has wrapped.
    /// If the kernel `was_forwarding` meanwhile, some flows are alive.
    pub fn catch_up(&self, maps: &Maps, was_forwarding: bool) {
        let (swept_at, now) = (maps.root_row().swept_at(), maps.now());
        if swept_at != 0 && now - swept_at > LONGEST_FLOW {
            if was_forwarding {
                flows::sweep(maps, maps.words(Map::Flows), Overdue::Clear, |_, _| {});
            } else {
                maps::fill(maps.words(Map::Flows), std::iter::repeat(0));
            }
            for settings in self.services.values().map(|installed| &installed.layout.settings) {
                layout::clear_history(maps, settings);
                layout::mark_moves(maps, settings, settings, was_forwarding, now);
            }
        }
        if swept_at == 0 || now - swept_at > LONGEST_FLOW {
            maps.root_row().set_swept_at(now);
        }
    }
}
