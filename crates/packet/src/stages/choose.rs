//! Chooses the backend for a packet under direct return.
//!
//! # The flow table's rule
//!
//! A flow goes to the backend in its entry of the flow table. With no entry, it goes to the owner
//! of its slot and gets an entry. SYNs are the exception, so that a SYN flood costs little:
//!
//! | Packet | In a slot that is not marked | In a marked slot |
//! |---|---|---|
//! | A SYN | Goes to the owner. The table is not touched. | Goes to the owner, and is recorded. |
//! | Any other, with no entry | Goes to the owner, and is recorded. | The same, but during the window it goes to the earlier owner. |
//!
//! Skipping the table for a SYN could break a connection in two ways.
//!
//! 1. An older connection from the same port has left an entry that names another backend. The SYN
//!    would go to the owner, and the ACK to that backend. So a slot is *marked* when it changes
//!    owner, and stays marked while any entry can disagree with it: each packet that follows such
//!    an entry extends the mark. In a marked slot the SYN is recorded, which replaces the old entry.
//! 2. The slot changes owner between the SYN and the ACK. That ACK has no entry, while the ACK of
//!    any later SYN has one, because the slot is marked by then. So for a *window* of a minute
//!    after the mark begins, a packet with no entry goes to whoever owned the slot before the mark.
//!
//! A resent SYN must reach the backend that got the first one, whose answer may still arrive. So
//! every SYN is also noted in a small filter of [recent packets](crate::state::recent).
//!
//! Under second chance there are no entries. A mark then lasts a few seconds, and serves only to
//! find resent SYNs.

use core::sync::atomic::AtomicU64;

use super::flow::PacketFlow;
use crate::access::steps;
use crate::state::backend::{BackendId, BackendRow, KeptFlows, is_alive};
use crate::state::chain::Chain;
use crate::state::counters::{BackendCounter, Counter};
use crate::state::flows::{Bucket, FlowEntry, FlowPhase};
use crate::state::history::History;
use crate::state::recent::RecentPacket;
use crate::state::service::{Flags, OwnedSlot};
use crate::state::{Arrays, Map, allow, chain, directory, flows, history, recent};
use crate::wire::header::tcp;
use crate::wire::parse::PacketKind;

