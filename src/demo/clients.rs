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

/// Clients that come back after each change, to see whether they meet the same backend.
pub const RETURNING: u32 = 1000;
/// How many of those are on their way at once.
const AT_ONCE: u32 = 25;
/// Connections held open and in use.
pub const TALKERS: u32 = 200;
const PATIENCE: Duration = Duration::from_secs(10);

/// What has become of the held connections.
#[derive(Default)]
pub struct Tally {
    connections: AtomicU64,
    messages: AtomicU64,
    broken: AtomicU64,
    failed: AtomicU64,
    finishing: AtomicBool,
}

impl Tally {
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
    timeout(PATIENCE, greeted).await?
}

/// Has every returning client call once, and returns the backend that each met.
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

/// Clients that keep a connection open and check the echo of all that they send. Each hangs up
/// after a while and calls again, so that a draining backend empties.
pub struct Talkers {
    tasks: JoinSet<()>,
    tally: Arc<Tally>,
}

impl Talkers {
    pub fn start(service: SocketAddr, tally: Arc<Tally>, daemon: Arc<Handle>) -> Self {
        let talker = |client| keep_talking(client, service, tally.clone(), daemon.clone());
        Self { tasks: (0..TALKERS).map(talker).collect(), tally }
    }

    /// Has each connection prove itself once more, and end.
    pub async fn finish(self) {
        self.tally.finishing.store(true, Relaxed);
        self.tasks.join_all().await;
    }
}

async fn keep_talking(client: u32, service: SocketAddr, tally: Arc<Tally>, daemon: Arc<Handle>) {
    while !tally.finishing.load(Relaxed) {
        match connect(client, service).await {
            Ok((stream, _)) => {
                tally.connections.fetch_add(1, Relaxed);
                tally.broken.fetch_add(talk(stream, &tally).await.is_err().into(), Relaxed);
            }
            // After Ctrl-C the balancer refuses new connections, as it should.
            Err(_) if daemon.view().stopping => return,
            Err(_) => {
                tally.failed.fetch_add(1, Relaxed);
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn talk(mut stream: BufReader<TcpStream>, tally: &Tally) -> io::Result<()> {
    let hang_up = Instant::now() + Duration::from_millis(fastrand::u64(2000..10_000));
    loop {
        let last = Instant::now() >= hang_up || tally.finishing.load(Relaxed);
        let message = fastrand::u128(..);
        stream.write_u128(message).await?;
        if timeout(PATIENCE, stream.read_u128()).await?? != message {
            return Err(io::ErrorKind::InvalidData.into());
        }
        tally.messages.fetch_add(1, Relaxed);
        if last {
            return Ok(());
        }
        sleep(Duration::from_millis(fastrand::u64(50..150))).await;
    }
}
