//! Lays out and writes the directory, in which packets find their service.

use super::{layout::Layout, space::Space};
use crate::{
    config::{Config, Protocol},
    kernel::{Maps, maps},
};
use maglev_packet::{
    Tables,
    service::{Directory, Extras, Flags, Key, Listener, Service, Settings},
    tables::Map,
};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    ops::Range,
};

#[derive(Clone, Copy)]
enum Entry {
    Settings(Settings),
    Extras(Extras),
}

impl Entry {
    fn flags(flags: Flags) -> Self {
        Self::Settings(Settings { flags, ..Settings::default() })
    }
}

/// A directory that has its rows, and is still to be written.
pub struct Draft {
    directory: Directory,
    /// What each row holds.
    entries: BTreeMap<u32, (Key, Entry)>,
}

/// The services in the directory that packets use now.
pub fn read(maps: &Maps) -> impl Iterator<Item = (Listener, Layout)> {
    let directory = Directory::published(maps.head());
    let is_service =
        |entry: &Service| entry.listener().protocol != 0 && !entry.flags().has(Flags::HOST);
    directory.entries(maps).filter(is_service).map(move |entry| {
        let extras = directory.get(maps, &entry.listener().extras_key());
        let extras = extras.map(Service::extras).unwrap_or_default();
        let flags = entry.flags().with(Flags::STOPPED, false);
        (entry.listener(), Layout { settings: Settings { flags, ..entry.settings() }, extras })
    })
}

/// Has packets leave all but open flows to the host, until the next directory is published.
pub fn stop(maps: &Maps) {
    Directory::published(maps.head()).entries(maps).for_each(|entry| entry.raise(Flags::STOPPED));
}

/// The addresses that the host holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addresses {
    pub all: HashSet<IpAddr>,
    /// Those that it holds only because a service has `announce_address`.
    pub announced: HashSet<IpAddr>,
}

/// What the host must still get at an announced address: whatever the config has it listen to.
fn hosts_listeners(config: &Config, address: IpAddr) -> impl Iterator<Item = Listener> {
    let services =
        config.services.iter().map(|service| (service.listener.address, service.listener.protocol));
    let services = services.filter(move |(at, _)| at.ip() == address || at.ip().is_unspecified());
    let admin = config.admin.http.filter(|at| at.ip() == address).map(|at| (at, Protocol::Tcp));
    services.chain(admin).filter(|(at, _)| at.port() != 0).map(move |(at, protocol)| Listener {
        address: address.into(),
        port: at.port(),
        protocol: protocol as u8,
    })
}

impl Draft {
    /// A directory of the `services` that have a table.
    pub fn new<'a>(
        space: &mut Space,
        services: impl Iterator<Item = (&'a Listener, &'a Layout)>,
        config: &Config,
        local: &Addresses,
    ) -> Self {
        let (mut own, mut others) = (Vec::new(), HashMap::new());
        for (listener, layout) in services.filter(|(_, layout)| layout.settings.table.size != 0) {
            let is_local = local.all.contains(&listener.address.into());
            let flags = layout.settings.flags.with(Flags::LOCAL, is_local);
            own.push((listener.key(), Entry::Settings(Settings { flags, ..layout.settings })));
            if layout.extras != Extras::default() {
                others.insert(listener.extras_key(), Entry::Extras(layout.extras));
            }
            let flags = Flags::default().with(Flags::LOCAL, is_local);
            others.insert(Listener::of_address(listener.address).key(), Entry::flags(flags));
        }
        let taken: HashSet<_> = own.iter().map(|(key, _)| *key).collect();
        for &address in &local.announced {
            let flags = Flags::LOCAL.or(Flags::ANNOUNCED);
            others.insert(Listener::of_address(address.into()).key(), Entry::flags(flags));
            for listener in hosts_listeners(config, address) {
                if ![listener, Listener { port: 0, ..listener }]
                    .iter()
                    .any(|l| taken.contains(&l.key()))
                {
                    others.insert(listener.key(), Entry::flags(Flags::HOST));
                }
            }
        }
        // Services choose their rows first, since most packets look for them.
        own.extend(others);
        Self::arrange(space, &own)
    }

    /// Finds a directory, as small as will do, in which every entry has a place.
    fn arrange(space: &mut Space, wanted: &[(Key, Entry)]) -> Self {
        let mut rows = 4 * wanted.len() as u32 + 32;
        loop {
            let directory = Directory { start: space.take(rows), rows };
            let mut entries = BTreeMap::new();
            let placed = wanted.iter().all(|entry| {
                let free = directory.places(&entry.0).find(|row| !entries.contains_key(row));
                free.map(|row| entries.insert(row, *entry)).is_some()
            });
            if placed {
                return Self { directory, entries };
            }
            space.give_back(directory.extent());
            rows += rows / 2;
        }
    }

    /// Writes it, and has packets use it. Returns the rows of the one that it replaces.
    pub fn publish(self, maps: &Maps) -> Range<u32> {
        maps::fill(maps.arena(self.directory.extent()), std::iter::repeat(0));
        for (row, (key, entry)) in self.entries {
            let row = Service(maps.row(Map::Arena, row).expect("the arena has the staged rows"));
            match entry {
                Entry::Settings(settings) => row.write(&key, &settings),
                Entry::Extras(extras) => row.write_extras(&key, &extras),
            }
        }
        let before = Directory::published(maps.head());
        self.directory.publish(maps.head());
        before.extent()
    }
}
