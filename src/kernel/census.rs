//! Counts the flows in the kernel's tables by reading through them, while packets go on.

use super::Maps;
use maglev_packet::{
    Protocol, Tables,
    backend::{Id, Keeps},
    flows, nat,
    tables::Map,
};

pub struct Census {
    /// The second in which the count began.
    pub began: u32,
    /// By id: its entries, and those of them that are open flows.
    counts: Vec<(u32, u32)>,
}

impl Census {
    pub fn take(maps: &Maps) -> Self {
        let (began, mut counts) = (maps.now(), vec![(0, 0); 1 << 16]);
        let mut count = |id: Id, open: bool| {
            let (entries, flows) = &mut counts[usize::from(id.0)];
            *entries += 1;
            *flows += u32::from(open);
        };
        flows::sweep(maps, maps.words(Map::Flows), flows::Overdue::Shorten, &mut count);
        for (_, state) in sessions(maps, began) {
            count(state.backend(), state.phase() != nat::Phase::Closed);
        }
        Self { began, counts }
    }

    /// Whether any entry, even of a closed flow, names `id`.
    pub fn refers_to(&self, id: Id) -> bool {
        self.counts[usize::from(id.0)].0 > 0
    }

    /// The open flows on a backend. Those that it has been relieved of do not count.
    pub fn live(&self, maps: &Maps, id: Id) -> u64 {
        let record = maps.backend(id);
        let is_tcp = record.identity().is_some_and(|i| i.service.protocol == Protocol::Tcp as u8);
        match record.keeps() {
            Keeps::Connections if !is_tcp => 0,
            Keeps::Nothing => 0,
            _ => self.counts[usize::from(id.0)].1.into(),
        }
    }

    /// The open flows of all backends.
    pub fn total(&self) -> u64 {
        self.counts.iter().map(|&(_, flows)| u64::from(flows)).sum()
    }
}

/// The NAT sessions that have not expired.
pub fn sessions(maps: &Maps, now: u32) -> impl Iterator<Item = (nat::Session<'_>, nat::State)> {
    let rows = maps.words(Map::Sessions).as_chunks().0.iter().map(nat::Session);
    rows.map(|session| (session, session.state())).filter(move |(_, state)| state.left(now) > 0)
}
