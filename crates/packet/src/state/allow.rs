//! Which clients a service serves.
//!
//! The list lies in the arena as sorted *edges*: the first address of each allowed range, and the
//! first address after it. A client is allowed if an odd number of edges are at or below it.

use super::directory;
use super::maps::Arrays;
use super::service::{AllowEdges, Flags, ServiceRow};
use crate::wire::Address;

#[inline(always)]
pub(crate) fn allows(arrays: &impl Arrays, service: ServiceRow, client: &Address) -> bool {
    !service.flags().has(Flags::ALLOW) || is_listed(arrays, service, client)
}

#[inline(never)]
fn is_listed(arrays: &impl Arrays, service: ServiceRow, client: &Address) -> bool {
    let Some(AllowEdges { start, edges }) =
        directory::extras(arrays, service).map(ServiceRow::allow)
    else {
        return false;
    };
    // A binary search: `low` edges are at or below the client, and those from `high` are above.
    let (mut low, mut high) = (0_u32, edges);
    arrays.repeat(u32::BITS, &mut || {
        let middle = low.midpoint(high);
        let Some(edge) = arrays.arena_pair(start, middle).filter(|_| low < high) else {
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
