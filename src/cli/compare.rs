//! `maglev compare`

use super::{
    output::{self, count, percent, plain},
    pool::{WeightedBackend, warn_of_unused_settings},
};
use crate::{
    compare::{self, AlgorithmName, AlgorithmResult, Comparison, Conditions, Figures, PerChange},
    config::{Config, ServiceConfig},
};
use anyhow::{Context, bail, ensure};
use clap::{ValueEnum, value_parser};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use maglev_hash::{Algorithm, Backends, TableSize};
use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

const SWEPT_POINTS: [u32; 7] = [1, 3, 10, 30, 100, 300, 1000];
/// Allocation is slower than hashing, and needs few tokens.
const SWEPT_TOKENS: [u32; 5] = [1, 2, 4, 8, 16];
const SWEPT_SLOTS_A_BACKEND: [u64; 7] = [2, 5, 10, 30, 100, 300, 1000];

#[derive(clap::Args)]
pub struct Args {
    /// Compare on this many equal backends
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10, group = "pool", value_parser = value_parser!(u16).range(2..))]
    backends: u16,
    /// Compare on these backends instead; repeat for each
    #[arg(long = "backend", value_name = "NAME[=WEIGHT]", num_args = 1.., group = "pool")]
    members: Vec<WeightedBackend>,
    /// Compare on a service's backends, table size and points instead
    #[arg(short, long, value_name = "FILE", group = "pool")]
    config: Option<PathBuf>,
    /// Which service, if the file has several
    #[arg(long, value_name = "NAME", requires = "config", conflicts_with_all = ["backends", "members"])]
    service: Option<String>,
    /// The backend to remove, fail and reweight [default: the middle one]
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// Only these algorithms
    #[arg(long, value_name = "A,...", value_delimiter = ',', ignore_case = true)]
    algorithm: Vec<AlgorithmName>,
    /// Judge the algorithms as services use them: through a table, slot by slot
    #[arg(long)]
    as_table: bool,
    /// The number of slots; several give a row each [default: 65537, or 16384 for `slots`]
    #[arg(long, value_name = "M,...", value_delimiter = ',')]
    table_size: Vec<u32>,
    /// Points for each unit of weight; several give a row each [default: 160, or 16 for `allocated`]
    #[arg(long, value_name = "P,...", value_delimiter = ',')]
    points: Vec<u32>,
    /// Try a range of values of this setting
    #[arg(long, value_name = "SETTING", ignore_case = true)]
    sweep: Option<Sweep>,
    /// How many keys to sample [default: 20,000 a backend, up to a million]
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    keys: Option<u32>,
    /// Replicas of each key, for the share of data to copy
    #[arg(long, value_name = "R", default_value_t = 3, value_parser = value_parser!(u8).range(1..=16))]
    replicas: u8,
    /// A cache's usual hit ratio, for the multiplier of its misses
    #[arg(long, value_name = "RATIO", default_value_t = 0.95)]
    hit_ratio: f64,
    /// What a backend can carry, as a multiple of its fair share, for the cascade
    #[arg(long, value_name = "MULTIPLE", default_value_t = 1.5)]
    capacity: f64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also draw the comparison
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Sweep {
    Points,
    TableSize,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        (0.0..1.0).contains(&args.hit_ratio),
        "--hit-ratio must be from 0 to below 1, as in 0.95"
    );
    ensure!(
        (1.0..f64::INFINITY).contains(&args.capacity),
        "--capacity must be 1 or more, as in 1.5"
    );
    if let Some(path) = &args.plot {
        let is_svg = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "--plot draws SVG: end {} with .svg", path.display());
    }
    let service = args
        .config
        .as_deref()
        .map(|path| find_service(path, args.service.as_deref()))
        .transpose()?;
    let backends = args.pool(service.as_deref())?;
    let algorithms = args.algorithms(service.as_deref(), backends.len())?;
    let middle = &backends[usize::from(backends.listed()[backends.len() / 2])];
    let conditions = Conditions {
        target: args.target.unwrap_or_else(|| middle.name().into()),
        as_table: args.as_table,
        keys: args.keys.unwrap_or((20_000 * backends.len() as u32).min(1_000_000)),
        replicas: args.replicas.into(),
        hit_ratio: args.hit_ratio,
        capacity: args.capacity,
    };

    let style = ProgressStyle::with_template("{msg:12} {wide_bar} {percent:>3}% {elapsed}")?;
    let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let report = compare::compare(&backends, &algorithms, conditions, &progress)?;
    drop(progress);

    // The figures are printed even if the picture cannot be saved, and the other way round.
    let saved = args.plot.map_or(Ok(()), |path| {
        std::fs::write(&path, compare::plot(&report)?)
            .with_context(|| format!("cannot write {}", path.display()))
    });
    let printed = if args.json {
        output::json(&report)
    } else {
        Ok(write_report(&mut output::columns(), &report)?)
    };
    saved.and(printed)
}

