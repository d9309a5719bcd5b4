//! One balancer of any kind, which is told of each change as its operator would tell it.

use super::{Mode, Row, site::Site};
use maglev_testkit::{Balancer, Host, Process, lab::Family::V4, wait_until};
use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    time::Duration,
};
use tempfile::TempDir;

/// Every kind checks its backends this often, and gives up on one after two failures.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Each backend's weight: 0 while it drains, and none while it is not in the pool.
pub type Pool = Vec<Option<u32>>;

pub(super) struct Node<'a> {
    site: &'a Site,
    row: &'a Row,
    host: &'a Host,
    kind: Kind,
}

enum Kind {
    Maglev(Balancer),
    Haproxy { folder: TempDir, _process: Process },
    Nftables,
}

impl<'a> Node<'a> {
    /// Starts balancer `n`, and returns once it can take traffic.
    pub fn start(site: &'a Site, row: &'a Row, n: usize, pool: &Pool) -> anyhow::Result<Self> {
        let host = site.balancer(n);
        if site.lab.is_some() {
            let listens = matches!(row.mode, Mode::Proxy | Mode::Haproxy);
            host.ip("address flush dev lo scope global");
            if listens {
                host.address("lo", &site.service.ip().to_string());
            }
            host.sysctl("net/ipv4/ip_forward", if row.mode == Mode::Nftables { "1" } else { "0" });
        }
        let kind = match row.mode {
            Mode::Haproxy => haproxy(site, host)?,
            Mode::Nftables => Kind::Nftables,
            _ => {
                let http =
                    site.lab.as_ref().map_or_else(maglev_testkit::free_address, |_| V4.admin(n));
                let mut balancer =
                    Balancer::spawn_at(host, http, &site.maglev, &config(site, row, pool));
                balancer.wait_until_ready();
                return Ok(Self { site, row, host, kind: Kind::Maglev(balancer) });
            }
        };
        let node = Self { site, row, host, kind };
        node.apply(pool)?;
        Ok(node)
    }

    pub fn apply(&self, pool: &Pool) -> anyhow::Result<()> {
        match &self.kind {
            Kind::Maglev(balancer) => balancer.reload(&config(self.site, self.row, pool)),
            Kind::Haproxy { .. } => {
                let command = |(n, weight): (usize, &Option<u32>)| match weight {
                    Some(weight) => {
                        let server = format!("set server churn/s{n}");
                        format!("{server} weight {}; {server} state ready", weight * HAPROXY_WEIGHT)
                    }
                    None => format!("set server churn/s{n} state maint"),
                };
                self.ask_haproxy(
                    &pool.iter().enumerate().map(command).collect::<Vec<_>>().join(";"),
                )?;
            }
            Kind::Nftables => drop(self.host.sh(&nftables(self.site, pool))),
        }
        Ok(())
    }

    /// Returns once it sends nothing new to the crashed backend `n`.
    pub fn notice_crash(&self, n: usize, pool: &Pool) -> anyhow::Result<()> {
        let is_down = || match &self.kind {
            Kind::Maglev(balancer) => {
                balancer.metric("maglev_backend_up", &[("backend", &self.site.name(n))]) == 0.0
            }
            Kind::Haproxy { .. } => self.ask_haproxy("show stat").is_ok_and(|rows| {
                rows.lines().any(|row| row.contains(&format!(",s{n},")) && row.contains(",DOWN,"))
            }),
            Kind::Nftables => true,
        };
        wait_until("the crash is noticed", is_down);
        if let Kind::Nftables = self.kind {
            // It has no checks, so it is told when a checker beside it would have known.
            let mut rest = pool.clone();
            rest[n] = None;
            self.apply(&rest)?;
        }
        Ok(())
    }

    /// Returns once every slot has moved that is going to.
    pub fn settle(&self) {
        if let Kind::Maglev(balancer) = &self.kind {
            wait_until("no slot waits to move", || {
                balancer.metric("maglev_service_moving_slots", &[]) == 0.0
            });
        }
    }

