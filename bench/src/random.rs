//! The command for the testkit's random run.

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use maglev_testkit::random::{self, Event, Mode, Options};
use std::{path::PathBuf, str::FromStr, thread, time::Duration};

#[derive(clap::Args)]
pub struct Args {
    /// Several modes run at once, each in its own namespaces [default: all]
    #[arg(long, value_name = "MODE", value_delimiter = ',', value_parser = one_of(Mode::ALL))]
    forward: Vec<Mode>,
    /// Decides the events and their order
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value_t = 600)]
    seconds: u32,
    /// Events to leave out, when looking for the cause of a failure
    #[arg(long, value_name = "EVENT", value_delimiter = ',', value_parser = one_of(Event::ALL))]
    without: Vec<Event>,
    /// The binary to test [default: build it]
    #[arg(long)]
    maglev: Option<PathBuf>,
}

fn one_of<T>(all: &[T]) -> impl TypedValueParser<Value = T>
where
    T: ToString + FromStr<Err: std::error::Error + Send + Sync> + Clone + Send + Sync + 'static,
{
    let words = all.iter().map(|value| &*value.to_string().leak());
    PossibleValuesParser::new(words).try_map(|word| word.parse::<T>())
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { forward, seed, seconds, without, maglev } = args;
    ensure!(rustix::process::geteuid().is_root(), "the random run needs root");
    let maglev = maglev.map_or_else(crate::build_maglev, Ok)?;
    ensure!(maglev.is_file(), "{} is not a file", maglev.display());
    let modes = if forward.is_empty() { Mode::ALL.to_vec() } else { forward };
    let duration = Duration::from_secs(seconds.into());
    let start = |mode| {
        let options =
            Options { maglev: maglev.clone(), mode, seed, duration, without: without.clone() };
        let run = move || {
            let report = random::run(&options);
            println!("{report}");
            report.passed()
        };
        (mode, thread::spawn(run))
    };
    let runs: Vec<_> = modes.into_iter().map(start).collect();
    let failed =
        runs.into_iter().filter_map(|(mode, run)| (!run.join().unwrap_or(false)).then_some(mode));
    let failed: Vec<_> = failed.map(|mode| mode.to_string()).collect();
    ensure!(failed.is_empty(), "failed with --seed {seed} --forward {}", failed.join(","));
    Ok(())
}
