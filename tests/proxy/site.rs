//! Where a test runs, and the small steps that most tests share.

use maglev_testkit::{
    Backend, Balancer, Host, free_address, free_port, greeting, uninterrupted, wait_until,
};
use serde_json::Value;
use socket2::{Domain, SockRef, Socket, Type};
use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

pub const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");

/// For a service whose backend is a bare listener, which a probe would disturb.
pub const UNCHECKED: &str = r#"health = { kind = "none" }"#;

/// A client's host, a balancer's and the backends', and one service, named "test".
pub struct Site {
    pub client: Host,
    pub middle: Host,
    pub servers: Host,
    pub service: SocketAddr,
    servers_ip: IpAddr,
    forward: &'static str,
}

impl Site {
    /// Everything on loopback, through the proxy.
    pub fn loopback() -> Self {
        let [client, middle, servers] = [(); 3].map(|()| Host::local());
        let service = free_address();
        Self { client, middle, servers, service, servers_ip: service.ip(), forward: "proxy" }
    }

    /// Three namespaces in a row. The outer two have no route to each other.
    pub fn namespaces(forward: &'static str) -> Self {
        let [client, middle, servers] = [(); 3].map(|()| Host::namespace());
        for (host, device, net) in [(&client, "front", 1), (&servers, "back", 2)] {
            middle.veth(device, host, "eth0");
            middle.address(device, &format!("10.{net}.0.1/24"));
            host.address("eth0", &format!("10.{net}.0.2/24"));
        }
        let service = ([10, 1, 0, 1], free_port()).into();
        Self { client, middle, servers, service, servers_ip: [10, 2, 0, 2].into(), forward }
    }

    pub fn server_address(&self) -> SocketAddr {
        (self.servers_ip, free_port()).into()
    }

    /// Backends named "0", "1" and so on.
    pub fn backends(&self, count: usize) -> Vec<Backend> {
        let start =
            |n: usize| Backend::start(&self.servers, &n.to_string(), &[self.server_address()]);
        (0..count).map(start).collect()
    }

    /// The service, with `backends` as TOML values and `options` as further keys.
    pub fn config(&self, backends: impl IntoIterator<Item = impl Listed>, options: &str) -> String {
        let backends: Vec<_> = backends.into_iter().map(|backend| backend.toml()).collect();
        let (listen, forward, backends) = (self.service, self.forward, backends.join(", "));
        let allow = if forward == "nat" { "allow = 'everyone'" } else { "" };
        format!(
            r#"
            [[service]]
            name = "test"
            listen = "{listen}"
            forward = "{forward}"
            backends = [{backends}]
            {allow}
            {options}
            "#
        )
    }

    pub fn start(
        &self,
        backends: impl IntoIterator<Item = impl Listed>,
        options: &str,
    ) -> Balancer {
        Balancer::start_on(&self.middle, MAGLEV, &self.config(backends, options))
    }

    /// A balancer whose only backend is a listener that the test controls.
    pub fn start_bare(&self, options: &str) -> (Balancer, TcpListener) {
        let address = self.server_address();
        let listener = self.servers.run(|| TcpListener::bind(address)).unwrap();
        SockRef::from(&listener).set_read_timeout(Some(maglev_testkit::PATIENCE)).unwrap();
        (self.start([address], &format!("{UNCHECKED}\n{options}")), listener)
    }

    pub fn connect(&self) -> TcpStream {
        self.client.connect(self.service).unwrap()
    }

    /// A connection's two ends: the client's and the backend's.
    pub fn pair(&self, listener: &TcpListener) -> (TcpStream, TcpStream) {
        (self.connect(), listener.accept().unwrap().0)
    }

    /// A new connection, and the name of the [`Backend`] that greeted it.
    pub fn greeted(&self) -> (TcpStream, String) {
        let stream = self.connect();
        let name = greeting(&stream).unwrap().name;
        (stream, name)
    }

    pub fn connect_from(&self, from: SocketAddr) -> io::Result<TcpStream> {
        let socket =
            self.client.run(|| Socket::new(Domain::for_address(from), Type::STREAM, None))?;
        socket.set_reuse_address(true)?;
        socket.set_read_timeout(Some(maglev_testkit::PATIENCE))?;
        socket.bind(&from.into())?;
        socket.connect(&self.service.into())?;
        Ok(socket.into())
    }

    /// Asserts that a new connection is turned away with a reset.
    #[track_caller]
    pub fn assert_refused(&self) {
        match self.client.connect(self.service) {
            Ok(stream) => assert_reset(&stream),
            Err(error) => assert!(
                matches!(
                    error.kind(),
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset
                ),
                "{error}"
            ),
        }
    }
}

/// An element of a service's `backends`.
pub trait Listed {
    fn toml(&self) -> String;
}

impl Listed for &Backend {
    fn toml(&self) -> String {
        Backend::toml(self)
    }
}

impl Listed for SocketAddr {
    fn toml(&self) -> String {
        format!("\"{self}\"")
    }
}

impl Listed for String {
    fn toml(&self) -> String {
        self.clone()
    }
}

/// `backend` with further keys, such as `weight = 2`.
pub fn with(backend: &Backend, keys: &str) -> String {
    backend.toml().replace(" }", &format!(", {keys} }}"))
}

/// The status of the balancer's first service.
pub fn service(balancer: &Balancer) -> Value {
    balancer.status()["services"][0].take()
}

#[track_caller]
pub fn wait_for_live_flows(balancer: &Balancer, count: u64) {
    let live = || service(balancer)["traffic"]["live_flows"] == count;
    wait_until(&format!("{count} flows are live"), live);
}

pub fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

/// Asserts that what comes next on `stream` is a reset.
#[track_caller]
pub fn assert_reset(mut stream: &TcpStream) {
    let read = uninterrupted(|| stream.read(&mut [0; 64])).map_err(|error| error.kind());
    assert_eq!(read, Err(io::ErrorKind::ConnectionReset));
}

#[track_caller]
pub fn assert_echoes(mut stream: &TcpStream) {
    stream.write_all(b"still there?").unwrap();
    assert_receives(stream, b"still there?");
}

#[track_caller]
pub fn assert_receives(mut stream: &TcpStream, expected: &[u8]) {
    let mut got = vec![0; expected.len()];
    stream.read_exact(&mut got).unwrap();
    let shown = |bytes: &[u8]| bytes[..bytes.len().min(120)].escape_ascii().to_string();
    assert!(got == expected, "got {}, not {}", shown(&got), shown(expected));
}

#[track_caller]
pub fn assert_ends(mut stream: &TcpStream) {
    assert_eq!(
        uninterrupted(|| stream.read(&mut [0; 64])).unwrap(),
        0,
        "bytes came instead of the end"
    );
}

/// Writes `bytes` until every buffer on the way to a peer that is not reading is full. Returns
/// how many went.
pub fn fill(mut stream: &TcpStream, bytes: &[u8]) -> usize {
    stream.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    let mut sent = 0;
    while let Ok(more) = uninterrupted(|| stream.write(&bytes[sent..])) {
        sent += more;
        assert!(sent < bytes.len(), "nothing pushed back on {sent} bytes");
    }
    stream.set_write_timeout(Some(maglev_testkit::PATIENCE)).unwrap();
    sent
}

/// Makes an executable shell script. A shell writes it, since a file that any thread's child has
/// inherited open for writing cannot be run.
pub fn script(folder: &std::path::Path, name: &str, body: &str) -> std::path::PathBuf {
    let path = folder.join(name);
    let mut write = std::process::Command::new("sh");
    write.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#]);
    maglev_testkit::stdout_of(write.arg(&path).arg(body));
    path
}
