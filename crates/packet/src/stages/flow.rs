//! A packet together with its service: what choosing a backend starts from, in every mode.

use crate::state::directory::Directory;
use crate::state::service::{OwnedSlot, ServiceRow};
use crate::state::{Arrays, Root};
use crate::wire::parse::Packet;

pub(super) struct PacketFlow<'a> {
    pub packet: &'a Packet,
    pub service: ServiceRow<'a>,
    pub root: Root<'a>,
    /// The hash that places the flow in the flow tables.
    pub key: u64,
}

impl<'a> PacketFlow<'a> {
    /// Looks for the service of `packet`.
    #[inline(always)]
    pub fn find(arrays: &'a impl Arrays, packet: &'a Packet) -> Option<Self> {
        let root = arrays.root()?;
        let (_, service) = Directory::published(root).find(arrays, &packet.tuple)?;
        Some(Self { packet, service, root, key: packet.tuple.key(root.secret(), packet.family) })
    }

    /// For a packet whose service was found already, in arena row `service`.
    #[inline(always)]
    pub fn at(arrays: &'a impl Arrays, packet: &'a Packet, service: u32, key: u64) -> Option<Self> {
        Some(Self { packet, service: ServiceRow::at(arrays, service)?, root: arrays.root()?, key })
    }

    #[inline(always)]
    pub fn slot(&self, arrays: &impl Arrays) -> OwnedSlot {
        self.service.slot_of(arrays, self.packet)
    }
}
