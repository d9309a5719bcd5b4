//! Flows that remember their backend, and the source address that the backend saw.

use crate::site::{Site, TestService};
use maglev_testkit::{Identity, greeting, udp_identity};
use std::{
    fmt,
    io::{self, Read, Write},
    net::{TcpStream, UdpSocket},
    thread,
};

enum Socket {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

pub struct Flow<'a> {
    pub service: &'a TestService,
    identity: Identity,
    socket: Socket,
}

impl<'a> Flow<'a> {
    pub fn open(site: &Site, service: &'a TestService) -> Self {
        let open = || {
            if service.protocol == "udp" {
                let socket = site.client().udp(service.listen);
                return Ok((udp_identity(&socket)?, Socket::Udp(socket)));
            }
            let stream = site.client().connect(service.listen)?;
            io::Result::Ok((greeting(&stream)?, Socket::Tcp(stream)))
        };
        let (identity, socket) =
            open().unwrap_or_else(|error| panic!("a new flow of {}: {error}", service.name));
        Self { service, identity, socket }
    }

    pub fn backend(&self) -> &str {
        &self.identity.name
    }

    /// A TCP connection that still echoes has the same backend and the same source port.
    fn check(&self) -> io::Result<()> {
        match &self.socket {
            Socket::Tcp(stream) => {
                let mut stream: &TcpStream = stream;
                stream.write_all(b"ping")?;
                stream.read_exact(&mut [0; 4])
            }
            Socket::Udp(socket) => match udp_identity(socket)? {
                now if now == self.identity => Ok(()),
                now => Err(io::Error::other(format!("it is now {now:?}"))),
            },
        }
    }
}

impl fmt::Display for Flow<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Identity { name, client } = &self.identity;
        write!(f, "the flow of {} from {client} to backend {name}", self.service.name)
    }
}

#[track_caller]
pub fn check_all(flows: &[Flow]) {
    for flow in flows {
        if let Err(error) = flow.check() {
            panic!("{flow} broke: {error}");
        }
    }
}

/// Runs `change`. Meanwhile it keeps using `flows`, and opens new flows of `services`, which it
/// returns.
pub fn with_traffic<'a>(
    site: &Site,
    services: &[&'a TestService],
    flows: &[Flow],
    change: impl FnOnce() + Send,
) -> Vec<Flow<'a>> {
    // This many fit in the flow table with room to spare, however long the change takes.
    const MOST_NEW_FLOWS: usize = 2000;
    let mut opened = Vec::new();
    thread::scope(|scope| {
        let change = scope.spawn(change);
        let mut turns = flows.chunks(8).cycle().zip(services.iter().cycle());
        while let Some((flows, service)) = turns.next().filter(|_| !change.is_finished()) {
            check_all(flows);
            if opened.len() < MOST_NEW_FLOWS {
                opened.push(Flow::open(site, service));
            }
        }
    });
    opened
}
