//! A backend's record: where it is, how packets are wrapped for it, and the next hop towards it.
//!
//! ```text
//!         63           32 31      24  23  22  16 15     0
//!  0..=2 │               the next hop                    │
//!      3 │ idle timeout  │ kept flows │ v6 │ mode │ port │
//!  4..=5 │               its address                     │
//!  6..=7 │   the host's address on the way to it         │
//!  8..=9 │            its service's address              │
//!     10 │   `replies`   │ its service's port, protocol  │
//!     11 │ NAT: where the next search for a port starts  │
//!     12 │ NAT: the second in which no port was free     │
//!     13 │ 1 if its host does not answer at all          │
//!     14 │ NAT: how many ICMP errors it has drawn        │
//!     15 │ NAT: the second until which no flow may open  │
//! ```

use core::sync::atomic::AtomicU64;

use super::maps::{Arrays, Map};
use super::service_address::ServiceAddress;
use super::words::{Bits, HIGH, LOW, Row};
use crate::access::Word;
use crate::wire::{Address, BackendMode, Family, Hop};

/// NAT's lowest source port.
pub const FIRST_PORT: u16 = 1024;

/// Names one backend of one service in tables and flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BackendId(pub u16);

impl BackendId {
    pub const NONE: Self = Self(0);
    /// Not a backend. It is returned in place of one when the flow table must be changed first.
    pub(crate) const NEEDS_UPDATE: Self = Self(1);
    /// The ids below this have no backend: their counters count other things.
    pub const FIRST: Self = Self(32);
    /// One more than the highest id.
    pub const COUNT: u32 = 1 << 15;

    #[inline(always)]
    pub(crate) fn or(self, other: Self) -> Self {
        if self == Self::NONE { other } else { self }
    }

    /// Up to four ids as one word.
    pub fn pack(ids: impl IntoIterator<Item = Self>) -> u64 {
        ids.into_iter().zip(0..4).fold(0, |word, (id, n)| word | u64::from(id.0) << (16 * n))
    }

    #[inline(always)]
    pub fn unpack(word: u64, n: u32) -> Self {
        Self((word >> (16 * (n % 4))) as u16)
    }
}

/// What a backend's id stands for. None of it changes while the id is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendIdentity {
    pub service: ServiceAddress,
    pub address: Address,
    /// 0 keeps the port that the client asked for.
    pub port: u16,
    pub mode: BackendMode,
}

/// Which flows a backend that takes no new ones may keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeptFlows {
    All = 0,
    /// UDP flows and handshakes go elsewhere.
    Connections = 1,
    /// Its connections are reset too.
    Nothing = 2,
}

#[derive(Clone, Copy)]
pub struct BackendRow<'a>(&'a Row<16>);

impl<'a> BackendRow<'a> {
    // The first cache line holds all that direct return reads.
    const HOP: usize = 0;
    const STATE: usize = 3;
    const ADDRESS: usize = 4;
    const SOURCE: usize = 6;
    const SERVICE_ADDRESS: usize = 8;
    const SERVICE: usize = 10;
    const PORT_CURSOR: usize = 11;
    const EXHAUSTED: usize = 12;
    const SILENT: usize = 13;
    const UNREACHABLE: usize = 14;
    const HELD_UNTIL: usize = 15;

    const PORT: Bits = Bits::new(0, 16);
    const MODE: Bits = Bits::new(16, 7);
    const IS_V6: Bits = Bits::new(23, 1);
    const KEPT_FLOWS: Bits = Bits::new(24, 8);
    const IDLE_TIMEOUT: Bits = HIGH;

    #[inline(always)]
    pub fn get(arrays: &'a impl Arrays, id: BackendId) -> Option<Self> {
        arrays.row(Map::Backends, id.0.into()).map(Self)
    }

    /// Gives an unused record to a backend.
    pub fn assign(self, identity: &BackendIdentity) {
        self.release();
        identity.address.store(self.0, Self::ADDRESS);
        identity.service.address.store(self.0, Self::SERVICE_ADDRESS);
        self.0[Self::STATE].set(
            Self::PORT.put(identity.port)
                | Self::MODE.put(identity.mode as u8)
                | Self::IS_V6.put(identity.address.family() == Family::V6),
        );
        self.0[Self::SERVICE].set(identity.service.pack());
    }

    pub fn release(self) {
        self.0.iter().rev().for_each(|word| word.set(0));
    }

    /// Who has this record, if anyone does.
    pub fn identity(self) -> Option<BackendIdentity> {
        (self.0[Self::SERVICE].get() != 0).then(|| BackendIdentity {
            service: self.service(),
            address: self.address(),
            port: self.port(),
            mode: self.mode(),
        })
    }

    pub fn set_hop(self, hop: &Hop) {
        hop.store(self.0, Self::HOP);
    }

