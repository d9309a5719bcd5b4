//! `maglev explain`

use super::output::{self, plain};
use maglev_api::{Client, ExplainQuery};
use std::{io::Write, net::SocketAddr};

#[derive(clap::Args)]
pub struct Args {
    /// The service's name
    service: String,
    /// The client's address
    #[arg(value_name = "CLIENT_IP:PORT", value_parser = address)]
    client: SocketAddr,
    /// The address that the client connects to, if the service listens on several
    #[arg(long, value_name = "IP:PORT", value_parser = address)]
    to: Option<SocketAddr>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    balancer: Client,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().or(Err("expected an address and a port, such as 198.51.100.7:40000"))
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { service, client, to, .. } = args;
    let answer = args.balancer.explain(&ExplainQuery { service, client, to })?;
    if args.json {
        return output::json(&answer);
    }
    let mut out = output::columns();
    match &answer.backend {
        Some(candidate) => {
            writeln!(out, "backend\t{} ({})", plain(&candidate.name), candidate.address)?
        }
        None => writeln!(out, "backend\tnone: a new flow is refused")?,
    }
    writeln!(out, "flow\t{client} -> {}", answer.to)?;
    writeln!(out, "hash\t{} of the {}", answer.hash, answer.hash_on)?;
    if let Some(slot) = answer.slot {
        writeln!(out, "slot\t{slot} of {}", answer.table_size)?;
    }
    for candidate in &answer.passed_over {
        writeln!(out, "passed over\t{}, which is {}", plain(&candidate.name), candidate.state)?;
    }
    if !answer.fallbacks.is_empty() {
        let names: Vec<_> =
            answer.fallbacks.iter().map(|candidate| plain(&candidate.name)).collect();
        writeln!(out, "next\t{}", names.join(", "))?;
    }
    answer.notes.iter().try_for_each(|note| writeln!(out, "note\t{note}"))?;
    Ok(out.flush()?)
}
