//! `maglev status`

use super::output::{self, percent, plain};
use indicatif::{DecimalBytes, HumanDuration};
use maglev_api::{BackendStatus, Chains, Client, Drops, ServiceStatus, Status};
use std::{
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

#[derive(clap::Args)]
pub struct Args {
    /// Show only this service
    service: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let status = args.balancer.status(args.service.as_deref())?;
    if args.json {
        return output::json(&status);
    }
    let mut out = output::columns();
    write_status(&mut out, &status)?;
    Ok(out.flush()?)
}

fn write_status(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { version, pid, .. } = status;
    let age = (UNIX_EPOCH + Duration::from_secs(status.started)).elapsed().unwrap_or_default();
    let ready = match status {
        Status { ready: true, .. } => "ready",
        Status { stopping: true, .. } => "stopping",
        _ => "starting",
    };
    writeln!(out, "maglev {version}, process {pid}, running for {}, {ready}", HumanDuration(age))?;
    if let Some(error) = &status.reload_error {
        writeln!(out, "warning: the last reload was refused: {}", plain(error))?;
    }
    for fault in &status.faults {
        let kind = if fault.stops_traffic { "NOT READY" } else { "warning" };
        writeln!(out, "{kind}: {}", plain(&fault.text))?;
    }
    status.announcements.iter().try_for_each(|all| super::announce::write(out, all))?;
    if let Some(table) = status.flow_table {
        writeln!(out, "flow table: {} of {} entries", table.used, table.capacity)?;
    }
    write_drops(out, "", &status.drops)?;
    status.services.iter().try_for_each(|service| write_service(out, service))?;
    output::overrides(out, &status.overrides)
}

fn write_service(out: &mut impl Write, service: &ServiceStatus) -> io::Result<()> {
    let ServiceStatus { protocol, listen, forward, algorithm, .. } = service;
    let table = match &service.fingerprint {
        Some(fingerprint) => format!("table {fingerprint}"),
        None => "NO BACKEND IS SERVING".into(),
    };
    let name = plain(&service.name);
    writeln!(out, "\n{name}: {protocol} {listen}, {forward}, {algorithm}, {table}")?;
    writeln!(out, "  BACKEND\tADDRESS\tSTATE\tWEIGHT\tSHARE\tLIVE\tFLOWS\tIN\tOUT")?;
    for backend in &service.backends {
        let BackendStatus { address, state, weight, traffic, .. } = backend;
        let live = traffic.live_flows.map_or("-".into(), |flows| flows.to_string());
        let (name, share) = (plain(&backend.name), percent(backend.share));
        let [bytes_in, bytes_out] = [traffic.bytes_in, traffic.bytes_out].map(DecimalBytes);
        write!(out, "  {name}\t{address}\t{state}\t{weight}\t{share}\t{live}\t")?;
        write!(out, "{}\t{bytes_in}\t{bytes_out}", traffic.flows)?;
        let remarks = [
            backend.backup.then_some("backup"),
            backend.unchecked.then_some("unchecked"),
            (backend.draining && backend.failure.is_some()).then_some("draining"),
            backend.failure.as_deref(),
        ];
        match remarks.into_iter().flatten().collect::<Vec<_>>().join(", ").as_str() {
            "" => writeln!(out)?,
            remarks => writeln!(out, "  ({})", plain(remarks))?,
        }
    }
    if let Some(Chains { moving_slots, forgotten_owners }) = service.second_chance {
        let text =
            format!("{moving_slots} slots about to move, {forgotten_owners} owners forgotten");
        writeln!(out, "  second chance: {text}")?;
    }
    write_drops(out, "  ", &service.drops)?;
    service.warnings.iter().try_for_each(|warning| writeln!(out, "  warning: {}", plain(warning)))
}

fn write_drops(out: &mut impl Write, indent: &str, drops: &Drops) -> io::Result<()> {
    let seen = drops.iter().filter(|(_, count)| **count > 0);
    let seen: Vec<_> = seen.map(|(reason, count)| format!("{reason} {count}")).collect();
    if seen.is_empty() { Ok(()) } else { writeln!(out, "{indent}drops: {}", seen.join(", ")) }
}
