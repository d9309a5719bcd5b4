//! `GET /v1/explain`: where one client's flow goes, and why.

use crate::{BackendState, Name};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExplainQuery {
    pub service: String,
    pub client: SocketAddr,
    /// The address that the client connects to, if `listen` has a wildcard address or port.
    pub to: Option<SocketAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub service: Name,
    pub client: SocketAddr,
    pub to: SocketAddr,
    pub hash_on: String,
    /// Sixteen hexadecimal digits.
    pub hash: String,
    pub slot: Option<usize>,
    pub table_size: u32,
    /// Backends that come earlier for this slot, but take no new flows.
    pub passed_over: Vec<ExplainedBackend>,
    /// `None` if the flow is refused.
    pub backend: Option<ExplainedBackend>,
    /// Where it would go next, in order.
    pub fallbacks: Vec<ExplainedBackend>,
    /// Anything else that affects the choice.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainedBackend {
    pub name: Name,
    pub address: SocketAddr,
    pub state: BackendState,
}
