//! An in-process backend that says who it is, then echoes.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};

use crate::reactor::Reactor;
use crate::{Host, free_address, uninterrupted};

/// The datagram that asks a backend who it is.
const WHO: &[u8] = b"who?";

/// The backend that answered, and the client's address as it saw it. On the wire: `name client\n`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub name: String,
    pub client: SocketAddr,
}

impl Identity {
    pub(crate) fn parse(line: &[u8]) -> io::Result<Self> {
        let line = String::from_utf8_lossy(line);
        let parts = line.strip_suffix('\n').and_then(|line| line.rsplit_once(' '));
        parts
            .and_then(|(name, client)| {
                Some(Self { name: name.into(), client: client.parse().ok()? })
            })
            .ok_or_else(|| io::Error::other(format!("not a backend's greeting: {line:?}")))
    }
}

/// Reads the greeting that a [`Backend`] opens a TCP connection with, and not a byte more.
pub fn greeting(mut stream: impl Read) -> io::Result<Identity> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    Identity::parse(&line)
}

/// Asks the [`Backend`] behind a connected UDP socket who it is.
pub fn udp_identity(socket: &std::net::UdpSocket) -> io::Result<Identity> {
    socket.send(WHO)?;
    let mut line = [0; 256];
    let len = uninterrupted(|| socket.recv(&mut line))?;
    Identity::parse(&line[..len])
}

/// A server for TCP and UDP that stops, closing its connections, on drop.
///
/// Over TCP it sends a [`greeting`], then echoes until the client stops writing. Over UDP it
/// answers [`udp_identity`], and echoes every other datagram.
pub struct Backend {
    pub name: String,
    /// The first address that it listens on.
    pub address: SocketAddr,
    counts: Arc<Counts>,
    _reactor: Reactor,
}

#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    open: AtomicUsize,
}

impl Backend {
    /// A backend on a free loopback port.
    #[track_caller]
    pub fn local(name: &str) -> Self {
        Self::start(&Host::local(), name, &[free_address()])
    }

    /// A backend on `host`, listening on each of `addresses` by the time this returns.
    #[track_caller]
    pub fn start(host: &Host, name: &str, addresses: &[SocketAddr]) -> Self {
        let reactor = Reactor::start(host);
        let counts = Arc::new(Counts::default());
        for &address in addresses {
            let bound = host.run(|| {
                let _context = reactor.handle.enter();
                bind(address)
            });
            let (tcp, udp) = bound.unwrap_or_else(|error| panic!("binding {address}: {error}"));
            reactor.handle.spawn(serve_tcp(tcp, name.to_owned(), counts.clone()));
            reactor.handle.spawn(serve_udp(udp, name.to_owned()));
        }
        Self { name: name.to_owned(), address: addresses[0], counts, _reactor: reactor }
    }

    /// TCP connections accepted so far, health checks included.
    pub fn accepted(&self) -> usize {
        self.counts.accepted.load(Relaxed)
    }

    /// TCP connections open now.
    pub fn open(&self) -> usize {
        self.counts.open.load(Relaxed)
    }

    /// This backend as an element of a service's `backends` list.
    pub fn toml(&self) -> String {
        format!(r#"{{ address = "{}", name = "{}" }}"#, self.address, self.name)
    }
}

fn bind(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let tcp = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    tcp.set_reuseaddr(true)?;
    tcp.set_nodelay(true)?;
    tcp.bind(address)?;
    let domain = socket2::Domain::for_address(address);
    let udp = socket2::Socket::new(domain, socket2::Type::DGRAM.nonblocking(), None)?;
    // A child that another thread is starting may still hold an earlier backend's socket.
    udp.set_reuse_address(true)?;
    udp.bind(&address.into())?;
    Ok((tcp.listen(4096)?, UdpSocket::from_std(udp.into())?))
}

async fn serve_tcp(listener: TcpListener, name: String, counts: Arc<Counts>) {
    loop {
        let (stream, client) = listener.accept().await.expect("accepting a connection");
        counts.accepted.fetch_add(1, Relaxed);
        counts.open.fetch_add(1, Relaxed);
        let (greeting, counts) = (format!("{name} {client}\n"), counts.clone());
        tokio::spawn(async move {
            // It is for the client to judge how a connection ended.
            let _ = echo(stream, greeting).await;
            counts.open.fetch_sub(1, Relaxed);
        });
    }
}

async fn echo(mut stream: TcpStream, greeting: String) -> io::Result<u64> {
    stream.write_all(greeting.as_bytes()).await?;
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await
}

async fn serve_udp(socket: UdpSocket, name: String) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok((len, client)) = socket.recv_from(&mut buffer).await {
        let _ = match &buffer[..len] {
            WHO => socket.send_to(format!("{name} {client}\n").as_bytes(), client).await,
            datagram => socket.send_to(datagram, client).await,
        };
    }
}
