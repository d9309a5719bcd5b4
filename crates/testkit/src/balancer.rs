//! The `maglev` binary, run as an operator runs it.

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::thread::sleep;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Host, Process, Signal, free_address, stdout_of, wait_for, wait_until};

/// A running balancer with a private folder, killed on drop.
///
/// The runner appends an `[admin]` table to each config that has none, and replaces `{folder}` in
/// it with the private folder's path.
pub struct Balancer {
    pub process: Process,
    setup: Setup,
}

struct Setup {
    binary: PathBuf,
    host: Host,
    http: SocketAddr,
    /// The control socket's name in the folder.
    socket: String,
    folder: TempDir,
}

/// The packet path's pins outlive its daemon, and hold kernel memory.
impl Drop for Setup {
    fn drop(&mut self) {
        if self.host.is_namespace() {
            // A successor is not our child, so it may still be dying, with the pins locked.
            let is_gone = || UnixStream::connect(self.path(&self.socket)).is_err();
            (0..100).take_while(|_| !is_gone()).for_each(|_| sleep(Duration::from_millis(10)));
            drop(self.host.command(&self.binary).arg("detach").output());
        }
    }
}

impl Setup {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, config: &str) {
        let Self { http, socket, .. } = self;
        let mut text = config.to_owned();
        if !config.lines().any(|line| line == "[admin]") {
            text += &format!("\n[admin]\nhttp = \"{http}\"\nsocket = \"{{folder}}/{socket}\"\n");
        }
        let text = text.replace("{folder}", &self.folder.path().to_string_lossy());
        // Renamed into place, so that a reload in progress never reads half of it.
        std::fs::write(self.path("next.toml"), text).expect("writing the config");
        std::fs::rename(self.path("next.toml"), self.path("maglev.toml")).expect("renaming");
    }

    fn is_healthy(&self) -> bool {
        matches!(self.host.get(self.http, "/healthz"), Ok((200, _)))
    }

    #[track_caller]
    fn spawn(&self) -> Process {
        let mut command = self.host.command(&self.binary);
        command.args(["run", "-c"]).arg(self.path("maglev.toml"));
        Process::spawn(command.env("STATE_DIRECTORY", self.path("state")))
    }
}

impl Balancer {
    /// Starts `binary` on this machine's loopback, and returns once /healthz answers 200.
    #[track_caller]
    pub fn start(binary: impl AsRef<Path>, config: &str) -> Self {
        Self::start_on(&Host::local(), binary, config)
    }

    /// Starts `binary` on `host`, and returns once /healthz answers 200.
    #[track_caller]
    pub fn start_on(host: &Host, binary: impl AsRef<Path>, config: &str) -> Self {
        let mut balancer = Self::spawn(host, binary, config);
        balancer.wait_until_ready();
        balancer
    }

    /// Starts `binary` on `host` without waiting for it.
    #[track_caller]
    pub fn spawn(host: &Host, binary: impl AsRef<Path>, config: &str) -> Self {
        Self::spawn_at(host, free_address(), binary, config)
    }

    /// As [`Self::spawn`], with `http` as its read-only admin address.
    #[track_caller]
    pub fn spawn_at(host: &Host, http: SocketAddr, binary: impl AsRef<Path>, config: &str) -> Self {
        let setup = Setup {
            binary: binary.as_ref().to_owned(),
            host: host.clone(),
            http,
            socket: "control.sock".into(),
            folder: TempDir::new().expect("a folder for the balancer"),
        };
        setup.write(config);
        Self { process: setup.spawn(), setup }
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        self.process.wait_until_ready(|| self.setup.is_healthy());
    }

    /// The private folder, which holds `maglev.toml` and `control.sock`.
    pub fn folder(&self) -> &Path {
        self.setup.folder.path()
    }

    /// The read-only admin address, on the balancer's host.
    pub fn http(&self) -> SocketAddr {
        self.setup.http
    }

    /// Follows a balancer whose `[admin]` table has changed. `socket` is a name in the folder.
    pub fn set_admin(&mut self, http: SocketAddr, socket: &str) {
        (self.setup.http, self.setup.socket) = (http, socket.into());
    }

    /// Replaces the config file, without a reload.
    pub fn write_config(&self, config: &str) {
        self.setup.write(config);
    }

    /// Replaces the config file, and returns once it is live.
    #[track_caller]
    pub fn reload(&self, config: &str) {
        self.write_config(config);
        self.ask(&["reload"]);
    }

    /// `maglev ARGUMENTS --socket ...`, aimed at this balancer.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.setup.binary);
        command.args(arguments).arg("--socket").arg(self.setup.path(&self.setup.socket));
        command
    }

    /// Runs [`Self::command`], which must succeed, and returns its output.
    #[track_caller]
    pub fn ask(&self, arguments: &[&str]) -> String {
        stdout_of(&mut self.command(arguments))
    }

    /// Runs [`Self::command`], and returns its output, or its error message if it fails.
    pub fn try_ask(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.command(arguments).output().expect("starting maglev");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().into();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    /// `maglev status --json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.ask(&["status", "--json"])).expect("status is JSON")
    }

    /// The text of /metrics.
    #[track_caller]
    pub fn metrics(&self) -> String {
        let (status, body) = self.setup.host.get(self.http(), "/metrics").expect("/metrics");
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The sum of the series called `name` that have all of `labels`.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let wanted: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value:?}")).collect();
        let metrics = self.metrics();
        let series = metrics.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        series
            .filter(|(labels, _)| labels.is_empty() || labels.starts_with('{'))
            .filter(|(labels, _)| wanted.iter().all(|label| labels.contains(label)))
            .map(|(_, value)| value.parse::<f64>().expect("a metric's value"))
            .sum()
    }

    /// Kills the balancer, with no chance to clean up.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Sends SIGTERM, and waits for the balancer to end.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.process.wait()
    }

    /// Sends `signal` to the process that serves now, and waits for it to end. After an upgrade,
    /// that is not the process that was started.
    #[track_caller]
    pub fn end(&mut self, signal: Signal) {
        let id = self.status()["pid"].as_i64().and_then(|id| Pid::from_raw(id as i32));
        let process = pidfd_open(id.expect("a pid in the status"), PidfdFlags::empty());
        let process = process.expect("the balancer runs");
        pidfd_send_signal(&process, signal).expect("signalling the balancer");
        wait_until("the balancer has ended", || {
            poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        });
    }

    /// Starts a balancer that has ended, from the same folder. If it exits before /healthz
    /// answers 200, the error is its output.
    #[track_caller]
    pub fn try_start(&mut self) -> Result<(), String> {
        self.process = self.setup.spawn();
        wait_for("the balancer is ready or has ended", || match self.process.exited() {
            Some(status) => Some(Err(format!("{status}: {}", self.process.output().trim()))),
            None => self.setup.is_healthy().then_some(Ok(())),
        })
    }

    /// Kills the balancer if it still runs, and starts it again from the same folder.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.process = self.setup.spawn();
        self.wait_until_ready();
    }
}
