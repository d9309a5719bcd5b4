//! Runs probes on their schedules. What their results mean is for the control plane to say.

mod http;
mod socket;
mod tls;

use crate::{
    config::{Check, Protocol, limits::CHECK_BYTES},
    control::{Outcome, Probe},
    kernel::Steering,
    net::Shortage,
};
use anyhow::{Context, bail, ensure};
use rustix::process::{Resource, getrlimit};
use std::{collections::HashSet, io, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until, timeout, timeout_at},
};

pub struct Prober {
    /// Keeps probes from taking the descriptors that flows need.
    in_flight: Semaphore,
    tls: tls::Clients,
    steering: Arc<Steering>,
}

impl Prober {
    pub fn new(steering: Arc<Steering>) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let in_flight = Semaphore::new((descriptors / 4).clamp(1, 4096) as usize);
        Self { in_flight, tls: tls::Clients::default(), steering }
    }

    /// Probes at once, and then at every interval, for ever.
    pub async fn watch(&self, probe: &Probe, report: impl Fn(Outcome)) {
        let health = &probe.health;
        let tls = self.tls.connector(&health.check);
        // Probes that start together spread out over their first interval.
        let mut wait = health.interval.mul_f64(0.5 + fastrand::f64());
        loop {
            let (start, outcome) = self.attempt(probe, tls.as_ref()).await;
            report(outcome);
            sleep_until(start + wait).await;
            wait = jittered(health.interval, health.jitter);
        }
    }

    /// Runs each of `probes` once, all at the same time. Returns those that pass `within` this long.
    pub async fn passing(self: &Arc<Self>, probes: HashSet<Probe>, within: Duration) -> Vec<Probe> {
        let deadline = Instant::now() + within;
        let attempts = probes.into_iter().map(|probe| {
            let prober = self.clone();
            async move {
                let tls = prober.tls.connector(&probe.health.check);
                let result = timeout_at(deadline, prober.attempt(&probe, tls.as_ref())).await;
                matches!(result, Ok((_, Outcome::Passed))).then_some(probe)
            }
        });
        attempts.collect::<JoinSet<_>>().join_all().await.into_iter().flatten().collect()
    }

    /// One run of a probe, and when it began.
    async fn attempt(&self, probe: &Probe, tls: Option<&tls::Connector>) -> (Instant, Outcome) {
        let _permit = self.in_flight.acquire().await;
        let (start, limit) = (Instant::now(), probe.health.timeout);
        // Boxed, so that the thousands of probes that are waiting stay small.
        let result = timeout(limit, Box::pin(run(probe, &self.steering, tls))).await;
        (start, result.map_or_else(|_| timed_out(limit), judge))
    }
}

fn jittered(interval: Duration, jitter: Duration) -> Duration {
    interval - jitter + jitter.mul_f64(2.0 * fastrand::f64())
}

fn timed_out(limit: Duration) -> Outcome {
    Outcome::Failed(format!("no answer within {}", humantime::format_duration(limit)))
}

fn judge(result: anyhow::Result<()>) -> Outcome {
    let Err(error) = result else { return Outcome::Passed };
    match error.downcast_ref::<io::Error>().and_then(Shortage::of) {
        Some(_) => Outcome::NotRun(format!("{error:#}")),
        None => Outcome::Failed(format!("{error:#}")),
    }
}

async fn run(
    probe: &Probe,
    steering: &Steering,
    tls: Option<&tls::Connector>,
) -> anyhow::Result<()> {
    let protocol =
        if let Check::Udp { .. } = probe.health.check { Protocol::Udp } else { Protocol::Tcp };
    let (socket, to, _steered) = socket::open(probe, steering, protocol)?;
    match &probe.health.check {
        Check::Tcp { send, expect } => {
            tcp(socket::tcp(probe, socket, to).await?, send, expect).await
        }
        Check::Udp { send, expect } => udp(socket::udp(socket, to)?, send, expect).await,
        Check::Http(check) => {
            let stream = socket::tcp(probe, socket, to).await?;
            Box::pin(http::check(probe, stream, check, tls)).await
        }
    }
}

async fn tcp(mut stream: TcpStream, send: &[u8], expect: &[u8]) -> anyhow::Result<()> {
    stream.write_all(send).await?;
    let mut reply = Reply::new(expect);
    let mut stream = stream.take(CHECK_BYTES as u64);
    while !reply.is_satisfied()? {
        ensure!(stream.read_buf(&mut reply.bytes).await? > 0, reply.mismatch());
    }
    Ok(())
}

/// Silence is failure: without a reply, a dead host looks like a live one.
async fn udp(socket: UdpSocket, send: &[u8], expect: &[u8]) -> anyhow::Result<()> {
    socket.send(send).await.context("cannot send")?;
    let mut reply = Reply::new(expect);
    reply.bytes.reserve(CHECK_BYTES);
    socket.recv_buf(&mut reply.bytes).await?;
    ensure!(reply.is_satisfied()?, reply.mismatch());
    Ok(())
}

/// A reply so far, and what it must contain within its first [`CHECK_BYTES`].
struct Reply<'a> {
    expect: &'a [u8],
    bytes: Vec<u8>,
}

impl<'a> Reply<'a> {
    fn new(expect: &'a [u8]) -> Self {
        Self { expect, bytes: Vec::new() }
    }

    /// Fails once no more bytes could help.
    fn is_satisfied(&self) -> anyhow::Result<bool> {
        let searched = &self.bytes[..self.bytes.len().min(CHECK_BYTES)];
        match memchr::memmem::find(searched, self.expect) {
            None if searched.len() == CHECK_BYTES => bail!(self.mismatch()),
            found => Ok(found.is_some()),
        }
    }

    fn mismatch(&self) -> String {
        let start = |bytes: &[u8]| bytes[..bytes.len().min(48)].escape_ascii().to_string();
        format!("expected \"{}\", got \"{}\"", start(self.expect), start(&self.bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;

    #[test]
    fn waits_spread_over_the_jitter_on_both_sides_of_the_interval() {
        fastrand::seed(1);
        let [interval, jitter] = [1000, 100].map(Duration::from_millis);
        let waits: Vec<_> = (0..1000).map(|_| jittered(interval, jitter).as_millis()).collect();
        assert!((900..910).contains(waits.iter().min().unwrap()));
        assert!((1090..=1100).contains(waits.iter().max().unwrap()));
    }

    #[test]
    fn this_hosts_shortages_are_not_blamed_on_the_backend() {
        let outcome = |errno| judge(Err(io::Error::from(errno)).context("cannot send"));
        for shortage in [Errno::MFILE, Errno::ADDRNOTAVAIL, Errno::AGAIN] {
            assert!(matches!(outcome(shortage), Outcome::NotRun(_)));
        }
        assert!(matches!(outcome(Errno::CONNREFUSED), Outcome::Failed(_)));
    }
}
