//! Benchmarks of maglev beside its peers.

mod churn;
mod control;
mod hash;
mod nat_soak;
mod packet;
mod proxy;
mod queries;
mod random;

use anyhow::{Context, ensure};
use clap::Parser;
use std::{env, path::PathBuf, process::Command};

/// Benchmarks of maglev beside its peers. Build with --release.
#[derive(Parser)]
enum Benchmark {
    /// Nanoseconds a packet in the agent (needs root)
    Agent,
    /// Real connections through changes of backends and balancers, beside HAProxy and nftables
    Churn(churn::Args),
    /// Start, reload, status, scrape and failover with 10,000 backends, and a soak (needs root)
    Control(control::Args),
    /// Lookups and table builds, beside other consistent-hashing crates
    Hash(hash::Args),
    /// 100,000 connections at once and a million short ones through NAT (needs root)
    NatSoak(nat_soak::Args),
    /// Nanoseconds a packet, beside any other XDP program (needs root)
    Packet(packet::Args),
    /// Real TCP and UDP through the proxy and NAT, beside HAProxy, nginx and nftables (needs root)
    Proxy(proxy::Args),
    /// One-datagram UDP queries, each from a new port as in DNS, under default settings (needs root)
    Queries(queries::Args),
    /// Checked flows under random changes, restarts and damage to the host (needs root)
    Random(random::Args),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Agent => packet::agent::run(),
        Benchmark::Churn(args) => churn::run(args),
        Benchmark::Control(args) => control::run(args),
        Benchmark::Hash(args) => hash::run(args),
        Benchmark::NatSoak(args) => nat_soak::run(args),
        Benchmark::Packet(args) => packet::run(args),
        Benchmark::Proxy(args) => proxy::run(args),
        Benchmark::Queries(args) => queries::run(args),
        Benchmark::Random(args) => random::run(args),
    }
}

fn build_maglev() -> anyhow::Result<PathBuf> {
    let cargo = env::var_os("CARGO").context("run this through cargo, or give --maglev")?;
    let built = Command::new(cargo).args(["build", "--release", "-p", "maglev-lb"]).status()?;
    ensure!(built.success(), "cannot build maglev");
    Ok(env::current_exe()?.with_file_name("maglev"))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
