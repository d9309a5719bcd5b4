//! What other threads hold of a running daemon: its latest state, and a way to ask for changes.

use super::{Event, planes::Planes, reloadable, state::Change};
use crate::{
    config::{
        Config, ConfigText, Name,
        affinity::{self, FlowNeeds},
        limits,
    },
    control::{BackendList, Control, Overrides, Probe, SourceUpdate, replacements},
    dns, fleet, footprint,
    health::Prober,
    plane::{Fault, PlaneTraffic},
    snapshot::Snapshot,
    sys::memory::FreeMemory,
    upgrade::{Identity, Successor},
};
use anyhow::{Context, anyhow, ensure};
use arc_swap::ArcSwap;
use maglev_api::{Announcements, BackendCommand, LogEntry, Plan};
use std::{
    collections::VecDeque,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant, SystemTime},
};
use tokio::{
    sync::{Mutex, MutexGuard, oneshot},
    task::{block_in_place, spawn_blocking},
};

/// The longest that a reload is held back for the first checks of backends that replace others.
const HEAD_START: Duration = Duration::from_millis(250);

/// Held from saving a change to the state folder until it is queued for the control plane.
static SAVING: Mutex<()> = Mutex::const_new(());

/// The daemon's state at one moment. Reading it never waits for the control plane.
#[derive(Clone, Default)]
pub struct View {
    /// What the data planes are serving.
    pub snapshot: Arc<Snapshot>,
    pub overrides: Arc<Overrides>,
    /// In the snapshot's order.
    pub backend_lists: Vec<Arc<BackendList>>,
    /// Every service has been bound or attached and checked once, and no shutdown has begun.
    pub ready: bool,
    pub stopping: bool,
    /// Nothing without a `route_table`.
    pub announcements: Option<Announcements>,
    /// What is wrong and could not be repaired, so far.
    pub faults: Vec<Fault>,
    /// Why the latest reload failed.
    pub reload_error: Option<String>,
    /// Oldest first.
    pub history: VecDeque<Arc<LogEntry>>,
}

impl View {
    /// A fault that keeps the packet path from being in place.
    pub fn outage(&self) -> Option<&Fault> {
        self.faults.iter().find(|fault| fault.stops_traffic)
    }

