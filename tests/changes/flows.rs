//! Open TCP and UDP flows, each of which remembers its backend and how that backend sees it.

use crate::config::Config;
use maglev_testkit::{
    Host, Identity, greeting,
    lab::Family::V4,
    rig::{UDP_PORT, split_reply},
    uninterrupted,
};
use socket2::{Domain, Socket, Type};
use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// Clients have many addresses, so that they reach every backend under `hash_on = "source"` too.
pub const CLIENT_ADDRESSES: &str = "10.9.0.128/25";
/// How long a flow may go without an answer.
const LIMIT: Duration = Duration::from_secs(5);

/// Numbers the flows and their messages, so that no two are alike.
fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Relaxed)
}

pub struct Flow {
    /// `tcp` or `udp`.
    pub service: &'static str,
    pub identity: Identity,
    socket: Socket,
}

impl Flow {
    pub fn open(client: &Host, service: &'static str, config: &Config) -> io::Result<Self> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let n = OPENED.fetch_add(1, Relaxed);
        let from = (Ipv4Addr::new(10, 9, 0, 129 + (n % 113) as u8), 1024 + (n % 60_000) as u16);
        let kind = if service == "tcp" { Type::STREAM } else { Type::DGRAM };
        let socket = client.run(|| Socket::new(Domain::IPV4, kind, None))?;
        socket.bind(&SocketAddr::from(from).into())?;
        let deadline = Instant::now() + LIMIT;
        if service == "udp" {
            socket.connect(&SocketAddr::new(V4.service().ip(), UDP_PORT).into())?;
            return Ok(Self { service, identity: ask_udp(&socket, deadline)?, socket });
        }
        // A reset on drop leaves nothing behind that the next case could meet.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_read_timeout(Some(LIMIT))?;
        socket.connect_timeout(&V4.service().into(), LIMIT)?;
        if config.get("tcp", "accept_proxy").is_some() {
            (&socket).write_all(b"PROXY UNKNOWN\r\n")?;
        }
        let identity = greeting(&socket)?;
        ask_tcp(&socket, deadline)?;
        Ok(Self { service, identity, socket })
    }

    /// A TCP connection that still echoes has the same backend and source port.
    fn check(&self, deadline: Instant) -> io::Result<()> {
        if self.service == "tcp" {
            return ask_tcp(&self.socket, deadline);
        }
        match ask_udp(&self.socket, deadline)? {
            now if now.name != self.identity.name => Err(io::Error::other("another backend")),
            now if now.client != self.identity.client => Err(io::Error::other("another source")),
            _ => Ok(()),
        }
    }
}

/// Fails with a summary, unless every flow goes on as it began.
pub fn check_all(flows: &[Flow]) -> Result<(), String> {
    let deadline = Instant::now() + LIMIT;
    let mut broken = BTreeMap::<_, Vec<_>>::new();
    for flow in flows {
        if let Err(error) = flow.check(deadline) {
            broken.entry((flow.service, error.to_string())).or_default().push(&*flow.identity.name);
        }
    }
    let describe = |((service, error), mut backends): ((&str, String), Vec<&str>)| {
        let count = backends.len();
        backends.sort_unstable();
        backends.dedup();
        format!("{count} {service} flows of backends {}: {error}", backends.join(", "))
    };
    let lines: Vec<_> = broken.into_iter().map(describe).collect();
    if lines.is_empty() { Ok(()) } else { Err(lines.join("; ")) }
}

fn no_answer() -> io::Error {
    io::Error::other("no answer")
}

fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(50))
}

/// Skips other bytes before the echo, since a backend echoes a PROXY header too.
fn ask_tcp(mut socket: &Socket, deadline: Instant) -> io::Result<()> {
    let (message, mut echo) = (format!("<{}>", next_number()), Vec::new());
    socket.write_all(message.as_bytes())?;
    socket.set_read_timeout(Some(time_until(deadline)))?;
    while !echo.ends_with(message.as_bytes()) {
        let mut buffer = [0; 256];
        match uninterrupted(|| socket.read(&mut buffer)) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => echo.extend(&buffer[..len]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(no_answer()),
            Err(error) => return Err(error),
        }
    }
    // This sends the delayed ACK now. The walk judges what a change does to the balancer's state,
    // and leaves packets in flight to the random run.
    socket.set_tcp_quickack(true)
}

fn ask_udp(mut socket: &Socket, deadline: Instant) -> io::Result<Identity> {
    let (message, mut buffer) = (next_number().to_be_bytes(), [0; 256]);
    loop {
        socket.send(&message)?;
        socket.set_read_timeout(Some(time_until(deadline).min(Duration::from_secs(1))))?;
        match uninterrupted(|| socket.read(&mut buffer)) {
            Ok(len) => match split_reply(&buffer[..len])? {
                (identity, answered) if answered == message => return Ok(identity),
                _late => {}
            },
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Err(_) if Instant::now() > deadline => return Err(no_answer()),
            Err(_) => {}
        }
    }
}
