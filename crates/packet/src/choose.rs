//! Chooses the backend for a packet under direct return: the flow's own if it is known, else
//! the owner of its slot.

use core::sync::atomic::AtomicU64;

use crate::access::steps;
use crate::backend::{Backend, Id, Keeps, is_alive};
use crate::chain::{self, Chain};
use crate::counters::{Counter, Traffic};
use crate::flows::{self, Bucket, Entry, Phase};
use crate::history::{self, History};
use crate::parse::{Kind, Packet};
use crate::recent::{self, Event};
use crate::service::{self, Directory, Flags, Service, Slot};
use crate::tables::Root;
use crate::wire::tcp;
use crate::{Tables, Tuple, allow, nat};

/// One packet's flow, and where to look it up.
pub(crate) struct Flow<'a> {
    pub packet: &'a Packet,
    pub service: Service<'a>,
    pub root: Root<'a>,
    pub key: u64,
}

impl<'a> Flow<'a> {
    /// The flow of `packet`, if it is for a service.
    #[inline(always)]
    pub fn of(tables: &'a impl Tables, packet: &'a Packet) -> Option<Self> {
        let root = tables.root()?;
        let service = Directory::published(root).find(tables, &packet.tuple)?;
        Some(Self { packet, service, root, key: packet.tuple.key(root.secret(), packet.family) })
    }

    /// As [`Self::of`], for rare paths, which share one copy of the search.
    #[inline(always)]
    pub fn apart(tables: &'a impl Tables, packet: &'a Packet) -> Option<Self> {
        #[inline(never)]
        fn key(root: Root, packet: &Packet) -> u64 {
            packet.tuple.key(root.secret(), packet.family)
        }
        let (service, root) = (service::find(tables, &packet.tuple)?, tables.root()?);
        Some(Self { packet, service, root, key: key(root, packet) })
    }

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
    pub fn is_allowed(&self, tables: &impl Tables) -> bool {
        allow::allows(tables, self.service, &self.packet.tuple.source)
            || self.needs_entry() && self.known(tables, tables.now()).is_some()
    }

    /// After a clean exit: whether this packet is of a flow that was open, as far as is known.
    #[inline(never)]
    pub fn was_open(&self, tables: &impl Tables) -> bool {
        let now = tables.now();
        // A flow with no entry may be a handshake, unless the host may have taken it since.
        let is_doubtful = self.needs_entry() && self.service.flags().has(Flags::LOCAL);
        self.needs_entry() && self.known(tables, now).is_some()
            || self.packet.tuple.is_tcp()
                && !(self.packet.is_syn() || is_doubtful || self.root.is_paused(now))
    }

    /// The backend for this packet, or none if no backend takes new flows.
    #[inline(always)]
    pub fn backend(&self, tables: &impl Tables) -> Id {
        #[inline(never)]
        fn settled(flow: &Flow, tables: &impl Tables) -> Id {
            flow.settled(tables).map_or(Id::UNSETTLED, |slot| slot.owner)
        }
        match settled(self, tables) {
            Id::UNSETTLED if self.packet.is_syn() => self.open_in_marked_slot(tables),
            Id::UNSETTLED => self.follow(tables),
            id => id,
        }
    }

    /// The backend for this packet, if the flow table needs no change for it. A known flow has
    /// no need of its slot's index, which is then 0.
    #[inline(always)]
    pub fn settled(&self, tables: &impl Tables) -> Option<Slot> {
        let packet = self.packet;
        if self.needs_entry() {
            let (_, entry) = self.bucket(tables)?.find()?;
            let settled = entry.is_settled(tables.now(), self.service.idle_timeout())
                && !packet.has(tcp::FIN | tcp::RST)
                && (packet.tuple.is_tcp() || is_alive(tables, entry.backend()));
            return settled.then(|| Slot { index: 0, owner: entry.backend() });
        }
        let slot = self.service.slot(tables, &packet.tuple, packet.family);
        if packet.is_syn() && (self.is_tracked() || self.service.chains() != 0) {
            let (history, now) = (History::of(tables, self.service, slot.index), tables.now());
            if history.is_some_and(|history| history.is_marked(now)) {
                return None;
            }
            Event::syn(&packet.tuple, packet.sequence, slot.owner).remember(tables, now);
        }
        Some(slot)
    }

