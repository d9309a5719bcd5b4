//! The random run's clients. Each makes one flow after another, and checks every byte.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fastrand::Rng;
use socket2::{SockRef, TcpKeepalive};
use strum::Display;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Mode;
use super::journal::{ExpectedFault, Journal};
use crate::lab::Family::V4;
use crate::reactor::Reactor;
use crate::rig::{UDP_PORT, split_reply};
use crate::{Host, Identity, pattern, wait_until};

/// Events pause while a flow has waited this long. Otherwise each of its retransmissions could
/// meet a new outage, and a later event could hide a fault by repairing it.
const STALLED: Duration = Duration::from_secs(4);
/// A flow that waits this long is broken. It leaves time for TCP to double its wait three times
/// after the events pause, which is more than the link's losses can cause.
const BROKEN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Display)]
#[strum(serialize_all = "kebab-case")]
enum Kind {
    /// Stays open for the whole run.
    LastingTcp,
    LongTcp,
    ShortTcp,
    SilentTcp,
    HalfClosedTcp,
    LongUdp,
    OneShotUdp,
}

const CLIENTS: [(Kind, usize); 7] = [
    (Kind::LastingTcp, 20),
    (Kind::LongTcp, 30),
    (Kind::ShortTcp, 8),
    (Kind::SilentTcp, 30),
    (Kind::HalfClosedTcp, 10),
    (Kind::LongUdp, 20),
    (Kind::OneShotUdp, 3),
];

pub struct Clients {
    shared: Arc<Shared>,
    tasks: Vec<JoinHandle<()>>,
    _reactor: Reactor,
}

struct Shared {
    mode: Mode,
    journal: Journal,
    stopping: watch::Sender<bool>,
    flows_begun: AtomicU64,
    /// For each flow that waits for the network, when it began to wait.
    waits: Mutex<BTreeMap<u64, Instant>>,
}

