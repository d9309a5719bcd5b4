//! `maglev demo`

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

/// How long it runs when nobody is at a terminal to end it.
const UNATTENDED: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// End with a summary after this long, such as 10s [default: at Ctrl-C; 10s into a pipe]
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    crate::demo::run(args.duration.or((!io::stdout().is_terminal()).then_some(UNATTENDED)))
}
