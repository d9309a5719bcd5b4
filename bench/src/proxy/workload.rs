//! What is measured, how, and against which targets.

use super::{
    Setting,
    rig::{Rig, Row},
};
use anyhow::{Context, ensure};
use clap::ValueEnum;
use maglev_testkit::{Process, Signal, stdout_of};
use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    time::{Duration, Instant},
};
use tokio::{net::UdpSocket, task::JoinSet, time::timeout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// wrk, 64 connections kept alive
    Requests,
    /// wrk, 64 at a time, one request each
    Connections,
    /// iperf3, four streams
    Bulk,
    /// wrk, 16 connections kept alive
    Latency,
    /// 32 clients, each with four 64-byte datagrams on their way to an echo server
    Udp,
    /// The balancer's growth when connections are left open after one request
    Memory,
    /// strace, over connections made one at a time, with one request each
    Syscalls,
    /// The longest wait for an answer during `maglev upgrade`, with the idle connections open
    UpgradePause,
    /// From starting that command until the old process is gone
    UpgradeTime,
}

impl Workload {
    pub fn title(self, setting: &Setting) -> String {
        match self {
            Self::Requests => "Requests a second, kept alive".into(),
            Self::Connections => "Connections a second".into(),
            Self::Bulk => "Bulk, Gbit/s".into(),
            Self::Latency => "Latency, 99th percentile, µs".into(),
            Self::Udp => "UDP round trips a second".into(),
            Self::Memory => {
                format!("User-space bytes for each of {} idle connections", setting.idle)
            }
            Self::UpgradePause => {
                format!("Pause in an upgrade with {} connections, ms", setting.idle)
            }
            Self::UpgradeTime => format!("Whole upgrade with {} connections, ms", setting.idle),
            Self::Syscalls => "System calls for each connection".into(),
        }
    }

    pub fn is_timed(self) -> bool {
        !self.holds_idle() && self != Self::Syscalls
    }

    pub fn holds_idle(self) -> bool {
        matches!(self, Self::Memory | Self::UpgradePause | Self::UpgradeTime)
    }

    pub fn less_is_better(self) -> bool {
        self == Self::Latency || !self.is_timed()
    }

    pub fn suits(self, row: Row) -> bool {
        match self {
            Self::Udp => row != Row::Haproxy,
            Self::UpgradePause | Self::UpgradeTime => row == Row::Proxy,
            _ => self.is_timed() || matches!(row, Row::Proxy | Row::Haproxy | Row::Nginx),
        }
    }

    /// Our row, a peer's, and the bound on the first's figure over the second's.
    pub fn targets(self) -> Vec<(Row, Row, f64)> {
        let bound = match self {
            // A count to explain the other figures, and no end in itself.
            Self::Syscalls => return Vec::new(),
            Self::Memory => 0.5,
            _ => 1.0,
        };
        let mut targets = vec![(Row::Proxy, Row::Haproxy, bound), (Row::Proxy, Row::Nginx, bound)];
        if matches!(self, Self::Requests | Self::Connections | Self::Bulk) {
            let peers = [(Row::Routing, 0.95), (Row::Nftables, 1.0), (Row::Haproxy, 1.8)];
            targets.extend(peers.map(|(peer, bound)| (Row::Nat, peer, bound)));
        }
        targets
    }

    pub fn measure(self, rig: &Rig, setting: &Setting) -> anyhow::Result<f64> {
        match self {
            Self::Requests => rate(&wrk(rig, setting, &["-c64"])?),
            Self::Connections => rate(&wrk(rig, setting, &["-c64", "-H", "Connection: close"])?),
            Self::Bulk => bulk(rig, setting),
            Self::Latency => tail_latency(&wrk(rig, setting, &["-c16", "--latency"])?),
            Self::Udp => {
                let target = rig.target;
                rig.client.run(|| datagrams(target, setting.seconds))
            }
            Self::Memory => idle_memory(rig, setting.idle),
            Self::Syscalls => system_calls(rig),
            Self::UpgradePause => Ok(upgrade(rig, setting.idle)?.0.as_secs_f64() * 1e3),
            Self::UpgradeTime => Ok(upgrade(rig, setting.idle)?.1.as_secs_f64() * 1e3),
        }
    }
}

fn wrk(rig: &Rig, setting: &Setting, options: &[&str]) -> anyhow::Result<String> {
    let mut wrk = rig.client.command("wrk");
    wrk.args([format!("-t{}", setting.threads), format!("-d{}", setting.seconds)]).args(options);
    let output = stdout_of(wrk.arg(format!("http://{}/", rig.target)));
    ensure!(!output.contains("Socket errors") && !output.contains("Non-2xx"), "wrk:\n{output}");
    Ok(output)
}

/// The word after `label`, on the line that begins with it.
fn field<'a>(text: &'a str, label: &str) -> anyhow::Result<&'a str> {
    let rest = text.lines().find_map(|line| line.trim().strip_prefix(label));
    rest.and_then(|rest| rest.split_whitespace().next())
        .with_context(|| format!("no {label} in {text}"))
}

