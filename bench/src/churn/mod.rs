//! Real connections through changes of backends and of balancers.
//!
//! Every pair of a row and an event gets fresh balancers and fresh connections. Each client has an
//! address of its own and every row hashes on that, so a client that comes back can be recognised.

mod node;
mod plot;
mod report;
mod site;
mod trial;

use anyhow::{Context, ensure};
use clap::{ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use report::Report;
use serde::{Deserialize, Serialize};
use site::Site;
use std::{fs, path::PathBuf, time::Duration};

#[derive(clap::Args)]
pub struct Args {
    /// [default: all but proxy; without root, only proxy]
    #[arg(long, value_delimiter = ',')]
    modes: Vec<Mode>,
    #[arg(long, value_delimiter = ',', default_values = ALGORITHMS, value_parser = ALGORITHMS)]
    algorithms: Vec<String>,
    /// [default: all; without root, those that need only one balancer]
    #[arg(long, value_delimiter = ',')]
    events: Vec<Event>,
    /// Long-lived connections [default: 5000; without root, 1000]
    #[arg(long, value_parser = value_parser!(u16).range(100..=60_000))]
    connections: Option<u16>,
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u8).range(4..=100))]
    backends: u8,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(2..=16))]
    balancers: u8,
    /// The folder for churn.json and the plots
    #[arg(long, default_value = "target/churn")]
    out: PathBuf,
    /// Run nothing, and report these earlier runs as one
    #[arg(long, value_name = "JSON", num_args = 1..)]
    merge: Vec<PathBuf>,
    /// The binary to test [default: build it]
    #[arg(long)]
    maglev: Option<PathBuf>,
}

const ALGORITHMS: [&str; 4] = ["maglev", "ring", "rendezvous", "modulo"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    /// gue, by the table alone
    NoTracking,
    Tracking,
    /// With tracking = false
    SecondChance,
    /// With tracking = true
    SecondChanceTracking,
    Proxy,
    /// balance source, hash-type consistent
    Haproxy,
    /// DNAT by jhash, and masquerade
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Event {
    Add,
    Drain,
    /// A backend leaves the list, and keeps running
    Remove,
    /// A backend's server ends, and the health checks must notice
    Crash,
    /// A backend's weight doubles
    Reweight,
    /// A quarter at a time, every backend is drained, restarted and enabled
    RollingRestart,
    BalancerLost,
    BalancerAdded,
    /// A rolling drain, in which a backend is replaced, a balancer lost and a fresh one added
    Together,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row {
    mode: Mode,
    /// HAProxy and nftables have their own.
    algorithm: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Size {
    balancers: usize,
    backends: usize,
    connections: usize,
}

impl Size {
    /// The rest between a connection's messages, which makes 5,000 exchanges a second in all.
    fn pause(self) -> Duration {
        Duration::from_secs(1).mul_f64(self.connections as f64 / 5000.0)
    }
}

fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("none is skipped").get_name().into()
}

impl Row {
    fn name(&self) -> String {
        let mode = word(self.mode);
        self.algorithm.as_ref().map_or(mode.clone(), |algorithm| format!("{algorithm}, {mode}"))
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let report = if args.merge.is_empty() { measure(&args)? } else { Report::merge(&args.merge)? };
    print!("{}", report.tables()?);
    fs::create_dir_all(&args.out)?;
    fs::write(args.out.join("churn.json"), serde_json::to_vec_pretty(&report)?)?;
    plot::draw(&report, &args.out)?;
    println!("The JSON and the plots are in {}", args.out.display());
    let misses = report.misses();
    ensure!(misses.is_empty(), "targets missed:\n{}", misses.join("\n"));
    Ok(())
}

fn measure(args: &Args) -> anyhow::Result<Report> {
    let is_root = rustix::process::geteuid().is_root();
    let modes = chosen(&args.modes, |mode| (mode == Mode::Proxy) != is_root);
    let events = chosen(&args.events, |event| is_root || event < Event::BalancerLost);
    ensure!(
        is_root || modes == [Mode::Proxy] && events.iter().all(|&e| e < Event::BalancerLost),
        "without root, there is only one proxy on loopback"
    );
    let size = Size {
        balancers: if is_root { args.balancers.into() } else { 1 },
        backends: args.backends.into(),
        connections: args.connections.map_or(if is_root { 5000 } else { 1000 }, Into::into),
    };
    let rows = modes.into_iter().flat_map(|mode| match mode {
        Mode::Haproxy | Mode::Nftables => vec![Row { mode, algorithm: None }],
        _ => args.algorithms.iter().map(|a| Row { mode, algorithm: Some(a.clone()) }).collect(),
    });
    let rows: Vec<_> = rows.collect();
    let maglev = args.maglev.clone().map_or_else(crate::build_maglev, Ok)?;
    let site = if is_root { Site::lab(size, maglev) } else { Site::loopback(size, maglev) };

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {eta} left: {msg}")?;
    let progress = ProgressBar::new((rows.len() * events.len()) as u64).with_style(style);
    let mut results = Vec::new();
    for row in &rows {
        for &event in &events {
            let name = format!("{}: {}", row.name(), word(event));
            progress.set_message(name.clone());
            results.push(trial::run(&site, row, event).context(name)?);
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(Report { size, results })
}

/// What was `asked` for, or else all that are `usual`.
fn chosen<T: ValueEnum + Copy>(asked: &[T], usual: impl Fn(T) -> bool) -> Vec<T> {
    let all = T::value_variants().iter().copied();
    if asked.is_empty() { all.filter(|&value| usual(value)).collect() } else { asked.into() }
}
