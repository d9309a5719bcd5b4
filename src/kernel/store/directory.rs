//! Lays out and writes the directory, in which packets find their service.

use super::{layout::Layout, space::Space};
use crate::kernel::{Maps, maps};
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

/// A directory that has its rows, and is still to be written.
pub struct Draft {
    directory: Directory,
    /// What each row holds.
    entries: BTreeMap<u32, (Key, Entry)>,
}

/// The services in the directory that packets use now.
pub fn read(maps: &Maps) -> impl Iterator<Item = (Listener, Layout)> {
    let directory = Directory::published(maps.head());
    let services = directory.entries(maps).filter(|entry| entry.listener().protocol != 0);
    services.map(move |entry| {
        let extras = directory.get(maps, &entry.listener().extras_key());
        let extras = extras.map(Service::extras).unwrap_or_default();
        (entry.listener(), Layout { settings: entry.settings(), extras })
    })
}

impl Draft {
    /// A directory of the `services` that have a table. `local` holds the host's own addresses.
    pub fn new<'a>(
        space: &mut Space,
        services: impl Iterator<Item = (&'a Listener, &'a Layout)>,
        local: &HashSet<IpAddr>,
    ) -> Self {
        let (mut own, mut others) = (Vec::new(), HashMap::new());
        for (listener, layout) in services.filter(|(_, layout)| layout.settings.table.size != 0) {
            let is_local = local.contains(&listener.address.into());
            let flags = layout.settings.flags.with(Flags::LOCAL, is_local);
            own.push((listener.key(), Entry::Settings(Settings { flags, ..layout.settings })));
            if layout.extras != Extras::default() {
                others.insert(listener.extras_key(), Entry::Extras(layout.extras));
            }
            let flags = Flags::default().with(Flags::LOCAL, is_local);
            let address = Entry::Settings(Settings { flags, ..Settings::default() });
            others.insert(Listener::of_address(listener.address).key(), address);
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
