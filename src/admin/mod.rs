//! The admin API: its replies, its server and its client.

mod client;
mod dashboard;
mod explain;
mod listeners;
mod reports;
mod routes;
mod socket;
mod status;

pub use client::{Client, exchange};
pub use explain::{ExplainQuery, Explanation};
pub use listeners::{Inherited, Listeners, SavedListeners};
pub use status::{BackendStatus, OverrideStatus, ServiceStatus, State, Status, StatusQuery};

use crate::{config::Name, control::Override, daemon::View};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The body of every refusal.
#[derive(Serialize, Deserialize)]
struct Failure {
    error: String,
}

/// The reply to a reload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub generation: u64,
    pub services: usize,
    pub overrides: Vec<OverrideStatus>,
}

impl Reloaded {
    fn new(view: &View) -> Self {
        let snapshot = &view.snapshot;
        let overrides = OverrideStatus::all(view);
        Self { generation: snapshot.generation, services: snapshot.services.len(), overrides }
    }
}

/// The reply to a command about a backend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changed {
    pub backend: Name,
    /// Its address, or those of its DNS name.
    pub addresses: Vec<SocketAddr>,
    #[serde(rename = "override")]
    pub change: Option<Override>,
    /// How many of the service's backends take new flows now.
    pub serving: usize,
}

impl Changed {
    fn new(view: &View, service: &str, backend: Name) -> Self {
        let mut services = view.snapshot.services.iter().zip(&view.backend_lists);
        let found = services.find(|(found, _)| &*found.config.name == service);
        Self {
            addresses: found.map_or(Vec::new(), |(_, list)| list.addresses_of(&backend)),
            change: view.overrides.of(service).get(&backend).cloned(),
            serving: found.map_or(0, |(s, _)| s.backends.iter().filter(|b| b.serving).count()),
            backend,
        }
    }
}
