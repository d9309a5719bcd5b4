//! One row through one event.

use super::{
    Event, Mode, Row,
    node::{CHECK_INTERVAL, Node, Pool},
    report::Outcome,
    site::Site,
};
use anyhow::Context;
use maglev_testkit::{Backend, Load, LoadReport, LoadShape, PATIENCE, greeting, stdout_of};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use std::{
    collections::BTreeMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
    thread,
    time::Duration,
};

/// The backend to which the simple events happen.
const TARGET: usize = 1;
/// How long the router takes to notice a lost balancer, as with BFD.
const DETECTION: Duration = Duration::from_millis(300);

struct Trial<'a> {
    site: &'a Site,
    row: &'a Row,
    load: Load,
    nodes: BTreeMap<usize, Node<'a>>,
    servers: Vec<Option<Backend>>,
    pool: Pool,
    /// Each server that was stopped, and how many of its connections had broken before that.
    stopped: BTreeMap<String, usize>,
}

pub(super) fn run(site: &Site, row: &Row, event: Event) -> anyhow::Result<Outcome> {
    let mut trial = Trial::start(site, row)?;
    trial.undergo(event)?;
    trial.nodes.values().for_each(Node::settle);
    let Trial { load, pool, stopped, nodes: _nodes, servers, .. } = trial;
    let report = load.finish();

    let avoidable =
        report.broken_on.iter().map(|(name, all)| stopped.get(name).unwrap_or(all)).sum();
    let returned = site.client.run(|| come_back(site, &report));
    let changed = returned.iter().filter(|(before, now)| now.as_ref() != Some(before)).count();
    let weights = pool.iter().zip(&servers).map(|(w, s)| w.filter(|_| s.is_some()).unwrap_or(0));
    let total = f64::from(weights.clone().sum::<u32>());
    let loads = weights.enumerate().filter(|&(_, weight)| weight > 0).map(|(n, weight)| {
        let clients = returned.iter().filter(|(_, now)| *now == Some(n)).count();
        clients as f64 / returned.len() as f64 / (f64::from(weight) / total)
    });
    Ok(Outcome {
        row: row.clone(),
        event,
        avoidable,
        unavoidable: report.broken.len() - avoidable,
        failed_connects: report.failed_connects.len()
            + returned.iter().filter(|(_, now)| now.is_none()).count(),
        short_connections: report.short.values().sum(),
        changed_backend: changed as f64 / returned.len() as f64,
        longest_stall_ms: report.longest_stall.as_millis() as u64,
        busiest: loads.fold(0.0, f64::max),
        predicted: predict(site, row, event)?,
    })
}

impl<'a> Trial<'a> {
    fn start(site: &'a Site, row: &'a Row) -> anyhow::Result<Self> {
        let size = site.size;
        let servers = (0..=size.backends).map(|n| Some(site.serve(n, &n.to_string()))).collect();
        let pool: Pool = (0..=size.backends).map(|n| (n < size.backends).then_some(1)).collect();
        (0..size.balancers).for_each(|n| site.set_link(n, true));
        let nodes = (0..size.balancers).map(|n| Ok((n, Node::start(site, row, n, &pool)?)));
        let nodes: BTreeMap<_, _> = nodes.collect::<anyhow::Result<_>>()?;
        site.route(nodes.keys().copied());
        let shape = LoadShape {
            connections: size.connections,
            pause: size.pause(),
            // Where nearly all break again and again, their servers' ends would use up our files.
            reconnect: row.mode != Mode::NoTracking,
            first_source: Some(site.first_source),
            ..LoadShape::default()
        };
        let load = Load::start(&site.client, site.service, shape);
        Ok(Self { site, row, load, nodes, servers, pool, stopped: BTreeMap::new() })
    }

