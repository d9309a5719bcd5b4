//! The running balancer: one thread that feeds events to the control plane, and its snapshots to
//! the data planes.

mod fleet;
mod handle;
mod journal;
mod planes;
mod reloadable;
mod shutdown;
mod signals;
pub mod state;
mod upgrade;
mod work;

pub use handle::{Handle, View};

use crate::{
    admin,
    config::{ConfigText, Name},
    control::{Control, Notice, ProbeId, ProbeResult, SourceUpdate},
    health::Prober,
    metrics,
    plane::{ConnectResult, Fault, Feedback},
    upgrade::{Identity, Predecessor, Successor},
};
use anyhow::{anyhow, ensure};
use fleet::{Consulted, Membership};
use handle::{Loaded, Reply};
use maglev_api::BackendCommand;
use planes::Planes;
use sd_notify::NotifyState;
use signals::Signals;
use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
    time::{Duration, Instant, SystemTime},
};
use tokio::runtime::{Builder, Runtime};
use upgrade::Estate;
use work::Work;

/// The longest that a reply waits for new backends' first lookups and checks.
const SETTLE: Duration = Duration::from_secs(5);
/// How soon a data plane that refused a snapshot is offered it again.
const RETRY: Duration = Duration::from_secs(1);
/// How often a shutdown looks whether the last flow has ended.
const IDLE_POLL: Duration = Duration::from_millis(20);
/// The most events between two publications, so that a flood cannot hold a change back.
const BATCH: usize = 4096;

enum Event {
    Probed(ProbeId, ProbeResult),
    Discovered(SourceUpdate),
    Connected(ConnectResult),
    Reload(anyhow::Result<Box<Loaded>>, Reply<()>),
    Command(BackendCommand, Reply<Name>),
    Inspect(Reply<Box<Control>>),
    Upgrade(anyhow::Result<Successor>, Reply<Identity>),
    Withdrawn(bool, Reply<()>),
    Consulted(Consulted),
    /// The host's routes or interfaces have changed.
    HostChanged,
    Stop,
}

pub struct Daemon {
    control: Control,
    /// The text of the config in force.
    source: ConfigText,
    handle: Arc<Handle>,
    inbox: Receiver<Event>,
    work: Work,
    fleet: Membership,
    /// The next view, and whether it differs from the last one shown.
    view: View,
    view_changed: bool,
    /// Replies to changes that are live, and when each goes out at the latest.
    settling: Vec<(Instant, Box<dyn FnOnce() + Send>)>,
    retry_at: Option<Instant>,
    /// Why a data plane has not taken the latest snapshot.
    refusal: Option<Fault>,
    /// When the data planes stop, once routers have had time to send traffic elsewhere.
    close_at: Option<Instant>,
    stop_by: Option<Instant>,
    /// A successor has taken everything over.
    retired: bool,
    listeners: admin::Listeners,
    runtime: Runtime,
}

impl Daemon {
    /// Binds and attaches everything, or takes it over from `predecessor`. Health counts from when
    /// [`run`](Self::run) is called.
    pub fn start(source: ConfigText, predecessor: Option<&Predecessor>) -> anyhow::Result<Self> {
        crate::sys::memory::return_freed_tables();
        let config = source.check()?;
        let (runtime, probing) = (threads("maglev-admin")?, threads("maglev-probes")?);
        let signals = runtime.block_on(async { Signals::catch() })?;
        runtime.spawn(metrics::install());

        let (estate, sockets) = predecessor.map(Estate::claim).transpose()?.unzip();
        let listeners = admin::Listeners::bind(&config.admin, sockets.unwrap_or_default())?;
        let overrides = state::load(&config.admin.state_dir)?;
        let (events, inbox) = mpsc::channel();
        let fleet = Membership::new(&config, events.clone())?;
        let reporter = events.clone();
        let feedback = Feedback::new(move |connect| drop(reporter.send(Event::Connected(connect))));
        let planes = Planes::start(&config, feedback)?;
        let handle = Arc::new(Handle {
            file: source.path.clone(),
            http: listeners.http_address(),
            started: SystemTime::now(),
            events: events.clone(),
            view: Default::default(),
            prober: Arc::new(Prober::new(planes.packet_path.steering())),
            planes,
            reading: Default::default(),
        });
        let mut control =
            Control::new(config, overrides, Instant::now()).map_err(|why| anyhow!(why))?;
        work::read_addresses(&mut control);
        control.check_loops().map_err(|why| anyhow!(why))?;
        runtime.spawn(signals.deliver(handle.clone()));
        let work = Work::new(probing, events, handle.prober.clone());
        let mut daemon = Self {
            control: Control::default(),
            source,
            handle,
            inbox,
            work,
            fleet,
            view: View::default(),
            view_changed: true,
            settling: Vec::new(),
            retry_at: None,
            refusal: None,
            close_at: None,
            stop_by: None,
            retired: false,
            listeners,
            runtime,
        };
        match predecessor.zip(estate) {
            Some((predecessor, estate)) => daemon.take_over(predecessor, estate, control)?,
            None => daemon.adopt(control)?,
        }
        daemon.note_overrides();
        daemon.show();
        daemon.listeners.serve(daemon.runtime.handle(), &daemon.handle)?;
        Ok(daemon)
    }

