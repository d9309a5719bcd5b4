//! The maps among the pins: their names and versions, and which of them a new load can take over.
//!
//! A map's name includes the version of its layout. So a build finds only the maps that it can read,
//! and makes those that are missing. It leaves other versions alone: if an upgrade fails, the old
//! process needs them again.

use super::{maps::Words, pins::Pins, programs::loaded};
use crate::sys::mapping::SharedWords;
use anyhow::{Context, bail, ensure};
use aya::maps::{MapData, MapInfo};
use maglev_packet::state::Map;
use std::{fs, os::fd::AsFd, sync::Arc};

/// The maps without which flows would be lost. The others can start empty.
const HOLDING_FLOWS: [Map; 5] =
    [Map::Arena, Map::Backends, Map::Flows, Map::Sessions, Map::SessionIndex];

/// How many bytes of a map's name the kernel keeps.
const KERNEL_NAME_LEN: usize = 15;

/// The name of today's version of `map`, in the eBPF object and among the pins.
pub fn name(map: Map) -> String {
    match map.version() {
        1 => format!("MAGLEV_{}", map.base_name()),
        version => format!("MAGLEV{version}_{}", map.base_name()),
    }
}

/// The map and the version that a pin's name stands for.
fn parse(name: &str) -> Option<(Map, u32)> {
    let (version, base) = name.strip_prefix("MAGLEV")?.split_once('_')?;
    let map = *Map::ALL.iter().find(|map| map.base_name() == base)?;
    Some((map, if version.is_empty() { 1 } else { version.parse().ok()? }))
}

/// The pinned maps of other versions than today's, with their names.
fn other_versions(pins: &Pins) -> impl Iterator<Item = (String, Map, u32)> {
    let entries = fs::read_dir(pins.path("")).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let maps = names.filter_map(|name| parse(&name).map(|(map, version)| (name, map, version)));
    maps.filter(|(_, map, version)| *version != map.version())
}

fn id(pins: &Pins, map: Map) -> Option<u32> {
    Some(MapInfo::from_pin(pins.path(&name(map))).ok()?.id())
}

/// Pins `data` as `map`, unless it is pinned already.
pub fn pin(pins: &Pins, map: Map, data: &MapData) -> anyhow::Result<()> {
    if id(pins, map) == Some(data.info()?.id()) {
        return Ok(());
    }
    pins.replace(&name(map), |path| data.pin(path))
}

pub fn holds_flows(pins: &Pins) -> bool {
    HOLDING_FLOWS.iter().all(|&map| id(pins, map).is_some())
}

/// Makes sure that the pinned maps are those of an attached program. They are missing if their file
/// system was private to the last daemon (`ip netns exec` does that). They differ if that daemon
/// was killed between pinning new maps and attaching the programs that use them.
pub fn follow_program(pins: &Pins, program_name: &str, program: u32) -> anyhow::Result<()> {
    let used = pins.program(program_name, program).and_then(|pinned| pinned.map_ids().ok()?);
    let is_used =
        |&map: &Map| id(pins, map).is_some_and(|id| used.iter().flatten().any(|&used| used == id));
    if HOLDING_FLOWS.iter().all(is_used) {
        return Ok(());
    }
    let program = loaded(program).context("finding its tables takes CAP_SYS_ADMIN")?;
    for id in program.map_ids()?.unwrap_or_default() {
        let data = MapData::from_id(id)?;
        let info = data.info()?;
        let is_it =
            |map: &&Map| name(**map).bytes().take(KERNEL_NAME_LEN).eq(info.name().iter().copied());
        if let Some(&map) = Map::ALL.iter().find(is_it) {
            pin(pins, map, &data)?;
        }
    }
    Ok(())
}

/// Maps one of the kernel's arrays into this process.
pub fn words(map: Map, data: &MapData) -> anyhow::Result<Words> {
    let info = data.info()?;
    ensure!(
        info.value_size() as usize == map.words() * 8,
        "the pinned {} has an unknown layout: `maglev detach` clears it",
        name(map)
    );
    let words = SharedWords::map(data.fd().as_fd(), info.max_entries() as usize * map.words());
    Ok(Arc::new(words.with_context(|| format!("cannot map {}", name(map)))?))
}

/// The arrays that an earlier load left, in the order of [`Map::ALL`].
#[derive(Default)]
pub struct PinnedMaps(Vec<Option<Words>>);

impl PinnedMaps {
    pub fn open(pins: &Pins) -> anyhow::Result<Self> {
        for (pinned, map, version) in other_versions(pins) {
            if HOLDING_FLOWS.contains(&map) && id(pins, map).is_none() {
                bail!(
                    "the pinned {pinned} has layout {version}, and this release reads layout {}: go \
                     back to the release that left it, or end its flows with `maglev detach`",
                    map.version()
                );
            }
        }
        // The other maps refer to what is in these two.
        if [Map::Arena, Map::Backends].iter().any(|&map| id(pins, map).is_none()) {
            return Ok(Self::default());
        }
        let open = |&map: &Map| {
            let data = MapData::from_pin(pins.path(&name(map))).ok();
            data.map(|data| words(map, &data)).transpose()
        };
        Ok(Self(Map::ALL.iter().map(open).collect::<Result<_, _>>()?))
    }

    /// 0 if the map is missing.
    pub fn rows(&self, map: Map) -> u32 {
        (self.words(map).len() / map.words()) as u32
    }

    pub fn words(&self, map: Map) -> &[std::sync::atomic::AtomicU64] {
        self.0.get(map as usize).and_then(Option::as_deref).map_or(&[], |words| words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_maps_name_gives_its_version_and_stays_distinct_in_the_kernel() {
        let mut short = std::collections::HashSet::new();
        for &map in Map::ALL {
            assert_eq!(parse(&name(map)), Some((map, map.version())));
            assert!(short.insert(name(map).chars().take(KERNEL_NAME_LEN).collect::<String>()));
        }
        assert_eq!(parse("MAGLEV12_SESSIONS"), Some((Map::Sessions, 12)));
        assert_eq!(parse("MAGLEV_STAGES"), None);
    }
}
