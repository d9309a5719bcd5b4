//! Overrides: changes that the operator has made by command. They take precedence over the file.

use super::backend_list::{BackendList, ListedBackend};
use crate::config::{BackendConfig, Name, ServiceConfig, limits};
use maglev_api::{Action, BackendCommand, Override};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// By service, then by backend. An override is kept when its backend leaves the file, and applies
/// again if the backend returns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides(BTreeMap<Name, BTreeMap<Name, Override>>);

fn check(command: &BackendCommand) -> Result<(), String> {
    let adds = command.action == Action::Add;
    match command.weight {
        _ if !adds && (command.name.is_some() || command.backup) => {
            Err("only `add` takes a name or marks a backup".into())
        }
        None if command.action == Action::Weight => Err("`weight` needs the new weight".into()),
        Some(_) if !adds && command.action != Action::Weight => {
            Err("only `add` and `weight` take a weight".into())
        }
        Some(weight) if weight > limits::WEIGHT => {
            Err(format!("a weight is from 0 to {}", limits::WEIGHT))
        }
        _ => Ok(()),
    }
}

impl Overrides {
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Name, &Override)> {
        let services = self.0.iter();
        services.flat_map(|(service, all)| all.iter().map(move |(name, o)| (service, name, o)))
    }

    pub fn of(&self, service: &str) -> &BTreeMap<Name, Override> {
        static NONE: BTreeMap<Name, Override> = BTreeMap::new();
        self.0.get(service).unwrap_or(&NONE)
    }

    /// Drops an override. Returns whether there was one.
    pub(super) fn reset(&mut self, service: &str, backend: &str) -> bool {
        let found = self.0.get_mut(service).and_then(|all| all.remove(backend)).is_some();
        self.0.retain(|_, all| !all.is_empty());
        found
    }

    /// Records a command about `service`, and returns the name of the backend that it concerns.
    pub(super) fn apply(
        &mut self,
        command: &BackendCommand,
        service: &ServiceConfig,
        list: &BackendList,
    ) -> Result<Name, String> {
        check(command)?;
        let all = self.of(&service.name);
        let current = |entry: &ListedBackend| Override {
            address: entry.backend.target.name(),
            ..entry.overridden_as.as_ref().map(|key| all[key].clone()).unwrap_or_default()
        };
        let (entry, name, change) = if command.action == Action::Add {
            added_override(command, service, list, current)?
        } else {
            let entry = list.find(service, &command.backend).ok_or_else(|| {
                format!("service {:?} has no backend {:?}", service.name, command.backend)
            })?;
            let change = changed_override(command, entry, list, current(entry))?;
            (Some(entry), entry.backend.name.clone(), change)
        };
        if let Some(key) = entry.and_then(|entry| entry.overridden_as.as_ref()) {
            self.reset(&service.name, key);
        }
        if change.added || change.removed || change.drained || change.weight.is_some() {
            self.0.entry(service.name.clone()).or_default().insert(name.clone(), change);
        }
        Ok(name)
    }
}

/// The override for an `add`, with the backend's name, and its entry if it had been removed.
fn added_override<'a>(
    command: &BackendCommand,
    service: &ServiceConfig,
    list: &'a BackendList,
    current: impl Fn(&ListedBackend) -> Override,
) -> Result<(Option<&'a ListedBackend>, Name, Override), String> {
    let backend =
        BackendConfig::named(service.target(command.backend.trim())?, command.name.as_deref())?;
    let clashes = |entry: &&ListedBackend| {
        entry.backend.name == backend.name || entry.backend.target == backend.target
    };
    if let Some(entry) = list.entries.iter().find(clashes) {
        let (name, old) = (entry.backend.name.clone(), current(entry));
        if old.removed && entry.backend.target == backend.target {
            let weight = command.weight.or(old.weight);
            return Ok((Some(entry), name, Override { removed: false, weight, ..old }));
        }
        let target = entry.backend.target.name();
        return Err(format!(
            "service {:?} already has backend {name:?}, at {target}",
            service.name
        ));
    }
    let (address, weight, backup) = (backend.target.name(), command.weight, command.backup);
    Ok((
        None,
        backend.name,
        Override { address, added: true, weight, backup, ..Override::default() },
    ))
}

fn changed_override(
    command: &BackendCommand,
    entry: &ListedBackend,
    list: &BackendList,
    old: Override,
) -> Result<Override, String> {
    Ok(match command.action {
        Action::Remove if entry.by_command => Override::default(),
        Action::Remove => Override { removed: true, ..old },
        Action::Drain => Override { drained: true, ..old },
        Action::Weight => Override { weight: command.weight, ..old },
        Action::Enable => {
            if let Some(host) = list.source_of(entry).filter(|host| host.drained || host.removed) {
                return Err(format!("all of {} is out of service: enable that", host.backend.name));
            }
            let weight = old.weight.filter(|&weight| weight > 0);
            let weight = weight.or((entry.listed_weight == 0).then_some(1));
            Override { drained: false, removed: false, weight, ..old }
        }
        Action::Add | Action::Reset => Override::default(),
    })
}
