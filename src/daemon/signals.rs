//! Turns signals into requests: SIGHUP reloads, and SIGINT and SIGTERM stop.

use super::Handle;
use std::{io, sync::Arc};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    hangup: Signal,
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// From here on, these signals wait to be delivered and no longer end the process.
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    pub async fn deliver(mut self, daemon: Arc<Handle>) {
        let reloads = async {
            while self.hangup.recv().await.is_some() {
                // The daemon logs how a reload went.
                drop(daemon.begin_reload().await);
            }
        };
        let stops = async {
            loop {
                tokio::select! {
                    _ = self.interrupt.recv() => daemon.stop(),
                    _ = self.terminate.recv() => daemon.stop(),
                }
            }
        };
        tokio::join!(reloads, stops);
    }
}