    /// Chooses for a SYN whose slot may have moved since it was first sent, and records it. That
    /// also replaces the entry of an older connection from the same port.
    #[inline(never)]
    fn open_in_marked_slot(&self, tables: &impl Tables) -> Id {
        let (slot, now) = (self.slot_apart(tables), tables.now());
        // The first backend's SYN-ACK may still arrive, so a SYN that is resent follows the first.
        let first = self.first_choice(tables, slot.index);
        let is_gone = Backend::get(tables, first)
            .is_none_or(|first| first.keeps() == Keeps::Nothing || first.is_silent());
        let mut id = if is_gone { slot.owner } else { first.or(slot.owner) };
        if id != Id::NONE && self.is_tracked() && !self.record(tables, id, Phase::Opening, now) {
            id = self.guess(tables, now).or(slot.owner);
        }
        // A backend that may be gone is forgotten in time, and the next SYN goes elsewhere.
        if id == slot.owner || is_alive(tables, id) {
            Event::syn(&self.packet.tuple, self.packet.sequence, id).remember(tables, now);
        }
        id
    }

    /// The backend that this SYN went to before, if it is being resent.
    #[inline(never)]
    fn first_choice(&self, tables: &impl Tables, slot: u32) -> Id {
        let (now, sequence) = (tables.now(), self.packet.sequence);
        if !self.is_tracked() {
            let mut ids = steps(chain::MAX_LEN).map(|n| self.in_chain(tables, slot, n));
            return ids.find(|&id| self.sent_syn(tables, sequence, id)).unwrap_or(Id::NONE);
        }
        let id = match self.known(tables, now) {
            Some((_, entry)) if entry.phase() == Phase::Opening => entry.backend(),
            // A SYN from before the mark is remembered only for the start of the window.
            _ => self.guess(tables, now + history::WINDOW - recent::SPAN - 1),
        };
        if self.sent_syn(tables, sequence, id) { id } else { Id::NONE }
    }

    /// The `n`th backend of a slot's chain, or none.
    #[inline(never)]
    pub fn in_chain(&self, tables: &impl Tables, slot: u32, n: usize) -> Id {
        Chain::of(tables, self.service.chains(), slot).get(n)
    }

    /// Whether the flow's SYN with this sequence number lately went to `backend`.
    #[inline(always)]
    fn sent_syn(&self, tables: &impl Tables, sequence: u32, backend: Id) -> bool {
        backend != Id::NONE
            && Event::syn(&self.packet.tuple, sequence, backend).is_remembered(tables)
    }

    /// Handles any packet but a SYN that changes the flow table, or finds nothing there.
    #[inline(never)]
    fn follow(&self, tables: &impl Tables) -> Id {
        let (packet, slot, now) = (self.packet, self.slot_apart(tables), tables.now());
        let (known, idle_timeout) = (self.known(tables, now), self.service.idle_timeout());
        let backend = match known {
            Some((_, entry)) => entry.backend(),
            None => self.newcomer(tables, slot.owner),
        };
        if packet.kind == Kind::Error || backend == Id::NONE {
            return backend;
        }
        let before = known.map_or(Phase::Opening, |(_, entry)| entry.phase());
        let phase = self.next_phase(tables, backend, before, known.is_some());
        if let Some((place, entry)) = known {
            let renewed = Entry::new(self.key, backend, phase, now, idle_timeout);
            flows::update(tables, place, entry, renewed);
        } else if packet.has(tcp::RST) {
            return backend;
        } else if self.record(tables, backend, phase, now) && !packet.tuple.is_tcp() {
            Counter::Backend(backend, Traffic::Flows).add_one(tables);
        }
        if backend != slot.owner
            && let Some(history) = History::of(tables, self.service, slot.index)
        {
            history.mark(tables, now, idle_timeout);
        }
        backend
    }

