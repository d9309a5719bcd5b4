//! `maglev flows`

use super::output::{self, plain};
use maglev_api::{Client, FlowStatus};
use std::io::Write;

#[derive(clap::Args)]
pub struct Args {
    /// Only this service's
    service: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut flows = args.balancer.flows(args.service.as_deref())?;
    flows.sort_unstable_by(|a, b| (&a.service, a.client).cmp(&(&b.service, b.client)));
    if args.json {
        return output::json(&flows);
    }
    let mut out = output::columns();
    writeln!(out, "SERVICE\tCLIENT\tSOURCE\tBACKEND\tSTATE\tEXPIRES")?;
    for FlowStatus { service, client, source, backend, state, expires_in_seconds, .. } in &flows {
        let (service, backend) = (plain(service), plain(backend));
        writeln!(out, "{service}\t{client}\t{source}\t{backend}\t{state}\t{expires_in_seconds}s")?;
    }
    Ok(out.flush()?)
}