    /// Sets where NAT's first search for a source port starts.
    pub fn set_first_port(self, position: u16) {
        self.port_cursor().set((position % (u16::MAX - FIRST_PORT)).into());
    }

    /// Sets the host's address on the way to the backend.
    pub fn set_source(self, source: Address) {
        source.store(self.0, Self::SOURCE);
    }

    pub fn set_kept_flows(self, kept: KeptFlows) {
        self.0[Self::STATE].set(Self::KEPT_FLOWS.replace(self.0[Self::STATE].get(), kept as u8));
    }

    /// Says that the backend's host does not answer at all.
    pub fn set_silent(self, is_silent: bool) {
        self.0[Self::SILENT].set(is_silent.into());
    }

    #[inline(always)]
    pub fn is_silent(self) -> bool {
        self.0[Self::SILENT].get() != 0
    }

    /// How many ICMP errors have said that NAT cannot reach it. It may be too low, as
    /// CPUs do not add to it atomically.
    pub fn unreachable(self) -> u64 {
        self.0[Self::UNREACHABLE].get()
    }

    #[inline(always)]
    pub(crate) fn count_unreachable(self) {
        self.0[Self::UNREACHABLE].set(self.0[Self::UNREACHABLE].get().wrapping_add(1));
    }

    /// Stores a copy of the service's idle timeout, in seconds. Replies do not look the service up.
    pub fn set_idle_timeout(self, seconds: u32) {
        self.0[Self::STATE].set(Self::IDLE_TIMEOUT.replace(self.0[Self::STATE].get(), seconds));
    }

    /// Stores the service's `replies`, or 0 if it has none.
    pub fn set_replies(self, replies: u32) {
        self.0[Self::SERVICE].set(HIGH.replace(self.0[Self::SERVICE].get(), replies));
    }

    #[inline(always)]
    pub(crate) fn replies(self) -> u64 {
        HIGH.of(self.0[Self::SERVICE].get())
    }

    #[inline(always)]
    pub fn hop(self) -> Hop {
        Hop::load(self.0, Self::HOP)
    }

    #[inline(always)]
    pub(crate) fn address(self) -> Address {
        Address::load(self.0, Self::ADDRESS)
    }

    #[inline(always)]
    pub(crate) fn source(self) -> &'a Row<2> {
        &self.0.as_chunks().0[Self::SOURCE / 2]
    }

    #[inline(always)]
    pub fn family(self) -> Family {
        if Self::IS_V6.of(self.0[Self::STATE].get()) == 0 { Family::V4 } else { Family::V6 }
    }

    #[inline(always)]
    pub(crate) fn service(self) -> ServiceAddress {
        let address = Address::load(self.0, Self::SERVICE_ADDRESS);
        ServiceAddress::unpack(address, LOW.of(self.0[Self::SERVICE].get()))
    }

    #[inline(always)]
    pub(crate) fn port(self) -> u16 {
        Self::PORT.of(self.0[Self::STATE].get()) as u16
    }

    #[inline(always)]
    pub(crate) fn mode(self) -> BackendMode {
        BackendMode::from_number(Self::MODE.of(self.0[Self::STATE].get()) as u8)
    }

    #[inline(always)]
    pub fn kept_flows(self) -> KeptFlows {
        match Self::KEPT_FLOWS.of(self.0[Self::STATE].get()) {
            0 => KeptFlows::All,
            1 => KeptFlows::Connections,
            _ => KeptFlows::Nothing,
        }
    }

    #[inline(always)]
    pub fn idle_timeout(self) -> u32 {
        Self::IDLE_TIMEOUT.of(self.0[Self::STATE].get()) as u32
    }

    /// Where NAT's search for a source port starts next.
    #[inline(always)]
    pub(crate) fn port_cursor(self) -> &'a AtomicU64 {
        &self.0[Self::PORT_CURSOR]
    }

    /// The second in which NAT found no source port, if no flow has closed since.
    #[inline(always)]
    pub(crate) fn exhausted(self) -> &'a AtomicU64 {
        &self.0[Self::EXHAUSTED]
    }

    /// Lets the next search for a source port run, since one may have come free.
    #[inline(always)]
    pub(crate) fn note_closed_flow(self) {
        if self.exhausted().get() != 0 {
            self.exhausted().set(0);
        }
    }

    /// Keeps NAT from opening flows on this backend before `second`. 0 lifts that.
    pub fn hold_new_flows_until(self, second: u32) {
        self.0[Self::HELD_UNTIL].set(second.into());
    }

    #[inline(always)]
    pub(crate) fn holds_new_flows(self, now: u32) -> bool {
        self.0[Self::HELD_UNTIL].get() > now.into()
    }
}

/// Whether UDP flows and unfinished handshakes may stay with this backend.
#[inline(always)]
pub(crate) fn is_alive(arrays: &impl Arrays, id: BackendId) -> bool {
    BackendRow::get(arrays, id).is_some_and(|backend| backend.kept_flows() == KeptFlows::All)
}
