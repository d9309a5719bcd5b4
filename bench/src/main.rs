//! Benchmarks of maglev beside its peers.

mod hash;
mod proxy;

use clap::Parser;

/// Benchmarks of maglev beside its peers. Build with --release.
#[derive(Parser)]
enum Benchmark {
    /// Lookups and table builds, beside other consistent-hashing crates
    Hash(hash::Args),
    /// Real TCP and UDP through the proxy and NAT, beside HAProxy, nginx and nftables (needs root)
    Proxy(proxy::Args),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Hash(args) => hash::run(args),
        Benchmark::Proxy(args) => proxy::run(args),
    }
}
