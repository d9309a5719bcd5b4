//! The demo's clients. Each has a loopback address of its own, which is what the services hash.

use crate::daemon::Handle;
use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};

/// Clients that come back after each change, to see whether they reach the same backend.
pub const RETURNING: u32 = 1000;
/// How many of those connect at once.
const AT_ONCE: u32 = 25;
/// Connections held open and in use.
pub const BUSY_CLIENTS: u32 = 200;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Counts for the busy clients' connections.
#[derive(Default)]
pub struct ConnectionCounts {
    connections: AtomicU64,
    messages: AtomicU64,
    broken: AtomicU64,
    failed: AtomicU64,
    finishing: AtomicBool,
}

impl ConnectionCounts {
    pub fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    pub fn messages(&self) -> u64 {
        self.messages.load(Relaxed)
    }

    pub fn broken(&self) -> u64 {
        self.broken.load(Relaxed)
    }

    pub fn failed(&self) -> u64 {
        self.failed.load(Relaxed)
    }
}

/// Connects as client number `client`, and returns the name of the backend that answers.
async fn connect(client: u32, service: SocketAddr) -> io::Result<(BufReader<TcpStream>, String)> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::from_bits(0x7f01_0001 + client), 0).into())?;
    let greeted = async {
        let mut stream = BufReader::with_capacity(64, socket.connect(service).await?);
        let mut greeting = String::new();
        stream.read_line(&mut greeting).await?;
        let (name, _) = greeting.split_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((stream, name.to_owned()))
    };
    timeout(TIMEOUT, greeted).await?
}

/// Has every returning client connect once, and returns the backend that each reached.
pub async fn visit(service: SocketAddr) -> io::Result<Vec<String>> {
    let mut met = Vec::new();
    for first in (0..RETURNING).step_by(AT_ONCE as usize) {
        let calls = (first..first + AT_ONCE).map(|client| tokio::spawn(connect(client, service)));
        for call in calls.collect::<Vec<_>>() {
            met.push(call.await??.1);
        }
    }
    Ok(met)
}

/// Clients that keep a connection open and check the echo of all that they send. Each closes its
/// connection after a while and opens another, so that a draining backend empties.
pub struct BusyClients {
    tasks: JoinSet<()>,
    counts: Arc<ConnectionCounts>,
}

impl BusyClients {
    pub fn start(service: SocketAddr, counts: Arc<ConnectionCounts>, daemon: Arc<Handle>) -> Self {
        let busy_client = |client| keep_connecting(client, service, counts.clone(), daemon.clone());
        Self { tasks: (0..BUSY_CLIENTS).map(busy_client).collect(), counts }
    }

    /// Has each connection check one more message, and close.
    pub async fn finish(self) {
        self.counts.finishing.store(true, Relaxed);
        self.tasks.join_all().await;
    }
}

async fn keep_connecting(
    client: u32,
    service: SocketAddr,
    counts: Arc<ConnectionCounts>,
    daemon: Arc<Handle>,
) {
    while !counts.finishing.load(Relaxed) {
        match connect(client, service).await {
            Ok((stream, _)) => {
                counts.connections.fetch_add(1, Relaxed);
                let is_broken = exchange_messages(stream, &counts).await.is_err();
                counts.broken.fetch_add(is_broken.into(), Relaxed);
            }
            // After Ctrl-C the balancer refuses new connections, as it should.
            Err(_) if daemon.view().stopping => return,
            Err(_) => {
                counts.failed.fetch_add(1, Relaxed);
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn exchange_messages(
    mut stream: BufReader<TcpStream>,
    counts: &ConnectionCounts,
) -> io::Result<()> {
    let hang_up = Instant::now() + Duration::from_millis(fastrand::u64(2000..10_000));
    loop {
        let last = Instant::now() >= hang_up || counts.finishing.load(Relaxed);
        let message = fastrand::u128(..);
        stream.write_u128(message).await?;
        if timeout(TIMEOUT, stream.read_u128()).await?? != message {
            return Err(io::ErrorKind::InvalidData.into());
        }
        counts.messages.fetch_add(1, Relaxed);
        if last {
            return Ok(());
        }
        sleep(Duration::from_millis(fastrand::u64(50..150))).await;
    }
}
