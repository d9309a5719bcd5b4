//! One row's three hosts, with its balancer and its backend running.

use super::{Setting, Workload};
use anyhow::Context;
use clap::ValueEnum;
use maglev_testkit::{Backend, Balancer, Host, Nginx, Process};
use std::{
    any::Any,
    fmt, fs,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
};

const SERVICE: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(10, 1, 0, 1), 8000));
const BACKEND: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(10, 2, 0, 2), 8000));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Row {
    /// No balancer: the limit
    Routing,
    /// maglev with forward = "nat"
    Nat,
    /// DNAT and masquerade
    Nftables,
    /// maglev with forward = "proxy"
    Proxy,
    /// TCP mode, with splicing
    Haproxy,
    /// The stream module
    Nginx,
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("none is skipped").get_name())
    }
}

pub struct Rig {
    pub row: Row,
    pub client: Host,
    pub target: SocketAddr,
    /// The balancer's first process, if it has one.
    process: Option<u32>,
    /// The balancer, the backend and the balancer's host.
    running: [Box<dyn Any>; 3],
}

impl Rig {
    pub fn start(row: Row, workload: Workload, setting: &Setting) -> anyhow::Result<Self> {
        let connections = if workload.holds_idle() { setting.idle + 200 } else { 1000 };
        let [client, middle, server] = [(); 3].map(|()| Host::namespace());
        for (host, device, net) in [(&client, "front", 1), (&server, "back", 2)] {
            middle.veth(device, host, "eth0");
            middle.address(device, &format!("10.{net}.0.1/24"));
            host.address("eth0", &format!("10.{net}.0.2/24"));
            host.ip(&format!("route add default via 10.{net}.0.1"));
        }
        for host in [&client, &middle] {
            host.sysctl("net/ipv4/ip_local_port_range", "10000 60999");
            host.sysctl("net/ipv4/tcp_tw_reuse", "1");
        }
        let backend = start_backend(&server, workload, setting);
        let udp = workload == Workload::Udp;
        let (process, balancer): (_, Box<dyn Any>) = match row {
            Row::Routing | Row::Nftables => {
                middle.sysctl("net/ipv4/ip_forward", "1");
                (None, Box::new((row == Row::Nftables).then(|| nftables(&middle))))
            }
            Row::Nat | Row::Proxy => {
                let balancer = maglev(&middle, row, udp, setting);
                (Some(balancer.process.id()), Box::new(balancer))
            }
            Row::Haproxy => {
                let process = haproxy(&middle, connections, setting)?;
                (Some(process.id()), Box::new(process))
            }
            Row::Nginx => {
                let nginx = nginx(&middle, udp, setting);
                (Some(nginx.process.id()), Box::new(nginx))
            }
        };
        let target = if row == Row::Routing { BACKEND } else { SERVICE };
        Ok(Self { row, client, target, process, running: [balancer, backend, Box::new(middle)] })
    }

    pub fn maglev(&self) -> Option<&Balancer> {
        self.running[0].downcast_ref()
    }

    /// The balancer's process and its children.
    pub fn processes(&self) -> anyhow::Result<Vec<u32>> {
        let first = self.process.context("this row has no process")?;
        let children = maglev_testkit::stdout_of(std::process::Command::new("ps").args([
            "-o",
            "pid=",
            "--ppid",
            &first.to_string(),
            "-p",
            &first.to_string(),
        ]));
        Ok(children.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    }
}

fn start_backend(host: &Host, workload: Workload, setting: &Setting) -> Box<dyn Any> {
    match workload {
        Workload::Udp => Box::new(Backend::start(host, "echo", &[BACKEND])),
        Workload::Bulk => {
            let port = BACKEND.port().to_string();
            Box::new(listening(host, host.command("iperf3").args(["--server", "--port", &port])))
        }
        _ => {
            let config = format!(
                r#"http {{
                    access_log off;
                    keepalive_requests 1000000000;
                    keepalive_timeout 1h;
                    server {{ listen {BACKEND} backlog=4096 reuseport; return 200 "hello\n"; }}
                }}"#
            );
            Box::new(Nginx::start(host, setting.threads, &config))
        }
    }
}

/// Starts the only server of `host`, and waits until it listens.
fn listening(host: &Host, command: &mut std::process::Command) -> Process {
    let mut process = Process::spawn(command);
    process.wait_until_ready(|| !host.sh("ss --no-header --listening --tcp").is_empty());
    process
}

fn nftables(host: &Host) {
    let (ip, port) = (SERVICE.ip(), SERVICE.port());
    host.sh(&format!(
        "nft 'table ip balance {{
            chain in {{
                type nat hook prerouting priority dstnat;
                ip daddr {ip} meta l4proto {{ tcp, udp }} th dport {port} dnat to {BACKEND};
            }};
            chain out {{ type nat hook postrouting priority srcnat; oifname back masquerade; }};
        }}'"
    ));
}

fn maglev(host: &Host, forward: Row, udp: bool, setting: &Setting) -> Balancer {
    let (threads, protocol) = (setting.threads, if udp { "udp" } else { "tcp" });
    let config = format!(
        r#"
        [proxy]
        threads = {threads}
        [[service]]
        name = "bench"
        listen = "{SERVICE}"
        protocol = "{protocol}"
        forward = "{forward}"
        allow = "everyone"
        backends = ["{BACKEND}"]
        health = {{ kind = "none" }}
        "#
    );
    Balancer::start_on(host, &setting.maglev, &config)
}

fn haproxy(host: &Host, connections: usize, setting: &Setting) -> anyhow::Result<Process> {
    let threads = setting.threads;
    let config = format!(
        "global
            nbthread {threads}
            maxconn {connections}
            maxpipes 64
            tune.pipesize 524288
        listen bench
            mode tcp
            bind {SERVICE}
            option splice-auto
            option tcp-smart-connect
            timeout connect 5s
            timeout client 1h
            timeout server 1h
            server only {BACKEND}\n"
    );
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, config)?;
    Ok(listening(host, host.command("haproxy").args(["-db", "-f"]).arg(file.path())))
}

fn nginx(host: &Host, udp: bool, setting: &Setting) -> Nginx {
    let options = if udp { "udp" } else { "backlog=4096" };
    let config = format!(
        "stream {{ server {{ listen {SERVICE} {options} reuseport; proxy_pass {BACKEND}; }} }}"
    );
    Nginx::start(host, setting.threads, &config)
}
