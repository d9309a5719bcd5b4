//! UDP as DNS uses it: each query is one datagram from a new port, and gets one answer.

use anyhow::ensure;
use maglev_testkit::{
    Balancer,
    lab::{Family::V4, Lab},
};
use std::{
    collections::VecDeque,
    net::{Ipv4Addr, UdpSocket},
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

/// How long an answer may take.
const PATIENCE: Duration = Duration::from_millis(500);
/// The clients' addresses are in this /16.
const CLIENTS: Ipv4Addr = Ipv4Addr::new(10, 8, 0, 0);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_delimiter = ',', default_value = "nat,proxy", value_parser = ["nat", "proxy"])]
    forward: Vec<String>,
    /// Queries a second, from all clients together
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=30_000))]
    rate: u32,
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    /// How many addresses the queries come from
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=65_000))]
    clients: u32,
    /// More keys for the service, such as "replies = 1"
    #[arg(long, default_value = "")]
    keys: String,
    /// The binary to test [default: build it]
    #[arg(long)]
    maglev: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this benchmark needs root");
    let maglev = args.maglev.clone().map_or_else(crate::build_maglev, Ok)?;
    for forward in &args.forward {
        let lab = Lab::new(1, 1);
        lab.client.ip(&format!("route add local {CLIENTS}/16 dev lo"));
        lab.router.ip(&format!("route add {CLIENTS}/16 via {}", V4.client()));
        lab.balancers[0].address("lo", &V4.service().ip().to_string());
        let _server = lab.server(0, false);
        let config = format!(
            "[[service]]\nname = 'dns'\nlisten = '{}'\nprotocol = 'udp'\nforward = '{forward}'\n\
             allow = 'everyone'\nbackends = ['{}']\n{}",
            V4.service(),
            V4.backend(0),
            args.keys
        );
        let balancer = Balancer::start_on(&lab.balancers[0], &maglev, &config);
        let (start, total) = (Instant::now(), args.rate * args.seconds);
        let (answered, misdelivered) = lab.client.run(|| ask(&args, total))?;
        println!(
            "{forward:6} {total} queries in {:.1} s: {:.3}% answered, {misdelivered} misdelivered, drops {}",
            start.elapsed().as_secs_f64(),
            f64::from(answered) * 100.0 / f64::from(total),
            balancer.status()["services"][0]["drops"],
        );
        ensure!(misdelivered == 0, "an answer reached the wrong client");
    }
    Ok(())
}

/// Returns how many queries got their own answer, and how many answers went to another client.
fn ask(args: &Args, total: u32) -> std::io::Result<(u32, u32)> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised)?;
    let (start, mut waiting) = (Instant::now(), VecDeque::new());
    let (mut sent, mut answered, mut misdelivered) = (0, 0, 0);
    while sent < total || !waiting.is_empty() {
        let due = (start.elapsed().as_secs_f64() * f64::from(args.rate)) as u32;
        // After a stall it catches up gradually, so that the rate is what is tested, and not a burst.
        let batch = sent..due.min(total).min(sent + args.rate.div_ceil(400));
        for query in batch {
            let from = Ipv4Addr::from_bits(CLIENTS.to_bits() + 1 + query % args.clients);
            let socket = UdpSocket::bind((from, 0))?;
            socket.set_nonblocking(true)?;
            socket.send_to(&query.to_be_bytes(), V4.service())?;
            waiting.push_back((query, socket, Instant::now()));
            sent += 1;
        }
        while let Some((query, socket, _)) =
            waiting.pop_front_if(|(.., at)| at.elapsed() > PATIENCE)
        {
            let mut answer = [0; 4];
            while socket.recv(&mut answer).is_ok() {
                *if answer == query.to_be_bytes() { &mut answered } else { &mut misdelivered } += 1;
            }
        }
        thread::sleep(Duration::from_micros(500));
    }
    Ok((answered, misdelivered))
}
