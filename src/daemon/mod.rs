//! The running balancer: one thread that feeds events to the control plane, and its snapshots to
//! the data planes.
//!
//! That thread owns two state machines, neither of which does I/O. [`Control`] decides where flows
//! go, and [`Lifecycle`] decides when the daemon is ready, when it replies and retries, and how it
//! ends. [`Daemon`] does the I/O for both. Other threads reach it through a [`Handle`].

mod admin_server;
mod fleet;
mod handle;
mod handover;
mod lifecycle;
mod planes;
mod reload;
mod signals;
mod state_dir;
mod tasks;
mod view;

pub use admin_server::AdminRoutes;
pub use handle::Handle;
pub use state_dir::StateDir;
pub use view::View;

use crate::{
    config::{ConfigText, Name},
    control::{Control, Notice, ProbeId, ProbeResult, SourceUpdate},
    metrics, net,
    plane::{ConnectResult, Fault},
    upgrade::{Predecessor, ProcessInfo, Successor},
};
use admin_server::AdminServer;
use anyhow::{anyhow, ensure};
use fleet::{FleetMember, PeerResults};
use handover::Handover;
use lifecycle::{Lifecycle, LifecycleAction, LifecycleEvent, RunState};
use maglev_api::BackendCommand;
use reload::LoadedConfig;
use sd_notify::NotifyState;
use signals::Signals;
use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
    time::Instant,
};
use tasks::Tasks;
use tokio::{
    runtime::{Builder, Runtime},
    sync::oneshot,
};
use view::ViewWriter;

/// The most events between two snapshots, so that a flood of events cannot delay a change.
const MAX_BATCH: usize = 4096;
const SHUTTING_DOWN: &str = "the balancer is shutting down";

type ReplyTo<T> = oneshot::Sender<anyhow::Result<T>>;
/// Sends the reply to a change that has succeeded.
type PendingReply = Box<dyn FnOnce() + Send>;

/// What other threads send to the daemon's thread.
enum DaemonEvent {
    Probed(ProbeId, ProbeResult),
    Discovered(SourceUpdate),
    Connected(ConnectResult),
    Reload(anyhow::Result<Box<LoadedConfig>>, ReplyTo<()>),
    Command(BackendCommand, ReplyTo<Name>),
    CopyControl(ReplyTo<Box<Control>>),
    Upgrade(anyhow::Result<Successor>, ReplyTo<ProcessInfo>),
    SetWithdrawn(bool, ReplyTo<()>),
    PeersAnswered(PeerResults),
    /// The host's routes or interfaces have changed.
    HostChanged,
    Stop,
}

pub struct Daemon {
    control: Control,
    lifecycle: Lifecycle<PendingReply>,
    handle: Arc<Handle>,
    inbox: Receiver<DaemonEvent>,
    tasks: Tasks,
    fleet: FleetMember,
    view: ViewWriter,
    /// Why a data plane has not taken the latest snapshot.
    refusal: Option<Fault>,
    admin: AdminServer,
}

impl Daemon {
    /// Binds and attaches everything, or takes it over from `predecessor`, and serves the admin API
    /// with `routes`. Health checks have no effect until [`run`](Self::run) is called.
    pub fn start(
        file: ConfigText,
        predecessor: Option<&Predecessor>,
        routes: AdminRoutes,
    ) -> anyhow::Result<Self> {
        crate::sys::memory::return_freed_tables();
        let config = file.check()?;
        let (admin_threads, probe_threads) = (threads("maglev-admin")?, threads("maglev-probes")?);
        let runtime = admin_threads.handle().clone();
        let signals = admin_threads.block_on(async { Signals::catch() })?;
        runtime.spawn(metrics::install());

        let (handover, sockets) = predecessor.map(Handover::receive).transpose()?.unzip();
        let admin = AdminServer::bind(&config.admin, sockets.unwrap_or_default(), admin_threads)?;
        let state_dir = StateDir::new(&config.admin.state_dir);
        let overrides = state_dir.overrides()?;
        let (events, inbox) = mpsc::channel();
        let fleet = FleetMember::new(&config, &state_dir, events.clone(), runtime.clone())?;
        let handle = Handle::start(&config, file.path, admin.http_address(), state_dir, events)?;
        let mut control =
            Control::new(config, overrides, Instant::now()).map_err(|why| anyhow!(why))?;
        read_own_addresses(&mut control);
        control.check_loops().map_err(|why| anyhow!(why))?;
        runtime.spawn(signals.deliver(handle.clone()));

        let view = handover.as_ref().map(Handover::view).unwrap_or_default();
        let mut daemon = Self {
            control: Control::default(),
            lifecycle: Lifecycle::new(view.ready, Instant::now()),
            inbox,
            tasks: Tasks::new(probe_threads, handle.events.clone(), handle.prober.clone()),
            fleet,
            view: ViewWriter::new(view, handle.view.clone()),
            refusal: None,
            admin,
            handle,
        };
        match predecessor.zip(handover) {
            Some((predecessor, handover)) => {
                control.restore(handover.control, Instant::now());
                daemon.take_over(predecessor, control)?;
            }
            None => daemon.adopt(control)?,
        }
        log_overrides(&daemon.control);
        daemon.view.publish();
        daemon.admin.serve(routes, &daemon.handle)?;
        Ok(daemon)
    }

