//! `maglev backend`

use super::output::plain;
use crate::{
    admin::{Changed, Client, ServiceStatus},
    control::{Action, Command},
};
use anyhow::{Context, ensure};
use std::{
    io::{self, Write},
    thread,
    time::{Duration, Instant},
};

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    action: Action,
    /// The service's name
    service: String,
    /// Its name or its address
    backend: String,
    /// For `weight`, and optionally for `add`
    weight: Option<u32>,
    /// With `add`: the backend's name [default: its address]
    #[arg(long)]
    name: Option<String>,
    /// With `add`: use it only when no other backend is up
    #[arg(long)]
    backup: bool,
    /// With `drain`: return once the backend has no flows
    #[arg(long)]
    wait: bool,
    /// With --wait: fail if flows remain after this long; the drain goes on
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { action, service, backend, weight, name, backup, balancer, .. } = args;
    let status = || {
        let status = balancer.status(Some(&service))?;
        status.services.into_iter().next().context("the service is gone")
    };
    if args.wait {
        ensure!(action == Action::Drain, "only `drain` takes --wait");
        ensure!(
            status()?.counts_flows,
            "service {service:?} does not count flows, so --wait could not know when they end"
        );
    }
    let command = Command { action, service: service.clone(), backend, weight, name, backup };
    let changed = balancer.command(&command)?;
    let subject = format!("{} {}", plain(&service), plain(&changed.backend));
    let change = changed.change.as_ref().map_or("no override".into(), ToString::to_string);
    // A closed pipe must not cut the wait short, and pass for its success.
    let said = writeln!(io::stdout(), "{subject}: {change}");
    if changed.serving == 0 {
        eprintln!("warning: no backend of service {service:?} is taking new flows");
    }
    if args.wait {
        wait_for_flows(&changed, args.timeout, status)?;
        writeln!(io::stdout(), "{subject}: no flows are left")?;
    }
    Ok(said?)
}

fn wait_for_flows(
    drained: &Changed,
    timeout: Option<Duration>,
    status: impl Fn() -> anyhow::Result<ServiceStatus>,
) -> anyhow::Result<()> {
    let start = Instant::now();
    loop {
        let service = status()?;
        let ours = || service.backends.iter().filter(|b| drained.addresses.contains(&b.address));
        ensure!(!ours().any(|backend| backend.serving), "the backend has been enabled again");
        let flows: Option<u64> = ours().map(|backend| backend.traffic.live_flows).sum();
        let flows = flows.context("the service no longer counts flows")?;
        if flows == 0 {
            return Ok(());
        }
        ensure!(
            timeout.is_none_or(|t| start.elapsed() < t),
            "time is up, and {flows} flows remain"
        );
        thread::sleep(POLL);
    }
}