fn find_service(path: &Path, name: Option<&str>) -> anyhow::Result<Arc<ServiceConfig>> {
    let services = Config::load(path)?.services;
    let mut matching =
        services.iter().filter(|service| name.is_none_or(|name| name == &*service.name));
    match (matching.next(), matching.next()) {
        (Some(service), None) => Ok(service.clone()),
        _ => {
            let names: Vec<_> = services.iter().map(|service| plain(&service.name)).collect();
            bail!(
                "choose one of {}'s services with --service: {}",
                path.display(),
                names.join(", ")
            )
        }
    }
}

impl Args {
    /// The backends that normally take keys.
    fn pool(&self, service: Option<&ServiceConfig>) -> anyhow::Result<Backends> {
        let mut members = self.members.clone();
        if let Some(service) = service {
            for backend in service.pool.backends.iter().filter(|backend| !backend.backup) {
                if let Some(host) = backend.target.source() {
                    bail!(
                        "{host} stands for however many addresses DNS gives: use --backends N, or list them with --backend"
                    );
                }
                members.push(WeightedBackend {
                    name: backend.name.to_string(),
                    weight: backend.weight,
                });
            }
        } else if members.is_empty() {
            members.extend((1..=self.backends).map(|n| WeightedBackend {
                name: format!("10.0.{}.{}:443", n / 256, n % 256),
                weight: 1,
            }));
        }
        Ok(Backends::weighted(
            members.into_iter().filter(|m| m.weight > 0).map(|m| (m.name, m.weight)),
        )?)
    }

    /// One entry for each algorithm at each value of the settings that it has.
    fn algorithms(
        &self,
        service: Option<&ServiceConfig>,
        backends: usize,
    ) -> anyhow::Result<Vec<(AlgorithmName, Algorithm)>> {
        let sweeps = |setting| self.sweep == Some(setting);
        let mut families = self.algorithm.clone();
        if families.is_empty() {
            families.extend(AlgorithmName::value_variants().iter().filter(|family| {
                (!self.as_table || family.is_for_services())
                    && (!sweeps(Sweep::Points) || family.has_points())
                    && (!sweeps(Sweep::TableSize) || family.has_slots(self.as_table))
            }));
        }
        let sets_slots = !self.table_size.is_empty() || sweeps(Sweep::TableSize);
        let sets_points = !self.points.is_empty() || sweeps(Sweep::Points);
        warn_of_unused_settings(&families, self.as_table, sets_slots, sets_points);

        let prime = |each: u64| TableSize::at_least(each * backends as u64).map(TableSize::get);
        let swept_sizes: Vec<u32> = SWEPT_SLOTS_A_BACKEND.into_iter().filter_map(prime).collect();
        let mut algorithms = Vec::new();
        for family in families {
            let service = service.filter(|_| family.is_for_services());
            let swept_points: &[u32] =
                if family == AlgorithmName::Allocated { &SWEPT_TOKENS } else { &SWEPT_POINTS };
            let sizes = values(
                &self.table_size,
                sweeps(Sweep::TableSize).then_some(&swept_sizes),
                service.map(|s| s.pool.table_size.get()),
            );
            let points = values(
                &self.points,
                sweeps(Sweep::Points).then_some(swept_points),
                service.map(|s| {
                    s.pool.algorithm.ring_points().unwrap_or(maglev_hash::Ring::DEFAULT_POINTS)
                }),
            );
            for (&size, &points) in
                sizes.iter().flat_map(|size| points.iter().map(move |p| (size, p)))
            {
                let entry = (family, family.algorithm(self.as_table, size, points)?);
                if !algorithms.contains(&entry) {
                    algorithms.push(entry);
                }
            }
        }
        Ok(algorithms)
    }
}

