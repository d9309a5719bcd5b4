//! What the daemon tells its operator: each line goes to the log, and the latest stay in status.

use super::Daemon;
use crate::{metrics, plane::Fault};
use maglev_api::LogEntry;
use std::{sync::Arc, time::SystemTime};

const HISTORY: usize = 100;

impl Daemon {
    pub(super) fn note_reload(&mut self, result: &anyhow::Result<()>) {
        metrics::reloaded(result.is_ok());
        self.view.reload_error = result.as_ref().err().map(|error| format!("{error:#}"));
        match &self.view.reload_error {
            Some(error) => self.note(true, format!("reload refused, nothing changed: {error}")),
            None => {
                self.note(false, "reloaded".into());
                self.note_overrides();
            }
        }
    }

    pub(super) fn note_overrides(&self) {
        for (service, backend, change) in self.control.overrides().iter() {
            tracing::info!("service {service:?}: backend {backend:?} is overridden: {change}");
        }
    }

    /// Shows the current faults, and logs those that have come or gone.
    pub(super) fn note_faults(&mut self, faults: Vec<Fault>) {
        let before = std::mem::replace(&mut self.view.faults, faults.clone());
        for fault in faults.iter().filter(|fault| !before.contains(fault)) {
            self.note(true, format!("{}; the balancer keeps trying", fault.text));
        }
        for fault in before.iter().filter(|fault| !faults.contains(fault)) {
            self.note(false, format!("no longer so: {}", fault.text));
        }
    }

    /// Logs a line, and keeps it for `status`.
    pub(super) fn note(&mut self, warning: bool, text: String) {
        if warning {
            tracing::warn!("{text}");
        } else {
            tracing::info!("{text}");
        }
        if self.view.history.len() == HISTORY {
            self.view.history.pop_front();
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        self.view.history.push_back(Arc::new(LogEntry { time, warning, text }));
        self.view_changed = true;
    }
}
