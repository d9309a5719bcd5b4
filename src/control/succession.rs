//! Which earlier service each service of a new config continues.

use crate::config::{self, Name};
use std::{collections::HashMap, net::SocketAddr, sync::Arc};

/// An IP protocol's number, and an address.
pub(super) type Listener = (u8, SocketAddr);

pub(super) fn listener(service: &config::Service) -> Listener {
    (service.protocol as u8, service.listen)
}

/// The state that each of `services` takes over from `earlier` ones.
///
/// Flows belong to the address that they came to, so a service continues the one that listened
/// there, whatever its name. Failing that, it continues the one with its name.
pub(super) fn inherit<T>(
    earlier: impl Iterator<Item = (Name, Option<Listener>, T)>,
    services: &[Arc<config::Service>],
) -> Vec<Option<T>> {
    let places: HashMap<_, _> = services.iter().map(|service| listener(service)).zip(0..).collect();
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