impl PacketFlow<'_> {
    #[inline(always)]
    fn is_tracked(&self) -> bool {
        self.service.flags().has(Flags::TRACKING)
    }

    /// Whether the packet goes by its flow's entry, if there is one.
    #[inline(always)]
    pub fn needs_entry(&self) -> bool {
        self.is_tracked() && !self.packet.is_syn()
    }

    /// As under NAT and the proxy, a flow that is open goes on whatever `allow` says now.
    #[inline(never)]
    pub fn is_allowed(&self, arrays: &impl Arrays) -> bool {
        allow::allows(arrays, self.service, &self.packet.tuple.source)
            || self.needs_entry() && self.known(arrays, arrays.now()).is_some()
    }

    /// After a clean exit: whether this packet is of a flow that was open, as far as is known.
    #[inline(never)]
    pub fn was_open(&self, arrays: &impl Arrays) -> bool {
        let now = arrays.now();
        // A TCP packet with no entry may finish a handshake from before the exit. But if the host
        // holds the address, it may be of the host's own connection, so the host gets it.
        let is_doubtful = self.needs_entry() && self.service.flags().has(Flags::LOCAL);
        self.needs_entry() && self.known(arrays, now).is_some()
            || self.packet.tuple.is_tcp()
                && !(self.packet.is_syn() || is_doubtful || self.root.is_paused(now))
    }

    /// The backend for this packet, or none if no backend takes new flows.
    #[inline(always)]
    pub fn backend(&self, arrays: &impl Arrays) -> BackendId {
        #[inline(never)]
        fn without_update(flow: &PacketFlow, arrays: &impl Arrays) -> BackendId {
            flow.without_update(arrays).map_or(BackendId::NEEDS_UPDATE, |slot| slot.owner)
        }
        let id = match without_update(self, arrays) {
            BackendId::NEEDS_UPDATE if self.packet.is_syn() => self.open_in_marked_slot(arrays),
            BackendId::NEEDS_UPDATE if arrays.has(Map::Flows) => self.follow(arrays),
            BackendId::NEEDS_UPDATE => BackendId::NONE,
            id => id,
        };
        // Under second chance, open flows go on while no backend takes new ones.
        if id == BackendId::NONE && self.service.chains() != 0 && !self.packet.is_syn() {
            return self.in_chain(arrays, self.slot(arrays).index, 0);
        }
        id
    }

    /// The backend for this packet, if the flow table needs no change for it. For a flow that has
    /// an entry the slot is not computed, and its index is given as 0.
    #[inline(always)]
    pub fn without_update(&self, arrays: &impl Arrays) -> Option<OwnedSlot> {
        let packet = self.packet;
        if self.needs_entry() {
            let (_, entry) = self.bucket(arrays)?.find()?;
            let is_enough = entry.is_up_to_date(arrays.now(), self.service.idle_timeout())
                && !packet.has(tcp::FIN | tcp::RST)
                && (packet.tuple.is_tcp() || is_alive(arrays, entry.backend()));
            return is_enough.then(|| OwnedSlot { index: 0, owner: entry.backend() });
        }
        let slot = self.service.slot(arrays, &packet.tuple, packet.family);
        if packet.is_syn() && (self.is_tracked() || self.service.chains() != 0) {
            let (history, now) = (History::of(arrays, self.service, slot.index), arrays.now());
            if history.is_some_and(|history| history.is_marked(now)) {
                return None;
            }
            RecentPacket::syn(&packet.tuple, packet.sequence, slot.owner).remember(arrays, now);
        }
        Some(slot)
    }

    /// Chooses for a SYN whose slot may have moved since it was first sent, and records it. That
    /// also replaces the entry of an older connection from the same port.
    #[inline(never)]
    fn open_in_marked_slot(&self, arrays: &impl Arrays) -> BackendId {
        let (slot, now) = (self.slot(arrays), arrays.now());
        // The first backend's SYN-ACK may still arrive, so a SYN that is resent follows the first.
        let first = self.first_choice(arrays, slot.index);
        let is_gone = BackendRow::get(arrays, first)
            .is_none_or(|first| first.kept_flows() == KeptFlows::Nothing || first.is_silent());
        let mut id = if is_gone { slot.owner } else { first.or(slot.owner) };
        if id != BackendId::NONE
            && self.is_tracked()
            && !self.record(arrays, id, FlowPhase::Opening, now)
        {
            id = self.earlier_owner(arrays, now).or(slot.owner);
        }
        // A SYN to a removed or failing backend is not noted again, so that later ones leave it.
        if id == slot.owner || is_alive(arrays, id) {
            RecentPacket::syn(&self.packet.tuple, self.packet.sequence, id).remember(arrays, now);
        }
        id
    }

    /// The backend that this SYN went to before, if it is being resent.
    #[inline(never)]
    fn first_choice(&self, arrays: &impl Arrays, slot: u32) -> BackendId {
        let (now, sequence) = (arrays.now(), self.packet.sequence);
        if !self.is_tracked() {
            let mut ids = steps(chain::MAX_LEN).map(|n| self.in_chain(arrays, slot, n));
            return ids.find(|&id| self.sent_syn(arrays, sequence, id)).unwrap_or(BackendId::NONE);
        }
        let id = match self.known(arrays, now) {
            Some((_, entry)) if entry.phase() == FlowPhase::Opening => entry.backend(),
            // A SYN from before the mark is remembered only for the start of the window.
            _ => self.earlier_owner(arrays, now + history::WINDOW - recent::SPAN - 1),
        };
        if self.sent_syn(arrays, sequence, id) { id } else { BackendId::NONE }
    }

    /// The `n`th backend of a slot's chain, or none.
    #[inline(never)]
    fn in_chain(&self, arrays: &impl Arrays, slot: u32, n: usize) -> BackendId {
        Chain::of(arrays, self.service.chains(), slot).get(n)
    }

    /// Whether the flow's SYN with this sequence number lately went to `backend`.
    #[inline(always)]
    fn sent_syn(&self, arrays: &impl Arrays, sequence: u32, backend: BackendId) -> bool {
        backend != BackendId::NONE
            && RecentPacket::syn(&self.packet.tuple, sequence, backend).is_remembered(arrays)
    }

    /// Handles a packet, other than a SYN, whose entry is missing or must be changed.
    #[inline(never)]
    fn follow(&self, arrays: &impl Arrays) -> BackendId {
        let (packet, slot, now) = (self.packet, self.slot(arrays), arrays.now());
        let (known, idle_timeout) = (self.known(arrays, now), self.service.idle_timeout());
        let backend = match known {
            Some((_, entry)) => entry.backend(),
            None => self.without_entry(arrays, slot.owner),
        };
        if packet.kind == PacketKind::Error || backend == BackendId::NONE {
            return backend;
        }
        let before = known.map_or(FlowPhase::Opening, |(_, entry)| entry.phase());
        let phase = self.next_phase(arrays, backend, before, known.is_some());
        if let Some((place, entry)) = known {
            let renewed = FlowEntry::new(self.key, backend, phase, now, idle_timeout);
            flows::update(arrays, place, entry, renewed);
        } else if packet.has(tcp::RST) {
            return backend;
        } else if self.record(arrays, backend, phase, now) && !packet.tuple.is_tcp() {
            Counter::Backend(backend, BackendCounter::Flows).add_one(arrays);
        }
        if backend != slot.owner
            && let Some(history) = History::of(arrays, self.service, slot.index)
        {
            history.mark(arrays, now, idle_timeout);
        }
        backend
    }

    /// The backend of a flow that has no entry, in a slot that has this `owner`.
    #[inline(never)]
    fn without_entry(&self, arrays: &impl Arrays, owner: BackendId) -> BackendId {
        let (earlier, syn) =
            (self.earlier_owner(arrays, arrays.now()), self.packet.sequence.wrapping_sub(1));
        // A flood may have pushed out the entry of a SYN that came after the mark.
        let is_owners = earlier == BackendId::NONE
            || self.sent_syn(arrays, syn, owner) && !self.sent_syn(arrays, syn, earlier);
        if is_owners { owner } else { earlier }
    }

    #[inline(never)]
    fn next_phase(
        &self,
        arrays: &impl Arrays,
        backend: BackendId,
        before: FlowPhase,
        is_known: bool,
    ) -> FlowPhase {
        let packet = self.packet;
        let fin = |less| RecentPacket::fin(&packet.tuple, packet.acknowledged.wrapping_sub(less));
        if packet.has(tcp::RST) {
            return FlowPhase::Closed;
        }
        if packet.has(tcp::FIN) {
            fin(0).remember(arrays, arrays.now());
            return if before == FlowPhase::Receiving { before } else { FlowPhase::Finishing };
        }
        if before.is_closing() {
            // The client acknowledges one more than its FIN did. That is the backend's own FIN.
            if fin(1).is_remembered(arrays) {
                return FlowPhase::Closed;
            }
            // The FIN has overtaken this packet.
            if fin(0).is_remembered(arrays) {
                return before;
            }
        }
        let completes_handshake = || {
            packet.tuple.is_tcp() && self.sent_syn(arrays, packet.sequence.wrapping_sub(1), backend)
        };
        match before {
            _ if is_known && !before.is_closing() || completes_handshake() => {
                FlowPhase::Established
            }
            // Data means that the port is in use again.
            FlowPhase::Closed if packet.length != packet.headers_len() => FlowPhase::Established,
            _ if is_known => FlowPhase::Receiving,
            _ => FlowPhase::Single,
        }
    }

    /// The flow's entry, if it is still to be followed.
    #[inline(always)]
    fn known<'t>(&self, arrays: &'t impl Arrays, now: u32) -> Option<(&'t AtomicU64, FlowEntry)> {
        self.bucket(arrays)?.find().filter(|(_, entry)| {
            entry.left(now) > 0 && (self.packet.tuple.is_tcp() || is_alive(arrays, entry.backend()))
        })
    }

    /// Who owned this TCP flow's slot before it was marked, if its window is open at `time`.
    #[inline(never)]
    fn earlier_owner(&self, arrays: &impl Arrays, time: u32) -> BackendId {
        if !self.packet.tuple.is_tcp() {
            return BackendId::NONE;
        }
        let has_earlier = self.service.flags().has(Flags::EARLIER);
        let extras = if has_earlier { directory::extras(arrays, self.service) } else { None };
        let earlier = extras.filter(|extras| extras.until() > time);
        let service = earlier.unwrap_or(self.service);
        let slot = service.slot_of(arrays, self.packet);
        let previous =
            History::of(arrays, service, slot.index).map_or(BackendId::NONE, |h| h.previous(time));
        if earlier.is_some() { previous.or(slot.owner) } else { previous }
    }

    #[inline(always)]
    fn record(&self, arrays: &impl Arrays, backend: BackendId, phase: FlowPhase, now: u32) -> bool {
        let idle_timeout = self.service.idle_timeout();
        let entry = FlowEntry::new(self.key, backend, phase, now, idle_timeout);
        let recorded =
            self.bucket(arrays).is_some_and(|b| b.record(arrays, entry, now, idle_timeout));
        if !recorded {
            Counter::Untracked.add_one(arrays);
        }
        recorded
    }

    #[inline(always)]
    fn bucket<'t>(&self, arrays: &'t impl Arrays) -> Option<Bucket<'t>> {
        arrays.has(Map::Flows).then(|| Bucket::of(arrays, self.key))?
    }
}
