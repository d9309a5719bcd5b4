//! The admin API of the maglev load balancer: its requests and replies, and a client.
//!
//! The API is JSON over HTTP/1.1. A balancer serves all of it on a Unix socket, the *control
//! socket*, and the read-only part on a TCP address. `docs/api.md` in the repository describes it.
//!
//! ```no_run
//! use maglev_api::{Action, BackendCommand, Client};
//!
//! let balancer = Client::default();
//! balancer.command(&BackendCommand::new(Action::Drain, "web", "web-2"))?;
//! for backend in &balancer.status(Some("web"))?.services[0].backends {
//!     println!("{} is {}", backend.name, backend.state);
//! }
//! # Ok::<(), maglev_api::ApiError>(())
//! ```
//!
//! A client may be newer than the balancer that it asks, as it is just before an upgrade. So a
//! field that is added to a reply needs `#[serde(default)]`.
#![forbid(unsafe_code)]

mod client;
mod commands;
mod explain;
mod plan;
mod status;
mod traffic;

pub use client::{ApiError, Client, SOCKET_TIMEOUT, default_sockets, get_from};
pub use commands::{Action, BackendChanged, BackendCommand, Override, Reloaded, Upgraded};
pub use explain::{ExplainQuery, ExplainedBackend, Explanation};
pub use plan::{Plan, PlanRequest, PlannedMove, ServiceChange, ServicePlan, ShareChange};
pub use status::{
    Announcements, BackendState, BackendStatus, Chains, FaultStatus, LogEntry, OverrideStatus,
    ServiceStatus, Status,
};
pub use traffic::{Counters, Drops, FlowStatus, FlowTable, Latency};

use serde::{Deserialize, Serialize};

/// The name of a service or a backend.
pub type Name = std::sync::Arc<str>;

/// The query of a request that can be limited to one service.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServiceQuery {
    pub service: Option<String>,
}

/// The body of the reply when a request is refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}
