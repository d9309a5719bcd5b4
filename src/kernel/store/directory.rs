//! Lays out and writes the directory, in which packets find their service.

use super::{layout::Layout, space::Space};
use crate::{
    config::{Config, Protocol},
    kernel::{Maps, maps},
};
use maglev_packet::state::{
    Arrays, DirectoryKey, Map, ServiceAddress,
    directory::Directory,
    service::{Extras, Flags, ServiceRow, ServiceSettings},
};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    ops::Range,
};

#[derive(Clone, Copy)]
enum DraftEntry {
    Settings(ServiceSettings),
    Extras(Extras),
}

impl DraftEntry {
    fn flags(flags: Flags) -> Self {
        Self::Settings(ServiceSettings { flags, ..ServiceSettings::default() })
    }
}

/// A directory that has its rows, and is still to be written.
pub struct DraftDirectory {
    directory: Directory,
    /// What each row holds.
    entries: BTreeMap<u32, (DirectoryKey, DraftEntry)>,
}

/// The services in the directory that packets use now.
pub fn read(maps: &Maps) -> impl Iterator<Item = (ServiceAddress, Layout)> {
    let directory = Directory::published(maps.root_row());
    let is_service =
        |entry: &ServiceRow| entry.listener().protocol != 0 && !entry.flags().has(Flags::HOST);
    directory.entries(maps).filter(is_service).map(move |entry| {
        let extras = directory.get(maps, &entry.listener().extras_key());
        let extras = extras.map(ServiceRow::extras).unwrap_or_default();
        let flags = entry.flags().with(Flags::STOPPED, false);
        (
            entry.listener(),
            Layout { settings: ServiceSettings { flags, ..entry.settings() }, extras },
        )
    })
}

/// Marks every service as stopped. Open flows are still forwarded, and other packets go to the host.
pub fn stop(maps: &Maps) {
    Directory::published(maps.root_row())
        .entries(maps)
        .for_each(|entry| entry.raise(Flags::STOPPED));
}

/// The addresses that the host holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostAddresses {
    pub all: HashSet<IpAddr>,
    /// Those that it holds only because a service has `announce_address`.
    pub announced: HashSet<IpAddr>,
}

/// What the host must still get at an announced address: whatever the config has it listen to.
fn hosts_listeners(config: &Config, address: IpAddr) -> impl Iterator<Item = ServiceAddress> {
    let services =
        config.services.iter().map(|service| (service.listener.address, service.listener.protocol));
    let services = services.filter(move |(at, _)| at.ip() == address || at.ip().is_unspecified());
    let admin = config.admin.http.filter(|at| at.ip() == address).map(|at| (at, Protocol::Tcp));
    services.chain(admin).filter(|(at, _)| at.port() != 0).map(move |(at, protocol)| {
        ServiceAddress { address: address.into(), port: at.port(), protocol: protocol as u8 }
    })
}

impl DraftDirectory {
    /// A directory of the `services` that have a table.
    pub fn new<'a>(
        space: &mut Space,
        services: impl Iterator<Item = (&'a ServiceAddress, &'a Layout)>,
        config: &Config,
        local: &HostAddresses,
    ) -> Self {
        let (mut own, mut others) = (Vec::new(), HashMap::new());
        for (listener, layout) in services.filter(|(_, layout)| layout.settings.table.size != 0) {
            let is_local = local.all.contains(&listener.address.into());
            let flags = layout.settings.flags.with(Flags::LOCAL, is_local);
            own.push((
                listener.key(),
                DraftEntry::Settings(ServiceSettings { flags, ..layout.settings }),
            ));
            if layout.extras != Extras::default() {
                others.insert(listener.extras_key(), DraftEntry::Extras(layout.extras));
            }
            let flags = Flags::default().with(Flags::LOCAL, is_local);
            others.insert(
                ServiceAddress::of_address(listener.address).key(),
                DraftEntry::flags(flags),
            );
        }
        let taken: HashSet<_> = own.iter().map(|(key, _)| *key).collect();
        for &address in &local.announced {
            let flags = Flags::LOCAL.or(Flags::ANNOUNCED);
            others
                .insert(ServiceAddress::of_address(address.into()).key(), DraftEntry::flags(flags));
            for listener in hosts_listeners(config, address) {
                if ![listener, ServiceAddress { port: 0, ..listener }]
                    .iter()
                    .any(|l| taken.contains(&l.key()))
                {
                    others.insert(listener.key(), DraftEntry::flags(Flags::HOST));
                }
            }
        }
        // Services choose their rows first, since most packets look for them.
        own.extend(others);
        Self::arrange(space, &own)
    }

    /// Finds a directory, as small as will do, in which every entry has a place.
    fn arrange(space: &mut Space, wanted: &[(DirectoryKey, DraftEntry)]) -> Self {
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
            let row = ServiceRow(maps.row(Map::Arena, row).expect("the arena has the staged rows"));
            match entry {
                DraftEntry::Settings(settings) => row.write(&key, &settings),
                DraftEntry::Extras(extras) => row.write_extras(&key, &extras),
            }
        }
        let before = Directory::published(maps.root_row());
        self.directory.publish(maps.root_row());
        before.extent()
    }
}
