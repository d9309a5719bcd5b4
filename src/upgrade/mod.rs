//! `maglev upgrade`: how the old process starts the new one, its *successor*, and the messages
//! between them.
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
//! closes sockets, exits         ◄─ Serving
//! ```
//!
//! A frozen proxy holds its flows but forwards nothing. The new process stays frozen until `Go`,
//! so the old one can carry on after any failure.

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

/// The version of these messages and of all the state that they carry. The new process must
/// understand every earlier version. It sends its list first, and the old process looks for its
/// own.
const VERSION: u32 = 1;

/// Set for a successor, whose standard input is then the channel.
const UPGRADE_VARIABLE: &str = "MAGLEV_UPGRADE";

/// How long a successor may take for one step while traffic flows.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a successor may take for one step while traffic is paused.
const FROZEN_STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// What the new process tells the old.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SuccessorMessage {
    Hello { understands: Vec<u32>, identity: ProcessInfo },
    Prepared,
    Ready,
    Serving,
    Failed(String),
}

/// The old process's last message.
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
        let child = command.env(UPGRADE_VARIABLE, "1").stdin(OwnedFd::from(theirs)).spawn();
        let child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        // `command` holds the child's end of the socket. While that is open, the child's exit goes
        // unseen.
        drop(command);
        let mut successor = Self {
            channel: Channel::new(ours),
            process: ProcessInfo::default(),
            child: Some(child),
            launched: None,
        };
        successor.channel.set_timeout(STEP_TIMEOUT)?;
        let SuccessorMessage::Hello { understands, identity } = successor.receive()? else {
            bail!("the new process sent an unexpected message");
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

    /// Waits until it can take the flows. Traffic is paused from then on, so the timeout is short.
    pub fn await_prepared(&self) -> anyhow::Result<()> {
        self.expect(&SuccessorMessage::Prepared)?;
        Ok(self.channel.set_timeout(FROZEN_STEP_TIMEOUT)?)
    }

    /// Waits until it holds the flows, and tells it to serve them. After `Ok` there is no way back.
    pub fn go(&mut self) -> anyhow::Result<()> {
        self.expect(&SuccessorMessage::Ready)?;
        self.channel.send(&Go, &[], &[]).map_err(|error| self.explain(error))?;
        (self.child, self.launched) = (None, None);
        Ok(())
    }

    pub fn await_serving(&self) -> anyhow::Result<()> {
        self.channel.set_timeout(STEP_TIMEOUT)?;
        self.expect(&SuccessorMessage::Serving)
    }

    /// Why a send failed. A successor that has exited may have sent its reason first.
    pub fn explain(&self, error: io::Error) -> anyhow::Error {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => self.receive().err(),
            _ => None,
        }
        .unwrap_or_else(|| describe(error))
    }

    fn expect(&self, expected: &SuccessorMessage) -> anyhow::Result<()> {
        ensure!(self.receive()? == *expected, "the new process sent an unexpected message");
        Ok(())
    }

    fn receive(&self) -> anyhow::Result<SuccessorMessage> {
        match self.channel.receive().map_err(describe)?.value {
            SuccessorMessage::Failed(why) => bail!("the new process failed: {why}"),
            message => Ok(message),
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
        let Some(value) = env::var_os(UPGRADE_VARIABLE) else { return Ok(None) };
        let launcher = Launcher::find_or_become(&value)?;
        let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        Ok(Some(Self { channel, launcher }))
    }

    pub fn greet(&self) -> io::Result<()> {
        let identity =
            ProcessInfo { pid: process::id(), version: env!("CARGO_PKG_VERSION").into() };
        self.send(&SuccessorMessage::Hello { understands: vec![VERSION], identity })
    }

    pub fn ask_for_flows(&self) -> io::Result<()> {
        self.send(&SuccessorMessage::Prepared)
    }

    /// Returns once the old process has given up the flows for good.
    pub fn await_go(&self) -> io::Result<()> {
        self.launcher.iter().try_for_each(Launcher::end)?;
        self.send(&SuccessorMessage::Ready)?;
        self.channel.receive::<Go>().map(drop)
    }

    /// Tells the old process whether the start succeeded, for `maglev upgrade` to show.
    pub fn report_result(&self, failure: Option<&anyhow::Error>) {
        let failed = failure.map(|why| SuccessorMessage::Failed(format!("{why:#}")));
        drop(self.send(&failed.unwrap_or(SuccessorMessage::Serving)));
    }

    fn send(&self, message: &SuccessorMessage) -> io::Result<()> {
        self.channel.send(message, &[], &[])
    }
}
