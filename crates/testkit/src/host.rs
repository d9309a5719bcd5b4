//! Places to run things: this machine's loopback, or network namespaces joined by veth pairs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};

use crate::{PATIENCE, stdout_of, wait_until};

/// A network stack. Clones name the same one.
///
/// A namespace has no name in the file system, so none can collide or be left behind: it ends
/// with the last clone, socket or process that uses it.
#[derive(Clone, Debug)]
pub struct Host {
    namespace: Option<Arc<File>>,
}

impl Host {
    /// The stack that the test itself runs in. Use its loopback only.
    pub fn local() -> Self {
        Self { namespace: None }
    }

    /// A new network namespace with `lo` up and no search for duplicate addresses. Needs root.
    #[track_caller]
    pub fn namespace() -> Self {
        let mut holder = Command::new("unshare")
            .args(["--net", "sh", "-c", "echo; read _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("starting unshare");
        let entered = holder.stdout.as_mut().expect("piped").read_exact(&mut [0]);
        let namespace = entered.and_then(|()| File::open(format!("/proc/{}/ns/net", holder.id())));
        holder.wait().expect("waiting for unshare");
        let namespace = namespace.expect("making a network namespace needs root");
        let host = Self { namespace: Some(Arc::new(namespace)) };
        host.sysctl("net/ipv6/conf/all/accept_dad", "0");
        host.sysctl("net/ipv6/conf/default/accept_dad", "0");
        host.ip("link set lo up");
        host
    }

    pub fn is_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// The namespace as a path, as `nsenter --net=` and `ip link set DEV netns` take it.
    #[track_caller]
    pub fn path(&self) -> String {
        let namespace = self.namespace.as_ref().expect("tests leave the machine's network alone");
        format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
    }

    /// A command that runs here. It shares our mounts, so it sees the same BPF file system (and
    /// the machine's /sys/class/net, not the namespace's).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        if self.namespace.is_none() {
            return Command::new(program);
        }
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path())).arg(program);
        command
    }

    /// Runs a shell script here, stopping at its first failure, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        stdout_of(self.command("sh").args(["-ec", script]))
    }

    /// Runs `ip` in this namespace with the words of `arguments`, and returns its output.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        assert!(self.namespace.is_some(), "tests leave the machine's network alone");
        stdout_of(self.command("ip").args(arguments.split_whitespace()))
    }

    /// Sets one of this namespace's settings, such as `net/ipv4/ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, key: &str, value: &str) {
        assert!(self.namespace.is_some(), "tests leave the machine's network alone");
        let written = self.run(|| std::fs::write(format!("/proc/sys/{key}"), value));
        written.unwrap_or_else(|error| panic!("cannot set {key}: {error}"));
    }

    /// One of the counters that `nstat` shows, such as `TcpRetransSegs`.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        let text = self.sh(&format!("nstat -asz {name}"));
        let value = |line: &str| line.split_whitespace().nth(1)?.parse().ok();
        text.lines().last().and_then(value).expect(&text)
    }

    /// Runs `work` on a thread here. Sockets and threads that it makes stay here.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let Some(namespace) = &self.namespace else { return work() };
        let outcome = std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                    .expect("entering a network namespace");
                work()
            });
            thread.join()
        });
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Joins `device` here to `peer_device` on `peer` by a veth pair that works by the time this
    /// returns.
    #[track_caller]
    pub fn veth(&self, device: &str, peer: &Host, peer_device: &str) {
        let there = peer.path();
        self.ip(&format!("link add {device} up type veth peer name {peer_device} netns {there}"));
        peer.ip(&format!("link set {peer_device} up"));
        // The end that came up first drops what it sends until a kernel worker sees its carrier.
        wait_until("the link is up", || {
            self.ip(&format!("link show {device}")).contains("state UP")
        });
    }

    /// Gives `device` an address, such as `10.0.0.1/24`, that works by the time this returns.
    #[track_caller]
    pub fn address(&self, device: &str, cidr: &str) {
        self.ip(&format!("address add {cidr} dev {device}"));
        // A kernel worker finishes an IPv6 address, and adds its local route last. Until then
        // binding fails; with `nodad` it succeeds, but packets are lost.
        if let Some(ip) = cidr.split('/').next().filter(|ip| ip.contains(':')) {
            let route = format!("-6 route show table local {ip} dev {device}");
            wait_until("the address works", || !self.ip(&route).is_empty());
        }
    }

    /// Makes a bridge here.
    #[track_caller]
    pub fn bridge(&self, bridge: &str) {
        self.ip(&format!("link add {bridge} up type bridge forward_delay 0 mcast_snooping 0"));
    }

    /// Plugs `device` on `peer` into this host's `bridge`, whose end of the pair is named `port`.
    #[track_caller]
    pub fn plug(&self, bridge: &str, port: &str, peer: &Host, device: &str) {
        self.veth(port, peer, device);
        self.ip(&format!("link set {port} master {bridge}"));
    }

    /// Connects from here. Reads and writes on the stream give up after [`PATIENCE`].
    pub fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let stream = self.run(|| TcpStream::connect_timeout(&to, PATIENCE))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// A UDP socket here, connected to `to`. Reads give up after [`PATIENCE`].
    #[track_caller]
    pub fn udp(&self, to: SocketAddr) -> UdpSocket {
        let any = if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let socket = self.run(|| UdpSocket::bind(any)).expect("a UDP socket");
        socket.connect(to).expect("a route for UDP");
        socket.set_read_timeout(Some(PATIENCE)).expect("a read timeout");
        socket
    }

    /// Fetches `path` over HTTP from here, and returns the status and the body.
    pub fn get(&self, from: SocketAddr, path: &str) -> io::Result<(u16, String)> {
        let mut stream = self.connect(from)?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {from}\r\n\r\n").as_bytes())?;
        let response = io::read_to_string(stream)?;
        let status = response.split(' ').nth(1).and_then(|status| status.parse().ok());
        match (status, response.split_once("\r\n\r\n")) {
            (Some(status), Some((_, body))) => Ok((status, body.to_owned())),
            _ => Err(io::Error::other(format!("not an HTTP response: {response:?}"))),
        }
    }
}

/// A free port that no other caller gets while this process lives.
///
/// It lies below the range from which the kernel gives ports to clients, so it stays free.
pub fn free_port() -> u16 {
    const PORTS: std::ops::Range<u16> = 12_000..32_000;
    // An abstract socket's name is a lock among processes that ends with its holder.
    static CLAIMS: Mutex<Vec<UnixDatagram>> = Mutex::new(Vec::new());
    let mut claims = CLAIMS.lock().expect("no panic under this lock");
    let start = (std::process::id() as usize * 211 + claims.len()) % PORTS.len();
    for port in PORTS.cycle().skip(start).take(PORTS.len()) {
        let name = unix::SocketAddr::from_abstract_name(format!("maglev-testkit-{port}"));
        let Ok(claim) = name.and_then(|name| UnixDatagram::bind_addr(&name)) else { continue };
        if is_unused(port) {
            claims.push(claim);
            return port;
        }
    }
    panic!("no free port in {PORTS:?}");
}

/// A child that another thread is starting holds copies of our sockets for a moment, so the trial
/// socket never listens, and sets SO_REUSEADDR so that the port can still be bound.
fn is_unused(port: u16) -> bool {
    let trial = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
    trial.set_reuse_address(true).expect("SO_REUSEADDR");
    trial.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).is_ok()
}

/// 127.0.0.1 with a [`free_port`].
pub fn free_address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, free_port()).into()
}
