//! The control plane at scale: how long each operation takes, and whether churn makes it grow.

mod rig;
mod scrapes;

use anyhow::ensure;
use maglev_testkit::{Balancer, Load, LoadShape, PATIENCE, greeting, wait_until};
use rig::{Fault, Rig, Shape, WATCHED};
use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shape: Shape,
    /// Runs of each operation, of which the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// In place of timings, churn once a second this many times, and show memory and descriptors
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(10..))]
    soak: Option<u32>,
    /// The binary to measure [default: this workspace's, built now]
    #[arg(long, value_name = "PATH")]
    maglev: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root, to make network namespaces");
    let maglev = args.maglev.map_or_else(crate::build_maglev, Ok)?;
    let Shape { services, backends, forward, .. } = &args.shape;
    println!("{services} services of {backends} backends, by {forward}");
    let rig = Rig::new(args.shape)?;
    match args.soak {
        Some(seconds) => soak(&rig, &maglev, seconds),
        None => timings(&rig, &maglev, args.rounds),
    }
    Ok(())
}

fn timings(rig: &Rig, maglev: &Path, rounds: u32) {
    let measure = |what: &str, target: u32, run: &mut dyn FnMut(u32) -> Duration| {
        let times: Vec<_> = (1..=rounds).map(|round| run(round).as_secs_f64() * 1e3).collect();
        let worst = times.iter().copied().fold(0.0, f64::max);
        let middle = crate::median(times);
        let verdict = if middle < target.into() { "met" } else { "MISSED" };
        println!("  {what:<38}{middle:>7.1} ms (worst {worst:.1}), target {target}: {verdict}");
    };
    let first = rig.config(|_| 0);
    measure("start, until /healthz answers 200", 1000, &mut |_| {
        let start = Instant::now();
        let mut balancer = rig.start(maglev, &first);
        let took = start.elapsed();
        balancer.stop();
        took
    });

    let balancer = rig.start(maglev, &first);
    let ask = |arguments: &[&str]| time(|| balancer.ask(arguments));
    let file = balancer.folder().join("maglev.toml").display().to_string();
    let with = |config: String, arguments: &[&str]| {
        balancer.write_config(&config);
        ask(arguments)
    };
    measure("reload, one service changed", 1000, &mut |round| {
        with(rig.config(|service| if service == 0 { round } else { 0 }), &["reload"])
    });
    measure("reload, every service changed", 1000, &mut |n| with(rig.config(|_| n), &["reload"]));
    measure("plan, every service changed", 1000, &mut |_| {
        with(first.clone(), &["plan", "-c", &file])
    });
    balancer.reload(&first);
    measure("check", 1000, &mut |_| {
        time(|| maglev_testkit::stdout_of(rig.host.command(maglev).args(["check", "-c", &file])))
    });
    let mut commands =
        vec!["status", "status --json", "status watched", "explain s0 10.0.0.2:40000"];
    commands.extend((rig.shape.forward == "nat").then_some("flows"));
    for command in commands {
        measure(command, 1000, &mut |_| ask(&Vec::from_iter(command.split(' '))));
    }
    measure("backend weight", 1000, &mut |round| {
        ask(&["backend", "weight", "watched", &rig.watched[0].name, &round.to_string()])
    });
    for path in ["/healthz", "/", "/v1/overview", "/v1/status", "/metrics"] {
        measure(&format!("GET {path}"), 100, &mut |_| {
            time(|| assert_eq!(rig.host.get(balancer.http(), path).expect(path).0, 200))
        });
    }
    scrapes::show_delay(rig, &balancer, rounds);
    measure("failed check to first flow elsewhere", 10, &mut |_| failover(rig));
    let (memory, descriptors) = footprint(&balancer);
    measure("upgrade", 2000, &mut |_| ask(&["upgrade"]));
    println!("  {memory:.0} MiB resident, {descriptors} descriptors");
    // The last successor is not our child.
    rig.host.sh(&format!("kill {}", balancer.status()["pid"]));
    wait_until("it has stopped", || !balancer.folder().join("control.sock").exists());
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// From a backend's failing its check to a greeting from the other one, through the balancer.
fn failover(rig: &Rig) -> Duration {
    let fault = || rig.fault.lock().expect("no panic under this lock");
    rig.world.run(|| {
        let answering = || -> IpAddr {
            let name =
                std::net::TcpStream::connect(WATCHED).and_then(greeting).expect("a greeting").name;
            name.parse().expect("backends are named by address")
        };
        let victim = answering();
        fault().backend = Some(victim);
        let start = Instant::now();
        while answering() == victim {
            assert!(start.elapsed() < PATIENCE, "the failed backend still gets flows");
        }
        let took = std::mem::take::<Fault>(&mut fault()).since.expect("a failed check").elapsed();
        wait_until("the backend is back", || answering() == victim);
        took
    })
}

/// Each second, under load: a twentieth of the services replace a backend with one never seen
/// before, a backend fails or recovers, another is reweighted, and status is read. Only the first
/// half is scraped.
fn soak(rig: &Rig, maglev: &Path, seconds: u32) {
    let mut balancer = rig.start(maglev, &rig.config(|_| 0));
    let shape = LoadShape {
        connections: 100,
        newcomers: 0,
        pause: Duration::from_millis(100),
        ..LoadShape::default()
    };
    let load = Load::start(&rig.world, WATCHED, shape);
    println!("  second     MiB   descriptors");
    for second in 1..=seconds {
        let start = Instant::now();
        balancer.reload(&rig.config(|service| (second + service % 20) / 20));
        let failing = (second % 2 == 0).then(|| rig.watched[0].address.ip());
        rig.fault.lock().expect("no panic under this lock").backend = failing;
        balancer.ask(&[
            "backend",
            "weight",
            "watched",
            &rig.watched[1].name,
            &(1 + second % 7).to_string(),
        ]);
        balancer.ask(&["status", "watched"]);
        for _ in 0..100 {
            rig.world.connect(WATCHED).and_then(greeting).expect("a greeting");
        }
        if second <= seconds / 2 && second % 5 == 0 {
            balancer.metrics();
        }
        if second % (seconds / 10) == 0 {
            let (memory, descriptors) = footprint(&balancer);
            println!("  {second:>6}{memory:>8.1}{descriptors:>14}");
        }
        thread::sleep(Duration::from_secs(1).saturating_sub(start.elapsed()));
    }
    let report = load.finish();
    println!("  {} connections broke", report.broken.len());
    report.broken.iter().take(3).for_each(|cause| println!("    {cause}"));
    balancer.stop();
}

/// Resident MiB, and open descriptors.
fn footprint(balancer: &Balancer) -> (f64, usize) {
    let process = Path::new("/proc").join(balancer.process.id().to_string());
    let statm = std::fs::read_to_string(process.join("statm")).expect("a running balancer");
    let pages: f64 = statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).expect("statm");
    let descriptors = std::fs::read_dir(process.join("fd")).expect("a running balancer").count();
    (pages * rustix::param::page_size() as f64 / f64::from(1 << 20), descriptors)
}
