//! Chooses the backend for a packet under direct return: the flow's own if it is known, else
//! the owner of its slot.

use core::sync::atomic::AtomicU64;

use crate::backend::{Id, is_alive};
use crate::counters::{Counter, Traffic};
use crate::flows::{self, Bucket, Entry, Phase};
use crate::hash::{mix, spread};
use crate::history::History;
use crate::parse::{Kind, Packet};
use crate::service::{self, Directory, Flags, Service, Slot};
use crate::tables::{Bits, HIGH, LOW, Map, Root, SYN_ROWS, Word};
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

    /// Whether the packet goes by its flow's entry, if there is one.
    #[inline(always)]
    pub fn needs_entry(&self) -> bool {
        self.service.flags().has(Flags::TRACKING) && !self.packet.is_syn()
    }

    /// As under NAT and the proxy, a flow that is open goes on whatever `allow` says now.
    #[inline(never)]
    pub fn is_allowed(&self, tables: &impl Tables) -> bool {
        allow::allows(tables, self.service, &self.packet.tuple.source)
            || self.needs_entry() && self.known(tables, tables.now()).is_some()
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
        let tracking = self.service.flags().has(Flags::TRACKING);
        if self.needs_entry() {
            let (_, entry) = self.bucket(tables)?.find()?;
            let settled = entry.is_settled(tables.now(), self.service.idle_timeout())
                && !packet.has(tcp::FIN | tcp::RST)
                && (packet.tuple.is_tcp() || is_alive(tables, entry.backend()));
            return settled.then(|| Slot { index: 0, owner: entry.backend() });
        }
        let slot = self.slot(tables);
        if tracking {
            let history = History::of(tables, self.service, slot.index);
            if history.is_some_and(|history| history.is_marked(tables.now())) {
                return None;
            }
            self.recent_syn(tables, packet.sequence)?.remember(slot.owner, false);
        }
        Some(slot)
    }

    /// Records a SYN. That also replaces the entry of an older connection from the same port.
    #[inline(never)]
    fn open_in_marked_slot(&self, tables: &impl Tables) -> Id {
        let slot = self.slot_apart(tables);
        let Some(syn) = self.recent_syn(tables, self.packet.sequence) else { return slot.owner };
        // The first backend's SYN-ACK may be on its way, so a SYN that is resent follows the
        // first. It does so once, in case that backend is gone.
        let resent = syn.backend() != Id::NONE && !syn.was_resent();
        let mut backend = if resent { syn.backend() } else { slot.owner };
        let now = tables.now();
        if backend != Id::NONE && !self.record(tables, backend, Phase::Opening, now) {
            backend = self.guess(tables, slot, now);
        }
        syn.remember(backend, syn.backend() != Id::NONE);
        backend
    }

    /// Handles any packet but a SYN that changes the flow table, or finds nothing there.
    #[inline(never)]
    fn follow(&self, tables: &impl Tables) -> Id {
        let (packet, slot, now) = (self.packet, self.slot_apart(tables), tables.now());
        let known = self.known(tables, now);
        if packet.kind == Kind::Error {
            return known
                .map_or_else(|| self.guess(tables, slot, now), |(_, entry)| entry.backend());
        }
        let handshake = self.recent_syn(tables, packet.sequence.wrapping_sub(1));
        let answered = handshake.map_or(Id::NONE, |syn| syn.backend());
        let phase = match known.map(|(_, entry)| entry.phase()) {
            _ if packet.has(tcp::FIN | tcp::RST) => Phase::Closing,
            _ if answered != Id::NONE => Phase::Established,
            // After its FIN a client only acknowledges. Data means that the port is in use again.
            Some(Phase::Closing) if packet.length == packet.headers_len() => Phase::Closing,
            Some(_) => Phase::Established,
            None => Phase::Single,
        };
        let idle_timeout = self.service.idle_timeout();
        let backend = if let Some((place, entry)) = known {
            let renewed = Entry::new(self.key, entry.backend(), phase, now, idle_timeout);
            flows::update(tables, place, entry, renewed);
            entry.backend()
        } else {
            let backend = answered.or(self.guess(tables, slot, now));
            if backend == Id::NONE || packet.has(tcp::RST) {
                return backend;
            }
            if self.record(tables, backend, phase, now) && !packet.tuple.is_tcp() {
                Counter::Backend(backend, Traffic::Flows).add_one(tables);
            }
            backend
        };
        if backend != slot.owner
            && let Some(history) = History::of(tables, self.service, slot.index)
        {
            history.mark(tables, now, idle_timeout);
        }
        backend
    }

    /// The flow's entry, if it is still to be followed.
    #[inline(always)]
    fn known<'t>(&self, tables: &'t impl Tables, now: u32) -> Option<(&'t AtomicU64, Entry)> {
        self.bucket(tables)?.find().filter(|(_, entry)| {
            entry.left(now) > 0 && (self.packet.tuple.is_tcp() || is_alive(tables, entry.backend()))
        })
    }

    /// Where a flow that has no entry most likely is.
    #[inline(always)]
    fn guess(&self, tables: &impl Tables, slot: Slot, now: u32) -> Id {
        match History::of(tables, self.service, slot.index) {
            Some(history) if self.packet.tuple.is_tcp() => history.previous(now).or(slot.owner),
            _ => slot.owner,
        }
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
    pub fn slot(&self, tables: &impl Tables) -> Slot {
        self.service.slot(tables, &self.packet.tuple, self.packet.family)
    }

    /// As [`Self::slot`], for rare paths, which share one copy of the hash.
    #[inline(always)]
    pub fn slot_apart(&self, tables: &impl Tables) -> Slot {
        #[inline(never)]
        fn packed(flow: &Flow, tables: &impl Tables) -> u64 {
            let slot = flow.slot(tables);
            LOW.put(slot.index) | HIGH.put(slot.owner.0)
        }
        let word = packed(self, tables);
        Slot { index: LOW.of(word) as u32, owner: Id(HIGH.of(word) as u16) }
    }

    #[inline(always)]
    fn bucket<'t>(&self, tables: &'t impl Tables) -> Option<Bucket<'t>> {
        Bucket::of(tables, self.root, self.key)
    }

    #[inline(always)]
    fn recent_syn<'t>(&self, tables: &'t impl Tables, sequence: u32) -> Option<RecentSyn<'t>> {
        let hash = mix(self.packet.tuple.digest(), sequence.into());
        let [place] = tables.row(Map::Syns, spread(hash, SYN_ROWS))?;
        Some(RecentSyn { place, tag: RecentSyn::TAG.put(hash) })
    }
}