    /// Why this balancer should not be given traffic, or `None` if it should.
    pub fn why_not_ready(&self) -> Option<String> {
        let reason = if self.stopping {
            "stopping"
        } else if !self.ready {
            "starting"
        } else if let Some(fault) = self.outage() {
            &fault.text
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
    pub source: ConfigText,
    pub config: Config,
    pub answers: Vec<SourceUpdate>,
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
    /// Held from reading the file to queueing it, so that an older reading never lands last. A plan
    /// holds it too, so that two configs do not count on the same free memory.
    pub(super) reading: Mutex<()>,
}

impl Handle {
    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    /// Reads the data planes' counters, which may block briefly.
    pub fn traffic(&self, only: Option<&str>) -> PlaneTraffic {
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
        let loaded = self.load(spawn_blocking(move || read(&path)).await??).await?;
        self.check_reload(&loaded.config)?;
        let probes = replacements(&self.view().snapshot, &loaded.config);
        Ok(Loaded { passed: self.prober.passing(probes, HEAD_START).await, ..loaded })
    }

    /// Does the slow part of a reload, away from the control plane's thread.
    async fn load(&self, source: ConfigText) -> anyhow::Result<Loaded> {
        let config = block_in_place(|| parse(&source))?;
        let view = self.view();
        let needed = block_in_place(|| footprint::of_change(&view.snapshot.config, &config));
        if needed > footprint::SMALL {
            // Free memory says too much until every queued reload has been built.
            self.inspect().await?;
        }
        footprint::ensure_fits("this config", needed, FreeMemory::own)?;
        let new_sources = &config.sources() - &view.snapshot.config.sources();
        let answers = dns::resolve_all(new_sources, &config.name_servers).await;
        Ok(Loaded { source, config, answers, passed: Vec::new() })
    }

    fn check_reload(&self, next: &Config) -> anyhow::Result<()> {
        reloadable::check_settings(&self.view().snapshot.config, next)?;
        self.check_connections(next)
    }

    fn check_connections(&self, next: &Config) -> anyhow::Result<()> {
        let current = self.view().snapshot.config.clone();
        let running: Vec<_> =
            current.services.iter().map(|service| FlowNeeds::of(service)).collect();
        affinity::keeps_flows(&running, next, |old| {
            let index = running.iter().position(|one| one == old).expect("it is one of them");
            block_in_place(|| self.planes.usage(&current.services[index]))
        })
    }

    /// Starts the installed binary, and returns once it serves in this process's place.
    pub async fn upgrade(&self) -> anyhow::Result<Identity> {
        let _nothing_half_saved = SAVING.lock().await;
        let _in_order = self.reading.lock().await;
        // A file that this version cannot read is for the next to judge.
        let next = block_in_place(|| parse(&read(self.file.as_deref()?).ok()?).ok());
        next.iter().try_for_each(|next| self.check_connections(next))?;
        let current = self.view().snapshot.config.clone();
        let needed = footprint::of_upgrade(&current, next.as_ref().unwrap_or(&current));
        footprint::ensure_fits("the new process", needed, FreeMemory::shared)?;
        let successor = spawn_blocking(Successor::start).await?;
        answer(self.send(|reply| Event::Upgrade(successor, reply))).await
    }

    /// Returns the backend's name, once the command is saved and live.
    pub async fn command(&self, command: BackendCommand) -> anyhow::Result<Name> {
        let file = |control: &Control| Change::overrides(state_dir(control), control.overrides());
        let next = |current: &Control| {
            file(&current.commanded(&command, Instant::now()).map_err(|why| anyhow!(why))?.0)
        };
        self.save_and_send(next, |reply| Event::Command(command.clone(), reply), file).await
    }

    /// Returns once the routes have changed, and routers have had time to act on a withdrawal.
    pub async fn set_withdrawn(&self, withdrawn: bool) -> anyhow::Result<()> {
        let event = |reply| Event::Withdrawn(withdrawn, reply);
        let file = |to| move |control: &Control| Ok(Change::withdrawn(state_dir(control), to));
        match &self.view().announcements {
            Some(now) => self.save_and_send(file(withdrawn), event, file(now.withdrawn)).await?,
            // The control plane refuses it, and says why.
            None => answer(self.send(event)).await?,
        }
        if withdrawn {
            tokio::time::sleep(self.view().snapshot.config.fleet.withdraw_delay).await;
        }
        Ok(())
    }

    /// Works on a copy of the control plane, which carries on meanwhile.
    pub async fn plan(&self, source: ConfigText) -> anyhow::Result<Plan> {
        let _alone = self.reading.lock().await;
        let Loaded { config, answers, .. } = self.load(source).await?;
        let refusal = self.check_reload(&config).err();
        let current = self.inspect().await?;
        let compare = move || {
            let now = Instant::now();
            current.reloaded(config, answers, now).map(|next| current.plan(next, now))
        };
        let mut plan = block_in_place(compare).map_err(|why| anyhow!(why))?;
        plan.warnings.extend(refusal.map(|why| format!("a reload would be refused: {why}")));
        Ok(plan)
    }

    /// A copy of the control plane, once it has dealt with every earlier event.
    async fn inspect(&self) -> anyhow::Result<Box<Control>> {
        answer(self.send(Event::Inspect)).await
    }

    /// Saves `change` before sending `event`, and saves `undo` if the control plane refuses that.
    async fn save_and_send<T>(
        &self,
        change: impl FnOnce(&Control) -> anyhow::Result<Change>,
        event: impl FnOnce(Reply<T>) -> Event,
        undo: impl FnOnce(&Control) -> anyhow::Result<Change>,
    ) -> anyhow::Result<T> {
        ensure!(!self.view().stopping, "the balancer is shutting down");
        let saving = self.save(change).await?;
        let reply = self.send(event);
        drop(saving);
        let outcome = answer(reply).await;
        if outcome.is_err() {
            drop(self.save(undo).await?);
        }
        outcome
    }

    /// Waits for the disk here, so that the control plane's thread does not have to.
    async fn save(
        &self,
        change: impl FnOnce(&Control) -> anyhow::Result<Change>,
    ) -> anyhow::Result<MutexGuard<'static, ()>> {
        let saving = SAVING.lock().await;
        let current = self.inspect().await?;
        block_in_place(|| change(&current)?.write_ahead())?;
        Ok(saving)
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

fn state_dir(control: &Control) -> &Path {
    &control.snapshot().config.admin.state_dir
}

fn read(path: &Path) -> anyhow::Result<ConfigText> {
    let size = path.metadata().map_or(0, |file| file.len().min(limits::FILE_BYTES));
    footprint::ensure_fits("reading this config", 2 * size, FreeMemory::own)?;
    ConfigText::read(path)
}

fn parse(source: &ConfigText) -> anyhow::Result<Config> {
    footprint::ensure_fits(
        "reading this config",
        footprint::of_parsing(&source.text),
        FreeMemory::own,
    )?;
    source.check()
}

async fn answer<T>(answer: oneshot::Receiver<anyhow::Result<T>>) -> anyhow::Result<T> {
    answer.await.unwrap_or_else(|_| Err(anyhow!("the balancer has stopped")))
}
