//! Benchmarks of maglev beside its peers.

mod hash;

use clap::Parser;

/// Benchmarks of maglev beside its peers. Build with --release.
#[derive(Parser)]
enum Benchmark {
    /// Lookups and table builds, beside other consistent-hashing crates
    Hash(hash::Args),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Hash(args) => hash::run(args),
    }
}
