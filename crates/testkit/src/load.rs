//! Load on [`Backend`](crate::Backend)s: busy long-lived connections and a stream of short ones,
//! each checking every byte that comes back.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::reactor::Reactor;
use crate::{Host, Identity, PATIENCE, wait_until};

/// How much load to make.
#[derive(Clone, Copy, Debug)]
pub struct LoadShape {
    /// Connections that stay open throughout.
    pub connections: usize,
    /// Clients that each make one short connection after another.
    pub newcomers: usize,
    /// The most bytes in one message. Sizes vary from 1 up to this.
    pub message: usize,
    /// The pause between a long-lived connection's messages.
    pub pause: Duration,
    /// Whether a long-lived connection that fails is made again, after a pause.
    pub reconnect: bool,
    /// Gives each long-lived connection an address of its own, counting from this one. Short ones
    /// take turns at the next 1,024.
    pub first_source: Option<Ipv4Addr>,
}

impl Default for LoadShape {
    fn default() -> Self {
        Self {
            connections: 100,
            newcomers: 2,
            message: 512,
            pause: Duration::from_millis(20),
            reconnect: false,
            first_source: None,
        }
    }
}

/// The load's results so far.
#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    /// Each connection that failed after its backend's greeting, with the cause.
    pub broken: Vec<String>,
    /// How many of those each backend had.
    pub broken_on: BTreeMap<String, usize>,
    /// The backend that each long-lived client reached first.
    pub first_backends: BTreeMap<usize, String>,
    /// Each connection that never got a greeting, with the cause.
    pub failed_connects: Vec<String>,
    /// Long-lived connections made, by backend name.
    pub held: BTreeMap<String, usize>,
    /// Short connections completed, by backend name.
    pub short: BTreeMap<String, usize>,
    /// Bytes sent and seen again.
    pub bytes: u64,
    /// The longest wait for a greeting or an echo.
    pub longest_stall: Duration,
}

impl LoadReport {
    /// Fails unless traffic flowed, no connection broke and no connect failed.
    #[track_caller]
    pub fn assert_clean(&self) {
        for (what, all) in [("broke", &self.broken), ("failed to connect", &self.failed_connects)] {
            assert!(all.is_empty(), "{} {what}: {:#?}", all.len(), &all[..all.len().min(5)]);
        }
        assert!(self.bytes > 0, "no traffic flowed");
    }
}

/// Running load, which ends on drop.
pub struct Load {
    run: Arc<Run>,
    _reactor: Reactor,
}

struct Run {
    target: SocketAddr,
    shape: LoadShape,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    report: LoadReport,
    /// For each client still going, the exchanges that it has been through.
    rounds: BTreeMap<usize, u64>,
    stopping: bool,
}

impl Load {
    /// Starts load from `host`, and returns once every client has made its first exchange.
    #[track_caller]
    pub fn start(host: &Host, target: SocketAddr, shape: LoadShape) -> Self {
        let clients = 0..shape.connections + shape.newcomers;
        let rounds = clients.clone().map(|client| (client, 0)).collect();
        let state = Mutex::new(State { rounds, ..State::default() });
        let run = Arc::new(Run { target, shape, state });
        let reactor = Reactor::start(host);
        for client in clients {
            reactor.handle.spawn(run.clone().client(client));
        }
        wait_until("the load is connected", || run.state().rounds.values().all(|&n| n > 0));
        Self { run, _reactor: reactor }
    }

    /// Waits until every client has made, or failed, an exchange that began after this call.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let before = self.run.state().rounds.clone();
        wait_until("every connection has carried more traffic", || {
            self.run.state().rounds.iter().all(|(client, &now)| now >= before[client] + 2)
        });
    }

    pub fn report(&self) -> LoadReport {
        self.run.state().report.clone()
    }

    /// Has every connection make one more exchange and close cleanly.
    #[track_caller]
    pub fn finish(self) -> LoadReport {
        self.run.state().stopping = true;
        wait_until("the load has ended", || self.run.state().rounds.is_empty());
        self.report()
    }
}