impl Shared {
    fn waits(&self) -> MutexGuard<'_, BTreeMap<u64, Instant>> {
        self.waits.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Clients {
    /// Returns once traffic flows.
    pub fn start(host: &Host, mode: Mode, mut rng: Rng, journal: Journal) -> Self {
        let (stopping, flows_begun, waits) = Default::default();
        let shared = Arc::new(Shared { mode, journal, stopping, flows_begun, waits });
        let reactor = Reactor::start(host);
        let kinds = CLIENTS.into_iter().flat_map(|(kind, count)| std::iter::repeat_n(kind, count));
        let tasks = kinds.map(|k| reactor.handle.spawn(client(shared.clone(), k, rng.fork())));
        let (tasks, journal) = (tasks.collect(), &shared.journal);
        wait_until("traffic flows", || {
            journal.has_failed() || journal.count_of(&Kind::ShortTcp.to_string()) >= 8
        });
        Self { shared, tasks, _reactor: reactor }
    }

    pub fn wait_while_any_is_stalled(&self) {
        let is_stalled = || self.shared.waits().values().any(|since| since.elapsed() > STALLED);
        while is_stalled() && !self.shared.journal.has_failed() {
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Has every flow make a last exchange and close. After a failure, it does not wait for flows
    /// that hang.
    pub fn finish(self) {
        let (start, journal) = (Instant::now(), &self.shared.journal);
        self.shared.stopping.send_replace(true);
        while !self.tasks.iter().all(JoinHandle::is_finished) {
            if journal.has_failed() && start.elapsed() > STALLED {
                return;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        for kind in CLIENTS.map(|(kind, _)| kind.to_string()) {
            if journal.count_of(&kind) == 0 {
                journal.fail(start, format!("no {kind} flow succeeded"));
            }
        }
    }
}

async fn client(shared: Arc<Shared>, kind: Kind, mut rng: Rng) {
    while !*shared.stopping.borrow() {
        let mut flow = Flow {
            shared: &shared,
            id: shared.flows_begun.fetch_add(1, Relaxed),
            rng: rng.fork(),
            local: None,
            backend: None,
            good_at: Instant::now(),
        };
        let outcome = match kind {
            Kind::LongUdp => flow.long_udp().await.map(|()| true),
            Kind::OneShotUdp => flow.one_shot_udp().await,
            _ => flow.tcp(kind).await.map(|()| true),
        };
        match outcome {
            Ok(true) => shared.journal.count(&kind.to_string()),
            Ok(false) => shared.journal.count(&format!("{kind} with no reply")),
            Err(error) => flow.report(kind, &error),
        }
        sleep(Duration::from_millis(rng.u64(20..200))).await;
    }
}

struct Flow<'a> {
    shared: &'a Shared,
    id: u64,
    rng: Rng,
    local: Option<SocketAddr>,
    backend: Option<String>,
    /// When the latest request that got a correct answer was sent.
    good_at: Instant,
}

impl Flow<'_> {
    fn report(&self, kind: Kind, error: &io::Error) {
        let Shared { mode, journal, .. } = self.shared;
        let is_refusal = self.backend.is_none() && error.kind() == io::ErrorKind::ConnectionReset;
        if is_refusal
            && *mode == Mode::Proxy
            && journal.is_excused(&ExpectedFault::NoNetwork, self.good_at)
        {
            return journal.count("refused while the proxy had no network");
        }
        let from = self.local.map_or(String::new(), |local| format!(" from {local}"));
        let to = self.backend.as_ref().map_or("no backend yet".into(), |b| format!("backend {b}"));
        journal.fail(self.good_at, format!("{kind}{from} on {to}: {error}"));
    }

    async fn tcp(&mut self, kind: Kind) -> io::Result<()> {
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        if kind == Kind::HalfClosedTcp {
            // A small window keeps most of the echo on the backend until the client reads it.
            socket.set_recv_buffer_size(4096)?;
        }
        if self.shared.mode == Mode::Proxy {
            // If the handshake's last ACK is lost and the proxy's host has no route when it would
            // resend its SYN-ACK, Linux forgets the connection. The client is waiting for the
            // greeting, so only a probe brings it the reset.
            // A probe can be lost too, and by default the next would come only after 75 seconds.
            let probes = TcpKeepalive::new().with_time(STALLED).with_interval(STALLED);
            SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        }
        let stream = self.wait(socket.connect(V4.service())).await?;
        self.local = Some(stream.local_addr()?);
        let (mut stream, mut line) = (BufReader::with_capacity(64, stream), Vec::new());
        self.wait(stream.read_until(b'\n', &mut line)).await?;
        self.meet(Identity::parse(&line)?)?;
        SockRef::from(stream.get_ref()).set_keepalive(false)?;

        let end = Instant::now() + Duration::from_millis(self.rng.u64(1000..30_000));
        match kind {
            Kind::SilentTcp => self.rest(30_000).await,
            Kind::LastingTcp | Kind::LongTcp => {
                while !self.is_stopping() && (kind == Kind::LastingTcp || Instant::now() < end) {
                    self.exchange(&mut stream).await?;
                    self.rest(1500).await;
                }
            }
            _ => {}
        }
        if kind == Kind::HalfClosedTcp {
            self.download_after_closing(&mut stream).await?;
        } else {
            self.exchange(&mut stream).await?;
            stream.shutdown().await?;
        }
        match self.wait(stream.read(&mut [0])).await? {
            0 => Ok(()),
            _ => Err(io::Error::other("MISDELIVERED: bytes came that were never sent")),
        }
    }

    async fn exchange(&mut self, stream: &mut BufReader<TcpStream>) -> io::Result<()> {
        let sent = pattern(self.rng.u64(..), self.rng.usize(1..3000));
        self.wait(stream.write_all(&sent)).await?;
        self.expect(stream, &sent).await
    }

    async fn download_after_closing(
        &mut self,
        stream: &mut BufReader<TcpStream>,
    ) -> io::Result<()> {
        let sent = pattern(self.rng.u64(..), 24_000);
        self.wait(stream.write_all(&sent)).await?;
        stream.shutdown().await?;
        for part in sent.chunks(4000) {
            self.rest(2000).await;
            self.expect(stream, part).await?;
        }
        Ok(())
    }

    async fn expect(&mut self, stream: &mut BufReader<TcpStream>, sent: &[u8]) -> io::Result<()> {
        let (start, mut echo) = (Instant::now(), vec![0; sent.len()]);
        self.wait(stream.read_exact(&mut echo)).await?;
        if echo != sent {
            return Err(io::Error::other("MISDELIVERED: the echo differs from what was sent"));
        }
        self.good_at = start;
        Ok(())
    }

    /// It ends well within the time for which a removed backend keeps its UDP flows.
    async fn long_udp(&mut self) -> io::Result<()> {
        let socket = self.udp_socket().await?;
        let end = Instant::now() + Duration::from_millis(self.rng.u64(1000..30_000));
        let mut number = 0;
        loop {
            let ask_until_answered = async {
                loop {
                    number += 1;
                    let sent_at = Instant::now();
                    if let Some(identity) = self.ask(&socket, number).await? {
                        return Ok((sent_at, identity));
                    }
                }
            };
            let (sent_at, identity) = self.wait(ask_until_answered).await?;
            self.meet(identity)?;
            self.good_at = sent_at;
            if self.is_stopping() || Instant::now() > end {
                return Ok(());
            }
            self.rest(500).await;
        }
    }

    /// Returns whether the reply came.
    async fn one_shot_udp(&mut self) -> io::Result<bool> {
        let socket = self.udp_socket().await?;
        let Some(identity) = self.ask(&socket, 0).await? else { return Ok(false) };
        self.meet(identity).map(|()| true)
    }

    /// Ports are used in turn, so that the balancer has forgotten a port's earlier flow.
    async fn udp_socket(&mut self) -> io::Result<UdpSocket> {
        let local = SocketAddr::new(V4.client(), 1024 + (self.id % 60_000) as u16);
        self.local = Some(local);
        let socket = UdpSocket::bind(local).await?;
        socket.connect((V4.service().ip(), UDP_PORT)).await?;
        Ok(socket)
    }

    /// Sends this flow's request `number`, and returns who answered it, unless it was lost.
    async fn ask(&self, socket: &UdpSocket, number: u64) -> io::Result<Option<Identity>> {
        let request =
            |number: u64| pattern(self.id << 32 | number, 16 + number as usize * 97 % 900);
        socket.send(&request(number)).await?;
        let mut buffer = [0; 2048];
        while let Ok(len) = timeout(Duration::from_millis(500), socket.recv(&mut buffer)).await {
            let (identity, answered) = split_reply(&buffer[..len?])?;
            match (0..=number).rfind(|&earlier| request(earlier) == answered) {
                Some(found) if found == number => return Ok(Some(identity)),
                Some(_late) => {}
                None => return Err(io::Error::other("MISDELIVERED: a reply to another request")),
            }
        }
        Ok(None)
    }

    /// Checks which backend answered, and which client address it saw.
    fn meet(&mut self, Identity { name, client }: Identity) -> io::Result<()> {
        let Shared { mode, journal, .. } = self.shared;
        if mode.is_direct_return() && Some(client) != self.local {
            return Err(io::Error::other(format!("MISDELIVERED: a reply for {client}")));
        }
        if let Some(earlier) = self.backend.clone().filter(|earlier| *earlier != name) {
            if !journal.is_excused(&ExpectedFault::BackendDown(earlier), self.good_at) {
                return Err(io::Error::other(format!("it moved to backend {name}")));
            }
            journal.count("UDP moves from a backend that was down");
        }
        self.backend = Some(name);
        Ok(())
    }

    async fn wait<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.shared.waits().insert(self.id, Instant::now());
        let outcome = timeout(BROKEN, step).await;
        self.shared.waits().remove(&self.id);
        outcome.map_err(|_| io::Error::other(format!("no answer for {BROKEN:?}")))?
    }

    /// Does nothing for a random time, or until the run ends.
    async fn rest(&mut self, most_milliseconds: u64) {
        let time = Duration::from_millis(self.rng.u64(..most_milliseconds));
        let _ = timeout(time, self.shared.stopping.subscribe().wait_for(|&stop| stop)).await;
    }

    fn is_stopping(&self) -> bool {
        *self.shared.stopping.borrow()
    }
}
