//! The directory of services.
//!
//! A directory is an open-addressed hash table in the arena. Neither it nor a table changes once
//! published: the daemon writes new ones and swaps one word, so a packet sees one snapshot.

use core::sync::atomic::Ordering::Release;

use crate::access::steps;
use crate::allow::Allow;
use crate::backend::Id;
use crate::hash::{mix, spread};
use crate::parse::Packet;
use crate::table::Table;
use crate::tables::{Bits, HIGH, LOW, Map, Root, Row, Word};
use crate::{Address, Family, HashOn, Tables, Tuple};

const MAX_PROBES: u32 = 8;

/// What a service listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener {
    pub address: Address,
    /// 0 for all ports.
    pub port: u16,
    /// 0 for the entry that only says that the address has services.
    pub protocol: u8,
}

impl Listener {
    const PORT: Bits = Bits::new(0, 16);
    const PROTOCOL: Bits = Bits::new(16, 8);
    const USED: Bits = Bits::new(24, 1);
    /// In place of the protocol, for the entry that holds a service's [`Extras`].
    const EXTRAS_OF: Bits = Bits::new(25, 7);

    #[inline(always)]
    pub const fn of_address(address: Address) -> Self {
        Self { address, port: 0, protocol: 0 }
    }

    /// All but the address, in 32 bits that are never 0.
    #[inline(always)]
    pub(crate) fn pack(&self) -> u64 {
        Self::PORT.put(self.port) | Self::PROTOCOL.put(self.protocol) | Self::USED.put(true)
    }

    /// The key of the service's own entry.
    #[inline(always)]
    pub fn key(&self) -> Key {
        Key { address: self.address, rest: self.pack() }
    }

    /// The key of the entry that holds its [`Extras`].
    #[inline(always)]
    pub fn extras_key(&self) -> Key {
        let rest = Self { protocol: 0, ..*self }.pack() | Self::EXTRAS_OF.put(self.protocol);
        Key { address: self.address, rest }
    }

    #[inline(always)]
    pub(crate) fn unpack(address: Address, word: u64) -> Self {
        Self { address, port: Self::PORT.of(word) as u16, protocol: Self::PROTOCOL.of(word) as u8 }
    }
}

/// What an entry of the directory is found by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    address: Address,
    rest: u64,
}

/// A service's options, and the arena rows at which its parts start (0 for none).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub flags: Flags,
    pub table: Table,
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
    pub allow: Allow,
    pub earlier: Earlier,
}

/// The table from before a new `table_size` or `hash_on`, which handshakes may have begun by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Earlier {
    pub table: Table,
    pub history: u32,
    pub by_source: bool,
    /// The second at which its window ends.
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
pub struct Service<'a>(pub &'a Row<8>);