/// A setting's values: those given, else a sweep's, else the service's, else the default.
fn values(given: &[u32], swept: Option<&[u32]>, configured: Option<u32>) -> Vec<Option<u32>> {
    match (given, swept) {
        ([], None) => vec![configured],
        ([], Some(values)) | (values, _) => values.iter().copied().map(Some).collect(),
    }
}

fn write_report(out: &mut impl Write, report: &Comparison) -> io::Result<()> {
    let Conditions { target, as_table, keys, replicas, hit_ratio, capacity } = &report.conditions;
    let (backends, target) = (report.backends, plain(target));
    writeln!(
        out,
        "{backends} backends. {target} is the one that is removed, fails, or has its weight doubled."
    )?;
    let scope = if *as_table { "Tables are judged exactly, slot by slot. Otherwise, " } else { "" };
    let error = percent(report.sampling_error);
    writeln!(out, "{scope}{keys} keys are sampled, so a load has a standard error of {error}.")?;

    writeln!(out, "\nKeys moved, balance and cost")?;
    writeln!(out, "ALGORITHM\tADD\tREMOVE\tFAIL\tREWEIGHT\tBUSIEST÷FAIR\tLOOKUP\tBUILD\tMEMORY")?;
    let movement = |outcome: &Figures| {
        let PerChange { add, remove, fail, reweight } = outcome.moved;
        format!("{}\t{:.3}", cells([add, remove, fail, reweight], percent), outcome.busiest)
    };
    writeln!(out, "ideal\t{}\t-\t-\t-", movement(&report.ideal))?;
    for row @ AlgorithmResult { outcome, cost, .. } in &report.algorithms {
        let memory = HumanBytes(cost.memory_bytes as u64);
        write!(out, "{}\t{}\t", label(row), movement(outcome))?;
        writeln!(out, "{:.1} ns\t{:.1} µs\t{memory}", cost.lookup_ns, cost.build_ms * 1e3)?;
    }

    let (hit_ratio, replicas) = (percent(*hit_ratio), count(*replicas, "replica"));
    writeln!(
        out,
        "\nCache misses at a hit ratio of {hit_ratio}; copies and balance with {replicas};"
    )?;
    writeln!(
        out,
        "backends lost after one failure, if each can carry {capacity} × its fair share"
    )?;
    writeln!(out, "ALGORITHM\tMISSES: ADD\tREMOVE\tCOPIED: ADD\tREMOVE\tBUSIEST÷FAIR\tCASCADE")?;
    let consequences = |outcome: &Figures| {
        let Figures { miss_multiplier: misses, copied, busiest_with_replicas, .. } = outcome;
        let misses = cells([misses.add, misses.remove], |times| format!("{times:.1}×"));
        format!(
            "{misses}\t{}\t{busiest_with_replicas:.3}",
            cells([copied.add, copied.remove], percent)
        )
    };
    writeln!(out, "ideal\t{}\t-", consequences(&report.ideal))?;
    for row in &report.algorithms {
        writeln!(
            out,
            "{}\t{}\t{} of {backends}",
            label(row),
            consequences(&row.outcome),
            row.cascade
        )?;
    }
    for skipped in &report.skipped {
        writeln!(out, "\n{} is left out: {}", skipped.algorithm, skipped.reason)?;
    }
    out.flush()
}

fn label(row: &AlgorithmResult) -> String {
    let settings = [(row.points, "point"), (row.table_size, "slot")];
    let settings = settings.iter().filter_map(|&(value, noun)| Some(count(value? as usize, noun)));
    settings.fold(row.algorithm.to_string(), |label, setting| format!("{label}, {setting}"))
}

fn cells<const N: usize>(values: [Option<f64>; N], show: fn(f64) -> String) -> String {
    values.map(|value| value.map_or("-".into(), show)).join("\t")
}
