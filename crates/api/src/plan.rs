//! `POST /v1/plan`: which flows would move if a config were loaded.

use crate::Name;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanRequest {
    /// The config's file. Relative paths in the config start from its folder.
    pub path: Option<PathBuf>,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub services: Vec<ServicePlan>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServicePlan {
    pub name: Name,
    pub change: ServiceChange,
    /// The fraction of flows that would get another backend.
    pub moved: f64,
    /// Whether `moved` and `moves` come from a sample of clients, not from every slot.
    pub estimated: bool,
    /// Largest first.
    pub moves: Vec<PlannedMove>,
    pub backends: Vec<ShareChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceChange {
    Added,
    Removed,
    Changed,
    Unchanged,
}

/// A share of flows that would change backend. `None` stands for flows that are refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedMove {
    pub from: Option<Name>,
    pub to: Option<Name>,
    pub share: f64,
}

/// A backend's share, or `None` where it is not in the service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareChange {
    pub name: Name,
    pub before: Option<f64>,
    pub after: Option<f64>,
}
