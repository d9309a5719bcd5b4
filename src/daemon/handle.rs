//! What other threads hold of a running daemon: its latest state, and a way to ask for changes.

use super::{Event, Happening, planes::Planes, reloadable};
use crate::{
    config::{Config, Name, Service, Source},
    control::{Answer, Command, Control, Overrides, Plan, Probe, Roster, replacements},
    dns,
    fleet::{self, Announcements},
    health::Prober,
    plane::Traffic,
    snapshot::Snapshot,
    upgrade::{Identity, Successor},
};
use anyhow::{Context, anyhow};
use arc_swap::ArcSwap;
use std::{
    collections::VecDeque,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant, SystemTime},
};
use tokio::{
    sync::{Mutex, oneshot},
    task::{block_in_place, spawn_blocking},
};

/// The longest that a reload is held back for the first checks of backends that replace others.
const HEAD_START: Duration = Duration::from_millis(250);

/// The daemon's state at one moment. Reading it never waits for the control plane.
#[derive(Clone, Default)]
pub struct View {
    /// What the data planes are serving.
    pub snapshot: Arc<Snapshot>,
    pub overrides: Arc<Overrides>,
    /// In the snapshot's order.
    pub rosters: Vec<Arc<Roster>>,
    /// Every service has been bound or attached and checked once, and no shutdown has begun.
    pub ready: bool,
    pub stopping: bool,
    /// Nothing without a `route_table`.
    pub announcements: Option<Announcements>,
    /// Why the latest reload failed.
    pub reload_error: Option<String>,
    /// Oldest first.
    pub history: VecDeque<Arc<Happening>>,
}

impl View {
    /// Why this balancer should not be given traffic, or `None` if it should.
    pub fn why_not_ready(&self) -> Option<String> {
        let reason = if self.stopping {
            "stopping"
        } else if !self.ready {
            "starting"
        } else if self.announcements.as_ref().is_some_and(|routes| routes.withdrawn) {
            "withdrawn until `maglev announce`"
        } else if !self.snapshot.services.iter().any(|service| fleet::is_live(service)) {
            "no service has a live backend"
        } else {
            return None;
        };
        Some(reason.into())
    }
}

/// A checked config, with answers for the DNS names that it brings in.
pub(super) struct Loaded {
    pub source: Source,
    pub config: Config,
    pub answers: Vec<(Name, Answer)>,
    /// Probes of its new backends that have passed already.
    pub passed: Vec<Probe>,
}

pub(super) type Reply<T> = oneshot::Sender<anyhow::Result<T>>;

pub struct Handle {
    pub file: Option<PathBuf>,
    /// The read-only admin address, as bound.
    pub http: Option<SocketAddr>,
    pub started: SystemTime,
    pub(super) events: Sender<Event>,
    pub(super) view: ArcSwap<View>,
    pub(super) planes: Planes,
    pub(super) prober: Arc<Prober>,
    /// Held from reading the file to queueing it, so that an older reading never lands last.
    pub(super) reading: Mutex<()>,
}

impl Handle {
    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    /// Reads the data planes' counters, which may block briefly.
    pub fn traffic(&self, only: Option<&str>) -> Traffic {
        self.planes.traffic(only)
    }

    pub fn packet_path(&self) -> &crate::kernel::PacketPath {
        &self.planes.packet_path
    }

    /// Begins a shutdown, or cuts one short.
    pub fn stop(&self) {
        drop(self.events.send(Event::Stop));
    }

    /// Reads the file again, and returns once it is live and its new backends are checked.
    pub async fn reload(&self) -> anyhow::Result<()> {
        answer(self.begin_reload().await).await
    }

    /// Reads the file again and queues it.
    pub(super) async fn begin_reload(&self) -> oneshot::Receiver<anyhow::Result<()>> {
        let _in_order = self.reading.lock().await;
        let loaded = self.load_for_reload().await;
        self.send(|reply| Event::Reload(loaded.map(Box::new), reply))
    }

