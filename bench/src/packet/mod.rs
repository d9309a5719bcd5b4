//! Nanoseconds a packet, for our XDP program and for any other that is already loaded.
//!
//! A driver program writes the frame of a random flow and jumps to the program under test, many
//! times in one `BPF_PROG_TEST_RUN`. The time of a program that only swaps Ethernet addresses is
//! subtracted. Nothing is attached and nothing is sent.

pub mod agent;
mod driver;
mod nat;
mod script;

use crate::median;
use anyhow::Context;
use aya::programs::{ProgramFd, loaded_programs};
use clap::ValueEnum;
use driver::Driver;
use indicatif::ProgressBar;
use maglev_lb::{
    config::Config,
    control::Control,
    kernel::{Offline, programs},
    snapshot::Snapshot,
};
use maglev_packet::wire::{Hop, Macs};
use maglev_testkit::packets::{ACK, SYN, Segment};
use nat::{MakePacket, NatFlows};
use script::Script;
use std::{
    fmt::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

/// Some balancers learn no more flows than this in a second.
const SLOWEST_LEARNER: f64 = 100_000.0;
const PACKETS_A_RUN: u32 = 500_000;

#[derive(clap::Args)]
pub struct Args {
    /// Another loaded XDP program, set up for the same services: TCP port 80 of 10.200.0.1 or
    /// fd00:200::1 and the addresses after it
    #[arg(long, value_name = "NAME=ID", value_parser = peer)]
    peer: Vec<(String, u32)>,
    #[arg(long, default_value = "ipip", value_parser = ["l2", "ipip", "gre", "gue"])]
    forward: String,
    /// IPv6 services and backends
    #[arg(long)]
    ipv6: bool,
    #[arg(long, default_value_t = 1)]
    services: u32,
    /// In all; the services share them out
    #[arg(long, default_value_t = 100)]
    backends: u32,
    /// Our program's settings, one row each
    #[arg(long, value_delimiter = ',', default_value = "tracking")]
    modes: Vec<Mode>,
    /// How many flows to spread packets over; 0 is a SYN flood
    #[arg(long, value_delimiter = ',', default_value = "1000,100000,1000000,0")]
    flows: Vec<u32>,
    #[arg(long, default_value_t = 9)]
    rounds: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Tracking,
    /// Tracking, just after each service has lost a backend
    Changed,
    NoTracking,
    /// Needs --forward gue
    SecondChance,
    /// NAT, whatever --forward says. In place of a flood it opens flows, at TC.
    NatTcp,
    NatTcpReplies,
    NatUdp,
    NatUdpReplies,
}

impl Mode {
    fn nat_packet(self) -> Option<MakePacket> {
        match self {
            Self::NatTcp | Self::NatTcpReplies => Some(nat::TCP),
            Self::NatUdp | Self::NatUdpReplies => Some(nat::UDP),
            _ => None,
        }
    }
}

fn peer(text: &str) -> anyhow::Result<(String, u32)> {
    let (name, id) = text.rsplit_once('=').context("expected NAME=ID")?;
    Ok((name.into(), id.parse()?))
}

struct Row {
    name: String,
    driver: Driver,
    /// Nanoseconds, by workload.
    results: Vec<f64>,
    ours: Option<Offline>,
    /// With whether replies are what is timed.
    nat: Option<(NatFlows, bool)>,
    /// What is subtracted.
    baseline: Driver,
}

impl Row {
    /// Sets the drivers up for a workload. Returns the result, if it is one that they cannot time.
    fn prepare(&mut self, args: &Args, flows: u32) -> anyhow::Result<Option<f64>> {
        let mut script = args.script(nat::TCP, args.first_flow(), flows);
        if let (Some((nat, is_reply)), Some(ours)) = (&mut self.nat, &mut self.ours) {
            if flows == 0 {
                return nat.time_opening(ours, &script).map(Some);
            }
            nat.open(ours, &script)?;
            script = args.script(nat.packet, nat.first, flows);
            if *is_reply {
                let prefix = |range| match args.address(range, 0) {
                    IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
                    IpAddr::V6(ip) => (Ipv6Addr::from_bits(ip.to_bits() >> 32 << 32), 0).into(),
                };
                script =
                    Script { listed: 1, ..args.script(nat.packet, (prefix(1), prefix(0)), flows) };
                let list = nat.list_of_replies(flows);
                self.driver.set_list(&list).and(self.baseline.set_list(&list))?;
            }
        }
        self.driver.set(&script).and(self.baseline.set(&script)).map(|()| None)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut cpu = rustix::thread::CpuSet::new();
    cpu.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &cpu)?;

    let row = |name: String, program: &ProgramFd, ours| {
        let (driver, baseline) = (Driver::new(Some(program))?, Driver::new(None)?);
        anyhow::Ok(Row { driver, baseline, name, results: Vec::new(), ours, nat: None })
    };
    let mut rows = Vec::new();
    for (name, id) in &args.peer {
        let found = loaded_programs().map_while(Result::ok).find(|program| program.id() == *id);
        rows.push(row(
            name.clone(),
            &found.with_context(|| format!("no program has id {id}"))?.fd()?,
            None,
        )?);
    }
    for &mode in &args.modes {
        let mut ours = args.ours(mode)?;
        let name =
            format!("maglev, {}", mode.to_possible_value().expect("it is listed").get_name());
        let flows = args.snapshot(mode, 0)?.config.packet.flows;
        eprintln!(
            "{name}: {:.1} bytes for each of {flows} flows",
            ours.maps.bytes() as f64 / f64::from(flows)
        );
        let program = ours.programs.as_mut().expect("it is in the kernel").get(programs::XDP)?;
        let is_reply = matches!(mode, Mode::NatTcpReplies | Mode::NatUdpReplies);
        let nat = mode.nat_packet().map(|packet| {
            (NatFlows { packet, first: args.first_flow(), replies: Vec::new() }, is_reply)
        });
        rows.push(Row { nat, ..row(name, &program.fd()?.try_clone()?, Some(ours))? });
    }

    let progress = ProgressBar::new((args.flows.len() * args.rounds) as u64);
    for &flows in &args.flows {
        let mut timed = Vec::new();
        for row in &mut rows {
            match row.prepare(&args, flows)? {
                Some(result) => row.results.push(result),
                None => timed.push(row),
            }
        }
        for Row { driver, name, ours, .. } in &mut timed {
            let learning = if ours.is_some() { 0.0 } else { f64::from(flows) / SLOWEST_LEARNER };
            let (start, mut packets) = (Instant::now(), 0);
            while start.elapsed() < Duration::from_secs_f64(learning)
                || packets <= 20 * u64::from(flows)
            {
                driver.time(PACKETS_A_RUN).with_context(|| name.clone())?;
                packets += u64::from(PACKETS_A_RUN);
            }
        }
        let mut samples = vec![Vec::new(); timed.len()];
        for _ in 0..args.rounds {
            for (row, samples) in timed.iter().zip(&mut samples) {
                // The other programs have had the caches since this one last ran.
                row.driver.time(3 * PACKETS_A_RUN)?;
                samples.push(row.driver.time(PACKETS_A_RUN)? - row.baseline.time(PACKETS_A_RUN)?);
            }
            progress.inc(1);
        }
        timed.into_iter().zip(samples).for_each(|(row, samples)| row.results.push(median(samples)));
    }
    progress.finish_and_clear();
    print!("{}", table(&args, &rows)?);
    Ok(())
}

fn table(args: &Args, rows: &[Row]) -> anyhow::Result<String> {
    let mut text = format!("{:26}", "ns a packet");
    for flows in &args.flows {
        write!(
            text,
            "{:>16}",
            if *flows == 0 { "SYN flood".into() } else { format!("{flows} flows") }
        )?;
    }
    for row in rows {
        write!(text, "\n{:26}", row.name)?;
        for (n, time) in row.results.iter().enumerate() {
            let is_compared = !args.peer.is_empty() && row.ours.is_some();
            let ratio = if is_compared {
                format!(" ({:.2})", time / rows[0].results[n])
            } else {
                String::new()
            };
            write!(text, "{:>16}", format!("{time:.0}{ratio}"))?;
        }
    }
    Ok(text + "\n")
}

impl Args {
    /// The `n`th address of a range: 200 for services, 1 for backends, 11 for clients.
    fn address(&self, range: u8, n: u32) -> IpAddr {
        let hexadecimal =
            u16::from_str_radix(&range.to_string(), 16).expect("three digits at most");
        match self.ipv6 {
            true => Ipv6Addr::from_bits(
                Ipv6Addr::new(0xfd00, hexadecimal, 0, 0, 0, 0, 0, 1).to_bits() + u128::from(n),
            )
            .into(),
            false => Ipv4Addr::from_bits(Ipv4Addr::new(10, range, 0, 1).to_bits() + n).into(),
        }
    }

    /// The services, each without its first `lost` backends.
    fn snapshot(&self, mode: Mode, lost: u32) -> anyhow::Result<Arc<Snapshot>> {
        let (mut text, each) = (String::new(), self.backends / self.services);
        for service in 0..self.services {
            let listen = SocketAddr::new(self.address(200, service), 80);
            let backend = |n| SocketAddr::new(self.address(1, service * each + n), 80).to_string();
            let backends: Vec<_> = (lost..each).map(backend).collect();
            let forward = if mode.nat_packet().is_some() { "nat" } else { &self.forward };
            let options = match mode {
                Mode::Tracking | Mode::Changed => "",
                Mode::NoTracking => "tracking = false",
                Mode::SecondChance => "tracking = false\nsecond_chance = true",
                Mode::NatTcp | Mode::NatTcpReplies => "allow = 'everyone'",
                Mode::NatUdp | Mode::NatUdpReplies => {
                    "allow = 'everyone'\nprotocol = 'udp'\nidle_timeout = '1h'"
                }
            };
            writeln!(
                text,
                "[[service]]\nname = \"s{service}\"\nlisten = \"{listen}\"\nforward = \"{forward}\"\n\
                 backends = {backends:?}\nhealth.kind = \"none\"\n{options}"
            )?;
        }
        let now = Instant::now();
        let mut control = Control::new(Config::parse(&text)?, Default::default(), now)
            .map_err(anyhow::Error::msg)?;
        control.publish(now).context("no snapshot")
    }

    fn ours(&self, mode: Mode) -> anyhow::Result<Offline> {
        let hop =
            Hop { macs: Macs { destination: 3, source: 1 }, interface: 1, mtu: 1600, vlan: 0 };
        let route = |_| (hop, self.address(0, 0));
        let first = self.snapshot(mode, 0)?;
        let mut ours = Offline::in_kernel(&first, None)?;
        ours.apply(&first, route)?;
        if matches!(mode, Mode::Changed | Mode::SecondChance) {
            ours.apply(&self.snapshot(mode, 1)?, route)?;
        }
        Ok(ours)
    }

    fn first_flow(&self) -> (SocketAddr, SocketAddr) {
        ((self.address(11, 0), 0).into(), (self.address(200, 0), 80).into())
    }

    fn script(
        &self,
        packet: MakePacket,
        (from, to): (SocketAddr, SocketAddr),
        flows: u32,
    ) -> Script {
        let segment = Segment::new(if flows == 0 { SYN } else { ACK }, 1, 1);
        let mut frame = nat::frame(&packet(from, to, &segment));
        let len = frame.len().max(60) as u32;
        frame.resize(72, 0);
        let [client_at, service_at, ports_at] = if self.ipv6 { [34, 50, 54] } else { [26, 30, 34] };
        Script {
            random: 1,
            frame: std::array::from_fn(|n| u64::from_be_bytes(frame.as_chunks().0[n])),
            len,
            flows: if flows == 0 { 1 << 31 } else { flows },
            services: self.services,
            client_at,
            service_at,
            ports_at,
            listed: 0,
        }
    }
}
