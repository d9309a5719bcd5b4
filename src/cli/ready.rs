//! `maglev ready`

use maglev_api::Client;
use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.balancer.ready()?;
    Ok(writeln!(io::stdout(), "ready")?)
}