    fn undergo(&mut self, event: Event) -> anyhow::Result<()> {
        let spare = self.site.size.backends;
        let quarter = |q: usize| (q..spare).step_by(4);
        match event {
            Event::Add => self.set([spare], Some(1))?,
            Event::Drain => self.set([TARGET], Some(0))?,
            Event::Remove => self.set([TARGET], None)?,
            Event::Reweight => self.set([TARGET], Some(2))?,
            Event::Crash => {
                self.stop(TARGET);
                thread::sleep(CHECK_INTERVAL * 3 / 2);
                self.nodes.values().try_for_each(|node| node.notice_crash(TARGET, &self.pool))?;
            }
            Event::RollingRestart => {
                for q in 0..4 {
                    self.set(quarter(q), Some(0))?;
                    self.load.wait_for_progress();
                    for n in quarter(q) {
                        self.stop(n);
                        self.servers[n] = Some(self.site.serve(n, &format!("{n} again")));
                    }
                    self.set(quarter(q), Some(1))?;
                }
            }
            Event::BalancerLost => self.lose_balancer(),
            Event::BalancerAdded => self.add_balancer()?,
            Event::Together => {
                for q in 0..4 {
                    self.set(quarter(q), Some(0))?;
                    match q {
                        0 => self.lose_balancer(),
                        1 => {
                            self.pool[spare] = Some(1);
                            self.set([0], None)?;
                        }
                        2 => self.add_balancer()?,
                        _ => {}
                    }
                    self.load.wait_for_progress();
                    self.set(quarter(q), Some(1))?;
                }
            }
        }
        Ok(())
    }

    /// Tells the balancers one after another, so that they disagree for a moment.
    fn set(
        &mut self,
        backends: impl IntoIterator<Item = usize>,
        weight: Option<u32>,
    ) -> anyhow::Result<()> {
        backends.into_iter().for_each(|n| self.pool[n] = weight);
        self.nodes.values().try_for_each(|node| node.apply(&self.pool))
    }

    fn stop(&mut self, n: usize) {
        let broken = self.load.report().broken_on;
        if let Some(server) = self.servers[n].take() {
            self.stopped
                .insert(server.name.clone(), broken.get(&server.name).copied().unwrap_or(0));
        }
    }

    fn lose_balancer(&mut self) {
        self.site.set_link(0, false);
        thread::sleep(DETECTION);
        let lost = self.nodes.remove(&0);
        self.site.route(self.nodes.keys().copied());
        drop(lost);
    }

    fn add_balancer(&mut self) -> anyhow::Result<()> {
        let n = self.site.size.balancers;
        self.site.set_link(n, true);
        self.nodes.insert(n, Node::start(self.site, self.row, n, &self.pool)?);
        self.site.route(self.nodes.keys().copied());
        Ok(())
    }
}

/// Has each client connect once more. Returns its first backend, and the one that it gets now.
fn come_back(site: &Site, report: &LoadReport) -> Vec<(usize, Option<usize>)> {
    let number = |name: &str| name.split(' ').next()?.parse().ok();
    let visit = |client: usize| -> io::Result<String> {
        let source = Ipv4Addr::from_bits(site.first_source.to_bits() + client as u32);
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&SocketAddr::from((source, 0)).into())?;
        socket.connect_timeout(&site.service.into(), PATIENCE)?;
        Ok(greeting(io::BufReader::new(socket))?.name)
    };
    let clients: Vec<_> = report.first_backends.iter().collect();
    let share = |clients: &[(&usize, &String)]| -> Vec<_> {
        let ask = |&(&client, first): &(&usize, &String)| {
            Some((number(first)?, visit(client).ok().and_then(|name| number(&name))))
        };
        clients.iter().filter_map(ask).collect()
    };
    thread::scope(|scope| {
        let chunks = clients.chunks(clients.len().div_ceil(8).max(1));
        let threads: Vec<_> = chunks.map(|chunk| scope.spawn(|| share(chunk))).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("it does not panic")).collect()
    })
}

/// The share of slots that `maglev compare` says will move, where each of their flows must break.
fn predict(site: &Site, row: &Row, event: Event) -> anyhow::Result<Option<f64>> {
    let column = match event {
        Event::Add => "add",
        Event::Drain => "fail",
        Event::Remove => "remove",
        Event::Reweight => "reweight",
        _ => return Ok(None),
    };
    let (Mode::NoTracking, Some(algorithm)) = (row.mode, &row.algorithm) else { return Ok(None) };
    let mut command = Command::new(&site.maglev);
    command.args(["compare", "--as-table", "--json", "--algorithm", algorithm]);
    command.args(["--target", &site.name(TARGET), "--backend"]);
    command.args((0..site.size.backends).map(|n| site.name(n)));
    let comparison: Value = serde_json::from_str(&stdout_of(&mut command))?;
    comparison["algorithms"][0]["moved"][column].as_f64().context("no prediction").map(Some)
}