/// Where a SYN with a given sequence number went, in a table small enough to stay in cache.
///
/// It tells a resent SYN from a new connection, and a handshake's ACK from a stray. Later SYNs
/// overwrite it freely: nothing depends on it that the slot's history does not also cover.
#[derive(Clone, Copy)]
struct RecentSyn<'a> {
    place: &'a AtomicU64,
    tag: u64,
}

impl RecentSyn<'_> {
    const TAG: Bits = Bits::new(0, 47);
    const RESENT: Bits = Bits::new(47, 1);
    const BACKEND: Bits = Bits::new(48, 16);

    #[inline(always)]
    fn remember(self, backend: Id, resent: bool) {
        self.place.set(self.tag | Self::RESENT.put(resent) | Self::BACKEND.put(backend.0));
    }

    #[inline(always)]
    fn backend(self) -> Id {
        let word = self.place.get();
        if Self::TAG.of(word) == self.tag { Id(Self::BACKEND.of(word) as u16) } else { Id::NONE }
    }

    #[inline(always)]
    fn was_resent(self) -> bool {
        Self::RESENT.of(self.place.get()) != 0
    }
}

/// The backend that the tables hold a live flow on, if they hold it.
pub fn locate(tables: &impl Tables, tuple: &Tuple) -> Option<Id> {
    let root = tables.root()?;
    let key = tuple.key(root.secret(), tuple.source.family());
    if service::find(tables, tuple)?.flags().has(Flags::NAT) {
        return nat::locate(tables, root, tuple, key);
    }
    let (_, entry) = Bucket::of(tables, root, key)?.find()?;
    (entry.left(tables.now()) > 0 && entry.phase() != Phase::Closing).then(|| entry.backend())
}
