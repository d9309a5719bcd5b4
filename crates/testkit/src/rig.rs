//! An IPv4 [`Lab`] with one balancer, whose backends can serve in every forward mode at once.
//!
//! Each backend runs a [`Backend`] on the TCP service's port, and a UDP server whose replies are a
//! greeting followed by the request. So each reply shows both who sent it and what it answers.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use rustix::mount::{MountFlags, mount};
use tempfile::TempDir;
use tokio::net::UdpSocket;

use crate::lab::{Family::V4, Lab, PORT};
use crate::reactor::Reactor;
use crate::{Backend, Host, Identity, LinkFaults, Process, Relay, greeting, wait_until};

pub const UDP_PORT: u16 = 53;
/// Health checks have their own port, so that a check can fail while the backend still serves.
pub const CHECK_PORT: u16 = 81;

pub struct Rig {
    pub lab: Lab,
    _servers: Vec<(Backend, Reactor)>,
    check_servers: Vec<Option<Backend>>,
    agents: Vec<Process>,
    relays: Vec<Relay>,
}

impl Rig {
    /// The backends are named "0", "1" and so on.
    #[track_caller]
    pub fn new(backends: usize) -> Self {
        let lab = Lab::new(1, backends);
        lab.hold_services();
        // While nothing serves the service's address, its packets must not go back to the router.
        lab.balancers[0].sysctl("net/ipv4/ip_forward", "0");
        let _servers = lab.backends.iter().enumerate().map(|(n, host)| serve(host, n)).collect();
        let check_servers = (0..backends).map(|_| None).collect();
        let mut rig = Self { lab, _servers, check_servers, agents: Vec::new(), relays: Vec::new() };
        (0..backends).for_each(|n| rig.set_healthy(n, true));
        rig
    }

    /// The balancer's host.
    pub fn host(&self) -> &Host {
        &self.lab.balancers[0]
    }

    /// Starts `maglev agent` on every backend, which the tunnels need.
    #[track_caller]
    pub fn start_agents(&mut self, maglev: &Path) {
        self.agents = self.lab.agents(maglev);
    }

    /// Gives the balancer's host the service's address, which the proxy needs.
    #[track_caller]
    pub fn hold_service_address(&self) {
        self.host().ip(&format!("address replace {} dev lo", V4.service().ip()));
    }

    /// Replaces the client's link with a [`Relay`].
    #[track_caller]
    pub fn relay_client_link(&mut self, faults: &LinkFaults) {
        let Lab { client, router, .. } = &self.lab;
        client.ip("link delete eth0");
        self.relays.push(Relay::start([(client, "eth0"), (router, "front")], faults));
        router.address("front", "10.9.0.1/24");
        client.address("eth0", &format!("{}/24", V4.client()));
        client.ip("route add default via 10.9.0.1");
    }

    /// Replaces the balancer's link with a perfect [`Relay`]. Unlike a veth, a tap device runs XDP
    /// correctly with its default offloads.
    #[track_caller]
    pub fn relay_balancer_link(&mut self) {
        let (host, router) = (&self.lab.balancers[0], &self.lab.router);
        host.ip("link delete eth0");
        self.relays.push(Relay::start([(host, "eth0"), (router, "lb0")], &LinkFaults::default()));
        router.ip("link set lb0 mtu 1700 master lan");
        host.ip("link set eth0 mtu 1700");
        self.lab.connect_balancer(0);
    }

    pub fn is_healthy(&self, n: usize) -> bool {
        self.check_servers[n].is_some()
    }

    /// Opens or closes the check port of backend `n`.
    #[track_caller]
    pub fn set_healthy(&mut self, n: usize, healthy: bool) {
        let host = &self.lab.backends[n];
        if healthy {
            let addresses = [V4.backend(n), V4.service()].map(|a| (a.ip(), CHECK_PORT).into());
            self.check_servers[n].get_or_insert_with(|| Backend::start(host, "check", &addresses));
        } else if self.check_servers[n].take().is_some() {
            // A child that another thread is starting may hold the listener for a moment.
            let address = (V4.backend(n).ip(), CHECK_PORT).into();
            wait_until("the check port is closed", || host.connect(address).is_err());
        }
    }
}

/// Whether a connection from `host` to `service` reaches a backend with no step over `limit`.
pub fn is_served(host: &Host, service: SocketAddr, limit: Duration) -> bool {
    let attempt = || {
        let stream = TcpStream::connect_timeout(&service, limit)?;
        stream.set_read_timeout(Some(limit))?;
        greeting(&stream)
    };
    host.run(attempt).is_ok()
}

/// Splits a UDP server's reply into its greeting and the request that it answers.
pub fn split_reply(mut reply: &[u8]) -> io::Result<(Identity, &[u8])> {
    Ok((greeting(&mut reply)?, reply))
}

/// A private `pin_dir`, which is removed with all its pins on drop.
#[track_caller]
pub fn pin_dir() -> TempDir {
    const BPF_FS: &str = "/sys/fs/bpf";
    static MOUNTING: Mutex<()> = Mutex::new(());
    let _alone = MOUNTING.lock();
    // The balancer mounts the file system in this way too, but only for its default `pin_dir`.
    if rustix::fs::statfs(BPF_FS).expect(BPF_FS).f_type as u32 != libc::BPF_FS_MAGIC as u32 {
        mount("bpf", BPF_FS, "bpf", MountFlags::empty(), Some(c"mode=700")).expect("mounting bpf");
    }
    TempDir::with_prefix_in("maglev-test-", BPF_FS).expect("a folder for pins")
}

#[track_caller]
fn serve(host: &Host, n: usize) -> (Backend, Reactor) {
    let tcp = Backend::start(host, &n.to_string(), &[(Ipv4Addr::UNSPECIFIED, PORT).into()]);
    let udp = Reactor::start(host);
    // One socket for each address, so that a reply comes from the address that was asked.
    for address in [V4.backend(n), V4.service()] {
        udp.handle.spawn(async move {
            let socket = UdpSocket::bind((address.ip(), UDP_PORT)).await.expect("the UDP port");
            let mut buffer = [0; 2048];
            while let Ok((len, client)) = socket.recv_from(&mut buffer).await {
                let reply = [format!("{n} {client}\n").as_bytes(), &buffer[..len]].concat();
                let _ = socket.send_to(&reply, client).await;
            }
        });
    }
    (tcp, udp)
}
