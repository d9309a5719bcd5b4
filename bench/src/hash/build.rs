//! Building a Maglev table, and deriving the table that is left when backends fail.

use super::{Bench, addresses};
use anyhow::ensure;
use maglev_hash::{Backends, Table, TableSize};
use std::hint::black_box;
use xxhash_rust::xxh64::xxh64;

const SIZE: TableSize = TableSize::DEFAULT;

pub fn run(bench: &mut Bench, pools: &[u16]) -> anyhow::Result<()> {
    println!(
        "\nMilliseconds a Maglev build of {SIZE} slots (targets: 2× plain stepping; weights cost 3× at most)"
    );
    println!("{:>8}  {:<28}{:>8}{:>8}", "backends", "build", "time", "÷ ours");
    for &count in pools {
        // Other names give other tables, so that the processor cannot learn one build's branches.
        let pools = |weight: fn(u32) -> u32| {
            let pool = |variant| {
                let names = addresses(count).into_iter().map(|name| format!("{name}{variant}"));
                Backends::weighted(names.zip((0..).map(weight)))
            };
            (0..8).map(pool).collect::<Result<Vec<_>, _>>()
        };
        let equal = pools(|_| 1)?;
        for pool in &equal {
            ensure!(
                Table::maglev(pool, SIZE)?.owners().slots() == plain(pool),
                "the tables differ"
            );
        }
        let build = |pools: Vec<Backends>| {
            move || pools.iter().for_each(|pool| _ = black_box(Table::maglev(pool, SIZE)))
        };
        let [ours, stepping, graded, one, half] = bench
            .race([
                &mut build(equal.clone()),
                &mut || equal.iter().for_each(|pool| _ = black_box(plain(pool))),
                &mut build(pools(|index| index % 10 + 1)?),
                &mut build(pools(|index| if index == 0 { 1000 } else { 1 })?),
                &mut build(pools(|index| if index % 2 == 0 { 1000 } else { 1 })?),
            ])
            .map(|seconds| seconds / equal.len() as f64);
        let [peer] = Bench { rounds: 3, missed: 0 }.race([&mut || {
            black_box(maglev::Maglev::with_capacity(addresses(count), SIZE.get() as usize));
        }]);
        for (label, time, met) in [
            ("ours", ours, true),
            ("plain stepping", stepping, stepping >= 2.0 * ours),
            ("the maglev crate", peer, true),
            ("ours, weights 1 to 10", graded, graded <= 3.0 * ours),
            ("ours, one weight of 1000", one, one <= 3.0 * ours),
            ("ours, half at weight 1000", half, half <= 3.0 * ours),
        ] {
            let verdict = bench.verdict(met);
            println!("{count:>8}  {label:<28}{:>8.3}{:>7.1}×{verdict}", time * 1e3, time / ours);
        }
    }
    Ok(())
}

/// The paper's loop, with each step made by an addition instead of a division.
fn plain(backends: &Backends) -> Vec<u16> {
    let size = SIZE.get() as usize;
    let hash = |name: &str, seed, range| (xxh64(name.as_bytes(), seed) % range as u64) as usize;
    let mut cursors: Vec<_> = backends
        .iter()
        .map(|b| (hash(b.name(), 0, size), hash(b.name(), 1, size - 1) + 1))
        .collect();
    let mut slots = vec![u16::MAX; size];
    for backend in (0..backends.len()).cycle().take(size) {
        let (mut slot, skip) = cursors[backend];
        let step = |slot| if slot + skip >= size { slot + skip - size } else { slot + skip };
        while slots[slot] != u16::MAX {
            slot = step(slot);
        }
        slots[slot] = backend as u16;
        cursors[backend].0 = step(slot);
    }
    slots
}

pub fn failover(bench: &mut Bench, pools: &[u16]) -> anyhow::Result<()> {
    println!("\nMilliseconds to derive the table of the backends that are up (target: under 5)");
    println!("{:>8}{:>8}{:>8}{:>16}", "backends", "up", "time", "busiest ÷ fair");
    for &count in pools {
        let table = Table::maglev(&Backends::new(addresses(count))?, SIZE)?;
        let count = usize::from(count);
        let mut cases = vec![count - 1, count / 2, count.div_ceil(10), count.div_ceil(20), 1];
        cases.dedup();
        for up in cases {
            let derive = || table.effective(|index| index < up);
            let [time] = bench.race([&mut || _ = black_box(derive())]).map(|seconds| seconds * 1e3);
            let shares = derive().into_iter().flat_map(|owners| owners.shares());
            let busiest = shares.fold(0.0, f64::max) * up as f64;
            println!("{count:>8}{up:>8}{time:>8.2}{busiest:>16.3}{}", bench.verdict(time < 5.0));
        }
    }
    Ok(())
}
