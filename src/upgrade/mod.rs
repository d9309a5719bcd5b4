//! `maglev upgrade`: how the running process starts its successor, and what they say to each other.
//!
//! ```text
//! old process                               new process
//! starts the binary, and serves on          checks the config
//!                                 ◄─ Hello
//! health, admin sockets, listeners ─►       builds tables, binds what is new
//!                              ◄─ Prepared
//! freezes; flows and counters ─►            takes them in, frozen too
//!                                 ◄─ Ready
//! Go ─►                                     thaws
//! lets go, and exits            ◄─ Serving
//! ```
//!
//! Until `Go` the new process moves no byte, so the old one can carry on after any failure.

mod channel;
mod reparent;

pub use channel::{Channel, Parcel};

use anyhow::{Context, anyhow, bail, ensure};
use reparent::Launcher;
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use serde::{Deserialize, Serialize};
use std::{
    env, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{self, Child, Command},
    time::Duration,
};

/// The version of this conversation and of all that it carries. A successor must understand every
/// earlier one, and so speaks first, and the old process checks that its own is among them.
const VERSION: u32 = 1;

/// Set for a successor, whose standard input is then the channel.
const MARK: &str = "MAGLEV_UPGRADE";

/// How long a successor may take over a step while traffic flows.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long a successor may take over a step while traffic waits.
const PATIENCE_FROZEN: Duration = Duration::from_secs(2);

/// What the new process tells the old.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Report {
    Hello { understands: Vec<u32>, identity: ProcessInfo },
    Prepared,
    Ready,
    Serving,
    Failed(String),
}

/// The old process's last word.
#[derive(Serialize, Deserialize)]
struct Go;

/// A balancer's process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: u32,
    pub version: String,
}

/// The new process, as the old one sees it. Dropping it before [`Self::go`] kills it.
pub struct Successor {
    pub channel: Channel,
    pub process: ProcessInfo,
    child: Option<Child>,
    /// A pidfd of the new process, where `child` is only its launcher.
    launched: Option<OwnedFd>,
}

impl Successor {
    /// Runs this process's command line again, and returns once the config has passed its checks.
    pub fn start() -> anyhow::Result<Self> {
        ensure!(process::id() != 1, "this is process 1, whose exit would end its successor too");
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = own_command()?;
        let child = command.env(MARK, "1").stdin(OwnedFd::from(theirs)).spawn();
        let child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        // It holds their end, which would hide the new process's death.
        drop(command);
        let mut successor = Self {
            channel: Channel::new(ours),
            process: ProcessInfo::default(),
            child: Some(child),
            launched: None,
        };
        successor.channel.set_patience(PATIENCE)?;
        let Report::Hello { understands, identity } = successor.report()? else {
            bail!("the new process spoke out of turn");
        };
        ensure!(
            understands.contains(&VERSION),
            "maglev {} cannot take over from this one: restart",
            identity.version
        );
        successor.launched = Pid::from_raw(identity.pid as i32)
            .filter(|_| reparent::has_service_manager())
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        successor.process = identity;
        Ok(successor)
    }

    /// Waits until it can take the flows. From here on traffic waits, so patience is short.
    pub fn await_prepared(&self) -> anyhow::Result<()> {
        self.expect(&Report::Prepared)?;
        Ok(self.channel.set_patience(PATIENCE_FROZEN)?)
    }

    /// Waits until it holds the flows, and tells it to serve them. After `Ok` there is no way back.
    pub fn go(&mut self) -> anyhow::Result<()> {
        self.expect(&Report::Ready)?;
        self.channel.send(&Go, &[], &[]).map_err(|error| self.explain(error))?;
        (self.child, self.launched) = (None, None);
        Ok(())
    }

    pub fn await_serving(&self) -> anyhow::Result<()> {
        self.channel.set_patience(PATIENCE)?;
        self.expect(&Report::Serving)
    }

    /// Why a send failed. A successor that has gone may have left its reason.
    pub fn explain(&self, error: io::Error) -> anyhow::Error {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => self.report().err(),
            _ => None,
        }
        .unwrap_or_else(|| describe(error))
    }

    fn expect(&self, expected: &Report) -> anyhow::Result<()> {
        ensure!(self.report()? == *expected, "the new process spoke out of turn");
        Ok(())
    }

    fn report(&self) -> anyhow::Result<Report> {
        match self.channel.receive().map_err(describe)?.value {
            Report::Failed(why) => bail!("the new process failed: {why}"),
            report => Ok(report),
        }
    }
}

/// This process's command line. The program is found by the name that it was started with, so a
/// replaced file and a moved symbolic link both work.
fn own_command() -> anyhow::Result<Command> {
    let mut arguments = env::args_os();
    let mut command = Command::new(arguments.next().context("this process has no command line")?);
    command.args(arguments);
    Ok(command)
}

fn describe(error: io::Error) -> anyhow::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
    match error.kind() {
        WouldBlock => anyhow!("the new process did not answer in time"),
        UnexpectedEof | ConnectionReset | BrokenPipe => anyhow!("the new process died"),
        _ => anyhow!(error).context("cannot talk to the new process"),
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            drop(child.kill().and_then(|()| child.wait()));
        }
        if let Some(process) = &self.launched
            && pidfd_send_signal(process, Signal::KILL).is_ok()
        {
            // A pidfd becomes readable when its process has ended.
            let ended = || poll(&mut [PollFd::new(process, PollFlags::IN)], None);
            let _ = rustix::io::retry_on_intr(ended);
        }
    }
}

/// The old process, as the new one sees it.
pub struct Predecessor {
    pub channel: Channel,
    launcher: Option<Launcher>,
}

impl Predecessor {
    /// The process that started this one to take over from it, if any did.
    pub fn find() -> anyhow::Result<Option<Self>> {
        let Some(mark) = env::var_os(MARK) else { return Ok(None) };
        let launcher = Launcher::find_or_become(&mark)?;
        let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        Ok(Some(Self { channel, launcher }))
    }

    pub fn greet(&self) -> io::Result<()> {
        let identity =
            ProcessInfo { pid: process::id(), version: env!("CARGO_PKG_VERSION").into() };
        self.tell(&Report::Hello { understands: vec![VERSION], identity })
    }

    pub fn ask_for_flows(&self) -> io::Result<()> {
        self.tell(&Report::Prepared)
    }

    /// Returns once the old process has given up the flows for good.
    pub fn await_go(&self) -> io::Result<()> {
        self.launcher.iter().try_for_each(Launcher::end)?;
        self.tell(&Report::Ready)?;
        self.channel.receive::<Go>().map(drop)
    }

    /// Says how the start went, for `maglev upgrade` to show. By now nothing depends on it.
    pub fn conclude(&self, failure: Option<&anyhow::Error>) {
        drop(self.tell(&failure.map_or(Report::Serving, |why| Report::Failed(format!("{why:#}")))));
    }

    fn tell(&self, report: &Report) -> io::Result<()> {
        self.channel.send(report, &[], &[])
    }
}
