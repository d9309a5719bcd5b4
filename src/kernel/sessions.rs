//! What the daemon does about NAT's sessions: it resets those of evicted backends, and reports the
//! ICMP errors that they draw.

use super::{
    Maps, flow_count,
    store::{Store, ids},
};
use crate::{host::frames::Sender, plane::Feedback};
use maglev_packet::{
    Protocol,
    state::{
        Arrays,
        backend::{BackendId, KeptFlows},
        nat::{self, SessionPhase},
    },
};
use std::collections::HashMap;

/// Sends a reset to both ends of each connection whose backend may keep no flows.
pub fn end_evicted(maps: &Maps) {
    let maps = &maps.at_this_second();
    let (mut sender, mut failure) = (Sender::default(), None);
    for (session, state) in flow_count::sessions(maps, maps.now()) {
        let backend = maps.backend(state.backend());
        let is_tcp =
            || backend.identity().is_some_and(|i| i.service.protocol == Protocol::Tcp as u8);
        if backend.kept_flows() == KeptFlows::Nothing
            && state.phase() != SessionPhase::Closed
            && is_tcp()
        {
            nat::end(maps, session, state, |reset| {
                let sent = sender.send(reset.hop.interface, reset.hop.vlan, reset.frame());
                failure = sent.err().or(failure.take());
            });
        }
    }
    if let Some(error) = failure {
        tracing::warn!("cannot reset some connections, which needs CAP_NET_RAW: {error}");
    }
}

/// The packets that a backend itself has sent back.
pub fn replies(maps: &Maps, id: BackendId) -> u64 {
    let all = ids::traffic(maps, id).packets_out;
    all.saturating_sub(maps.backend(id).unreachable())
}

/// For each backend that has drawn ICMP errors: how many were reported, and, while it is failing,
/// how many replies it had sent by the last one.
#[derive(Default)]
pub struct IcmpErrors(HashMap<BackendId, (u64, Option<u64>)>);

impl IcmpErrors {
    /// The most errors that are reported for one backend at a time.
    const MOST: u64 = 1000;

    /// Tells the control plane what has happened since the last call.
    pub fn report(&mut self, maps: &Maps, store: &Store, feedback: &Feedback) {
        let before = std::mem::take(&mut self.0);
        for (id, known, service) in store.backends() {
            let (errors @ 1.., Some(service)) = (maps.backend(id).unreachable(), service) else {
                continue;
            };
            let (reported, mut failing_at) = before.get(&id).copied().unwrap_or_default();
            let replies = replies(maps, id);
            if failing_at.take_if(|then| replies > *then).is_some() {
                feedback.connect_recovered(&service.name, known.address());
            }
            for _ in 0..errors.saturating_sub(reported).min(Self::MOST) {
                feedback.connect_failed(&service.name, known.address());
                failing_at = Some(replies);
            }
            self.0.insert(id, (errors, failing_at));
        }
    }

    /// Takes the errors so far as reported, since they are an earlier run's.
    pub fn adopt(maps: &Maps, store: &Store) -> Self {
        let all = store.backends().map(|(id, ..)| (id, (maps.backend(id).unreachable(), None)));
        Self(all.collect())
    }
}
