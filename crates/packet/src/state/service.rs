//! A service's entry in the directory.
//!
//! ```text
//!    63        48 47        32 31                     0
//! 0 │            IP address, first half                │
//! 1 │            IP address, second half               │
//! 2 │  number    │   flags    │  port and protocol     │
//! 3 │  the table: see `SlotTable::pack`                │
//! 4 │  idle timeout           │  row of the history    │
//! 5 │ IPv6 count │ IPv4 count │  row of the sources    │
//! 6 │  the table              │  row of the chains     │
//! 7 │  the table                                       │
//! ```
//!
//! An entry of [`Extras`] has the same layout. Its table and history are the earlier ones, its idle
//! timeout says when they lapse, and its word 5 locates the list of `allow`.

use super::backend::BackendId;
use super::maps::{Arrays, Map};
use super::service_address::{DirectoryKey, ServiceAddress};
use super::slots::SlotTable;
use super::words::{Bits, HIGH, LOW, Row};
use crate::access::Word;
use crate::hash::HashOn;
use crate::wire::parse::Packet;
use crate::wire::{Address, Family, Tuple};

/// A service's options, and the arena rows at which its parts start (0 for none).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceSettings {
    pub flags: Flags,
    /// The number under which its drops are counted, or 0.
    pub number: u16,
    pub table: SlotTable,
    pub history: u32,
    /// In seconds.
    pub idle_timeout: u32,
    /// Source addresses, two words each: first the IPv4 ones, then the IPv6 ones.
    pub sources: u32,
    pub source_counts: [u16; 2],
    pub chains: u32,
}

/// What only some services have. It stands in a second entry of the directory, which is read only
/// where a flag of the service's own entry calls for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    pub allow: AllowEdges,
    pub earlier: Earlier,
}

/// Where a service's `allow` lies in the arena. The default allows nobody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AllowEdges {
    /// The arena row of the edges, which take two words each.
    pub start: u32,
    pub edges: u32,
}

/// The table from before a new `table_size` or `hash_on`. Handshakes that began then still need it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Earlier {
    pub table: SlotTable,
    pub history: u32,
    pub by_source: bool,
    /// The second at which it lapses.
    pub until: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(u16);

impl Flags {
    pub const TRACKING: Self = Self(1);
    pub const HASH_ON_SOURCE: Self = Self(2);
    pub const NAT: Self = Self(4);
    pub const PRESERVE_CLIENT: Self = Self(8);
    /// The host holds the address, and answers pings to it.
    pub const LOCAL: Self = Self(16);
    /// No source address is the host's, so NAT may use the host's ports too.
    pub const OWN_SOURCES: Self = Self(32);
    /// Only the clients in its [`Extras::allow`] are served.
    pub const ALLOW: Self = Self(64);
    /// It has an [`Extras::earlier`] table.
    pub const EARLIER: Self = Self(128);
    /// The entry has no table. It says that these packets are the host's.
    pub const HOST: Self = Self(256);
    /// The daemon has exited, so only flows that are open are forwarded.
    pub const STOPPED: Self = Self(512);
    /// The host holds the address only for the services, so it gets no other packet for it.
    pub const ANNOUNCED: Self = Self(1024);

    #[must_use]
    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[must_use]
    pub const fn with(self, flag: Self, on: bool) -> Self {
        Self(if on { self.0 | flag.0 } else { self.0 & !flag.0 })
    }

    #[inline(always)]
    pub const fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

/// An entry of the directory.
#[derive(Clone, Copy)]
pub struct ServiceRow<'a>(pub &'a Row<8>);

impl<'a> ServiceRow<'a> {
    pub(super) const ADDRESS: usize = 0;
    pub(super) const KEY_AND_FLAGS: usize = 2;
    const TABLE: usize = 3;
    const HISTORY_AND_TIMEOUT: usize = 4;
    const SOURCES: usize = 5;
    /// In an entry of extras.
    const ALLOW: usize = 5;
    const CHAINS_AND_LIST: usize = 6;
    const SHAPE: usize = 7;
    const NUMBER: Bits = Bits::new(48, 16);
    const V4_SOURCES: Bits = Bits::new(32, 16);
    const V6_SOURCES: Bits = Bits::new(48, 16);

    /// The entry in arena row `index`, where 0 stands for none.
    #[inline(always)]
    pub(crate) fn at(arrays: &'a impl Arrays, index: u32) -> Option<Self> {
        if index == 0 { None } else { arrays.row(Map::Arena, index).map(Self) }
    }

    pub fn write(self, key: &DirectoryKey, settings: &ServiceSettings) {
        let [v4, v6] = settings.source_counts;
        key.address.store(self.0, Self::ADDRESS);
        self.0[Self::KEY_AND_FLAGS]
            .set(key.rest | HIGH.put(settings.flags.0) | Self::NUMBER.put(settings.number));
        let [table, shape, list] = settings.table.pack();
        self.0[Self::TABLE].set(table);
        self.0[Self::SHAPE].set(shape);
        self.0[Self::HISTORY_AND_TIMEOUT]
            .set(LOW.put(settings.history) | HIGH.put(settings.idle_timeout));
        self.0[Self::SOURCES]
            .set(LOW.put(settings.sources) | Self::V4_SOURCES.put(v4) | Self::V6_SOURCES.put(v6));
        self.0[Self::CHAINS_AND_LIST].set(LOW.put(settings.chains) | list);
    }