    pub fn handle(&self) -> Arc<Handle> {
        self.handle.clone()
    }

    /// Serves until it is told to stop, and then until the flows have ended or their time is up.
    pub fn run(mut self) {
        while self.handle_batch() {
            self.advance(LifecycleEvent::Tick);
            self.publish();
            self.view.publish();
            if self.lifecycle.has_waiting_replies()
                && self.control.is_settled()
                && !self.fleet.is_asking_peers()
            {
                self.advance(LifecycleEvent::Settled);
            }
        }
        // This refuses the requests that are still queued.
        drop(self.inbox);
        self.admin.shut_down();
        tracing::info!("stopped");
    }

    /// Waits for an event or a deadline, and handles the queued events. Returns whether the daemon
    /// still runs.
    fn handle_batch(&mut self) -> bool {
        let control = self.control.next_deadline().filter(|_| self.lifecycle.state().publishes());
        let mut deadline = control.into_iter().fold(self.lifecycle.next_deadline(), Ord::min);
        for _ in 0..MAX_BATCH {
            if self.lifecycle.state() == RunState::Ended {
                break;
            }
            let Ok(event) = self.inbox.recv_timeout(deadline - Instant::now()) else { break };
            // After the first event, it takes only those that are there already.
            deadline = Instant::now();
            self.handle_event(event, deadline);
        }
        self.lifecycle.state() != RunState::Ended
    }

    fn handle_event(&mut self, event: DaemonEvent, now: Instant) {
        match event {
            DaemonEvent::Probed(id, result) => self.control.probed(id, result, now),
            DaemonEvent::Discovered(update) => self.control.discovered(update, now),
            DaemonEvent::Connected(connect) => self.control.connected(&connect, now),
            DaemonEvent::Reload(loaded, reply) => {
                let result = loaded.and_then(|loaded| self.reload(*loaded, now));
                metrics::reloaded(result.is_ok());
                self.view.record_reload(&result);
                if result.is_ok() {
                    log_overrides(&self.control);
                }
                self.reply(reply, result);
            }
            DaemonEvent::Command(command, reply) => {
                let result = self.command(&command, now);
                self.reply(reply, result);
            }
            DaemonEvent::CopyControl(reply) => {
                self.publish();
                drop(reply.send(Ok(Box::new(self.control.clone()))));
            }
            DaemonEvent::Upgrade(successor, reply) => drop(reply.send(self.upgrade(successor))),
            DaemonEvent::SetWithdrawn(withdrawn, reply) => {
                let result = self.set_withdrawn(withdrawn);
                self.reply(reply, result);
            }
            DaemonEvent::PeersAnswered(results) => {
                self.fleet.peers_answered(results, &mut self.view)
            }
            DaemonEvent::HostChanged => self.fleet.repair_routes(&mut self.view),
            DaemonEvent::Stop => self.advance(stop_event(&self.view)),
        }
    }

    /// Passes an event to the life cycle, and does what that asks.
    fn advance(&mut self, event: LifecycleEvent<PendingReply>) {
        for action in self.lifecycle.handle(event, Instant::now()) {
            match action {
                LifecycleAction::ReportReady => {
                    self.view.edit().ready = true;
                    self.view.info("ready".into());
                    notify(NotifyState::Ready);
                }
                LifecycleAction::OfferSnapshot => {
                    self.control.publish(Instant::now());
                    self.offer_snapshot();
                    self.follow_control();
                }
                LifecycleAction::CheckHost => self.check_host(),
                LifecycleAction::SendReply(send) => {
                    self.view.publish();
                    send();
                }
                LifecycleAction::BeginShutdown => {
                    let view = self.view.edit();
                    (view.ready, view.stopping) = (false, true);
                    self.fleet.repair_routes(&mut self.view);
                    notify(NotifyState::Stopping);
                }
                LifecycleAction::StopPlanes(time) => {
                    let time = humantime::format_duration(time);
                    self.view.info(format!("stopping: open connections have {time} to end"));
                    self.view.publish();
                    self.handle.planes.stop();
                }
                LifecycleAction::CheckIdle => {
                    if self.handle.planes.are_idle() {
                        self.advance(LifecycleEvent::PlanesIdle);
                    }
                }
            }
        }
    }

