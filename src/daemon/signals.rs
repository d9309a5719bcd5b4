//! Turns signals into requests: SIGHUP reloads, and SIGINT, SIGTERM and SIGQUIT stop.

use super::Handle;
use crate::signals::{self, Stops};
use std::{io, sync::Arc};
use tokio::signal::unix::Signal;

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
                // The daemon logs how a reload went.
                drop(daemon.begin_reload().await);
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
