//! What the stages know about one packet, and how they hand it on.

use super::ports::PortSearch;
use super::target::{PacketTarget, TargetKind};
use crate::state::service::ServiceRow;
use crate::state::{Arrays, counters, fragments};
use crate::verdict::{Reason, Verdict};
use crate::wire::parse::{Packet, PacketKind};
use crate::wire::{Frame, Tuple};

/// The stages that follow [`fast`](super::fast).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Classify,
    Direct,
    NatOpen,
    NatForward,
    Reply,
}

/// Working memory for one packet. eBPF keeps it in a map, so it holds no references, and all zeros
/// is a valid value.
pub struct Context {
    pub(super) next: Stage,
    pub(super) packet: Packet,
    /// The arena row of the service that the packet is addressed to, or 0.
    pub(super) service: u32,
    /// The flow's key in the flow tables, if it has a service.
    pub(super) key: u64,
    pub(super) target: PacketTarget,
    /// For [`Stage::Reply`]: why the packet is not forwarded, and how many bytes would fit.
    pub(super) refusal: Reason,
    pub(super) room: u16,
    pub(super) search: PortSearch,
    /// The tuple that the packet is being given.
    pub(super) new: Tuple,
}

/// How sending a packet to its target went. Unless it is done, the frame is unchanged.
#[derive(Clone, Copy, Debug)]
pub(super) enum Outcome {
    Done(Verdict),
    Refuse(Reason),
    TooBig { room: u16 },
}

impl Context {
    pub const EMPTY: Self = Self {
        next: Stage::Classify,
        packet: Packet::EMPTY,
        service: 0,
        key: 0,
        target: PacketTarget::HOST,
        refusal: Reason::NoBackend,
        room: 0,
        search: PortSearch::EMPTY,
        new: Tuple::EMPTY,
    };

    #[inline(always)]
    pub fn next(&self) -> Stage {
        self.next
    }

    #[inline(always)]
    pub(super) fn go_to(&mut self, stage: Stage) -> Option<Verdict> {
        self.next = stage;
        None
    }

    /// Hands the packet to the stage that sends it to `target`.
    #[inline(always)]
    pub(super) fn send_to<F: Frame>(
        &mut self,
        arrays: &impl Arrays,
        target: PacketTarget,
    ) -> Option<Verdict> {
        self.target = target;
        if target.kind == TargetKind::NewSession {
            return self.go_to(Stage::NatOpen);
        }
        if !F::IS_XDP && self.packet.kind == PacketKind::FirstFragment {
            fragments::remember(arrays, &self.packet, target.pack());
        }
        match target.kind {
            TargetKind::Host => Some(Verdict::Pass),
            TargetKind::Refuse => self.refuse(target.reason),
            _ if arrays.root().is_some_and(|root| root.is_paused(arrays.now())) => {
                Some(Verdict::Drop(Reason::Stopped))
            }
            TargetKind::Backend => self.go_to(Stage::Direct),
            _ => self.go_to(Stage::NatForward),
        }
    }

    /// Ends a stage that has tried to send the packet.
    #[inline(always)]
    pub(super) fn conclude(&mut self, outcome: Outcome) -> Option<Verdict> {
        match outcome {
            Outcome::Done(verdict) => Some(verdict),
            Outcome::Refuse(reason) => self.refuse(reason),
            Outcome::TooBig { room } => {
                self.room = room;
                self.refuse(Reason::TooBig)
            }
        }
    }

    #[inline(always)]
    fn refuse(&mut self, reason: Reason) -> Option<Verdict> {
        match reason {
            // Ports come free and routes come back, so the client is left to try again.
            Reason::NoSourcePort | Reason::NoNextHop | Reason::Resizing | Reason::NotAllowed => {
                Some(Verdict::Drop(reason))
            }
            _ => {
                self.refusal = reason;
                self.go_to(Stage::Reply)
            }
        }
    }

    /// Counts the packet as dropped, for its service too.
    #[inline(never)]
    pub(super) fn count_drop(&self, arrays: &impl Arrays, reason: Reason) {
        let service = ServiceRow::at(arrays, self.service).or_else(|| self.target.service(arrays));
        counters::dropped(arrays, service.map_or(0, ServiceRow::number), reason);
    }
}
