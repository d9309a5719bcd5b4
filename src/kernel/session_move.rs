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
use anyhow::{bail, ensure};
use maglev_packet::state::{
    Arrays, Map,
    backend::{BackendId, BackendIdentity},
    nat::{self, ImportError, NatSession},
};
use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};
use xxhash_rust::xxh64::xxh64;

/// If the daemon dies during a move, new flows open again after about this many seconds.
const HOLD: u32 = 3;

const WOULD_NOT_FIT: &str = "NAT's flows, with those that have just ended, would not fit";

pub struct SessionMove {
    from: Arc<Maps>,
    to: Arc<Maps>,
    ids: HashMap<BackendIdentity, BackendId>,
    /// For each row of `from`: a digest of it as last copied, and its flow's row in `to`.
    copied: Vec<(u64, Option<u32>)>,
}

impl SessionMove {
    /// The two sets of arrays must share their backends. Fails if the flows would not fit.
    pub fn begin(from: Arc<Maps>, to: Arc<Maps>) -> anyhow::Result<Self> {
        let ids = (0..BackendId::COUNT as u16).map(BackendId);
        let ids = ids.filter_map(|id| Some((to.backend(id).identity()?, id))).collect();
        let (copied, began) = (vec![(0, None); from.rows(Map::Sessions) as usize], from.now());
        let mut moving = Self { from, to, ids, copied };
        // Flows open and close during this copy, so some may clash. The next copy takes them.
        moving.import(&moving.changed_rows())?;
        let now = moving.from.now();
        moving.hold_new_flows_until(now + HOLD + 2 * (now - began));
        Ok(moving)
    }

    /// Fails if the new table has no room for every flow. The old one is then still whole.
    pub fn copy_again(&mut self) -> anyhow::Result<()> {
        let changed = self.changed_rows();
        let stale = changed.iter().filter_map(|&(row, _)| self.copied[row as usize].1.take());
        stale.for_each(|row| nat::forget(&*self.to, row));
        let clashes = self.import(&changed)?;
        ensure!(clashes == 0, WOULD_NOT_FIT);
        Ok(())
    }

    pub fn finish(mut self) {
        if !self.import(&self.changed_rows()).is_ok_and(|clashes| clashes == 0) {
            tracing::warn!("some NAT flows were lost in the move to a new table");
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

    /// Returns how many of the flows in `rows` clashed with another. It stops if the table is full.
    fn import(&mut self, rows: &[(u32, u64)]) -> anyhow::Result<usize> {
        let (from, to, mut clashes) = (self.from.at_this_second(), self.to.at_this_second(), 0);
        for &(row, digest) in rows {
            let flow = nat::export(&from, row);
            let flow = flow.and_then(|flow| Some((flow, *self.ids.get(&flow.backend)?)));
            self.copied[row as usize] =
                match flow.map(|(flow, id)| nat::import(&to, &flow, id)).transpose() {
                    Ok(new_row) => (digest, new_row),
                    Err(ImportError::Full) => bail!(WOULD_NOT_FIT),
                    Err(ImportError::Clash) => {
                        clashes += 1;
                        (0, None)
                    }
                };
        }
        Ok(clashes)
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