    /// The earlier table is laid out as a service's own, so that the same code reads it.
    pub fn write_extras(self, key: &DirectoryKey, extras: &Extras) {
        let Earlier { table, history, by_source, until } = extras.earlier;
        let flags = Flags::default().with(Flags::HASH_ON_SOURCE, by_source);
        self.write(
            key,
            &ServiceSettings {
                flags,
                table,
                history,
                idle_timeout: until,
                ..ServiceSettings::default()
            },
        );
        self.0[Self::ALLOW].set(LOW.put(extras.allow.start) | HIGH.put(extras.allow.edges));
    }

    pub fn extras(self) -> Extras {
        let (table, history, until) = (self.table(), self.history(), self.until());
        let by_source = self.flags().has(Flags::HASH_ON_SOURCE);
        Extras { allow: self.allow(), earlier: Earlier { table, history, by_source, until } }
    }

    /// Of an entry of extras: [`Earlier::until`].
    #[inline(always)]
    pub(crate) fn until(self) -> u32 {
        self.idle_timeout()
    }

    /// Adds a flag to an entry that is in use.
    pub fn raise(self, flag: Flags) {
        self.0[Self::KEY_AND_FLAGS].set(self.0[Self::KEY_AND_FLAGS].get() | HIGH.put(flag.0));
    }

    #[inline(always)]
    pub(crate) fn allow(self) -> AllowEdges {
        let word = self.0[Self::ALLOW].get();
        AllowEdges { start: LOW.of(word) as u32, edges: HIGH.of(word) as u32 }
    }

    #[inline(always)]
    pub fn listener(self) -> ServiceAddress {
        ServiceAddress::unpack(
            Address::load(self.0, Self::ADDRESS),
            self.0[Self::KEY_AND_FLAGS].get(),
        )
    }

    pub fn settings(self) -> ServiceSettings {
        ServiceSettings {
            flags: self.flags(),
            number: self.number(),
            table: self.table(),
            history: self.history(),
            idle_timeout: self.idle_timeout(),
            sources: LOW.of(self.0[Self::SOURCES].get()) as u32,
            source_counts: [Family::V4, Family::V6].map(|of| self.source_count(of) as u16),
            chains: self.chains(),
        }
    }

    #[inline(always)]
    pub fn flags(self) -> Flags {
        Flags(HIGH.of(self.0[Self::KEY_AND_FLAGS].get()) as u16)
    }

    #[inline(always)]
    pub(crate) fn number(self) -> u16 {
        Self::NUMBER.of(self.0[Self::KEY_AND_FLAGS].get()) as u16
    }

    #[inline(always)]
    pub(crate) fn history(self) -> u32 {
        LOW.of(self.0[Self::HISTORY_AND_TIMEOUT].get()) as u32
    }

    #[inline(always)]
    pub(crate) fn idle_timeout(self) -> u32 {
        HIGH.of(self.0[Self::HISTORY_AND_TIMEOUT].get()) as u32
    }

    #[inline(always)]
    pub(crate) fn chains(self) -> u32 {
        self.0[Self::CHAINS_AND_LIST].get() as u32
    }

    #[inline(always)]
    pub(crate) fn table(self) -> SlotTable {
        SlotTable::unpack(
            [Self::TABLE, Self::SHAPE, Self::CHAINS_AND_LIST].map(|word| self.0[word].get()),
        )
    }

    #[inline(always)]
    pub(crate) fn source_count(self, family: Family) -> u32 {
        let word = self.0[Self::SOURCES].get();
        family.pick(Self::V4_SOURCES.of(word), Self::V6_SOURCES.of(word)) as u32
    }

    /// The `n`th source address of `family`, going round, if the service lists any.
    #[inline(always)]
    pub(crate) fn source(self, arrays: &impl Arrays, family: Family, n: u32) -> Option<&Row<2>> {
        let start = LOW.of(self.0[Self::SOURCES].get()) as u32;
        if start == 0 {
            return None;
        }
        core::hint::cold_path();
        let first = family.pick(0, self.source_count(Family::V4));
        arrays.arena_pair(start, first + n.checked_rem(self.source_count(family))?)
    }

    /// The slot of a flow, and who owns it.
    #[inline(always)]
    pub(crate) fn slot(self, arrays: &impl Arrays, tuple: &Tuple, family: Family) -> OwnedSlot {
        let by_source = self.flags().has(Flags::HASH_ON_SOURCE);
        let hash =
            tuple.flow_hash(if by_source { HashOn::Source } else { HashOn::FiveTuple }, family);
        let table = self.table();
        let index = hash.checked_rem(table.size.into()).unwrap_or(0) as u32;
        OwnedSlot { index, owner: table.owner(arrays, index) }
    }

    /// As [`Self::slot`], for rare paths, which share one copy of the hash.
    #[inline(always)]
    pub(crate) fn slot_of(self, arrays: &impl Arrays, packet: &Packet) -> OwnedSlot {
        #[inline(never)]
        fn packed(service: ServiceRow, arrays: &impl Arrays, packet: &Packet) -> u64 {
            let slot = service.slot(arrays, &packet.tuple, packet.family);
            LOW.put(slot.index) | HIGH.put(slot.owner.0)
        }
        let word = packed(self, arrays, packet);
        OwnedSlot { index: LOW.of(word) as u32, owner: BackendId(HIGH.of(word) as u16) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OwnedSlot {
    pub index: u32,
    pub owner: BackendId,
}
