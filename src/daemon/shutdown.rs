//! The daemon's end: it withdraws its routes, stops accepting, lets flows finish, and exits.

use super::{Daemon, notify};
use sd_notify::NotifyState;
use std::time::{Duration, Instant};

impl Daemon {
    /// Withdraws the routes first. A second call ends the daemon at once.
    pub(super) fn stop(&mut self, now: Instant) {
        if self.view.stopping {
            self.close();
            self.stop_by = Some(now);
            return;
        }
        let announced = self.view.announcements.as_ref().is_some_and(|a| !a.addresses.is_empty());
        let delay = self.control.snapshot().config.fleet.withdraw_delay;
        self.close_at = Some(if announced { now + delay } else { now });
        (self.view.ready, self.view.stopping, self.view_changed) = (false, true, true);
        self.follow_routes();
        notify(NotifyState::Stopping);
    }

    pub(super) fn close(&mut self) {
        if self.close_at.take().is_none() {
            return;
        }
        let grace = self.control.snapshot().config.proxy.shutdown_timeout;
        self.stop_by = Some(Instant::now() + grace);
        let grace = humantime::format_duration(grace);
        self.note(false, format!("stopping: open connections have {grace} to end"));
        self.show();
        self.handle.planes.stop();
    }

    pub(super) fn exit(self) {
        // Requests that nobody will take up get their refusals.
        drop(self.inbox);
        self.runtime.block_on(self.listeners.finish());
        // The runtime's tasks hold the handle, and the data planes end with its last holder.
        self.runtime.shutdown_timeout(Duration::from_secs(1));
        tracing::info!("stopped");
    }
}
