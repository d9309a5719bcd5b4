//! `maglev withdraw` and `maglev announce`

use crate::{admin::Client, fleet::Announcements};
use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    balancer: Client,
}

pub fn run(args: Args, path: &str) -> anyhow::Result<()> {
    Ok(write(&mut io::stdout(), &args.balancer.post(path, &())?)?)
}

pub fn write(out: &mut impl Write, announcements: &Announcements) -> io::Result<()> {
    let addresses: Vec<_> = announcements.addresses.iter().map(ToString::to_string).collect();
    match &addresses[..] {
        _ if announcements.withdrawn => writeln!(out, "withdrawn until `maglev announce`"),
        [] => writeln!(out, "announcing nothing: no service is ready with a live backend"),
        _ => writeln!(out, "announcing {}", addresses.join(", ")),
    }
}
