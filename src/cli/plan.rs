//! `maglev plan`

use super::output::{self, count, percent, plain};
use crate::config::ConfigText;
use anyhow::Context;
use maglev_api::{Client, Name, PlanRequest, ServiceChange, ServicePlan, ShareChange};
use std::{
    io::{self, Write},
    path::PathBuf,
};

/// The most moves listed for one service. `--json` has them all.
const MOVES: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// The config file to compare with what is running [default: the one that a reload would read]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let file = match args.config {
        Some(file) => file,
        None => args
            .balancer
            .status(None)?
            .file
            .context("the balancer has no file: give one with -c")?,
    };
    let ConfigText { path, text } = ConfigText::read(&file)?;
    let plan = args.balancer.plan(&PlanRequest { path, text })?;
    if args.json {
        return output::json(&plan);
    }
    let mut out = output::columns();
    let (same, changed): (Vec<_>, Vec<_>) =
        plan.services.iter().partition(|service| service.change == ServiceChange::Unchanged);
    changed.iter().try_for_each(|service| write_service(&mut out, service))?;
    writeln!(out, "{} would change, and {} not", count(changed.len(), "service"), same.len())?;
    plan.warnings.iter().try_for_each(|warning| writeln!(out, "warning: {}", plain(warning)))?;
    Ok(out.flush()?)
}

fn write_service(out: &mut impl Write, plan: &ServicePlan) -> io::Result<()> {
    let name = plain(&plan.name);
    let about = if plan.estimated { "about " } else { "" };
    match plan.change {
        ServiceChange::Added => writeln!(out, "{name}: added")?,
        ServiceChange::Removed => return writeln!(out, "{name}: removed\n"),
        _ if plan.moves.is_empty() => writeln!(out, "{name}: changed, and no client would move")?,
        _ => writeln!(out, "{name}: {about}{} of clients would move", percent(plan.moved))?,
    }
    writeln!(out, "  BACKEND\tNOW\tTHEN")?;
    for ShareChange { name, before, after } in &plan.backends {
        let [before, after] = [before, after].map(|share| share.map_or("-".into(), percent));
        writeln!(out, "  {}\t{before}\t{after}", plain(name))?;
    }
    if !plan.moves.is_empty() {
        writeln!(out, "\n  FROM\tTO\tSHARE")?;
    }
    let who = |name: &Option<Name>| plain(name.as_deref().unwrap_or("(refused)")).into_owned();
    let (shown, rest) = plan.moves.split_at(plan.moves.len().min(MOVES));
    for step in shown {
        let to = if step.to == step.from { "(its new address)".into() } else { who(&step.to) };
        writeln!(out, "  {}\t{to}\t{}", who(&step.from), percent(step.share))?;
    }
    if !rest.is_empty() {
        let share = percent(rest.iter().map(|step| step.share).sum());
        writeln!(out, "  ({} more)\t\t{share}", rest.len())?;
    }
    writeln!(out)
}
