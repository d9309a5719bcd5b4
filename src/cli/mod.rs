//! The command line. Each command is one file with an `Args` and a `run`.

use clap::{Parser, Subcommand};
use std::{io, process::ExitCode};

/// A Maglev-style layer-4 load balancer.
#[derive(Parser)]
#[command(name = "maglev", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

fn run(command: Command) -> anyhow::Result<()> {
    match command {}
}

pub fn main() -> ExitCode {
    match Cli::try_parse().map_or_else(|usage| usage.exit(), |cli| run(cli.command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Whether a bare write to standard output failed as it does under `maglev status | head`.
fn reader_left(error: &anyhow::Error) -> bool {
    error.chain().len() == 1
        && error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe)
}