fn rate(wrk: &str) -> anyhow::Result<f64> {
    Ok(field(wrk, "Requests/sec:")?.parse()?)
}

fn tail_latency(wrk: &str) -> anyhow::Result<f64> {
    Ok(humantime::parse_duration(field(wrk, "99%")?)?.as_secs_f64() * 1e6)
}

fn bulk(rig: &Rig, setting: &Setting) -> anyhow::Result<f64> {
    let (ip, port, seconds) = (rig.target.ip(), rig.target.port(), setting.seconds);
    let output = rig.client.sh(&format!("iperf3 --json -P4 -c {ip} -p {port} -t {seconds}"));
    let report: serde_json::Value = serde_json::from_str(&output)?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.with_context(|| format!("iperf3: {}", report["error"]))? / 1e9)
}

#[tokio::main(flavor = "current_thread")]
async fn datagrams(target: std::net::SocketAddr, seconds: u16) -> anyhow::Result<f64> {
    let end = Instant::now() + Duration::from_secs(seconds.into());
    let client = || async move {
        let socket = UdpSocket::bind("0.0.0.0:0").await?;
        socket.connect(target).await?;
        let (mut message, mut echoes, mut to_send) = ([0; 64], 0_u32, 4);
        while Instant::now() < end {
            for _ in 0..to_send {
                socket.send(&message).await?;
            }
            // Silence means that the whole window was lost.
            let echo = timeout(Duration::from_millis(100), socket.recv(&mut message)).await;
            (echoes, to_send) =
                if echo.ok().transpose()?.is_some() { (echoes + 1, 1) } else { (echoes, 4) };
        }
        anyhow::Ok(echoes)
    };
    let echoes = (0..32).map(|_| client()).collect::<JoinSet<_>>().join_all().await;
    Ok(f64::from(echoes.into_iter().sum::<anyhow::Result<u32>>()?) / f64::from(seconds))
}

fn ask(mut stream: &TcpStream) -> anyhow::Result<()> {
    stream.write_all(b"GET / HTTP/1.1\r\nHost: bench\r\n\r\n")?;
    ensure!(stream.read(&mut [0; 1024])? > 0, "no answer");
    Ok(())
}

/// Connects `count` times, one after another, and gets one answer on each connection.
fn visit(rig: &Rig, count: usize, mut then: impl FnMut(TcpStream) + Send) -> anyhow::Result<()> {
    let target = rig.target;
    rig.client.run(|| {
        for _ in 0..count {
            let stream = TcpStream::connect(target)?;
            ask(&stream)?;
            then(stream);
        }
        Ok(())
    })
}

fn idle_memory(rig: &Rig, count: usize) -> anyhow::Result<f64> {
    let resident = || {
        let kibibytes = rig.processes()?.into_iter().map(|process| {
            let summary = fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
            Ok(field(&summary, "Pss_Anon:")?.parse::<f64>()?)
        });
        kibibytes.sum::<anyhow::Result<f64>>()
    };
    visit(rig, 100, drop)?;
    let (before, mut idle) = (resident()?, Vec::new());
    visit(rig, count, |stream| idle.push(stream))?;
    Ok((resident()? - before) * 1024.0 / count as f64)
}

/// The longest wait for an answer during an upgrade, and the time until the old process is gone.
fn upgrade(rig: &Rig, count: usize) -> anyhow::Result<(Duration, Duration)> {
    let mut idle = Vec::new();
    visit(rig, count, |stream| idle.push(stream))?;
    let (balancer, start) = (rig.maglev().context("only maglev upgrades")?, Instant::now());
    let mut command = Process::spawn(&mut balancer.command(&["upgrade"]));
    let (old, mut pause) = (format!("/proc/{}/stat", balancer.process.id()), Duration::ZERO);
    while !fs::read_to_string(&old)?.contains(") Z ") {
        ensure!(command.exited().is_none_or(|exit| exit.success()), "{}", command.output());
        let asked = Instant::now();
        ask(&idle[0])?;
        pause = pause.max(asked.elapsed());
        std::thread::sleep(Duration::from_millis(1));
    }
    let whole = start.elapsed();
    idle.iter().try_for_each(ask)?;
    Ok((pause, whole))
}

fn system_calls(rig: &Rig) -> anyhow::Result<f64> {
    const CONNECTIONS: usize = 1000;
    visit(rig, 100, drop)?;
    let processes = rig.processes()?;
    let mut command = Command::new("strace");
    command.args(["--follow-forks", "--summary-only", "--summary-columns=name,calls"]);
    let mut strace = Process::spawn(command.args(processes.iter().map(|id| format!("-p{id}"))));
    maglev_testkit::wait_until("strace has attached", || {
        strace.output().matches("attached").count() >= processes.len()
    });
    visit(rig, CONNECTIONS, drop)?;
    strace.signal(Signal::INT);
    strace.wait();
    Ok(field(&strace.output(), "total")?.parse::<f64>()? / CONNECTIONS as f64)
}
