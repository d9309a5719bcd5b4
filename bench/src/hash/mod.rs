//! Lookups and table builds, beside other consistent-hashing crates.

mod build;
mod lookup;

use anyhow::ensure;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Args {
    /// Run only this part
    part: Option<Part>,
    /// Pool sizes
    #[arg(long, value_delimiter = ',', default_value = "10,100,1000", value_parser = clap::value_parser!(u16).range(2..=2000))]
    backends: Vec<u16>,
    /// Timings of each contestant, of which the median is shown
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Lookups, beside the other crates
    Lookup,
    /// Maglev builds, beside plain stepping
    Build,
    /// The table that is left when backends fail
    Failover,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut bench = Bench { rounds: args.rounds.into(), missed: 0 };
    let wanted = |part| args.part.is_none_or(|only| only == part);
    if wanted(Part::Lookup) {
        lookup::run(&mut bench, &args.backends)?;
    }
    if wanted(Part::Build) {
        build::run(&mut bench, &args.backends)?;
    }
    if wanted(Part::Failover) {
        build::failover(&mut bench, &args.backends)?;
    }
    ensure!(bench.missed == 0, "{} targets were missed", bench.missed);
    Ok(())
}

struct Bench {
    rounds: usize,
    missed: usize,
}

impl Bench {
    /// Each job's median time in seconds. The jobs take turns, so that noise falls on all alike.
    fn race<const N: usize>(&self, mut jobs: [&mut dyn FnMut(); N]) -> [f64; N] {
        let mut times = [const { Vec::new() }; N];
        for _ in 0..self.rounds {
            for (job, times) in jobs.iter_mut().zip(&mut times) {
                let start = Instant::now();
                job();
                times.push(start.elapsed());
            }
        }
        times.map(|mut times| times.select_nth_unstable(self.rounds / 2).1.as_secs_f64())
    }

    /// What to print after a figure that has a target.
    fn verdict(&mut self, met: bool) -> &'static str {
        self.missed += usize::from(!met);
        if met { "" } else { "  MISSED" }
    }
}

fn addresses(count: u16) -> Vec<String> {
    (0..count).map(|index| format!("10.0.{}.{}:443", index / 250, index % 250 + 1)).collect()
}