impl Service<'_> {
    const ADDRESS: usize = 0;
    const KEY_AND_FLAGS: usize = 2;
    const TABLE: usize = 3;
    const HISTORY_AND_TIMEOUT: usize = 4;
    const SOURCES: usize = 5;
    /// In an entry of extras.
    const ALLOW: usize = 5;
    const CHAINS_AND_LIST: usize = 6;
    const SHAPE: usize = 7;
    const V4_SOURCES: Bits = Bits::new(32, 16);
    const V6_SOURCES: Bits = Bits::new(48, 16);

    pub fn write(self, key: &Key, settings: &Settings) {
        let [v4, v6] = settings.source_counts;
        key.address.store(self.0, Self::ADDRESS);
        self.0[Self::KEY_AND_FLAGS].set(key.rest | HIGH.put(settings.flags.0));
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
    pub fn write_extras(self, key: &Key, extras: &Extras) {
        let Earlier { table, history, by_source, until } = extras.earlier;
        let flags = Flags::default().with(Flags::HASH_ON_SOURCE, by_source);
        self.write(
            key,
            &Settings { flags, table, history, idle_timeout: until, ..Settings::default() },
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
    pub(crate) fn allow(self) -> Allow {
        let word = self.0[Self::ALLOW].get();
        Allow { start: LOW.of(word) as u32, edges: HIGH.of(word) as u32 }
    }

    #[inline(always)]
    pub fn listener(self) -> Listener {
        Listener::unpack(Address::load(self.0, Self::ADDRESS), self.0[Self::KEY_AND_FLAGS].get())
    }

    pub fn settings(self) -> Settings {
        Settings {
            flags: self.flags(),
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
    pub(crate) fn table(self) -> Table {
        Table::unpack(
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
    pub(crate) fn source(self, tables: &impl Tables, family: Family, n: u32) -> Option<&Row<2>> {
        let start = LOW.of(self.0[Self::SOURCES].get()) as u32;
        if start == 0 {
            return None;
        }
        core::hint::cold_path();
        let first = family.pick(0, self.source_count(Family::V4));
        tables.arena_pair(start, first + n.checked_rem(self.source_count(family))?)
    }

    /// The slot of a flow, and who owns it.
    #[inline(always)]
    pub(crate) fn slot(self, tables: &impl Tables, tuple: &Tuple, family: Family) -> Slot {
        let by_source = self.flags().has(Flags::HASH_ON_SOURCE);
        let hash =
            tuple.flow_hash(if by_source { HashOn::Source } else { HashOn::FiveTuple }, family);
        let table = self.table();
        let index = hash.checked_rem(table.size.into()).unwrap_or(0) as u32;
        Slot { index, owner: table.owner(tables, index) }
    }

    /// As [`Self::slot`], for rare paths, which share one copy of the hash.
    #[inline(always)]
    pub(crate) fn slot_of(self, tables: &impl Tables, packet: &Packet) -> Slot {
        #[inline(never)]
        fn packed(service: Service, tables: &impl Tables, packet: &Packet) -> u64 {
            let slot = service.slot(tables, &packet.tuple, packet.family);
            LOW.put(slot.index) | HIGH.put(slot.owner.0)
        }
        let word = packed(self, tables, packet);
        Slot { index: LOW.of(word) as u32, owner: Id(HIGH.of(word) as u16) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub index: u32,
    pub owner: Id,
}

/// A directory: `rows` rows of the arena from `start`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directory {
    pub start: u32,
    pub rows: u32,
}

impl Directory {
    /// The directory that packets use now.
    #[inline(always)]
    pub fn published(root: Root) -> Self {
        let word = root.directory().get();
        Self { start: LOW.of(word) as u32, rows: HIGH.of(word) as u32 }
    }

    pub fn extent(self) -> core::ops::Range<u32> {
        self.start..self.start + self.rows
    }

    pub fn publish(self, root: Root) {
        root.directory().store(LOW.put(self.start) | HIGH.put(self.rows), Release);
    }

    /// The first of the rows in which an entry may stand.
    #[inline(always)]
    fn home(self, Key { address, rest }: &Key) -> u32 {
        let hash = mix(mix(address.high, address.low.rotate_left(32)), *rest);
        self.start.wrapping_add(spread(hash, self.rows.wrapping_sub(MAX_PROBES)))
    }

    /// The arena rows in which an entry may stand. It must take the first that is free.
    pub fn places(self, key: &Key) -> core::ops::Range<u32> {
        self.home(key)..self.home(key) + MAX_PROBES
    }

    pub fn entries(self, tables: &impl Tables) -> impl Iterator<Item = Service<'_>> {
        self.extent()
            .filter_map(|index| tables.row(Map::Arena, index).map(Service))
            .filter(|entry| entry.0[Service::KEY_AND_FLAGS].get() != 0)
    }

    #[inline(always)]
    pub fn get<'a>(self, tables: &'a impl Tables, wanted: &Key) -> Option<Service<'a>> {
        let home = self.home(wanted);
        for probe in steps(MAX_PROBES as usize) {
            let row = tables.row(Map::Arena, home.wrapping_add(probe as u32))?;
            let key = LOW.of(row[Service::KEY_AND_FLAGS].get());
            if key == wanted.rest && Address::load(row, Service::ADDRESS) == wanted.address {
                return Some(Service(row));
            }
            core::hint::cold_path();
            if key == 0 {
                break;
            }
        }
        None
    }

    /// The service that `tuple` is addressed to: the one on its port, else the one on all ports.
    #[inline(always)]
    pub(crate) fn find<'a>(self, tables: &'a impl Tables, tuple: &Tuple) -> Option<Service<'a>> {
        let Tuple { destination: address, destination_port: port, protocol, .. } = *tuple;
        self.get(tables, &Listener { address, port, protocol }.key())
            .or_else(|| self.get(tables, &Listener { address, port: 0, protocol }.key()))
    }
}

/// [`Directory::find`] in the published directory, as a function of its own.
#[inline(never)]
pub(crate) fn find<'a>(tables: &'a impl Tables, tuple: &Tuple) -> Option<Service<'a>> {
    Directory::published(tables.root()?).find(tables, tuple)
}

/// The entry that holds a service's [`Extras`].
#[inline(never)]
pub(crate) fn extras<'a>(tables: &'a impl Tables, service: Service) -> Option<Service<'a>> {
    Directory::published(tables.root()?).get(tables, &service.listener().extras_key())
}
