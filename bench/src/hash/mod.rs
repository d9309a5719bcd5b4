//! Lookups and table builds, beside other consistent-hashing crates.

use maglev_hash::{Backends, Table, TableSize};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Args {
    /// Pool sizes
    #[arg(long, value_delimiter = ',', default_value = "10,100,1000")]
    backends: Vec<usize>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    for count in args.backends {
        let backends = Backends::new((0..count).map(|index| index.to_string()))?;
        let start = Instant::now();
        Table::maglev(&backends, TableSize::DEFAULT)?;
        println!("{count} backends: built in {:?}", start.elapsed());
    }
    Ok(())
}
