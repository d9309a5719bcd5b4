//! Turns signals into requests: SIGHUP reloads, and SIGINT, SIGTERM and SIGQUIT stop.

use super::Handle;
use crate::signals::{self, Stops};
use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::signal::unix::Signal;

static HAS_HANGUP: AtomicBool = AtomicBool::new(false);

/// Whether a SIGHUP has come whose reload is not yet queued, as happens during an upgrade.
pub fn has_hangup() -> bool {
    HAS_HANGUP.load(Relaxed)
}

pub struct Signals {
    hangups: Signal,
    stops: Stops,
}

impl Signals {
    /// From here on, these signals wait to be delivered and no longer end the process.
    pub fn catch() -> io::Result<Self> {
        Ok(Self { hangups: signals::hangups()?, stops: Stops::catch()? })
    }

    pub async fn deliver(mut self, daemon: Arc<Handle>) {
        let reloads = async {
            while self.hangups.recv().await.is_some() {
                HAS_HANGUP.store(true, Relaxed);
                // The daemon logs how a reload went.
                drop(daemon.begin_reload().await);
                HAS_HANGUP.store(false, Relaxed);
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
