//! Counters. Each CPU has rows of its own, so counting needs no atomic addition.
//!
//! | Map | Row, within a CPU's rows | Words |
//! |---|---|---|
//! | Counters | 0 | The second (high half), and the ICMP errors sent in it (low half) |
//! | | 1 | Untracked packets |
//! | | 2 and up, by [`Reason`] | Drops of all services together |
//! | | A [`BackendId`] | One for each [`BackendCounter`] |
//! | ServiceDrops | A service's number | One for each [`Reason`] |

use core::sync::atomic::AtomicU64;

use super::backend::BackendId;
use super::maps::{Arrays, Map};
use super::words::{HIGH, LOW, Row};
use crate::access::{Word, opaque};
use crate::state::nat::Side;
use crate::verdict::Reason;

/// One more than the highest number of a service. Number 0 stands for no service.
pub const SERVICE_NUMBERS: u32 = 4097;

const _: () = assert!(Reason::ALL.len() <= Map::ServiceDrops.words());

/// The most ICMP errors that one CPU sends in a second.
const ERRORS_PER_SECOND: u64 = 1000;

/// A backend's counters, in the order of their words.
#[derive(Clone, Copy, Debug)]
pub enum BackendCounter {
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
    Backend(BackendId, BackendCounter),
    Dropped(Reason),
    /// The drops of the service with this number.
    ServiceDropped(u16, Reason),
    /// Packets that went by the table alone because their bucket was full.
    Untracked,
}

impl Counter {
    #[inline(always)]
    fn word(self, arrays: &impl Arrays, cpu: u32) -> Option<&AtomicU64> {
        let (index, word) = match self {
            Self::Backend(id, traffic) => (id.0, traffic as usize),
            Self::Dropped(reason) => (2 + reason as u16, 0),
            Self::Untracked => (1, 0),
            Self::ServiceDropped(number, reason) => {
                // The verifier needs the check of the index, which the compiler would leave out.
                return service_row(arrays, cpu, number)?.get(opaque(reason as usize));
            }
        };
        row(arrays, cpu, index)?.get(word)
    }

    #[inline(always)]
    pub(crate) fn add_one(self, arrays: &impl Arrays) {
        if let Some(word) = self.word(arrays, arrays.cpu()) {
            add(word, 1);
        }
    }

    fn words(self, arrays: &impl Arrays) -> impl Iterator<Item = &AtomicU64> {
        (0..).map_while(move |cpu| self.word(arrays, cpu))
    }

    /// The sum over all CPUs.
    pub fn total(self, arrays: &impl Arrays) -> u64 {
        self.words(arrays).map(Word::get).sum()
    }
}

/// Zeroes the counters of an id that no packet can reach.
pub fn reset(arrays: &impl Arrays, id: BackendId) {
    (0..).map_while(|cpu| row(arrays, cpu, id.0)).flatten().for_each(|word| word.set(0));
}

/// Zeroes the drops of a service's number, before it is given to another service.
pub fn reset_service(arrays: &impl Arrays, number: u16) {
    (0..).map_while(|cpu| service_row(arrays, cpu, number)).flatten().for_each(|word| word.set(0));
}

/// Adds the counters of `from` to those of `into`. No packet can reach either.
pub fn merge(arrays: &impl Arrays, from: BackendId, into: BackendId) {
    let pairs = (0..).map_while(|cpu| row(arrays, cpu, from.0).zip(row(arrays, cpu, into.0)));
    pairs.flat_map(|(from, into)| from.iter().zip(into)).for_each(|(n, sum)| add(sum, n.get()));
}

#[inline(always)]
fn row(arrays: &impl Arrays, cpu: u32, index: u16) -> Option<&Row<5>> {
    arrays.row(Map::Counters, cpu.wrapping_mul(BackendId::COUNT).wrapping_add(index.into()))
}

#[inline(always)]
fn service_row(arrays: &impl Arrays, cpu: u32, number: u16) -> Option<&Row<16>> {
    arrays.row(Map::ServiceDrops, cpu.wrapping_mul(SERVICE_NUMBERS).wrapping_add(number.into()))
}

/// Counts a drop, in the total and for the service with this `number`.
#[inline(always)]
pub(crate) fn dropped(arrays: &impl Arrays, number: u16, reason: Reason) {
    Counter::Dropped(reason).add_one(arrays);
    Counter::ServiceDropped(number, reason).add_one(arrays);
}

#[inline(always)]
fn add(word: &AtomicU64, amount: u64) {
    word.set(word.get().wrapping_add(amount));
}

/// Counts a packet of `length` bytes from `side`, and a new flow if it `opens` one.
#[inline(always)]
pub(crate) fn carried(arrays: &impl Arrays, id: BackendId, side: Side, length: u32, opens: bool) {
    let Some([packets_in, bytes_in, flows, packets_out, bytes_out]) =
        row(arrays, arrays.cpu(), id.0)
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
pub(crate) fn may_send_error(arrays: &impl Arrays) -> bool {
    let Some([allowance, ..]) = row(arrays, arrays.cpu(), 0) else { return false };
    let (now, word) = (arrays.now(), allowance.get());
    let sent = if HIGH.of(word) == u64::from(now) { LOW.of(word) } else { 0 };
    allowance.set(HIGH.put(now) | LOW.put(sent + 1));
    sent < ERRORS_PER_SECOND
}
