//! How other threads use a running daemon: they read its latest view, and send it requests.

use super::{
    DaemonEvent, ReplyTo, SHUTTING_DOWN, StateDir, View, planes::Planes, state_dir::FileChange,
};
use crate::{
    config::{Config, Name},
    control::Control,
    health::Prober,
    kernel::PacketPath,
    plane::{Feedback, PlaneTraffic},
    proxy::Proxy,
};
use anyhow::{anyhow, ensure};
use arc_swap::ArcSwap;
use maglev_api::BackendCommand;
use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool, mpsc::Sender},
    time::{Instant, SystemTime},
};
use tokio::{
    sync::{Mutex, MutexGuard, oneshot},
    task::block_in_place,
};

/// The requests that bring a new config are in `reload.rs`.
pub struct Handle {
    pub file: Option<PathBuf>,
    /// The read-only admin address, as bound.
    pub http: Option<SocketAddr>,
    pub started: SystemTime,
    pub(super) events: Sender<DaemonEvent>,
    pub(super) view: Arc<ArcSwap<View>>,
    pub(super) planes: Planes,
    pub(super) prober: Arc<Prober>,
    pub(super) state_dir: StateDir,
    /// Held from reading the config file until the reload is queued, so that an older file never
    /// replaces a newer one. A plan holds it too, so that two configs do not count on the same free
    /// memory.
    pub(super) config_lock: Mutex<()>,
    /// Held from saving a change in `state_dir` until that change is queued.
    pub(super) save_lock: Mutex<()>,
    /// Whether a SIGHUP has come whose reload is not yet queued, as happens during an upgrade.
    pub(super) has_hangup: AtomicBool,
}

impl Handle {
    /// Starts the data planes, with no services yet.
    pub(super) fn start(
        config: &Config,
        file: Option<PathBuf>,
        http: Option<SocketAddr>,
        state_dir: StateDir,
        events: Sender<DaemonEvent>,
    ) -> anyhow::Result<Arc<Self>> {
        let sender = events.clone();
        let feedback =
            Feedback::new(move |result| drop(sender.send(DaemonEvent::Connected(result))));
        let planes = Planes::start(config, feedback)?;
        Ok(Arc::new(Self {
            file,
            http,
            started: SystemTime::now(),
            events,
            view: Arc::default(),
            prober: Arc::new(Prober::new(planes.packet_path.steering())),
            planes,
            state_dir,
            config_lock: Mutex::default(),
            save_lock: Mutex::default(),
            has_hangup: AtomicBool::new(false),
        }))
    }

    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    /// Reads the data planes' counters, which may block briefly.
    pub fn traffic(&self, only: Option<&str>) -> PlaneTraffic {
        self.planes.traffic(only)
    }

    pub fn packet_path(&self) -> &PacketPath {
        &self.planes.packet_path
    }

    pub fn proxy(&self) -> &Proxy {
        &self.planes.proxy
    }

    /// Begins a shutdown. A second call ends the daemon at once.
    pub fn stop(&self) {
        drop(self.events.send(DaemonEvent::Stop));
    }

    /// Returns the backend's name, once the command is saved and live.
    pub async fn command(&self, command: BackendCommand) -> anyhow::Result<Name> {
        let file = |control: &Control| FileChange::overrides(control.overrides());
        let next = |current: &Control| {
            file(&current.commanded(&command, Instant::now()).map_err(|why| anyhow!(why))?.0)
        };
        self.save_and_send(next, |reply| DaemonEvent::Command(command.clone(), reply), file).await
    }

    /// Returns once the routes have changed, and routers have had time to act on a withdrawal.
    pub async fn set_withdrawn(&self, withdrawn: bool) -> anyhow::Result<()> {
        let event = |reply| DaemonEvent::SetWithdrawn(withdrawn, reply);
        let file = |to| move |_: &Control| Ok(FileChange::withdrawn(to));
        match &self.view().announcements {
            Some(now) => self.save_and_send(file(withdrawn), event, file(now.withdrawn)).await?,
            // There is no `route_table`. The daemon refuses the request, and says so.
            None => answer(self.send(event)).await?,
        }
        if withdrawn {
            tokio::time::sleep(self.view().snapshot.config.fleet.withdraw_delay).await;
        }
        Ok(())
    }

    /// A copy of the control plane, once it has dealt with every earlier event.
    pub(super) async fn copy_control(&self) -> anyhow::Result<Box<Control>> {
        answer(self.send(DaemonEvent::CopyControl)).await
    }

    /// Saves `change` before sending `event`, and saves `undo` if the daemon refuses the event.
    async fn save_and_send<T>(
        &self,
        change: impl FnOnce(&Control) -> anyhow::Result<FileChange>,
        event: impl FnOnce(ReplyTo<T>) -> DaemonEvent,
        undo: impl FnOnce(&Control) -> anyhow::Result<FileChange>,
    ) -> anyhow::Result<T> {
        ensure!(!self.view().stopping, SHUTTING_DOWN);
        let saving = self.save(change).await?;
        let reply = self.send(event);
        drop(saving);
        let outcome = answer(reply).await;
        if outcome.is_err() {
            drop(self.save(undo).await?);
        }
        outcome
    }

    /// Waits for the disk here, so that the daemon's thread does not have to.
    async fn save(
        &self,
        change: impl FnOnce(&Control) -> anyhow::Result<FileChange>,
    ) -> anyhow::Result<MutexGuard<'_, ()>> {
        let saving = self.save_lock.lock().await;
        let current = self.copy_control().await?;
        block_in_place(|| self.state_dir.save_ahead(change(&current)?))?;
        Ok(saving)
    }

    pub(super) fn send<T>(
        &self,
        event: impl FnOnce(ReplyTo<T>) -> DaemonEvent,
    ) -> oneshot::Receiver<anyhow::Result<T>> {
        let (reply, answer) = oneshot::channel();
        // If the daemon has ended, the event is dropped, and `answer` reports that.
        drop(self.events.send(event(reply)));
        answer
    }
}

pub(super) async fn answer<T>(answer: oneshot::Receiver<anyhow::Result<T>>) -> anyhow::Result<T> {
    answer.await.unwrap_or_else(|_| Err(anyhow!("the balancer has stopped")))
}