    /// An error is sent at once. Success waits until new backends have had their first checks.
    fn reply<T: Send + 'static>(&mut self, to: ReplyTo<T>, result: anyhow::Result<T>) {
        if result.is_err() {
            self.view.publish();
            drop(to.send(result));
        } else {
            self.advance(LifecycleEvent::ChangeApplied(Box::new(|| drop(to.send(result)))));
        }
    }

    fn reload(&mut self, loaded: LoadedConfig, now: Instant) -> anyhow::Result<()> {
        let LoadedConfig { config, endpoints, passed } = loaded;
        let mut next = self.control.reloaded(config, endpoints, now).map_err(|why| anyhow!(why))?;
        passed.iter().for_each(|probe| next.passed_already(probe, now));
        self.adopt(next)
    }

    /// Saves the change before it is live, so that a crash cannot undo it after traffic has moved.
    fn command(&mut self, command: &BackendCommand, now: Instant) -> anyhow::Result<Name> {
        let (next, name) = self.control.commanded(command, now).map_err(|why| anyhow!(why))?;
        self.handle.state_dir.save_overrides(next.overrides())?;
        if let Err(error) = self.adopt(next) {
            self.handle.state_dir.save_overrides(self.control.overrides())?;
            return Err(error);
        }
        let service = &command.service;
        let outcome = command.action.outcome(self.control.overrides().of(service).get(&name));
        self.view.info(format!("service {service:?}: backend {name:?}: {outcome}"));
        Ok(name)
    }

    fn set_withdrawn(&mut self, withdrawn: bool) -> anyhow::Result<()> {
        ensure!(!self.lifecycle.state().is_stopping(), SHUTTING_DOWN);
        self.fleet.set_withdrawn(withdrawn, &self.handle.state_dir)?;
        self.ask_peers();
        self.fleet.update_routes(&mut self.view)
    }

    /// Replaces the control plane with `next`, if every data plane accepts its snapshot.
    fn adopt(&mut self, mut next: Control) -> anyhow::Result<()> {
        ensure!(!self.lifecycle.state().is_stopping(), SHUTTING_DOWN);
        if let Some(snapshot) = next.publish(Instant::now()) {
            let on_listening = || self.tasks.start_early_probes(&next);
            self.handle.planes.switch(self.control.snapshot(), &snapshot, on_listening)?;
        }
        self.view.edit().snapshot = next.snapshot().clone();
        self.control = next;
        self.read_faults();
        self.follow_control();
        Ok(())
    }

    /// Passes on whatever health checks, lookups and the clock have changed in the control plane.
    fn publish(&mut self) {
        if self.lifecycle.state().publishes() {
            if self.control.publish(Instant::now()).is_some() {
                self.offer_snapshot();
            }
            self.follow_control();
        }
    }

    fn offer_snapshot(&mut self) {
        let (served, result) =
            self.handle.planes.update(&self.view.snapshot, self.control.snapshot());
        self.view.edit().snapshot = served;
        self.refusal =
            result.err().map(|why| Fault::warning(&why.context("cannot apply a change")));
        self.advance(match self.refusal {
            Some(_) => LifecycleEvent::SnapshotRefused,
            None => LifecycleEvent::SnapshotAccepted,
        });
    }

    /// Brings the log, the tasks, the view and the routes up to date with the control plane.
    fn follow_control(&mut self) {
        for Notice { warning, text } in self.control.take_notices() {
            self.view.log(warning, text);
        }
        if !self.tasks.follow(&self.control) && !self.view.has_changed() {
            return;
        }
        let view = self.view.edit();
        view.overrides = self.control.overrides().clone();
        view.backend_lists = self.control.backend_lists();
        self.ask_peers();
        if self.fleet.are_all_prepared(&self.view.snapshot) {
            self.advance(LifecycleEvent::Prepared);
        }
        self.fleet.repair_routes(&mut self.view);
    }

    fn ask_peers(&mut self) {
        self.fleet.forget_removed_services(self.control.snapshot());
        // The packet path can use an answer only once it has the service's table.
        if !self.lifecycle.is_retrying() {
            self.fleet.ask_peers(self.control.snapshot(), &self.handle);
        }
    }

    /// Looks for the changes that no event reports.
    fn check_host(&mut self) {
        let planes = &self.handle.planes;
        self.control.still_in_use(&planes.removed_backends(), Instant::now());
        read_own_addresses(&mut self.control);
        if let Err(error) = planes.proxy.retry_listeners() {
            tracing::warn!("{error:#}");
        }
        self.publish();
        self.read_faults();
        self.fleet.repair_routes(&mut self.view);
    }

    fn read_faults(&mut self) {
        let mut faults = self.handle.planes.faults();
        faults.extend(self.refusal.iter().chain(self.fleet.fault()).cloned());
        self.view.set_faults(faults);
    }

    /// The old process's part in an upgrade. It hands everything over and ends, or changes nothing.
    fn upgrade(&mut self, successor: anyhow::Result<Successor>) -> anyhow::Result<ProcessInfo> {
        let successor = successor.and_then(|new| self.hand_over(new)).map_err(|error| {
            let error = error.context("upgrade failed, and the old process is still serving");
            self.view.warn(format!("{error:#}"));
            self.view.publish();
            error
        })?;
        self.admin.leave_to_successor();
        self.handle.planes.proxy.release_sockets();
        notify(NotifyState::MainPid(successor.process.pid));
        self.advance(LifecycleEvent::HandedOver);
        successor.await_serving()?;
        tracing::info!("handed over to process {}", successor.process.pid);
        signals::pass_on_pending(&self.handle, &self.inbox, successor.process.pid)?;
        Ok(successor.process.clone())
    }

    fn hand_over(&mut self, mut successor: Successor) -> anyhow::Result<Successor> {
        ensure!(!self.lifecycle.state().is_stopping(), SHUTTING_DOWN);
        self.publish();
        let planes = &self.handle.planes;
        planes.lend();
        let sent = handover::send(&mut successor, &self.control, &self.view, &self.admin, planes);
        let Err(error) = sent else { return Ok(successor) };
        // Dropping it kills it. That must come before the data planes are used again.
        drop(successor);
        planes.reclaim();
        self.advance(LifecycleEvent::PlanesResumed);
        Err(error)
    }

    /// The new process's part in an upgrade. It makes `control` live on the inherited listeners,
    /// and then takes the flows.
    fn take_over(&mut self, predecessor: &Predecessor, control: Control) -> anyhow::Result<()> {
        let proxy = self.handle.planes.proxy.clone();
        proxy.take_listeners(&predecessor.channel)?;
        self.handle.planes.packet_path.set_on_trial(true);
        self.adopt(control)?;
        predecessor.ask_for_flows()?;
        proxy.take_flows(&predecessor.channel)?;
        predecessor.await_go()?;
        proxy.thaw();
        self.handle.planes.packet_path.set_on_trial(false);
        // When they are given the snapshot again, the proxy adds listeners for any new threads, and
        // the packet path resizes its tables.
        self.advance(LifecycleEvent::PlanesResumed);
        self.view.info(format!("upgraded to maglev {}", env!("CARGO_PKG_VERSION")));
        Ok(())
    }
}

fn stop_event<R>(view: &View) -> LifecycleEvent<R> {
    let config = &view.snapshot.config;
    let has_routes = view.announcements.as_ref().is_some_and(|now| !now.addresses.is_empty());
    LifecycleEvent::Stop {
        withdraw_delay: if has_routes { config.fleet.withdraw_delay } else { Default::default() },
        shutdown_timeout: config.proxy.shutdown_timeout,
    }
}

/// If the host's addresses cannot be read, the control plane keeps those that it knows.
fn read_own_addresses(control: &mut Control) {
    if let Ok(addresses) = net::own_addresses() {
        control.set_own_addresses(addresses, Instant::now());
    }
}

fn log_overrides(control: &Control) {
    for (service, backend, change) in control.overrides().iter() {
        tracing::info!("service {service:?}: backend {backend:?} is overridden: {change}");
    }
}

/// Admin requests and health checks have separate threads, so that neither can delay the other.
fn threads(name: &str) -> std::io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(2).thread_name(name).enable_all().build()
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
