//! The command line. Each command is one file with an `Args` and a `run`.

mod agent;
mod announce;
mod backend;
mod check;
mod compare;
mod demo;
mod detach;
mod explain;
mod flows;
mod lookup;
mod manual;
mod output;
mod plan;
mod pool;
mod ready;
mod reload;
mod run;
mod status;
mod test_backend;
mod upgrade;

use crate::log;
use clap::{Parser, Subcommand};
use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

/// A Maglev-style layer-4 load balancer.
#[derive(Parser)]
#[command(name = "maglev", version)]
pub struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Watch a balancer at work on loopback, with no root and no file
    Demo(demo::Args),
    /// Run the balancer
    Run(run::Args),
    /// Check a config file, and then whether this host can run it
    Check(check::Args),
    /// Show services, backends and traffic
    Status(status::Args),
    /// Exit with 0 if the balancer should be given traffic, or with 1 and the reason
    Ready(ready::Args),
    /// Load the config file again, and return once it is live
    Reload(reload::Args),
    /// Start the installed binary, and hand it every listener and live connection
    Upgrade(upgrade::Args),
    /// Show what would move if a config file were loaded
    Plan(plan::Args),
    /// Override the config file for one backend
    Backend(backend::Args),
    /// Stop announcing the services' addresses, and return once routers have had time to act
    Withdraw(announce::Args),
    /// Announce the services' addresses again
    Announce(announce::Args),
    /// Show where a client's flow goes, and why
    Explain(explain::Args),
    /// List the flows under NAT
    Flows(flows::Args),
    /// On a backend: unwrap the balancers' tunnels, and give flows a second chance
    Agent(agent::Args),
    /// Take the packet path's programs off this host, and drop its pinned flows
    Detach(detach::Args),
    /// Print the backend of each key on standard input
    Lookup(lookup::Args),
    /// Compare hashing algorithms: what moves, how even they are and what they cost
    Compare(compare::Args),
    /// Run a backend to try things on, which says who it is
    TestBackend(test_backend::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
}

fn run(command: CliCommand) -> anyhow::Result<()> {
    match command {
        CliCommand::Demo(args) => demo::run(args),
        CliCommand::Run(args) => run::run(args),
        CliCommand::Check(args) => check::run(args),
        CliCommand::Status(args) => status::run(args),
        CliCommand::Ready(args) => ready::run(args),
        CliCommand::Reload(args) => reload::run(args),
        CliCommand::Upgrade(args) => upgrade::run(args),
        CliCommand::Plan(args) => plan::run(args),
        CliCommand::Backend(args) => backend::run(args),
        CliCommand::Withdraw(args) => announce::withdraw(args),
        CliCommand::Announce(args) => announce::announce(args),
        CliCommand::Explain(args) => explain::run(args),
        CliCommand::Flows(args) => flows::run(args),
        CliCommand::Agent(args) => agent::run(args),
        CliCommand::Detach(args) => detach::run(args),
        CliCommand::Lookup(args) => lookup::run(args),
        CliCommand::Compare(args) => compare::run(args),
        CliCommand::TestBackend(args) => test_backend::run(args),
        CliCommand::Completions { shell } => manual::completions(shell),
        CliCommand::ManPages { folder } => manual::man_pages(&folder),
    }
}

pub fn main() -> ExitCode {
    let code = match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            drop(log::Stderr.write_all(format!("error: {error:#}\n").as_bytes()));
            ExitCode::FAILURE
        }
    };
    log::flush();
    code
}

/// Whether a write to standard output failed because its reader has gone, as in `maglev status |
/// head`.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().len() == 1
        && error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe)
}
