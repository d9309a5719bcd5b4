//! The directory, in which a packet finds its service.
//!
//! It is an open-addressed hash table in the arena. The daemon does not change a directory or a
//! table that is in use. It writes new ones and swaps one word, so a packet sees one snapshot.

use core::sync::atomic::Ordering::Release;

use super::maps::{Arrays, Map};
use super::root::Root;
use super::service::ServiceRow;
use super::service_address::{DirectoryKey, ServiceAddress};
use super::words::{HIGH, LOW};
use crate::access::{Word, steps};
use crate::hash::{mix, spread};
use crate::wire::{Address, Tuple};

const MAX_PROBES: u32 = 8;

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
    fn home(self, DirectoryKey { address, rest }: &DirectoryKey) -> u32 {
        let hash = mix(mix(address.high, address.low.rotate_left(32)), *rest);
        self.start.wrapping_add(spread(hash, self.rows.wrapping_sub(MAX_PROBES)))
    }

    /// The arena rows in which an entry may stand. It must take the first that is free.
    pub fn places(self, key: &DirectoryKey) -> core::ops::Range<u32> {
        self.home(key)..self.home(key) + MAX_PROBES
    }

    pub fn entries(self, arrays: &impl Arrays) -> impl Iterator<Item = ServiceRow<'_>> {
        self.extent()
            .filter_map(|index| arrays.row(Map::Arena, index).map(ServiceRow))
            .filter(|entry| entry.0[ServiceRow::KEY_AND_FLAGS].get() != 0)
    }

    #[inline(always)]
    pub fn get<'a>(self, arrays: &'a impl Arrays, wanted: &DirectoryKey) -> Option<ServiceRow<'a>> {
        self.search(arrays, wanted).map(|(_, entry)| entry)
    }

    /// The entry with this key, and the number of its row.
    #[inline(always)]
    fn search<'a>(
        self,
        arrays: &'a impl Arrays,
        wanted: &DirectoryKey,
    ) -> Option<(u32, ServiceRow<'a>)> {
        let home = self.home(wanted);
        for probe in steps(MAX_PROBES as usize) {
            let index = home.wrapping_add(probe as u32);
            let row = arrays.row(Map::Arena, index)?;
            let key = LOW.of(row[ServiceRow::KEY_AND_FLAGS].get());
            if key == wanted.rest && Address::load(row, ServiceRow::ADDRESS) == wanted.address {
                return Some((index, ServiceRow(row)));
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
    pub(crate) fn find<'a>(
        self,
        arrays: &'a impl Arrays,
        tuple: &Tuple,
    ) -> Option<(u32, ServiceRow<'a>)> {
        let Tuple { destination: address, destination_port: port, protocol, .. } = *tuple;
        self.search(arrays, &ServiceAddress { address, port, protocol }.key())
            .or_else(|| self.search(arrays, &ServiceAddress { address, port: 0, protocol }.key()))
    }
}

/// The arena row of the service that `tuple` is addressed to, or 0 if there is none.
#[inline(never)]
pub(crate) fn service_row(arrays: &impl Arrays, tuple: &Tuple) -> u32 {
    let found = arrays.root().and_then(|root| Directory::published(root).find(arrays, tuple));
    found.map_or(0, |(index, _)| index)
}

/// The entry with this key in the published directory.
#[inline(never)]
pub(crate) fn entry<'a>(arrays: &'a impl Arrays, key: &DirectoryKey) -> Option<ServiceRow<'a>> {
    Directory::published(arrays.root()?).get(arrays, key)
}

/// The entry that holds a service's extras.
#[inline(always)]
pub(crate) fn extras<'a>(arrays: &'a impl Arrays, service: ServiceRow) -> Option<ServiceRow<'a>> {
    entry(arrays, &service.listener().extras_key())
}
