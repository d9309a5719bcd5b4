//! What the daemon shows of itself: its view, and the log lines that are kept in that.

use crate::{
    control::{BackendList, Overrides},
    fleet,
    plane::Fault,
    snapshot::Snapshot,
};
use arc_swap::ArcSwap;
use maglev_api::{Announcements, LogEntry};
use std::{collections::VecDeque, mem, ops::Deref, sync::Arc, time::SystemTime};

/// How many log lines are kept for `maglev status`.
const HISTORY: usize = 100;

/// The daemon's state at one moment. Reading it never waits for the control plane.
#[derive(Clone, Default)]
pub struct View {
    /// What the data planes are serving.
    pub snapshot: Arc<Snapshot>,
    pub overrides: Arc<Overrides>,
    /// In the snapshot's order.
    pub backend_lists: Vec<Arc<BackendList>>,
    /// Every service has been bound or attached and checked once, and no shutdown has begun.
    pub ready: bool,
    pub stopping: bool,
    /// `None` unless the config has a `route_table`.
    pub announcements: Option<Announcements>,
    /// Problems on the host that the balancer has not yet been able to repair.
    pub faults: Vec<Fault>,
    /// Why the latest reload failed.
    pub reload_error: Option<String>,
    /// The latest log lines, oldest first.
    pub history: VecDeque<Arc<LogEntry>>,
}

impl View {
    /// A fault that stops the packet path from forwarding.
    pub fn outage(&self) -> Option<&Fault> {
        self.faults.iter().find(|fault| fault.stops_traffic)
    }

    /// Why this balancer should not be given traffic, or `None` if it should.
    pub fn why_not_ready(&self) -> Option<String> {
        let reason = if self.stopping {
            "stopping"
        } else if !self.ready {
            "starting"
        } else if let Some(fault) = self.outage() {
            &fault.text
        } else if self.announcements.as_ref().is_some_and(|routes| routes.withdrawn) {
            "withdrawn until `maglev announce`"
        } else if !self.snapshot.services.iter().any(|service| fleet::is_live(service)) {
            "no service has a live backend"
        } else {
            return None;
        };
        Some(reason.into())
    }
}

/// The daemon thread's own copy of the view. Other threads see its changes after [`Self::publish`].
pub struct ViewWriter {
    view: View,
    has_changed: bool,
    published: Arc<ArcSwap<View>>,
}

impl Deref for ViewWriter {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl ViewWriter {
    pub fn new(view: View, published: Arc<ArcSwap<View>>) -> Self {
        Self { view, has_changed: true, published }
    }

    /// Marks the view as changed, and returns it.
    pub fn edit(&mut self) -> &mut View {
        self.has_changed = true;
        &mut self.view
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub fn publish(&mut self) {
        if mem::take(&mut self.has_changed) {
            self.published.store(Arc::new(self.view.clone()));
        }
    }

    pub fn record_reload(&mut self, result: &anyhow::Result<()>) {
        self.edit().reload_error = result.as_ref().err().map(|error| format!("{error:#}"));
        match &self.view.reload_error {
            Some(error) => self.warn(format!("reload refused, nothing changed: {error}")),
            None => self.info("reloaded".into()),
        }
    }

    /// Logs the faults that have come or gone.
    pub fn set_faults(&mut self, faults: Vec<Fault>) {
        let before = mem::replace(&mut self.view.faults, faults.clone());
        for fault in faults.iter().filter(|fault| !before.contains(fault)) {
            self.warn(format!("{}; the balancer keeps trying", fault.text));
        }
        for fault in before.iter().filter(|fault| !faults.contains(fault)) {
            self.info(format!("fixed: {}", fault.text));
        }
    }

    /// Logs the routes that have come or gone.
    pub fn set_announcements(&mut self, now: Announcements) {
        let before = self.view.announcements.replace(now.clone()).unwrap_or_default();
        self.has_changed |= before != now;
        for address in before.addresses.symmetric_difference(&now.addresses) {
            let verb = if now.addresses.contains(address) { "announcing" } else { "withdrew" };
            self.info(format!("{verb} {address}"));
        }
    }

    pub fn info(&mut self, text: String) {
        self.log(false, text);
    }

    pub fn warn(&mut self, text: String) {
        self.log(true, text);
    }

    /// Writes a line to the log, and keeps it in the view's history.
    pub fn log(&mut self, warning: bool, text: String) {
        if warning {
            tracing::warn!("{text}");
        } else {
            tracing::info!("{text}");
        }
        let history = &mut self.edit().history;
        if history.len() == HISTORY {
            history.pop_front();
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        history.push_back(Arc::new(LogEntry { time, warning, text }));
    }
}