    async fn load_for_reload(&self) -> anyhow::Result<Loaded> {
        let path = self.file.clone().context("this balancer was started without a file")?;
        let loaded = self.load(move || Source::read(&path)).await?;
        self.check_reload(&loaded.config)?;
        let probes = replacements(&self.view().snapshot, &loaded.config);
        Ok(Loaded { passed: self.prober.passing(probes, HEAD_START).await, ..loaded })
    }

    /// Does the slow part of a reload, away from the control plane's thread.
    async fn load(
        &self,
        read: impl FnOnce() -> anyhow::Result<Source> + Send + 'static,
    ) -> anyhow::Result<Loaded> {
        let check = || read().and_then(|source| Ok((source.check()?, source)));
        let (config, source) = spawn_blocking(check).await??;
        let view = self.view();
        let new_hosts = &config.hosts() - &view.snapshot.config.hosts();
        let answers = dns::resolve_all(new_hosts, &config.name_servers).await;
        Ok(Loaded { source, config, answers, passed: Vec::new() })
    }

    fn check_reload(&self, next: &Config) -> anyhow::Result<()> {
        reloadable::check_settings(&self.view().snapshot.config, next)?;
        self.check_connections(next)
    }

    fn check_connections(&self, next: &Config) -> anyhow::Result<()> {
        let is_in_use = |service: &Service| {
            let traffic = block_in_place(|| self.traffic(Some(&service.name)));
            let mut own = traffic.services.iter().filter(|report| report.name == service.name);
            !service.counts_flows() || own.any(|report| report.total.live_flows > Some(0))
        };
        reloadable::check_connections(&self.view().snapshot.config, next, is_in_use)
    }

    /// Starts the installed binary, and returns once it serves in this process's place.
    pub async fn upgrade(&self) -> anyhow::Result<Identity> {
        let _in_order = self.reading.lock().await;
        // A file that this version cannot read is for the next to judge.
        if let Some(Ok(next)) = block_in_place(|| self.file.as_deref().map(Config::load)) {
            self.check_connections(&next)?;
        }
        let successor = spawn_blocking(Successor::start).await?;
        answer(self.send(|reply| Event::Upgrade(successor, reply))).await
    }

    /// Returns the backend's name, once the command is saved and live.
    pub async fn command(&self, command: Command) -> anyhow::Result<Name> {
        answer(self.send(|reply| Event::Command(command, reply))).await
    }

    /// Returns once the routes have changed, and routers have had time to act on a withdrawal.
    pub async fn set_withdrawn(&self, withdrawn: bool) -> anyhow::Result<()> {
        answer(self.send(|reply| Event::Withdrawn(withdrawn, reply))).await?;
        if withdrawn {
            tokio::time::sleep(self.view().snapshot.config.fleet.withdraw_delay).await;
        }
        Ok(())
    }

    /// Works on a copy of the control plane, which carries on meanwhile.
    pub async fn plan(&self, source: Source) -> anyhow::Result<Plan> {
        let Loaded { config, answers, .. } = self.load(|| Ok(source)).await?;
        let refusal = self.check_reload(&config).err();
        let current: Box<Control> = answer(self.send(Event::Inspect)).await?;
        let compare = move || {
            let now = Instant::now();
            current.reloaded(config, answers, now).map(|next| current.plan(next, now))
        };
        let mut plan = spawn_blocking(compare).await?.map_err(|why| anyhow!(why))?;
        plan.warnings.extend(refusal.map(|why| format!("a reload would be refused: {why}")));
        Ok(plan)
    }

    fn send<T>(
        &self,
        event: impl FnOnce(Reply<T>) -> Event,
    ) -> oneshot::Receiver<anyhow::Result<T>> {
        let (reply, answer) = oneshot::channel();
        // If the daemon is gone, the dropped reply says so.
        drop(self.events.send(event(reply)));
        answer
    }
}

async fn answer<T>(answer: oneshot::Receiver<anyhow::Result<T>>) -> anyhow::Result<T> {
    answer.await.unwrap_or_else(|_| Err(anyhow!("the balancer has stopped")))
}
