//! Runs probes on their schedules, and reports each result. The control plane decides what the
//! results mean.

mod exchange;
mod http;
mod neighbours;
mod socket;
mod tls;

use crate::{
    config::{Check, Protocol, limits::CHECK_BYTES},
    control::{Probe, ProbeResult},
    kernel::Steering,
};
use anyhow::{Context, ensure};
use exchange::{Exchange, ProbeConnection, ProbeReply};
use neighbours::Neighbours;
use rustix::process::{Resource, getrlimit};
use std::{collections::HashSet, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    sync::{Semaphore, mpsc},
    time::{Instant, sleep_until, timeout, timeout_at},
};

pub struct Prober {
    /// Keeps probes from taking the descriptors that flows need.
    in_flight: Semaphore,
    tls: tls::TlsClients,
    steering: Arc<Steering>,
    neighbours: Neighbours,
}

impl Prober {
    pub fn new(steering: Arc<Steering>) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let in_flight = Semaphore::new((descriptors / 4).clamp(1, 4096) as usize);
        Self { in_flight, tls: tls::TlsClients::default(), steering, neighbours: Neighbours::new() }
    }

    /// Runs the probe now, and then at every interval. It never returns.
    pub async fn watch(&self, probe: &Probe, report: impl Fn(ProbeResult) + Sync) {
        let health = &probe.health;
        if probe.is_neighbour() {
            return self.neighbours.watch(probe.address.ip(), report).await;
        }
        let tls = self.tls.connector(&health.check);
        // Probes that start together spread out over their first interval.
        let mut wait = health.interval.mul_f64(0.5 + fastrand::f64());
        loop {
            let start = self.attempt(probe, tls.as_ref(), &report).await;
            sleep_until(start + wait).await;
            wait = jittered(health.interval, health.jitter);
        }
    }

    /// Runs each of `probes` once, all at the same time. Returns those that pass within the time
    /// limit.
    pub async fn passing(self: &Arc<Self>, probes: HashSet<Probe>, within: Duration) -> Vec<Probe> {
        let deadline = Instant::now() + within;
        let (sender, mut results) = mpsc::unbounded_channel();
        for probe in probes {
            let (prober, sender) = (self.clone(), sender.clone());
            tokio::spawn(async move {
                let (tls, sent) = (prober.tls.connector(&probe.health.check), probe.clone());
                let report = move |outcome| drop(sender.send((sent, outcome)));
                prober.attempt(&probe, tls.as_ref(), report).await
            });
        }
        drop(sender);
        let mut passed = Vec::new();
        while let Ok(Some((probe, outcome))) = timeout_at(deadline, results.recv()).await {
            passed.extend((outcome == ProbeResult::Passed).then_some(probe));
        }
        passed
    }

    /// Runs a probe once, and reports the result before closing the connection. Returns when the
    /// run started.
    async fn attempt(
        &self,
        probe: &Probe,
        tls: Option<&tls::Connector>,
        report: impl FnOnce(ProbeResult),
    ) -> Instant {
        let _permit = self.in_flight.acquire().await;
        let (start, limit) = (Instant::now(), probe.health.timeout);
        // Boxed, so that the thousands of probes that are waiting stay small.
        Box::pin(async {
            let mut exchange = Exchange::default();
            report(match timeout(limit, run(probe, &self.steering, tls, &mut exchange)).await {
                Ok(result) => exchange.outcome(result),
                Err(_) => exchange.timed_out(limit),
            });
            exchange.close().await;
        })
        .await;
        start
    }
}

fn jittered(interval: Duration, jitter: Duration) -> Duration {
    interval - jitter + jitter.mul_f64(2.0 * fastrand::f64())
}

async fn run(
    probe: &Probe,
    steering: &Steering,
    tls: Option<&tls::Connector>,
    exchange: &mut Exchange,
) -> anyhow::Result<()> {
    let check = &probe.health.check;
    let protocol = if let Check::Udp { .. } = check { Protocol::Udp } else { Protocol::Tcp };
    let (socket, to, steered) = socket::open(probe, steering, protocol)?;
    exchange.steered = steered;
    if *check == Check::CONNECT && probe.send_proxy.is_none() {
        return Ok(socket::half_open(socket, to).await?);
    }
    match check {
        Check::Tcp { send, expect } => {
            let mut stream = socket::tcp(probe, socket, to).await?;
            exchange.connected = true;
            let result =
                tcp(&mut stream, send, exchange.reply.insert(ProbeReply::new(expect))).await;
            exchange.connection = Some(ProbeConnection::Tcp(stream));
            result
        }
        Check::Udp { send, expect } => udp(socket::udp(socket, to)?, send, expect).await,
        Check::Http(check) => {
            let stream = socket::tcp(probe, socket, to).await?;
            exchange.connected = true;
            Box::pin(http::check(probe, stream, check, tls, exchange)).await
        }
        Check::Neighbour => unreachable!("the neighbour probe has no runs"),
    }
}

async fn tcp(stream: &mut TcpStream, send: &[u8], reply: &mut ProbeReply) -> anyhow::Result<()> {
    stream.write_all(send).await?;
    let mut stream = stream.take(CHECK_BYTES as u64);
    while !reply.is_satisfied()? {
        ensure!(stream.read_buf(&mut reply.bytes).await? > 0, reply.mismatch());
    }
    Ok(())
}

/// No reply is a failure, because with UDP a reply is the only proof that the host is alive.
async fn udp(socket: UdpSocket, send: &[u8], expect: &[u8]) -> anyhow::Result<()> {
    socket.send(send).await.context("cannot send")?;
    let mut reply = ProbeReply::new(expect);
    reply.bytes.reserve(CHECK_BYTES);
    socket.recv_buf(&mut reply.bytes).await?;
    ensure!(reply.is_satisfied()?, reply.mismatch());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_spread_over_the_jitter_on_both_sides_of_the_interval() {
        fastrand::seed(1);
        let [interval, jitter] = [1000, 100].map(Duration::from_millis);
        let waits: Vec<_> = (0..1000).map(|_| jittered(interval, jitter).as_millis()).collect();
        assert!((900..910).contains(waits.iter().min().unwrap()));
        assert!((1090..=1100).contains(waits.iter().max().unwrap()));
    }
}
