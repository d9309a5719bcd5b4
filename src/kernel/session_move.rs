//! Moves NAT's flows to another table while packets go on.
//!
//! 1. [`SessionMove::begin`] copies every flow, and then keeps new flows from opening.
//! 2. Once the packets in flight are done, [`SessionMove::copy_again`] copies what has changed.
//! 3. The caller swaps in the programs that use the new table.
//! 4. Once the old programs are done, [`SessionMove::finish`] merges what they saw last.
//!
//! No flow opens from the end of step 1 to the end of step 4. So both tables know every flow at the
//! swap, no packet is reset as unknown, and no source port is given out twice.

use super::Maps;
use anyhow::ensure;
use maglev_packet::state::{
    Arrays, Map,
    backend::{BackendId, BackendIdentity},
    nat::{self, NatSession},
};
use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};
use xxhash_rust::xxh64::xxh64;

/// If the daemon dies during a move, new flows open again after about this many seconds.
const HOLD: u32 = 3;

pub struct SessionMove {
    from: Arc<Maps>,
    to: Arc<Maps>,
    ids: HashMap<BackendIdentity, BackendId>,
    /// For each row of `from`: a digest of it as last copied, and its flow's row in `to`.
    copied: Vec<(u64, Option<u32>)>,
}

impl SessionMove {
    /// The two sets of arrays must share their backends.
    pub fn begin(from: Arc<Maps>, to: Arc<Maps>) -> Self {
        let ids = (0..BackendId::COUNT as u16).map(BackendId);
        let ids = ids.filter_map(|id| Some((to.backend(id).identity()?, id))).collect();
        let (copied, began) = (vec![(0, None); from.rows(Map::Sessions) as usize], from.now());
        let mut moving = Self { from, to, ids, copied };
        // Flows open and close during this copy, so some may clash. The next copy takes them.
        moving.import(&moving.changed_rows());
        let now = moving.from.now();
        moving.hold_new_flows_until(now + HOLD + 2 * (now - began));
        moving
    }

    /// Fails if the new table has no room for every flow. The old one is then still whole.
    pub fn copy_again(&mut self) -> anyhow::Result<()> {
        let changed = self.changed_rows();
        let stale = changed.iter().filter_map(|&(row, _)| self.copied[row as usize].1.take());
        stale.for_each(|row| nat::forget(&*self.to, row));
        let failed = self.import(&changed);
        ensure!(failed == 0, "{failed} of its flows would not fit");
        Ok(())
    }

    pub fn finish(mut self) {
        if let failed @ 1.. = self.import(&self.changed_rows()) {
            tracing::warn!("{failed} NAT flows were lost in the move to a new table");
        }
    }

    /// The rows that differ from when they were last copied, each with its digest.
    fn changed_rows(&self) -> Vec<(u32, u64)> {
        let rows = self.from.words(Map::Sessions).as_chunks().0.iter().map(NatSession);
        let digest = |session: NatSession| {
            let words = session.0.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
            xxh64(words.as_flattened(), 0)
        };
        let now = self.from.now();
        let digests =
            rows.map(|session| if session.holds_a_port(now) { digest(session) } else { 0 });
        (0..).zip(digests).filter(|&(row, digest)| self.copied[row as usize].0 != digest).collect()
    }

    /// Returns how many of the flows in `rows` could not be imported.
    fn import(&mut self, rows: &[(u32, u64)]) -> usize {
        let (from, to, mut failed) = (self.from.at_this_second(), self.to.at_this_second(), 0);
        for &(row, digest) in rows {
            let flow = nat::export(&from, row);
            let flow = flow.and_then(|flow| Some((flow, *self.ids.get(&flow.backend)?)));
            match flow.map(|(flow, id)| nat::import(&to, &flow, id)).transpose() {
                Ok(new_row) => self.copied[row as usize] = (digest, new_row),
                Err(_) => {
                    self.copied[row as usize] = (0, None);
                    failed += 1;
                }
            }
        }
        failed
    }

    fn hold_new_flows_until(&self, second: u32) {
        self.ids.values().for_each(|&id| self.from.backend(id).hold_new_flows_until(second));
    }
}

impl Drop for SessionMove {
    fn drop(&mut self) {
        self.hold_new_flows_until(0);
    }
}
