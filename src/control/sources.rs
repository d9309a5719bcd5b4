//! Discovery: the endpoints that each source has now.
//!
//! A source is anything that supplies backends while the balancer runs, such as a DNS name. Its
//! producer sends a [`SourceUpdate`] with the whole set of endpoints whenever it learns something.

use crate::config::EndpointSource;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt, net::IpAddr};

/// "This source now has these endpoints."
#[derive(Clone, Debug, PartialEq)]
pub struct SourceUpdate {
    pub source: EndpointSource,
    /// They replace all earlier ones, so an empty list removes every backend of the source. An
    /// error keeps the earlier ones, and is shown as a warning until the next good update.
    pub endpoints: Result<Vec<Endpoint>, String>,
}

/// One backend, as a source describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    /// If absent, the port that the pool gives with the source.
    pub port: Option<u16>,
    /// It is multiplied by the weight that the pool gives the source.
    pub weight: u32,
    pub state: EndpointState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndpointState {
    /// It takes new flows, if it passes the pool's check.
    Ready,
    /// It keeps its flows and gets no new ones.
    Draining,
    /// It is down, whatever the pool's check says.
    Down,
}

/// A ready endpoint of which only the address is known.
impl From<IpAddr> for Endpoint {
    fn from(ip: IpAddr) -> Self {
        Self { ip, port: None, weight: 1, state: EndpointState::Ready }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.ip)?;
        if let Some(port) = self.port {
            write!(f, " port {port}")?;
        }
        if self.weight != 1 {
            write!(f, " weight {}", self.weight)?;
        }
        f.write_str(match self.state {
            EndpointState::Ready => "",
            EndpointState::Draining => " draining",
            EndpointState::Down => " down",
        })
    }
}

pub(super) type Sources = BTreeMap<EndpointSource, SourceState>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct SourceState {
    /// From the last good update, sorted. `None` before the first one.
    endpoints: Option<Vec<Endpoint>>,
    /// The error of the latest update, if it had one.
    pub failure: Option<String>,
}

impl SourceState {
    pub fn endpoints(&self) -> &[Endpoint] {
        self.endpoints.as_deref().unwrap_or_default()
    }

    /// Whether the source has not reported yet.
    pub fn is_pending(&self) -> bool {
        self.endpoints.is_none() && self.failure.is_none()
    }

    pub fn updated(&self, endpoints: Result<Vec<Endpoint>, String>) -> Self {
        match endpoints {
            Ok(mut endpoints) => {
                endpoints.sort_unstable();
                endpoints.dedup();
                Self { endpoints: Some(endpoints), failure: None }
            }
            Err(why) => Self { endpoints: self.endpoints.clone(), failure: Some(why) },
        }
    }
}
