//! `maglev test-backend`.

use crate::test_backend::{Mode, TestBackend};
use anyhow::Context;
use std::net::SocketAddr;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// What it calls itself [default: its address]
    #[arg(long)]
    name: Option<String>,
    /// What it speaks
    #[arg(long, value_enum, default_value_t = Mode::Http)]
    mode: Mode,
}

pub fn run(Args { listen, name, mode }: Args) -> anyhow::Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let backend = TestBackend::bind(listen, name, mode)
            .with_context(|| format!("cannot listen on {listen}"))?;
        eprintln!("test backend {:?} is listening on {}", backend.name, backend.address);
        backend.serve().await.context("cannot go on serving")
    })
}
