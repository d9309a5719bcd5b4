//! Turns signals into requests: SIGHUP reloads, and SIGINT, SIGTERM and SIGQUIT stop.

use super::{DaemonEvent, Handle};
use crate::signals::{self, StopSignals};
use anyhow::Context;
use rustix::process::{self, Pid, kill_process};
use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Receiver},
};
use tokio::signal::unix::Signal;

pub struct Signals {
    hangups: Signal,
    stops: StopSignals,
}

impl Signals {
    /// From now on these signals do not end the process. They wait for [`Self::deliver`].
    pub fn catch() -> io::Result<Self> {
        Ok(Self { hangups: signals::hangups()?, stops: StopSignals::catch()? })
    }

    pub async fn deliver(mut self, daemon: Arc<Handle>) {
        let reloads = async {
            while self.hangups.recv().await.is_some() {
                daemon.has_hangup.store(true, Relaxed);
                // The daemon logs how a reload went.
                drop(daemon.begin_reload().await);
                daemon.has_hangup.store(false, Relaxed);
            }
        };
        let stops = async {
            loop {
                self.stops.next().await;
                daemon.stop();
            }
        };
        tokio::join!(reloads, stops);
    }
}

/// Sends the new process a stop or a reload that came during the handover, since it was meant for
/// whichever process serves.
pub fn pass_on_pending(
    daemon: &Handle,
    inbox: &Receiver<DaemonEvent>,
    pid: u32,
) -> anyhow::Result<()> {
    let signal = if inbox.try_iter().any(|event| matches!(event, DaemonEvent::Stop)) {
        process::Signal::TERM
    } else if daemon.has_hangup.load(Relaxed) {
        process::Signal::HUP
    } else {
        return Ok(());
    };
    Ok(kill_process(Pid::from_raw(pid as i32).context("no such process")?, signal)?)
}
