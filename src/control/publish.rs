//! Builds the next snapshot from the services that may have changed.

use super::{Control, Notice};
use crate::snapshot::{ServiceSnapshot, SlotMoves, Snapshot};
use rayon::prelude::*;
use std::{collections::HashMap, sync::Arc, time::Instant};

impl Control {
    /// Returns a new snapshot, or `None` if nothing in it would differ from the last one.
    pub fn publish(&mut self, now: Instant) -> Option<Arc<Snapshot>> {
        if self.needs_reconcile {
            self.reconcile(now);
        }
        let (mut drafts, mut requests) = (Vec::new(), Vec::new());
        for service in self.services.iter_mut().filter(|s| s.due.is_some_and(|due| due <= now)) {
            let (draft, request) = service.decide(&self.probes, &self.sources, now);
            drafts.push((service, draft, request.is_some()));
            requests.extend(request);
        }
        if !requests.is_empty() {
            let tables = self.tables.get(requests);
            let serving = drafts.iter_mut().filter(|(.., serves)| *serves);
            serving.zip(tables).for_each(|((_, draft, _), table)| draft.table = Some(table));
        }
        drafts.retain(|(service, draft, _)| service.published.as_deref() != Some(draft));
        if drafts.is_empty() && Arc::ptr_eq(&self.config, &self.snapshot.config) {
            return None;
        }

        let changes =
            drafts.iter().map(|(service, draft, _)| (service.published.as_deref(), draft));
        let slot_moves = slot_moves(changes, now);
        for ((service, mut draft, _), moves) in drafts.into_iter().zip(slot_moves) {
            let refusing = |service: &ServiceSnapshot| service.table.is_none() && !service.starting;
            if refusing(&draft) && !service.published.as_deref().is_some_and(refusing) {
                let text = format!("service {:?} has no backend for new flows", draft.config.name);
                self.notices.push(Notice { warning: true, text });
            }
            let moved = moves.as_deref().map(SlotMoves::slots_moved);
            if moved != Some(0) {
                draft.last_moves = moves;
            }
            service.slots_moved += moved.unwrap_or(0);
            draft.slots_moved = service.slots_moved;
            service.published = Some(Arc::new(draft));
        }
        self.snapshot = Arc::new(Snapshot {
            generation: self.snapshot.generation + 1,
            config: self.config.clone(),
            services: self.services.iter().filter_map(|s| s.published.clone()).collect(),
        });
        Some(self.snapshot.clone())
    }
}

/// For each change, the slots that go to another backend. Services that share their old and new
/// tables share the result.
fn slot_moves<'a>(
    changes: impl Iterator<Item = (Option<&'a ServiceSnapshot>, &'a ServiceSnapshot)>,
    now: Instant,
) -> Vec<Option<Arc<SlotMoves>>> {
    let table = |service: &ServiceSnapshot| service.table.as_ref().map(|t| Arc::as_ptr(t).addr());
    let mut distinct = HashMap::new();
    let keys: Vec<_> = changes
        .map(|(old, new)| {
            let old = old.filter(|old| !old.starting)?;
            let key = (table(old)?, table(new)?);
            distinct.insert(key, (old, new));
            Some(key)
        })
        .collect();
    let slot_moves: HashMap<_, _> = distinct
        .into_par_iter()
        .map(|(key, (old, new))| (key, Arc::new(SlotMoves::between(old, new, now))))
        .collect();
    keys.iter().map(|key| key.map(|key| slot_moves[&key].clone())).collect()
}
