//! `maglev upgrade`

use super::output::plain;
use maglev_api::{Client, Upgraded};
use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Upgraded { pid, version } = args.balancer.upgrade()?;
    Ok(writeln!(io::stdout(), "upgraded: maglev {} is serving, as process {pid}", plain(&version))?)
}