    fn ask_haproxy(&self, commands: &str) -> io::Result<String> {
        let Kind::Haproxy { folder, .. } = &self.kind else { return Ok(String::new()) };
        let mut socket = UnixStream::connect(folder.path().join("socket"))?;
        socket.write_all(format!("{commands}\n").as_bytes())?;
        io::read_to_string(socket)
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        if let Kind::Nftables = self.kind {
            drop(self.host.command("nft").args(["flush", "ruleset"]).output());
        }
    }
}

fn config(site: &Site, row: &Row, pool: &Pool) -> String {
    let backend = |(n, weight): (usize, &Option<u32>)| {
        let (name, address, weight) = (site.name(n), site.backends[n], (*weight)?);
        Some(format!("{{ name = {name:?}, address = \"{address}\", weight = {weight} }}"))
    };
    let backends = pool.iter().enumerate().filter_map(backend).collect::<Vec<_>>().join(", ");
    let forward = match row.mode {
        Mode::Proxy => "forward = \"proxy\"".into(),
        mode => {
            let tracking = matches!(mode, Mode::Tracking | Mode::SecondChanceTracking);
            let second_chance = matches!(mode, Mode::SecondChance | Mode::SecondChanceTracking);
            let peers: Vec<_> = (0..site.size.balancers).map(|n| V4.admin(n).to_string()).collect();
            format!(
                "forward = \"gue\"\ntracking = {tracking}\nsecond_chance = {second_chance}\n\
                 [packet]\nflows = 262144\n[fleet]\npeers = {peers:?}"
            )
        }
    };
    format!(
        r#"
        [[service]]
        name = "churn"
        listen = "{}"
        algorithm = "{}"
        hash_on = "source"
        backends = [{backends}]
        health = {{ kind = "tcp", interval = "{CHECK_INTERVAL:?}", timeout = "2s", rise = 1, fall = 2 }}
        {forward}
        "#,
        site.service,
        row.algorithm.as_deref().unwrap_or_default(),
    )
}

/// HAProxy's ring has 16 points for each unit of weight, so this gives it 160, as `ring` has.
const HAPROXY_WEIGHT: u32 = 10;

fn haproxy(site: &Site, host: &Host) -> anyhow::Result<Kind> {
    let folder = TempDir::new()?;
    let (file, socket) = (folder.path().join("haproxy.cfg"), folder.path().join("socket"));
    let server = |(n, address)| format!("server s{n} {address} weight {HAPROXY_WEIGHT}\n");
    let servers: String = site.backends.iter().enumerate().map(server).collect();
    let config = format!(
        "global
            maxconn {}
            stats socket {} level admin
        listen churn
            mode tcp
            bind {}
            balance source
            hash-type consistent
            option redispatch 1
            timeout connect 2s
            timeout client 1h
            timeout server 1h
            default-server check inter {CHECK_INTERVAL:?} rise 1 fall 2
            {servers}",
        site.size.connections + 100,
        socket.display(),
        site.service,
    );
    std::fs::write(&file, config)?;
    let mut process = Process::spawn(host.command("haproxy").args(["-db", "-f"]).arg(file));
    process.wait_until_ready(|| UnixStream::connect(&socket).is_ok());
    Ok(Kind::Haproxy { folder, _process: process })
}

/// A script that replaces the rules in one step. Connection tracking keeps its flows.
fn nftables(site: &Site, pool: &Pool) -> String {
    let shares = pool.iter().zip(&site.backends);
    let shares =
        shares.flat_map(|(weight, to)| std::iter::repeat_n(to.ip(), weight.unwrap_or(0) as usize));
    let map: Vec<_> = shares.enumerate().map(|(n, to)| format!("{n} : {to}")).collect();
    let (service, count, map) = (site.service.ip(), map.len(), map.join(", "));
    format!(
        "echo 'flush ruleset
        table ip churn {{
            chain in {{
                type nat hook prerouting priority dstnat;
                ip daddr {service} dnat to jhash ip saddr mod {count} seed 1 map {{ {map} }};
            }}
            chain out {{ type nat hook postrouting priority srcnat; masquerade; }}
        }}' | nft -f -"
    )
}
