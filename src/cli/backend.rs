//! `maglev backend`

use super::output::plain;
use crate::config;
use anyhow::{Context, ensure};
use maglev_api::{
    Action, BackendChanged, BackendCommand, BackendState, BackendStatus, Client, ServiceStatus,
};
use std::{
    io::{self, Write},
    net::SocketAddr,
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
    /// With `drain` or `remove`: return once the backend has no flows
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
    let (mut backend_name, mut addresses, mut is_already_removed) =
        (backend.clone(), Vec::new(), false);
    if args.wait {
        ensure!(
            matches!(action, Action::Drain | Action::Remove),
            "only `drain` and `remove` take --wait"
        );
        let before = status()?;
        ensure!(
            before.counts_flows,
            "service {service:?} does not count flows, so --wait could not know when they end"
        );
        // A backend whose address has changed may still have flows at the old address.
        let named = || before.backends.iter().filter(|listed| is_called(listed, &backend));
        addresses.extend(named().map(|listed| listed.address));
        is_already_removed =
            !addresses.is_empty() && named().all(|listed| listed.state == BackendState::Removed);
    }
    let mut printed = Ok(());
    if !is_already_removed {
        let command =
            BackendCommand { action, service: service.clone(), backend, weight, name, backup };
        let changed = balancer.command(&command)?;
        backend_name = changed.backend.to_string();
        let outcome = action.outcome(changed.change.as_ref());
        // A write error is returned only after the wait. A closed pipe counts as success, so
        // returning it now would tell a script that the drain is over.
        printed = writeln!(io::stdout(), "{} {}: {outcome}", plain(&service), plain(&backend_name));
        warn(&command, &changed, status);
        addresses.extend(changed.addresses);
    }
    if args.wait {
        wait_for_flows(&addresses, args.timeout, status)?;
        writeln!(io::stdout(), "{} {}: no flows are left", plain(&service), plain(&backend_name))?;
    }
    Ok(printed?)
}

fn is_called(backend: &BackendStatus, text: &str) -> bool {
    backend.name == config::normal(text)
        || text.parse() == Ok(backend.address)
        || text.parse() == Ok(backend.address.ip())
}

/// Warns if the backend, or the whole service, takes no new flows after the command.
fn warn(
    command: &BackendCommand,
    changed: &BackendChanged,
    status: impl Fn() -> anyhow::Result<ServiceStatus>,
) {
    if matches!(command.action, Action::Add | Action::Enable | Action::Reset) {
        // An override can be reset after its service has gone.
        let Ok(after) = status() else { return };
        let ours = after.backends.iter().filter(|b| changed.addresses.contains(&b.address));
        for BackendStatus { name, state, failure, .. } in ours {
            if matches!(state, BackendState::Down | BackendState::Draining) {
                let why =
                    failure.as_ref().map(|why| format!(": {}", plain(why))).unwrap_or_default();
                eprintln!("warning: {} is {state}{why}", plain(name));
            }
        }
        after.warnings.iter().for_each(|warning| eprintln!("warning: {}", plain(warning)));
    }
    if changed.serving == 0 {
        eprintln!("warning: no backend of service {:?} is taking new flows", command.service);
    }
}

fn wait_for_flows(
    addresses: &[SocketAddr],
    timeout: Option<Duration>,
    status: impl Fn() -> anyhow::Result<ServiceStatus>,
) -> anyhow::Result<()> {
    let start = Instant::now();
    loop {
        let service = status()?;
        let ours = || service.backends.iter().filter(|b| addresses.contains(&b.address));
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
