//! Where a packet belongs.

use crate::state::backend::{BackendId, BackendRow};
use crate::state::nat::{NatSession, Side};
use crate::state::service::ServiceRow;
use crate::state::{Arrays, directory};
use crate::verdict::Reason;

const INDEX_BITS: u32 = 30;

/// This is not an enum with fields, because the compiler leaves a variant's unused bytes undefined,
/// and old verifiers refuse a program that so much as masks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PacketTarget {
    pub kind: TargetKind,
    pub reason: Reason,
    pub backend: BackendId,
    pub row: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TargetKind {
    Host,
    /// Direct return, to `backend`.
    Backend,
    /// NAT, to `backend`, once a session has been opened.
    NewSession,
    /// NAT, by the session in `row`.
    FromClient,
    FromBackend,
    Refuse,
}

impl PacketTarget {
    pub const HOST: Self = Self {
        kind: TargetKind::Host,
        reason: Reason::NoBackend,
        backend: BackendId::NONE,
        row: 0,
    };

    #[inline(always)]
    pub fn backend(backend: BackendId) -> Self {
        Self { kind: TargetKind::Backend, backend, ..Self::HOST }
    }

    #[inline(always)]
    pub fn new_session(backend: BackendId) -> Self {
        Self { kind: TargetKind::NewSession, backend, ..Self::HOST }
    }

    #[inline(always)]
    pub fn session(from: Side, row: u32) -> Self {
        let kind =
            if from == Side::Client { TargetKind::FromClient } else { TargetKind::FromBackend };
        Self { kind, row, ..Self::HOST }
    }

    #[inline(always)]
    pub fn refuse(reason: Reason) -> Self {
        Self { kind: TargetKind::Refuse, reason, ..Self::HOST }
    }

    /// The target in 32 bits, for a datagram's later fragments. Those of a refused one go to the host.
    #[inline(always)]
    pub fn pack(self) -> u32 {
        match self.kind {
            TargetKind::Backend => 1 << INDEX_BITS | u32::from(self.backend.0),
            TargetKind::FromClient => 2 << INDEX_BITS | self.row,
            TargetKind::FromBackend => 3 << INDEX_BITS | self.row,
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn unpack(packed: u32) -> Self {
        let index = packed % (1 << INDEX_BITS);
        match packed >> INDEX_BITS {
            0 => Self::HOST,
            1 => Self::backend(BackendId(index as u16)),
            2 => Self::session(Side::Client, index),
            _ => Self::session(Side::Backend, index),
        }
    }

    /// The service of the target's backend. Replies and later fragments name no service themselves.
    #[inline(always)]
    pub fn service(self, arrays: &impl Arrays) -> Option<ServiceRow<'_>> {
        let id = match self.kind {
            TargetKind::FromClient | TargetKind::FromBackend => {
                NatSession::get(arrays, self.row)?.state().backend()
            }
            _ => self.backend,
        };
        directory::entry(
            arrays,
            &BackendRow::get(arrays, id).filter(|_| id != BackendId::NONE)?.service().key(),
        )
    }
}
