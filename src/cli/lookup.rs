//! `maglev lookup`

use super::{
    output::count,
    pool::{WeightedBackend, warn_of_unused_settings},
};
use crate::compare::AlgorithmName;
use anyhow::{Context, ensure};
use maglev_hash::{AnyPlacement, Backends, Placement};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

const BUFFER: usize = 64 << 10;
/// Keeps memory constant even when the input is not lines at all.
const LONGEST_LINE: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The algorithm
    #[arg(long, default_value = "maglev", ignore_case = true)]
    algorithm: AlgorithmName,
    /// A backend; repeat for each. One of weight 0 is draining, as in a service
    #[arg(long = "backend", value_name = "NAME[=WEIGHT]", required = true, num_args = 1..)]
    backends: Vec<WeightedBackend>,
    /// Treat this backend as down: each of its keys goes to its next choice
    #[arg(long, value_name = "NAME")]
    down: Vec<String>,
    /// The number of slots [default: 65537, or 16384 for `slots`]
    #[arg(long, value_name = "M")]
    table_size: Option<u32>,
    /// Points for each unit of weight [default: 160, or 16 for `allocated`]
    #[arg(long, value_name = "P")]
    points: Option<u32>,
    /// Print this many distinct backends for each key, its owner first
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    replicas: u16,
    /// Use the algorithm as a service does, through a table of slots
    #[arg(long)]
    as_table: bool,
    /// Print the table, one slot a line, instead of reading keys
    #[arg(long)]
    slots: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let family = args.algorithm;
    let as_table = args.as_table || args.slots && family.is_for_services();
    warn_of_unused_settings(&[family], as_table, args.table_size.is_some(), args.points.is_some());
    let algorithm = family.algorithm(as_table, args.table_size, args.points)?;
    let backends = Backends::weighted(args.backends.iter().map(|b| (&b.name, b.weight.max(1))))?;

    let mut up = vec![true; backends.len()];
    let draining = args.backends.iter().filter(|b| b.weight == 0).map(|b| &b.name);
    for name in draining.chain(&args.down) {
        let missing = || format!("--down: there is no backend named {name:?}");
        up[backends.index_of(name).with_context(missing)?] = false;
    }
    let lookup = KeyLookup::new(algorithm.build(&backends)?, up, args.replicas.into())?;

    let mut out = BufWriter::with_capacity(BUFFER, io::stdout().lock());
    if args.slots {
        let owners = match &lookup.placement {
            AnyPlacement::Table(table) => table.owners(),
            AnyPlacement::Slots(slots) => slots.owners(),
            _ => anyhow::bail!("{family} has no slots: leave out --slots, and give keys"),
        };
        (0..owners.slots().len()).try_for_each(|slot| lookup.write(slot as u64, &mut out))?;
    } else {
        lookup.stream(BufReader::with_capacity(BUFFER, io::stdin().lock()), &mut out)?;
    }
    Ok(out.flush()?)
}

struct KeyLookup {
    placement: AnyPlacement,
    up: Vec<bool>,
    replicas: usize,
}

impl KeyLookup {
    fn new(placement: AnyPlacement, up: Vec<bool>, replicas: usize) -> anyhow::Result<Self> {
        let usable = match placement.reachable() == up.len() {
            true => up.iter().filter(|&&up| up).count(),
            false => placement.walk(0).filter(|&index| up[index]).count(),
        };
        ensure!(usable > 0, "no backend can take keys: all are down or have too little weight");
        ensure!(
            replicas <= usable,
            "--replicas is {replicas}, but only {} can take keys",
            count(usable, "backend")
        );
        Ok(Self { placement, up, replicas })
    }

    fn stream(&self, mut input: BufReader<impl Read>, out: &mut impl Write) -> anyhow::Result<()> {
        let mut line = Vec::new();
        for number in 1u64.. {
            // Flush before waiting for input, since a person or a program may be waiting for each
            // answer.
            if memchr::memchr(b'\n', input.buffer()).is_none() {
                out.flush()?;
            }
            line.clear();
            let read = input.by_ref().take(LONGEST_LINE as u64 + 1).read_until(b'\n', &mut line);
            if read.context("cannot read keys")? == 0 {
                break;
            }
            ensure!(line.len() <= LONGEST_LINE, "line {number} is longer than the limit of 1 MiB");
            let mut key = line.strip_suffix(b"\n").unwrap_or(&line);
            key = key.strip_suffix(b"\r").unwrap_or(key);
            if number == 1 {
                ensure!(
                    !matches!(key, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
                    "the keys are in UTF-16: save them as UTF-8"
                );
                key = key.strip_prefix("\u{feff}".as_bytes()).unwrap_or(key);
            }
            if !key.is_empty() {
                out.write_all(key)?;
                out.write_all(b"\t")?;
                self.write(self.placement.hash(key), out)?;
            }
        }
        Ok(())
    }

    /// Ends a line with this hash's backends.
    fn write(&self, hash: u64, out: &mut impl Write) -> io::Result<()> {
        let chosen = self.placement.walk(hash).filter(|&index| self.up[index]);
        for (left, index) in (0..self.replicas).rev().zip(chosen) {
            out.write_all(self.placement.backends()[index].name().as_bytes())?;
            out.write_all(if left == 0 { b"\n" } else { b"\t" })?;
        }
        Ok(())
    }
}
