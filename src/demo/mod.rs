//! `maglev demo`: a real balancer on loopback, with backends that come and go under real traffic.
//!
//! Two services share the backends, one by Maglev and one by hash mod N. After each change the
//! same clients visit both again, so every figure shown is measured.

mod clients;
mod screen;

use crate::{
    admin,
    config::{ConfigText, Name},
    daemon::{Daemon, Handle},
    test_backend::{Mode, TestBackend},
};
use anyhow::{Context, ensure};
use clients::{BusyClients, ConnectionCounts};
use maglev_api::{Action, BackendCommand, ServiceStatus};
use screen::Screen;
use std::{
    cell::RefCell,
    collections::VecDeque,
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};
use tokio::time::{MissedTickBehavior, interval, sleep};

const NAMES: [&str; 7] = ["alder", "birch", "cedar", "elm", "fir", "hazel", "larch"];
/// How many of those are in the services at the start.
const AT_FIRST: usize = 5;
const MAGLEV: &str = "maglev";
const MODULO: &str = "mod-n";
const BETWEEN_CHANGES: Duration = Duration::from_millis(2500);
const FRAME: Duration = Duration::from_millis(100);

/// One change to the backends, and its measured effect. Shares are fractions of one.
struct MeasuredChange {
    what: String,
    slots_moved: f64,
    /// The share of clients that any even balancer must move.
    unavoidable: f64,
    /// The shares of returning clients that reached another backend.
    maglev: f64,
    modulo: f64,
    /// Connections that broke while it was made and measured.
    broken: u64,
}

/// What the screen shows.
#[derive(Default)]
struct DemoResults {
    changes: Vec<MeasuredChange>,
    /// The owners of the Maglev table's slots, and which the last change moved.
    slots: Vec<Name>,
    moved: Vec<bool>,
    /// The backend that each returning client reached last, by Maglev and by mod N.
    visits: [Vec<String>; 2],
}

struct Demo {
    daemon: Arc<Handle>,
    backends: Vec<SocketAddr>,
    /// The two services' addresses.
    services: [SocketAddr; 2],
    counts: Arc<ConnectionCounts>,
    results: RefCell<DemoResults>,
}

pub fn run(duration: Option<Duration>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let mut backends = Vec::new();
    for name in NAMES {
        let backend = TestBackend::bind(any_port, Some(name.into()), Mode::Echo)?;
        backends.push(backend.address);
        runtime.spawn(backend.serve());
    }
    let free = [TcpListener::bind(any_port)?, TcpListener::bind(any_port)?];
    let services = [free[0].local_addr()?, free[1].local_addr()?];
    drop(free);

    let folder = tempfile::Builder::new().prefix("maglev-demo-").tempdir()?;
    let text = config(folder.path(), services, &backends);
    let daemon = Daemon::start(ConfigText { path: None, text }, None, admin::ROUTES)?;
    let demo = Demo {
        daemon: daemon.handle(),
        backends,
        services,
        counts: <_>::default(),
        results: <_>::default(),
    };
    let serving = thread::spawn(|| daemon.run());
    let outcome = runtime.block_on(demo.play(duration));
    demo.daemon.stop();
    serving.join().ok().context("the balancer failed")?;
    outcome
}

