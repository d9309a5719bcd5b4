//! Counters. Each processor has rows of its own, so counting needs no atomic addition.

use core::sync::atomic::AtomicU64;

use crate::backend::Id;
use crate::nat::Side;
use crate::tables::{HIGH, LOW, Map, Row, Word};
use crate::{Reason, Tables};

/// The most ICMP errors that one processor sends in a second.
const ERRORS_PER_SECOND: u64 = 1000;

/// A backend's counters, in the order of their words.
#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    /// From clients. Bytes are those of IP packets.
    PacketsIn,
    BytesIn,
    Flows,
    /// To clients, which only NAT sees.
    PacketsOut,
    BytesOut,
}

/// Something that is counted.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    Backend(Id, Traffic),
    Dropped(Reason),
    /// Packets that went by the table alone because their bucket was full.
    Untracked,
}

impl Counter {
    #[inline(always)]
    fn word(self, tables: &impl Tables, cpu: u32) -> Option<&AtomicU64> {
        let (index, word) = match self {
            Self::Backend(id, traffic) => (id.0, traffic as usize),
            Self::Dropped(reason) => (2 + reason as u16, 0),
            Self::Untracked => (1, 0),
        };
        row(tables, cpu, index)?.get(word)
    }

    #[inline(always)]
    pub(crate) fn add_one(self, tables: &impl Tables) {
        if let Some(word) = self.word(tables, tables.cpu()) {
            add(word, 1);
        }
    }

    fn words(self, tables: &impl Tables) -> impl Iterator<Item = &AtomicU64> {
        (0..).map_while(move |cpu| self.word(tables, cpu))
    }

    /// The sum over all processors.
    pub fn total(self, tables: &impl Tables) -> u64 {
        self.words(tables).map(Word::get).sum()
    }
}

/// Zeroes the counters of an id that no packet can reach.
pub fn reset(tables: &impl Tables, id: Id) {
    (0..).map_while(|cpu| row(tables, cpu, id.0)).flatten().for_each(|word| word.set(0));
}

/// Adds the counters of `from` to those of `into`. No packet can reach either.
pub fn merge(tables: &impl Tables, from: Id, into: Id) {
    let pairs = (0..).map_while(|cpu| row(tables, cpu, from.0).zip(row(tables, cpu, into.0)));
    pairs.flat_map(|(from, into)| from.iter().zip(into)).for_each(|(n, sum)| add(sum, n.get()));
}

#[inline(always)]
fn row(tables: &impl Tables, cpu: u32, index: u16) -> Option<&Row<5>> {
    tables.row(Map::Counters, cpu.wrapping_mul(Id::COUNT).wrapping_add(index.into()))
}

#[inline(always)]
fn add(word: &AtomicU64, amount: u64) {
    word.set(word.get().wrapping_add(amount));
}

/// Counts a packet of `length` bytes from `side`, and a new flow if it `opens` one.
#[inline(always)]
pub(crate) fn carried(tables: &impl Tables, id: Id, side: Side, length: u32, opens: bool) {
    let Some([packets_in, bytes_in, flows, packets_out, bytes_out]) =
        row(tables, tables.cpu(), id.0)
    else {
        return;
    };
    let (packets, bytes) =
        if side == Side::Client { (packets_in, bytes_in) } else { (packets_out, bytes_out) };
    add(packets, 1);
    add(bytes, length.into());
    if opens {
        add(flows, 1);
    }
}

/// Takes one from this second's allowance of ICMP errors, if any is left (RFC 4443 2.4 f).
#[inline(always)]
pub(crate) fn may_send_error(tables: &impl Tables) -> bool {
    let Some([allowance, ..]) = row(tables, tables.cpu(), 0) else { return false };
    let (now, word) = (tables.now(), allowance.get());
    let sent = if HIGH.of(word) == u64::from(now) { LOW.of(word) } else { 0 };
    allowance.set(HIGH.put(now) | LOW.put(sent + 1));
    sent < ERRORS_PER_SECOND
}
