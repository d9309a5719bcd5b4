//! `maglev withdraw` and `maglev announce`

use maglev_api::{Announcements, Client};
use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    balancer: Client,
}

pub fn withdraw(args: Args) -> anyhow::Result<()> {
    Ok(write(&mut io::stdout(), &args.balancer.withdraw()?)?)
}

pub fn announce(args: Args) -> anyhow::Result<()> {
    Ok(write(&mut io::stdout(), &args.balancer.announce()?)?)
}

pub fn write(out: &mut impl Write, announcements: &Announcements) -> io::Result<()> {
    let addresses: Vec<_> = announcements.addresses.iter().map(ToString::to_string).collect();
    match &addresses[..] {
        _ if announcements.withdrawn => writeln!(out, "withdrawn until `maglev announce`"),
        [] => writeln!(out, "announcing nothing: no service is ready with a live backend"),
        _ => writeln!(out, "announcing {}", addresses.join(", ")),
    }
}
