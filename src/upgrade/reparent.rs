//! Makes a successor the service manager's own child, before it is named as the main process.
//!
//! systemd looks at a main process's parent only once, when it is told the id. If the parent is
//! another process, systemd never waits for it, and a stop sends SIGKILL straight after SIGTERM.
//!
//! So the process that the old balancer starts is only a launcher. It starts the real successor,
//! and waits. The successor dies with the launcher, so the old balancer can still end a failed
//! upgrade by killing its child. Just before it is ready, the successor ends the launcher, and the
//! kernel gives the orphan to the service manager. The old balancer needs to know none of this.

use super::{UPGRADE_VARIABLE, own_command};
use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};
use std::{env, ffi::OsStr, io, process, thread, time::Duration};

pub fn has_service_manager() -> bool {
    env::var_os("NOTIFY_SOCKET").is_some()
}

/// The successor's parent. The successor is killed if this process dies before [`Self::end`].
pub struct Launcher(Pid);

impl Launcher {
    /// Takes the value of [`UPGRADE_VARIABLE`], which a launcher sets to its own id. In a process
    /// that has to become the launcher, this returns only errors.
    pub fn find_or_become(value: &OsStr) -> anyhow::Result<Option<Self>> {
        let id = value.to_str().and_then(|id| id.parse().ok()).filter(|&id| id > 1);
        if let Some(launcher) = id.and_then(Pid::from_raw) {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            ensure!(getppid() == Some(launcher), "the upgrade was cancelled");
            return Ok(Some(Self(launcher)));
        }
        if !has_service_manager() {
            return Ok(None);
        }
        let status = own_command()?.env(UPGRADE_VARIABLE, process::id().to_string()).status();
        process::exit(status.context("cannot start the new process")?.code().unwrap_or(1))
    }

    /// Returns once this process has its new parent. The signal on a parent's death is a setting
    /// of one thread, so this must run on the thread that found the launcher.
    pub fn end(&self) -> io::Result<()> {
        set_parent_process_death_signal(None)?;
        while getppid() == Some(self.0) {
            kill_process(self.0, Signal::KILL)?;
            thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }
}