    /// The backend of a flow that has no entry, in a slot that has this `owner`.
    #[inline(never)]
    fn newcomer(&self, tables: &impl Tables, owner: Id) -> Id {
        let (guess, syn) = (self.guess(tables, tables.now()), self.packet.sequence.wrapping_sub(1));
        // A flood may have pushed out the entry of a SYN that came after the mark.
        let is_owners = guess == Id::NONE
            || self.sent_syn(tables, syn, owner) && !self.sent_syn(tables, syn, guess);
        if is_owners { owner } else { guess }
    }

    #[inline(never)]
    fn next_phase(
        &self,
        tables: &impl Tables,
        backend: Id,
        before: Phase,
        is_known: bool,
    ) -> Phase {
        let packet = self.packet;
        let fin = |less| Event::fin(&packet.tuple, packet.acknowledged.wrapping_sub(less));
        if packet.has(tcp::RST) {
            return Phase::Closed;
        }
        if packet.has(tcp::FIN) {
            fin(0).remember(tables, tables.now());
            return if before == Phase::Receiving { before } else { Phase::Finishing };
        }
        if before.is_closing() {
            // One more than the FIN acknowledged is the backend's own FIN, with no data.
            if fin(1).is_remembered(tables) {
                return Phase::Closed;
            }
            // The FIN has overtaken this packet.
            if fin(0).is_remembered(tables) {
                return before;
            }
        }
        let completes_handshake = || {
            packet.tuple.is_tcp() && self.sent_syn(tables, packet.sequence.wrapping_sub(1), backend)
        };
        match before {
            _ if is_known && !before.is_closing() || completes_handshake() => Phase::Established,
            // Data means that the port is in use again.
            Phase::Closed if packet.length != packet.headers_len() => Phase::Established,
            _ if is_known => Phase::Receiving,
            _ => Phase::Single,
        }
    }

    /// The flow's entry, if it is still to be followed.
    #[inline(always)]
    fn known<'t>(&self, tables: &'t impl Tables, now: u32) -> Option<(&'t AtomicU64, Entry)> {
        self.bucket(tables)?.find().filter(|(_, entry)| {
            entry.left(now) > 0 && (self.packet.tuple.is_tcp() || is_alive(tables, entry.backend()))
        })
    }

    /// Who owned this TCP flow's slot before it was marked, if its window is open at `time`.
    #[inline(never)]
    fn guess(&self, tables: &impl Tables, time: u32) -> Id {
        if !self.packet.tuple.is_tcp() {
            return Id::NONE;
        }
        let has_earlier = self.service.flags().has(Flags::EARLIER);
        let extras = if has_earlier { service::extras(tables, self.service) } else { None };
        let earlier = extras.filter(|extras| extras.until() > time);
        let service = earlier.unwrap_or(self.service);
        let slot = service.slot_of(tables, self.packet);
        let previous =
            History::of(tables, service, slot.index).map_or(Id::NONE, |h| h.previous(time));
        if earlier.is_some() { previous.or(slot.owner) } else { previous }
    }

    #[inline(always)]
    fn record(&self, tables: &impl Tables, backend: Id, phase: Phase, now: u32) -> bool {
        let idle_timeout = self.service.idle_timeout();
        let entry = Entry::new(self.key, backend, phase, now, idle_timeout);
        let recorded =
            self.bucket(tables).is_some_and(|b| b.record(tables, entry, now, idle_timeout));
        if !recorded {
            Counter::Untracked.add_one(tables);
        }
        recorded
    }

    #[inline(always)]
    pub fn slot_apart(&self, tables: &impl Tables) -> Slot {
        self.service.slot_of(tables, self.packet)
    }

    #[inline(always)]
    fn bucket<'t>(&self, tables: &'t impl Tables) -> Option<Bucket<'t>> {
        Bucket::of(tables, self.root, self.key)
    }
}

/// The backend that the tables hold a live flow on, if they hold it.
pub fn locate(tables: &impl Tables, tuple: &Tuple) -> Option<Id> {
    let root = tables.root()?;
    let key = tuple.key(root.secret(), tuple.source.family());
    let service = service::find(tables, tuple)?;
    if service.flags().has(Flags::NAT) {
        return nat::locate(tables, root, tuple, key);
    }
    let (_, entry) = Bucket::of(tables, root, key)?.find()?;
    entry.is_live(tables.now(), service.idle_timeout()).then(|| entry.backend())
}
