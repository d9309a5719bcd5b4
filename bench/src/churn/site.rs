//! Where the trials run: namespaces behind an ECMP router, or this machine's loopback.

use super::Size;
use maglev_testkit::{
    Backend, Host, Process, free_address,
    lab::{Family::V4, Lab},
};
use std::{
    fmt::Write,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

/// It has one balancer and one backend to spare, which events add.
pub(super) struct Site {
    pub size: Size,
    pub maglev: PathBuf,
    pub lab: Option<Lab>,
    pub client: Host,
    pub first_source: Ipv4Addr,
    pub service: SocketAddr,
    pub backends: Vec<SocketAddr>,
    _agents: Vec<Process>,
}

impl Site {
    pub fn loopback(size: Size, maglev: PathBuf) -> Self {
        Self {
            size,
            maglev,
            lab: None,
            client: Host::local(),
            first_source: Ipv4Addr::new(127, 8, 0, 1),
            service: free_address(),
            backends: (0..=size.backends).map(|_| free_address()).collect(),
            _agents: Vec::new(),
        }
    }

    pub fn lab(size: Size, maglev: PathBuf) -> Self {
        let lab = Lab::new(size.balancers + 1, size.backends + 1);
        lab.hash_by_headers();
        lab.hold_services();
        lab.client.ip("route add local 10.8.0.0/16 dev lo");
        lab.router.ip(&format!("route add 10.8.0.0/16 via {}", V4.client()));
        introduce(&lab);
        Self {
            size,
            client: lab.client.clone(),
            first_source: Ipv4Addr::new(10, 8, 0, 1),
            service: V4.service(),
            backends: (0..=size.backends).map(|n| V4.backend(n)).collect(),
            _agents: lab.agents(&maglev),
            lab: Some(lab),
            maglev,
        }
    }

    /// What balancers call backend `n`. The spare has the name that `maglev compare` adds.
    pub fn name(&self, n: usize) -> String {
        if n == self.size.backends { "newcomer".into() } else { format!("backend-{n}") }
    }

    /// Starts backend `n`'s server, which greets clients with `name`.
    pub fn serve(&self, n: usize, name: &str) -> Backend {
        match &self.lab {
            Some(lab) => Backend::start(&lab.backends[n], name, &[self.backends[n], self.service]),
            None => Backend::start(&self.client, name, &[self.backends[n]]),
        }
    }

    pub fn balancer(&self, n: usize) -> &Host {
        self.lab.as_ref().map_or(&self.client, |lab| &lab.balancers[n])
    }

    pub fn route(&self, balancers: impl Iterator<Item = usize> + Clone) {
        self.lab.iter().for_each(|lab| lab.route_services(balancers.clone()));
    }

    /// Cuts a balancer off the segment, or joins it again.
    pub fn set_link(&self, n: usize, up: bool) {
        let Some(Lab { router, .. }) = &self.lab else { return };
        router.ip(&format!("link set lb{n} {}", if up { "master lan" } else { "nomaster" }));
        if up {
            // A veth has no address filter, so it would be handed a lost balancer's frames.
            router.ip(&format!("link set lb{n} type bridge_slave flood off"));
            // With no floods, one that checks no backend would stay unknown to the bridge.
            router.sh(&format!("bridge fdb replace {} dev lb{n} master static", mac(n)));
        }
    }
}

/// That of the segment's `n`th host. The balancers come first.
fn mac(n: usize) -> String {
    format!("02:00:00:00:01:{n:02x}")
}

/// Gives the segment's hosts permanent neighbours. Agents talk to one another, and all of a
/// machine's namespaces together may learn only 1,024.
fn introduce(lab: &Lab) {
    let balancers = lab.balancers.iter().enumerate().map(|(n, host)| (host, V4.balancer(n)));
    let backends = lab.backends.iter().enumerate().map(|(n, host)| (host, V4.backend(n).ip()));
    let hosts: Vec<_> = balancers.chain(backends).collect();
    let mut neighbours = String::new();
    for (n, (_, address)) in hosts.iter().enumerate() {
        writeln!(neighbours, "neighbour replace {address} lladdr {} dev eth0", mac(n))
            .expect("it is a string");
    }
    for (n, (host, _)) in hosts.iter().enumerate() {
        host.sh(&format!("ip link set eth0 address {}; echo '{neighbours}' | ip -batch -", mac(n)));
    }
}
