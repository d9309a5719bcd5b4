//! `maglev upgrade`

use super::output::plain;
use crate::{admin::Client, upgrade::Identity};
use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Identity { pid, version } = args.balancer.post("/v1/upgrade", &())?;
    Ok(writeln!(io::stdout(), "upgraded: maglev {} is serving, as process {pid}", plain(&version))?)
}