    pub fn handle(&self) -> Arc<Handle> {
        self.handle.clone()
    }

    /// Serves until told to stop, and then until the flows have ended or their time is up.
    pub fn run(mut self) {
        while self.stop_by.is_none_or(|by| Instant::now() < by && !self.handle.planes.are_idle()) {
            let mut next = self.inbox.recv_timeout(self.patience()).ok();
            for taken in 1.. {
                let Some(event) = next else { break };
                self.take(event);
                if self.retired {
                    return self.exit();
                }
                next = if taken < BATCH { self.inbox.try_recv().ok() } else { None };
            }
            if self.close_at.is_some_and(|at| at <= Instant::now()) {
                self.close();
            }
            self.publish();
            self.show();
            self.answer_settled();
        }
        self.exit();
    }

    /// How long there is nothing to do unless an event comes.
    fn patience(&self) -> Duration {
        if self.stop_by.is_some() {
            return IDLE_POLL;
        }
        let replies = self.settling.first().map(|(by, _)| *by);
        let next = [self.control.next_deadline(), self.retry_at, self.close_at, replies]
            .into_iter()
            .flatten()
            .min();
        next.map_or(self.work.poll_at, |at| at.min(self.work.poll_at)) - Instant::now()
    }

    fn take(&mut self, event: Event) {
        let now = Instant::now();
        match event {
            Event::Probed(id, outcome) => self.control.probed(id, outcome, now),
            Event::Discovered(update) => self.control.discovered(update, now),
            Event::Connected(connect) => self.control.connected(&connect, now),
            Event::Reload(loaded, reply) => {
                let result = loaded.and_then(|loaded| self.reload(*loaded));
                self.note_reload(&result);
                self.answer(reply, result);
            }
            Event::Command(command, reply) => {
                let result = self.command(&command);
                self.answer(reply, result);
            }
            Event::Inspect(reply) => {
                self.publish();
                drop(reply.send(Ok(Box::new(self.control.clone()))));
            }
            Event::Upgrade(successor, reply) => self.upgrade(successor, reply),
            Event::Withdrawn(withdrawn, reply) => self.set_withdrawn(withdrawn, reply),
            Event::Consulted(outcomes) => self.consulted(outcomes),
            Event::HostChanged => self.follow_routes(),
            Event::Stop => self.stop(now),
        }
    }

    fn reload(&mut self, Loaded { source, config, answers, passed }: Loaded) -> anyhow::Result<()> {
        let now = Instant::now();
        let mut next = self.control.reloaded(config, answers, now).map_err(|why| anyhow!(why))?;
        passed.iter().for_each(|probe| next.passed_already(probe, now));
        self.adopt(next)?;
        self.source = source;
        Ok(())
    }

