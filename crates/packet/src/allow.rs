//! Which clients a service serves.
//!
//! The list lies in the arena as sorted *edges*: the first address of each allowed range, and the
//! first address after it. A client is allowed if an odd number of edges are at or below it.

use crate::service::{self, Flags, Service};
use crate::{Address, Tables};

/// Where a list lies. The default allows nobody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allow {
    /// The arena row of the edges, which take two words each.
    pub start: u32,
    pub edges: u32,
}

#[inline(always)]
pub(crate) fn allows(tables: &impl Tables, service: Service, client: &Address) -> bool {
    !service.flags().has(Flags::ALLOW) || is_listed(tables, service, client)
}

#[inline(never)]
fn is_listed(tables: &impl Tables, service: Service, client: &Address) -> bool {
    let Some(Allow { start, edges }) = service::extras(tables, service).map(Service::allow) else {
        return false;
    };
    // A binary search: `low` edges are at or below the client, and those from `high` are above.
    let (mut low, mut high) = (0_u32, edges);
    tables.repeat(u32::BITS, &mut || {
        let middle = low.midpoint(high);
        let Some(edge) = tables.arena_pair(start, middle).filter(|_| low < high) else {
            return false;
        };
        if Address::load(edge, 0) <= *client {
            low = middle.wrapping_add(1);
        } else {
            high = middle;
        }
        true
    });
    low % 2 == 1
}
