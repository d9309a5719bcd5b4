//! The state of one backend that is in its service's pool now.

use super::{
    EndpointState,
    backend_list::ListedBackend,
    failures::Failures,
    probes::{CheckVerdict, ProbeId},
};
use crate::{config::BackendConfig, snapshot::BackendSnapshot};
use std::{net::SocketAddr, time::Instant};

#[derive(Clone)]
pub(super) struct PoolMember {
    pub backend: BackendSnapshot,
    pub probe: Option<ProbeId>,
    pub draining_since: Option<Instant>,
    /// Its source says that it is down.
    is_reported_down: bool,
    pub failures: Failures,
    pub ejected_until: Option<Instant>,
}

impl PoolMember {
    pub fn new(listed: &BackendConfig, address: SocketAddr) -> Self {
        let backend = BackendSnapshot {
            name: listed.name.clone(),
            address,
            weight: listed.weight,
            backup: listed.backup,
            max_connections: listed.max_connections,
            draining: false,
            down: false,
            checking: true,
            ejected: false,
            serving: false,
            serving_since: None,
            failure: None,
            health_changes: 0,
        };
        Self {
            backend,
            probe: None,
            draining_since: None,
            is_reported_down: false,
            failures: Failures::default(),
            ejected_until: None,
        }
    }

    /// Applies what the file, commands and its source say about it.
    pub fn configure(&mut self, entry: &ListedBackend, now: Instant) {
        let (backend, listed) = (&mut self.backend, &entry.backend);
        self.is_reported_down = entry.state == EndpointState::Down;
        backend.name = listed.name.clone();
        backend.weight = listed.weight;
        backend.backup = listed.backup;
        backend.max_connections = listed.max_connections;
        backend.draining =
            entry.drained || entry.state == EndpointState::Draining || listed.weight == 0;
        self.draining_since = backend.draining.then(|| self.draining_since.unwrap_or(now));
    }

    /// Applies its probe's verdict, and ends an ejection whose time is over.
    pub fn observe(&mut self, verdict: &CheckVerdict, now: Instant) {
        let backend = &mut self.backend;
        backend.failure = match verdict {
            CheckVerdict::Down(why) => Some(why.clone()),
            _ => self.is_reported_down.then(|| "its source reports that it is down".into()),
        };
        let down = backend.failure.is_some();
        backend.health_changes += u64::from(!backend.checking && down != backend.down);
        backend.down = down;
        backend.checking = *verdict == CheckVerdict::Unknown && !down;
        // If the check fails too, the ejection ends, and only the check decides when the backend
        // returns.
        self.ejected_until = self.ejected_until.filter(|&until| until > now && !down);
        backend.ejected = self.ejected_until.is_some();
    }
}
