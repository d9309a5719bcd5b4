//! Lookup tables, which give each flow's hash a backend.
//!
//! A [`BaseTable`] is built from all members of a pool. A [`LookupTable`] is derived from it by
//! giving away the slots of members that do not serve. So a failure or a drain moves no other
//! backend's flows.

use crate::config::{Name, Pool, PoolAlgorithm};
use either::Either;
use maglev_hash::{Backends, Fill, Placement, Ring, TableSize};
use std::{
    io::Write,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};
use xxhash_rust::xxh64::Xxh64;

/// The metric for the time taken to build a table.
pub const TABLE_BUILDS: &str = "maglev_table_build_duration_seconds";

/// Everything that a base table depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct TableSpec {
    /// `None` is nginx's ring.
    fill: Option<Fill>,
    size: TableSize,
    /// Each member's name, weight and address, sorted by name.
    members: Vec<(Name, u32, SocketAddr)>,
}

impl TableSpec {
    pub fn new<'a>(pool: &Pool, members: impl Iterator<Item = &'a super::BackendSnapshot>) -> Self {
        let fill = match pool.algorithm {
            // The table breaks least-connections' ties.
            PoolAlgorithm::Maglev | PoolAlgorithm::LeastConnections => Some(Fill::Maglev),
            PoolAlgorithm::Ring { points } => Some(Fill::Ring { points }),
            PoolAlgorithm::Rendezvous => Some(Fill::Rendezvous),
            PoolAlgorithm::Modulo => Some(Fill::Modulo),
            PoolAlgorithm::Nginx => None,
        };
        let members = members.map(|b| (b.name.clone(), b.weight.max(1), b.address)).collect();
        Self { fill, size: pool.table_size, members }
    }
}

/// Where flows go when every member serves. Failures and drains do not change it.
#[derive(Debug)]
pub(super) enum BaseTable {
    Slots(maglev_hash::Table),
    Nginx(Ring, Vec<SocketAddr>),
}

impl BaseTable {
    pub fn build(spec: &TableSpec) -> Self {
        let start = Instant::now();
        let members = spec.members.iter().map(|(name, weight, _)| (name, *weight));
        let base = Backends::weighted(members).and_then(|backends| match spec.fill {
            Some(fill) => maglev_hash::Table::new(fill, &backends, spec.size).map(Self::Slots),
            None => {
                let addresses: Vec<_> = spec.members.iter().map(|member| member.2).collect();
                let ring = Ring::nginx_at(&backends, |index| addresses[index].to_string())?;
                Ok(Self::Nginx(ring, addresses))
            }
        });
        metrics::histogram!(TABLE_BUILDS).record(start.elapsed());
        base.expect("a service's backends are distinct, and have passed `can_hold`")
    }
}

/// One member of a base table, as a particular service sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TableMember {
    /// Its index among the service's backends.
    pub backend: u16,
    pub serving: bool,
}

/// Where a service's new flows go. Every index is into the service's backends.
#[derive(Debug)]
pub struct LookupTable {
    base: Arc<BaseTable>,
    members: Vec<TableMember>,
    /// `None` if they would be the same as the base table's slots.
    slots: Option<Vec<u16>>,
    shares: Vec<f64>,
    fingerprint: u64,
}

/// Equal tables are built once and shared, so it is enough to compare their addresses.
impl PartialEq for LookupTable {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl LookupTable {
    /// At least one of `members` must be serving.
    pub(super) fn build(base: Arc<BaseTable>, members: Vec<TableMember>) -> Self {
        let (slots, base_shares, fingerprint) = match &*base {
            BaseTable::Slots(table) => {
                let all_serve = members.iter().all(|member| member.serving);
                let untouched =
                    all_serve && (0..).zip(&members).all(|(n, member)| member.backend == n);
                let walked = if all_serve { None } else { table.effective(|i| members[i].serving) };
                let owners = walked.as_ref().unwrap_or(table.owners());
                let backend = |&index: &u16| members[usize::from(index)].backend;
                let slots = (!untouched).then(|| owners.slots().iter().map(backend).collect());
                (slots, owners.shares(), owners.fingerprint())
            }
            BaseTable::Nginx(ring, addresses) => {
                let serving = ring.backends().iter().zip(&members);
                let weights: Vec<_> = serving
                    .map(|(backend, member)| backend.weight() * u32::from(member.serving))
                    .collect();
                let mut digest = Xxh64::new(0);
                for (address, weight) in addresses.iter().zip(&weights).filter(|(_, w)| **w > 0) {
                    digest.update(format!("{address}={weight}\n").as_bytes());
                }
                let total = f64::from(weights.iter().sum::<u32>());
                (None, weights.iter().map(|&w| f64::from(w) / total).collect(), digest.digest())
            }
        };
        let mut shares =
            vec![0.0; members.last().map_or(0, |member| usize::from(member.backend) + 1)];
        for (member, share) in members.iter().zip(base_shares) {
            shares[usize::from(member.backend)] = share;
        }
        Self { base, members, slots, shares, fingerprint }
    }

    /// Each slot's backend. Only serving ones appear. nginx's ring has no slots.
    pub fn slots(&self) -> &[u16] {
        match (&self.slots, &*self.base) {
            (Some(slots), _) => slots,
            (None, BaseTable::Slots(table)) => table.owners().slots(),
            (None, BaseTable::Nginx(..)) => &[],
        }
    }

    /// A hash of the table. Two balancers have the same one if they send every flow to a backend of
    /// the same name.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub(super) fn shares(&self) -> &[f64] {
        &self.shares
    }

    /// The slot of a flow's hash, if the table has slots.
    pub fn slot(&self, hash: u64) -> Option<usize> {
        match &*self.base {
            BaseTable::Slots(table) => Some(table.owners().slot(hash)),
            BaseTable::Nginx(..) => None,
        }
    }

    /// The backend for a flow's hash.
    pub fn owner(&self, hash: u64) -> Option<usize> {
        match self.slot(hash) {
            Some(slot) => Some(self.slots()[slot].into()),
            None => {
                self.members_along(hash).find(|member| member.serving).map(|s| s.backend.into())
            }
        }
    }

    /// The pool's backends, serving or not, in this hash's order of preference.
    pub fn walk(&self, hash: u64) -> impl Iterator<Item = usize> {
        self.members_along(hash).map(|member| member.backend.into())
    }

    fn members_along(&self, hash: u64) -> impl Iterator<Item = TableMember> {
        let indexes = match &*self.base {
            BaseTable::Slots(table) => Either::Left(table.walk(hash)),
            BaseTable::Nginx(ring, _) => Either::Right(ring.walk(hash)),
        };
        indexes.map(|index| self.members[index])
    }

    /// nginx hashes the client's address as text, in place of the flow hash.
    pub(super) fn own_hash(&self, client: IpAddr) -> Option<u64> {
        let BaseTable::Nginx(ring, _) = &*self.base else { return None };
        let mut text = std::io::Cursor::new([0; 45]);
        write!(text, "{}", client.to_canonical()).expect("no address is longer");
        Some(ring.hash(&text.get_ref()[..text.position() as usize]))
    }
}