    /// Saved before it is live, so that a crash cannot undo what traffic has already seen.
    fn command(&mut self, command: &BackendCommand) -> anyhow::Result<Name> {
        let (next, name) =
            self.control.commanded(command, Instant::now()).map_err(|why| anyhow!(why))?;
        let folder = self.control.snapshot().config.admin.state_dir.clone();
        state::save(&folder, next.overrides())?;
        if let Err(error) = self.adopt(next) {
            state::save(&folder, self.control.overrides())?;
            return Err(error);
        }
        let BackendCommand { service, .. } = command;
        let change = self.control.overrides().of(service).get(&name);
        let change = command.action.outcome(change);
        self.note(false, format!("service {service:?}: backend {name:?}: {change}"));
        Ok(name)
    }

    /// Replaces the control plane with `next`, if every data plane accepts it.
    fn adopt(&mut self, mut next: Control) -> anyhow::Result<()> {
        ensure!(!self.view.stopping, "the balancer is shutting down");
        if let Some(snapshot) = next.publish(Instant::now()) {
            let listening = || self.work.begin(&next);
            self.handle.planes.switch(self.control.snapshot(), &snapshot, listening)?;
            self.view.snapshot = snapshot;
        }
        self.control = next;
        self.view_changed = true;
        self.read_faults();
        self.follow_control();
        Ok(())
    }

    /// Passes on what probes, lookups and the clock have changed.
    fn publish(&mut self) {
        if self.stop_by.is_some() {
            return;
        }
        let now = Instant::now();
        let is_polled = self.work.poll(&mut self.control, &self.handle.planes, now);
        let retry = self.retry_at.is_some_and(|at| at <= now);
        if self.control.publish(now).is_some() || retry {
            let result;
            (self.view.snapshot, result) =
                self.handle.planes.update(&self.view.snapshot, self.control.snapshot());
            let about =
                |error: anyhow::Error| Fault::warning(&error.context("cannot apply a change"));
            self.refusal = result.err().map(about);
            self.retry_at = self.refusal.is_some().then(|| now + RETRY);
            self.view_changed = true;
        }
        if is_polled {
            self.repair();
        }
        self.follow_control();
    }

    fn follow_control(&mut self) {
        for Notice { warning, text } in self.control.take_notices() {
            self.note(warning, text);
        }
        self.view_changed |= self.work.follow(&self.control);
        if !self.view_changed {
            return;
        }
        self.view.overrides = self.control.overrides().clone();
        self.view.backend_lists = self.control.backend_lists();
        self.consult_peers();
        let snapshot = &self.view.snapshot;
        let prepared = snapshot.services.iter().all(|s| self.fleet.is_prepared(snapshot, s));
        // Once ready, always ready: a service added later must not take the host out of rotation.
        if !self.view.ready && !self.view.stopping && self.retry_at.is_none() && prepared {
            self.view.ready = true;
            self.note(false, "ready".into());
            notify(NotifyState::Ready);
        }
        self.follow_routes();
    }

    /// Compares what the daemon has set up with the host, as the packet path does for itself.
    fn repair(&mut self) {
        self.read_faults();
        self.follow_routes();
    }

    fn read_faults(&mut self) {
        let mut faults = self.handle.planes.faults();
        faults.extend(self.refusal.iter().chain(&self.fleet.fault).cloned());
        self.note_faults(faults);
    }

    fn show(&mut self) {
        if std::mem::take(&mut self.view_changed) {
            self.handle.view.store(Arc::new(self.view.clone()));
        }
    }

    /// A refusal goes out at once. Success waits until new backends have their verdicts.
    fn answer<T: Send + 'static>(&mut self, reply: Reply<T>, result: anyhow::Result<T>) {
        if result.is_err() {
            self.show();
            drop(reply.send(result));
        } else {
            self.settling.push((Instant::now() + SETTLE, Box::new(|| drop(reply.send(result)))));
        }
    }

    fn answer_settled(&mut self) {
        if self.settling.is_empty() {
            return;
        }
        let (settled, now) =
            (self.control.is_settled() && !self.fleet.is_consulting(), Instant::now());
        let due = self.settling.extract_if(.., |(by, _)| settled || *by <= now);
        due.for_each(|(_, reply)| reply());
    }
}

/// Requests and probes each have their own, so that a crowd of either cannot hold up the other.
fn threads(name: &str) -> std::io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(2).thread_name(name).enable_all().build()
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