fn config(folder: &Path, [maglev, modulo]: [SocketAddr; 2], backends: &[SocketAddr]) -> String {
    let quoted = |path: &Path| toml::Value::from(&*path.to_string_lossy());
    let (socket, state) = (quoted(&folder.join("control.sock")), quoted(folder));
    let backends = NAMES.iter().zip(backends).take(AT_FIRST);
    let backends: String =
        backends.map(|(name, at)| format!(r#"{{ name = "{name}", address = "{at}" }},"#)).collect();
    let service = |name, algorithm, listen| {
        format!(
            r#"[[service]]
            name = "{name}"
            listen = "{listen}"
            algorithm = "{algorithm}"
            hash_on = "source"
            backends = [{backends}]"#
        )
    };
    let services =
        [service(MAGLEV, "maglev", maglev), service(MODULO, "modulo", modulo)].join("\n");
    format!("[admin]\nhttp = \"127.0.0.1:0\"\nsocket = {socket}\nstate_dir = {state}\n{services}")
}

impl Demo {
    /// Runs until `duration` is over, or a signal has begun the balancer's shutdown.
    async fn play(&self, duration: Option<Duration>) -> anyhow::Result<()> {
        let stopping = || self.daemon.view().stopping;
        while !self.daemon.view().ready && !stopping() {
            sleep(Duration::from_millis(5)).await;
        }
        let busy_clients =
            BusyClients::start(self.services[0], self.counts.clone(), self.daemon.clone());
        let mut screen = Screen::open(&self.daemon)?;
        let start = Instant::now();
        let show = async {
            while !stopping() && duration.is_none_or(|duration| start.elapsed() < duration) {
                screen.draw(
                    start.elapsed(),
                    &self.status()?,
                    &self.results.borrow(),
                    &self.counts,
                )?;
                sleep(FRAME).await;
            }
            anyhow::Ok(())
        };
        let pace =
            duration.map_or(BETWEEN_CHANGES, |whole| (whole / 5).clamp(FRAME, BETWEEN_CHANGES));
        tokio::select! {
            shown = show => shown?,
            Err(error) = self.churn(pace) => if !stopping() { return Err(error) },
        }
        screen.draw(start.elapsed(), &self.status()?, &self.results.borrow(), &self.counts)?;
        busy_clients.finish().await;
        screen.close(&self.results.borrow(), &self.counts)?;
        ensure!(self.counts.broken() + self.counts.failed() == 0, "some connections were lost");
        Ok(())
    }

    fn status(&self) -> anyhow::Result<ServiceStatus> {
        admin::status(&self.daemon, Some(MAGLEV))?.services.pop().context("the service is gone")
    }

    /// Adds a backend, drains one, brings that back and removes the oldest, again and again.
    async fn churn(&self, pace: Duration) -> anyhow::Result<std::convert::Infallible> {
        let mut active: VecDeque<_> = (0..AT_FIRST).collect();
        let mut ticks = interval(pace);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.tick().await;
        let (slots, visits) = (self.slots(), self.visit().await?);
        self.results.replace(DemoResults { slots, visits, ..DemoResults::default() });
        for added in (0..NAMES.len()).cycle().skip(AT_FIRST) {
            active.push_back(added);
            let (drained, oldest) = (active[2], active[0]);
            let steps = [
                (Action::Add, added),
                (Action::Drain, drained),
                (Action::Enable, drained),
                (Action::Remove, oldest),
            ];
            for (action, backend) in steps {
                ticks.tick().await;
                self.change(action, backend).await?;
            }
            active.pop_front();
        }
        unreachable!("the cycle has no end")
    }

    async fn change(&self, action: Action, backend: usize) -> anyhow::Result<()> {
        let broken = self.counts.broken();
        let (verb, joins) = match action {
            Action::Add => ("add", true),
            Action::Enable => ("enable", true),
            Action::Drain => ("drain", false),
            _ => ("remove", false),
        };
        self.command(MAGLEV, action, backend).await?;
        // Plain mod N cannot drain a backend, so the backend is removed instead.
        self.command(MODULO, if joins { Action::Add } else { Action::Remove }, backend).await?;
        let (slots, visits) = (self.slots(), self.visit().await?);
        let mut results = self.results.borrow_mut();
        results.moved = differences(&results.slots, &slots);
        let [maglev, modulo] = [0, 1].map(|i| share(&differences(&results.visits[i], &visits[i])));
        let change = MeasuredChange {
            what: format!("{verb} {}", NAMES[backend]),
            slots_moved: share(&results.moved),
            unavoidable: 1.0 / (AT_FIRST + 1) as f64,
            maglev,
            modulo,
            broken: self.counts.broken() - broken,
        };
        results.changes.push(change);
        (results.slots, results.visits) = (slots, visits);
        Ok(())
    }

    async fn command(&self, service: &str, action: Action, backend: usize) -> anyhow::Result<()> {
        let mut command = BackendCommand::new(action, service, NAMES[backend]);
        if action == Action::Add {
            command.backend = self.backends[backend].to_string();
            command.name = Some(NAMES[backend].into());
        }
        self.daemon.command(command).await.map(drop)
    }

    fn slots(&self) -> Vec<Name> {
        let view = self.daemon.view();
        let service = &view.snapshot.services[0];
        service
            .slots()
            .iter()
            .map(|&owner| service.backends[usize::from(owner)].name.clone())
            .collect()
    }

    async fn visit(&self) -> io::Result<[Vec<String>; 2]> {
        let [maglev, modulo] = self.services;
        Ok([clients::visit(maglev).await?, clients::visit(modulo).await?])
    }
}

fn differences<T: PartialEq>(before: &[T], after: &[T]) -> Vec<bool> {
    before.iter().zip(after).map(|(before, after)| before != after).collect()
}

fn share(flags: &[bool]) -> f64 {
    flags.iter().filter(|&&flag| flag).count() as f64 / flags.len().max(1) as f64
}
