//! Where the parts of a service lie in the arena.

use super::space::Space;
use crate::{
    config::{self, ForwardMode, HashOn},
    kernel::{Maps, maps},
    snapshot::ServiceSnapshot,
};
use maglev_packet::{
    state::{
        Map,
        backend::BackendId,
        chain,
        history::{self, Histories},
        recent,
        service::{AllowEdges, Earlier, Extras, Flags, ServiceSettings},
        slots::SlotTable,
    },
    wire::Address,
};
use std::ops::Range;

/// Where all the parts of one service lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// Its table has size 0 while there is none yet.
    pub settings: ServiceSettings,
    pub extras: Extras,
}

impl Layout {
    /// Every run of rows that it uses.
    pub fn parts(&self) -> impl Iterator<Item = Range<u32>> + use<> {
        let Earlier { table, history, .. } = self.extras.earlier;
        let earlier = extents(&ServiceSettings { table, history, ..ServiceSettings::default() });
        let parts = extents(&self.settings).into_iter().chain(earlier);
        let parts = parts.chain([allow_rows(self.extras.allow)]);
        parts.filter(|rows| !rows.is_empty())
    }

    /// Keeps the `old` table for handshakes that began by it, if flows have other slots now.
    /// One that is kept already stays, since every SYN after it was recorded.
    pub fn keep_earlier(&mut self, old: &ServiceSettings, now: u32) {
        let is_tracked = self.settings.flags.has(Flags::TRACKING);
        let was_direct = old.table.size != 0 && !old.flags.has(Flags::NAT);
        let earlier = &mut self.extras.earlier;
        if !is_tracked || earlier.until <= now {
            *earlier = Earlier::default();
        }
        if is_tracked && was_direct && earlier.until == 0 && !same_slots(old, &self.settings) {
            let (table, history) = (old.table, old.history);
            let by_source = old.flags.has(Flags::HASH_ON_SOURCE);
            *earlier = Earlier { table, history, by_source, until: now + history::WINDOW };
        }
        self.settings.flags = self.settings.flags.with(Flags::EARLIER, earlier.until != 0);
    }

    pub fn has_stale_earlier(&self, now: u32) -> bool {
        (1..=now).contains(&self.extras.earlier.until)
    }

    /// Finds rows for a service's `allow`, unless the list that is there will do.
    pub fn place_allow(&mut self, maps: &Maps, space: &mut Space, config: &config::ServiceConfig) {
        self.settings.flags = self.settings.flags.with(Flags::ALLOW, config.allow.is_some());
        let (words, old) = (allow_words(config), self.extras.allow);
        let edges = words.len() as u32 / 2;
        let there = maps::read(maps.arena(allow_rows(old)));
        if old.edges != edges || there.zip(words).any(|(there, wanted)| there != wanted) {
            let rows = allow_rows(AllowEdges { start: 0, edges }).end;
            self.extras.allow =
                AllowEdges { start: if rows == 0 { 0 } else { space.take(rows) }, edges };
        }
    }

    pub fn write_allow(&self, maps: &Maps, config: &config::ServiceConfig) {
        maps::fill(maps.arena(allow_rows(self.extras.allow)), allow_words(config));
    }
}

fn allow_rows(AllowEdges { start, edges }: AllowEdges) -> Range<u32> {
    start..start + (2 * edges).div_ceil(Map::Arena.words() as u32)
}

/// The edges of the service's family, two words each.
fn allow_words(config: &config::ServiceConfig) -> Vec<u64> {
    let edges = config.allow.iter().flat_map(|allow| allow.edges(config.listener.ip()));
    edges.flat_map(|&edge| [(edge >> 64) as u64, edge as u64]).collect()
}

/// The rows of a service's table, history, source addresses and chains.
pub fn extents(settings: &ServiceSettings) -> [Range<u32>; 4] {
    let part = |start, rows| if start == 0 { 0..0 } else { start..start + rows };
    let [history, sources, chains] = rows(settings.table.size, settings.source_counts);
    let ServiceSettings { table, .. } = settings;
    [
        table.extent(),
        part(settings.history, history),
        part(settings.sources, sources),
        part(settings.chains, chains),
    ]
}

/// How many rows a history, source addresses and chains take.
fn rows(slots: u32, source_counts: [u16; 2]) -> [u32; 3] {
    let sources: u32 = source_counts.map(u32::from).iter().sum();
    [history::words(slots), sources * 2, slots * chain::WORDS_PER_SLOT as u32]
        .map(|words| words.div_ceil(Map::Arena.words() as u32))
}

