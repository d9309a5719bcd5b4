//! Matches the services of a new config with those of the old one, so that they keep their state.

use crate::config::{Listener, Name, ServiceConfig};
use std::{collections::HashMap, sync::Arc};

/// For each of `services`, the state that it takes over from one of the `earlier` services.
///
/// Flows belong to the address that they came to. So a service continues the one that had the same
/// listener, even if the name is different. If there is none, it continues the one with its name.
pub(super) fn inherit<T>(
    earlier: impl Iterator<Item = (Name, Option<Listener>, T)>,
    services: &[Arc<ServiceConfig>],
) -> Vec<Option<T>> {
    let places: HashMap<_, _> = services.iter().map(|service| service.listener).zip(0..).collect();
    let mut states: Vec<_> = services.iter().map(|_| None).collect();
    let mut by_name = HashMap::new();
    for (name, listener, state) in earlier {
        match listener.and_then(|listener| places.get(&listener)) {
            Some(&place) => states[place] = Some(state),
            None => drop(by_name.insert(name, state)),
        }
    }
    let states = states.into_iter().zip(services);
    states.map(|(state, service)| state.or_else(|| by_name.remove(&service.name))).collect()
}
