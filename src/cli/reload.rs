//! `maglev reload`

use super::output::{self, count};
use maglev_api::Client;
use std::io::Write;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let reloaded = args.balancer.reload()?;
    let mut out = output::columns();
    writeln!(out, "reloaded {}", count(reloaded.services, "service"))?;
    output::overrides(&mut out, &reloaded.overrides)?;
    Ok(out.flush()?)
}
