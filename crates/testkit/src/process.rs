//! Child processes that cannot outlive their owner.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

pub use rustix::process::Signal;
use rustix::process::{
    Pid, Resource, Rlimit, getrlimit, kill_process, kill_process_group, setrlimit,
};
use tempfile::NamedTempFile;

use crate::wait_for;

/// A running program, killed with all its descendants on drop. If a test is failing then, the
/// program's output is printed.
pub struct Process {
    description: String,
    child: Child,
    /// Leads the child's process group, and kills that group if we die without dropping anything.
    watchdog: Child,
    output: NamedTempFile,
}

impl Process {
    /// Starts `command`, and keeps what it writes to standard output and standard error.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let watchdog = Command::new("sh")
            .args(["-c", "read _; kill -KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("starting sh");
        let output = tempfile::Builder::new().append(true).tempfile().expect("a file for output");
        let sink = || output.as_file().try_clone().expect("a file for output");
        let description = format!("{command:?}");
        let child = command
            .stdin(Stdio::null())
            .stdout(sink())
            .stderr(sink())
            .process_group(watchdog.id() as i32)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Self { description, child, watchdog, output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that the program has written so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("signalling a child");
    }

    /// How the program ended, if it has.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("checking a child's status")
    }

    /// Waits for the program to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} ends", self.description), || self.exited())
    }

    /// Waits until `ready` holds, and fails at once if the program ends first.
    #[track_caller]
    pub fn wait_until_ready(&mut self, mut ready: impl FnMut() -> bool) {
        let ended = wait_for(&format!("{} is ready", self.description), || {
            if ready() { Some(None) } else { self.exited().map(Some) }
        });
        if let Some(status) = ended {
            panic!("{} ended before it was ready: {status}", self.description);
        }
    }

    /// Kills the program and its descendants, with no chance to clean up.
    pub fn kill(&mut self) {
        // The watchdog is reaped only on drop, so until then the group's id cannot be another's.
        let _ = kill_process_group(Pid::from_child(&self.watchdog), Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let _ = self.watchdog.wait();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            let last = lines[lines.len().saturating_sub(60)..].join("\n");
            eprintln!("---- the last output of {} ----\n{last}", self.description);
        }
    }
}

/// Raises the limit on open files, ours and our children's, to the hard limit, and returns it.
pub(crate) fn allow_all_files() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("more files");
    maximum.unwrap_or(u64::MAX)
}

/// Runs `command` to its end and returns its standard output. Panics if it fails.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("cannot start {command:?}: {error}"),
    };
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|out| String::from_utf8_lossy(out));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}