fn owners(maps: &Maps, table: SlotTable) -> impl Iterator<Item = BackendId> {
    table.owners(maps.arena(table.extent()))
}

/// Whether a flow has the same slot under both.
pub fn same_slots(old: &ServiceSettings, new: &ServiceSettings) -> bool {
    let by_source = |settings: &ServiceSettings| settings.flags.has(Flags::HASH_ON_SOURCE);
    old.table.size == new.table.size && by_source(old) == by_source(new)
}

/// The settings for `service`, with new rows for the parts that differ from `old`. It `inherits`
/// if the flow table may hold entries for its traffic that no history accounts for.
pub fn lay_out(
    maps: &Maps,
    space: &mut Space,
    old: &ServiceSettings,
    service: &ServiceSnapshot,
    ids: &[BackendId],
    inherits: bool,
) -> ServiceSettings {
    let config = &service.config;
    let v4_sources =
        config.forwarding.source_addresses().iter().filter(|source| source.is_ipv4()).count();
    let mut new = ServiceSettings {
        flags: Flags::default()
            .with(Flags::TRACKING, config.uses_flow_table())
            .with(Flags::HASH_ON_SOURCE, config.pool.hash_on == HashOn::Source)
            .with(Flags::NAT, config.mode() == ForwardMode::Nat)
            .with(Flags::PRESERVE_CLIENT, config.forwarding.preserves_client()),
        table: old.table,
        idle_timeout: config.idle_timeout.as_secs() as u32,
        source_counts: [v4_sources, config.forwarding.source_addresses().len() - v4_sources]
            .map(|n| n as u16),
        ..ServiceSettings::default()
    };
    let size = config.pool.table_size.get();
    let [history_rows, source_rows, chain_rows] = rows(size, new.source_counts);
    let wanted = service
        .slots()
        .iter()
        .map(|&n| ids[usize::from(n)])
        .chain(std::iter::repeat(BackendId::NONE));
    let unchanged = old.table.size == size
        && same_slots(old, &new)
        && !config.has_second_chance()
        && owners(maps, old.table).zip(wanted).all(|(old, new)| old == new);
    if !unchanged {
        new.table = SlotTable::new(size, ids.len(), |rows| space.take(rows));
    }
    // A table needs no history until it has changed under flows.
    if new.flags.has(Flags::TRACKING) || config.has_second_chance() {
        new.history = match old.history {
            start @ 1.. if same_slots(old, &new) => start,
            _ if !inherits && (unchanged || old.table.size == 0) => 0,
            _ => space.take(history_rows),
        };
    }
    if source_rows > 0 {
        new.sources = space.take(source_rows);
    }
    if config.has_second_chance() {
        new.chains = space.take(chain_rows);
    }
    new
}

/// IPv4 first.
pub fn source_addresses(config: &config::ServiceConfig) -> Vec<Address> {
    let mut sources = config.forwarding.source_addresses().to_vec();
    sources.sort();
    sources.into_iter().map(Into::into).collect()
}

/// Marks the slots whose flows may no longer be on their owner. This comes before the new table
/// is published, so that no packet sees a moved slot unmarked.
pub fn mark_moves(
    maps: &Maps,
    old: &ServiceSettings,
    new: &ServiceSettings,
    inherits: bool,
    now: u32,
) {
    let Some(histories) = histories(maps, new) else { return };
    let seconds = match new.flags.has(Flags::TRACKING) {
        true => history::lifetime(old.idle_timeout.max(new.idle_timeout)),
        false => recent::SPAN + 1,
    };
    if new.history != old.history {
        clear_history(maps, new);
    }
    if same_slots(old, new) && old.table != new.table {
        let pairs = owners(maps, old.table).zip(owners(maps, new.table));
        for (slot, (before, after)) in pairs.enumerate() {
            if before != after && before != BackendId::NONE {
                histories.moving(slot, before, now, seconds);
            }
        }
    }
    if inherits || !same_slots(old, new) {
        (0..new.table.size as usize)
            .for_each(|slot| histories.moving(slot, BackendId::NONE, now, seconds));
    }
}

pub fn clear_history(maps: &Maps, settings: &ServiceSettings) {
    maps::fill(maps.arena(extents(settings)[1].clone()), std::iter::repeat(0));
}

pub fn histories<'a>(maps: &'a Maps, settings: &ServiceSettings) -> Option<Histories<'a>> {
    let words = maps.arena(extents(settings)[1].clone());
    (settings.history != 0).then(|| Histories::new(words, settings.table.size))
}
