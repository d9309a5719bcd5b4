//! Estimates the memory that a config needs, so that one that does not fit is refused before it is
//! built. Otherwise a failed allocation or the kernel's out-of-memory killer would end the process.
//!
//! The estimates are meant to be somewhat high.

use crate::{
    config::{Config, ForwardMode, Pool, PoolAlgorithm, ServiceConfig},
    sys::memory::FreeMemory,
};
use anyhow::ensure;
use std::collections::{HashMap, HashSet};

const MIB: u64 = 1 << 20;

/// Work that needs no more than this is never refused, so that a balancer which is short of memory
/// can still have a backend drained or replaced.
pub const SMALL: u64 = 4 * MIB;

/// A pool's base table, and the lookup table that is derived from it while some backends do not
/// serve.
const TABLE_PER_SLOT: u64 = 4;
/// What one thread needs while it builds a table or compares two.
const SCRATCH_PER_SLOT: u64 = 12;
const PER_RING_POINT: u64 = 16;
/// Its state in the control plane and in a data plane, and the task that checks it.
const PER_BACKEND: u64 = 4096;
/// The kernel's copy of a table, with its history or its chains.
const KERNEL_PER_SLOT: u64 = 20;
/// For each of the `flows` under `[packet]`.
const NAT_PER_FLOW: u64 = 120;
const DIRECT_PER_FLOW: u64 = 32;

/// Fails if `bytes` is more than the free memory that `room` reports. Up to [`SMALL`], it does not
/// check.
pub fn ensure_fits(what: &str, bytes: u64, room: fn() -> Option<FreeMemory>) -> anyhow::Result<()> {
    let Some(FreeMemory { free, limit }) = (bytes > SMALL).then(room).flatten() else {
        return Ok(());
    };
    ensure!(
        bytes <= free,
        "{what} needs about {} MiB more memory, and {limit} leaves {} MiB: allow the balancer more \
         memory, or use fewer services and backends or a smaller `table_size`",
        bytes.div_ceil(MIB),
        free / MIB
    );
    Ok(())
}

/// The memory needed to parse `text`. Each TOML value and table needs far more than its text.
pub fn of_parsing(text: &str) -> u64 {
    let items = text.bytes().filter(|byte| b",=[{".contains(byte)).count() as u64;
    text.len() as u64 * 16 + items * 512
}

/// The extra memory that `next` needs. `current` stays in memory until `next` is live.
pub fn of_change(current: &Config, next: &Config) -> u64 {
    in_process(current, next) + in_kernel(current, next)
}

/// The memory that the new process of an upgrade needs. It shares only the kernel's tables with
/// this one.
pub fn of_upgrade(current: &Config, next: &Config) -> u64 {
    in_process(&Config::default(), next) + in_kernel(current, next)
}

fn in_process(current: &Config, next: &Config) -> u64 {
    // Pools that agree in all of this share their tables.
    let table_key = |pool: &Pool| {
        let members = pool.backends.iter().map(|b| (b.name.clone(), b.target.clone(), b.weight));
        (pool.algorithm, slots(pool), Vec::from_iter(members))
    };
    let mut seen = HashSet::new();
    let (mut kept, mut scratch) = (0, Vec::new());
    for (old, ServiceConfig { pool, .. }) in changed(current, next) {
        kept += pool.backends.len() as u64 * PER_BACKEND;
        let key = table_key(pool);
        if old.is_some_and(|old| table_key(&old.pool) == key) || !seen.insert(key) {
            continue;
        }
        let weights: u64 = pool.backends.iter().map(|backend| u64::from(backend.weight)).sum();
        let ring = weights * u64::from(pool.algorithm.ring_points().unwrap_or(0)) * PER_RING_POINT;
        let table = slots(pool) * TABLE_PER_SLOT;
        kept += if pool.algorithm == PoolAlgorithm::Nginx { ring } else { table };
        scratch.push(slots(pool) * SCRATCH_PER_SLOT + ring);
    }
    scratch.sort_unstable();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    kept + scratch.iter().rev().take(threads).sum::<u64>()
}

fn in_kernel(current: &Config, next: &Config) -> u64 {
    let services = changed(current, next).map(|(_, new)| new).filter(|s| s.mode().is_packet());
    let tables: u64 = services.map(|service| slots(&service.pool) * KERNEL_PER_SLOT).sum();
    // Flows move to tables of a new size while the old ones are still there.
    let kept = if current.packet.flows == next.packet.flows { flow_tables(current) } else { 0 };
    tables + flow_tables(next).saturating_sub(kept)
}

fn flow_tables(config: &Config) -> u64 {
    let nat = config.services.iter().any(|service| service.mode() == ForwardMode::Nat);
    let direct = config.services.iter().any(|service| service.uses_flow_table());
    let per_flow = u64::from(nat) * NAT_PER_FLOW + u64::from(direct) * DIRECT_PER_FLOW;
    u64::from(config.packet.flows) * per_flow
}

/// Each service of `next` that is new or changed, paired with the one that it replaces.
fn changed<'a>(
    current: &'a Config,
    next: &'a Config,
) -> impl Iterator<Item = (Option<&'a ServiceConfig>, &'a ServiceConfig)> {
    let by_name: HashMap<_, _> = current.services.iter().map(|old| (&old.name, &**old)).collect();
    let pairs = next.services.iter().map(move |new| (by_name.get(&new.name).copied(), &**new));
    pairs.filter(|&(old, new)| old != Some(new))
}

fn slots(pool: &Pool) -> u64 {
    pool.table_size.get().into()
}
