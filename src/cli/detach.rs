//! `maglev detach`

use crate::{config::Config, fleet, kernel};
use std::{
    io::{self, Write},
    path::PathBuf,
};

#[derive(clap::Args)]
pub struct Args {
    /// The config file, if it sets `pin_dir`
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = args.config.map(|file| Config::load(&file)).transpose()?;
    kernel::detach(config.and_then(|config| config.packet.pin_dir).as_deref())?;
    fleet::routes::clear()?;
    Ok(writeln!(io::stdout(), "no program, pinned flow or route of maglev's is left here")?)
}