impl Run {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    async fn client(self: Arc<Self>, client: usize) {
        if client < self.shape.connections {
            // They take turns, as unrelated clients would.
            sleep(self.shape.pause.mul_f64(client as f64 / self.shape.connections as f64)).await;
            self.connection(client, true).await;
            while self.shape.reconnect && !self.state().stopping {
                self.count_round(client);
                sleep(self.shape.pause).await;
                self.connection(client, true).await;
            }
        } else {
            while !self.state().stopping {
                self.connection(client, false).await;
                self.count_round(client);
                // Bounds the rate, so that closed ports cannot use up the client's range.
                sleep(Duration::from_millis(2)).await;
            }
        }
        self.state().rounds.remove(&client);
    }

    async fn connection(&self, client: usize, held: bool) {
        let (mut stream, local, backend) = match self.timed(self.open(client)).await {
            Ok(opened) => opened,
            Err(error) => return self.state().report.failed_connects.push(error.to_string()),
        };
        if held {
            let report = &mut self.state().report;
            *report.held.entry(backend.clone()).or_default() += 1;
            report.first_backends.entry(client).or_insert_with(|| backend.clone());
        }
        let outcome = async {
            while held && !self.state().stopping {
                self.exchange(&mut stream, client).await?;
                self.count_round(client);
                sleep(self.shape.pause).await;
            }
            self.exchange(&mut stream, client).await?;
            stream.shutdown().await?;
            match self.timed(stream.read(&mut [0])).await? {
                0 => Ok(()),
                _ => Err(io::Error::other("bytes came that were never sent")),
            }
        };
        match outcome.await {
            Ok(()) if held => {}
            Ok(()) => *self.state().report.short.entry(backend).or_default() += 1,
            Err(error) => {
                let report = &mut self.state().report;
                report.broken.push(format!("{local} to {backend}: {error}"));
                *report.broken_on.entry(backend).or_default() += 1;
            }
        }
    }

    async fn open(&self, client: usize) -> io::Result<(BufReader<TcpStream>, SocketAddr, String)> {
        let stream = match self.source(client) {
            Some(source) => {
                let socket = TcpSocket::new_v4()?;
                socket.bind((source, 0).into())?;
                socket.connect(self.target).await?
            }
            None => TcpStream::connect(self.target).await?,
        };
        stream.set_nodelay(true)?;
        let local = stream.local_addr()?;
        let mut stream = BufReader::with_capacity(64, stream);
        let mut line = Vec::new();
        stream.read_until(b'\n', &mut line).await?;
        Ok((stream, local, Identity::parse(&line)?.name))
    }

    fn source(&self, client: usize) -> Option<Ipv4Addr> {
        let (first, held) = (self.shape.first_source?.to_bits(), self.shape.connections);
        let turn = || mix(self.state().rounds[&client] << 16 | client as u64) as usize % 1024;
        Some(Ipv4Addr::from_bits(first + if client < held { client } else { held + turn() } as u32))
    }

    /// Sends bytes that no other exchange sends, so that a mix-up of connections shows too.
    async fn exchange(&self, stream: &mut BufReader<TcpStream>, client: usize) -> io::Result<()> {
        let seed = (client as u64) << 32 | self.state().rounds[&client];
        let sent = pattern(seed, 1 + mix(seed) as usize % self.shape.message);
        let mut echoed = vec![0; sent.len()];
        let (mut reader, mut writer) = tokio::io::split(stream);
        let both =
            async { tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut echoed)) };
        self.timed(both).await?;
        if echoed != sent {
            return Err(io::Error::other("the echo differs from what was sent"));
        }
        self.state().report.bytes += sent.len() as u64;
        Ok(())
    }

    /// Gives up before a waiting test does, so that the test can report the stall.
    async fn timed<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let start = Instant::now();
        let outcome = timeout(PATIENCE / 2, step).await;
        let report = &mut self.state().report;
        report.longest_stall = report.longest_stall.max(start.elapsed());
        outcome?
    }

    fn count_round(&self, client: usize) {
        self.state().rounds.entry(client).and_modify(|rounds| *rounds += 1);
    }
}

/// `len` bytes that look random and depend only on `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let start = mix(seed);
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, word) in bytes.chunks_exact_mut(8).enumerate() {
        word.copy_from_slice(&mix(start.wrapping_add(index as u64)).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

fn mix(value: u64) -> u64 {
    let product = (value ^ 0x5555_5555_5555_5555).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}
