//! Real TCP and UDP through each way of balancing, with client, balancer and backend in three
//! network namespaces.
//!
//! All three share as many cores as the balancer has threads, so every cycle is counted wherever
//! it is spent. Rows take turns within each round, so that a drift of the machine touches them all.

mod rig;
mod workload;

use crate::{build_maglev, median};
use anyhow::{Context, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;
use rig::{Rig, Row};
use rustix::{
    process::{Resource, getrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use std::{collections::BTreeMap, path::PathBuf};
use workload::Workload;

#[derive(clap::Args)]
pub struct Args {
    /// The balancers to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// The balancer's threads, and the cores that everything shares
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// Runs of each timed workload, of which the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    seconds: u16,
    /// Idle connections for the memory workload, as far as the hard limit on open files allows
    #[arg(long, default_value_t = 10_000)]
    idle: usize,
    /// The binary to measure [default: this workspace's, built now]
    #[arg(long, value_name = "PATH")]
    maglev: Option<PathBuf>,
}

/// What every run needs to know.
pub struct Setting {
    pub maglev: PathBuf,
    pub threads: usize,
    pub seconds: u16,
    pub idle: usize,
}

/// Each row's figure in each round.
type Samples = BTreeMap<Row, Vec<f64>>;

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root, to make network namespaces");
    let maglev = args.maglev.map_or_else(build_maglev, Ok)?;
    // A proxy needs two descriptors for each connection, and some for itself.
    let files = getrlimit(Resource::Nofile).maximum.map_or(usize::MAX, |most| most as usize);
    let idle = args.idle.min(files.saturating_sub(2200) / 2);
    let setting = Setting { maglev, threads: args.threads.into(), seconds: args.seconds, idle };
    pin(setting.threads)?;
    let rows = or_all(args.rows);
    println!(
        "{} thread(s) and core(s); medians of {} runs of {} s",
        args.threads, args.rounds, args.seconds
    );
    for workload in or_all(args.workloads) {
        let rows = rows.iter().filter(|&&row| workload.suits(row));
        let rigs = rows.map(|&row| Rig::start(row, workload, &setting));
        let rigs = rigs.collect::<anyhow::Result<Vec<_>>>()?;
        let rounds = if workload.is_timed() { usize::from(args.rounds) } else { 1 };
        let progress = ProgressBar::new((rounds * rigs.len()) as u64);
        let mut samples = Samples::new();
        for round in 0..rounds {
            for rig in rigs.iter().cycle().skip(round).take(rigs.len()) {
                let figure = workload.measure(rig, &setting);
                let figure = figure.with_context(|| format!("{workload:?} through {}", rig.row))?;
                samples.entry(rig.row).or_default().push(figure);
                progress.inc(1);
            }
        }
        progress.finish_and_clear();
        println!("\n{}", workload.title(&setting));
        report(workload, &samples);
    }
    Ok(())
}

fn or_all<T: ValueEnum>(chosen: Vec<T>) -> Vec<T> {
    if chosen.is_empty() { T::value_variants().to_vec() } else { chosen }
}

/// Keeps this process, and all that it starts, to `cores` cores.
fn pin(cores: usize) -> anyhow::Result<()> {
    let (allowed, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    let available = (0..CpuSet::MAX_CPU).rev().filter(|&core| allowed.is_set(core));
    available.take(cores).for_each(|core| chosen.set(core));
    ensure!(chosen.count() as usize == cores, "there are only {} cores", allowed.count());
    Ok(sched_setaffinity(None, &chosen)?)
}

fn report(workload: Workload, samples: &Samples) {
    for (row, figures) in samples {
        let least = figures.iter().copied().fold(f64::INFINITY, f64::min);
        let most = figures.iter().copied().fold(0.0, f64::max);
        let (row, middle) = (row.to_string(), median(figures.clone()));
        println!("  {row:<10}{middle:>10.1}   ({least:.1} to {most:.1})");
    }
    for (ours, peer, target) in workload.targets() {
        let (Some(a), Some(b)) = (samples.get(&ours), samples.get(&peer)) else { continue };
        let ratio = median(a.iter().zip(b).map(|(a, b)| a / b).collect());
        let (side, met) = match workload.less_is_better() {
            true => ("most", ratio <= target),
            false => ("least", ratio >= target),
        };
        let verdict = if met { "met" } else { "MISSED" };
        println!("  {ours} ÷ {peer} = {ratio:.2}, target at {side} {target}: {verdict}");
    }
}
