//! Turns large receive offload (LRO) off, as Linux does on any interface that it forwards from.
//!
//! LRO joins segments in a way that cannot be undone, so the result fits no link. Generic receive
//! offload, which can be undone, is left alone.

use super::{Interface, Interfaces};
use crate::sys::ethtool;
use anyhow::ensure;

/// On `interface`, and on every interface by which its frames arrive.
pub fn turn_lro_off(interfaces: &Interfaces, interface: &Interface) -> anyhow::Result<()> {
    let mut all = vec![interface];
    for next in 0.. {
        let Some(&Interface { index, ref name, parent, .. }) = all.get(next).copied() else {
            break;
        };
        if ethtool::has_lro(name) {
            let outcome = ethtool::turn_lro_off(name);
            ensure!(
                !ethtool::has_lro(name),
                "{name} joins segments by LRO, and such frames cannot be forwarded{}: \
                 turn it off with `ethtool -K {name} lro off`, or in the driver's settings",
                outcome.err().map(|error| format!(" ({error})")).unwrap_or_default()
            );
            tracing::info!("turned LRO off on {name}, since its frames could not be forwarded");
        }
        let is_lower = |i: &&Interface| i.controller == Some(index) || parent == Some(i.index);
        let is_new = |i: &&Interface| all.iter().all(|seen| seen.index != i.index);
        all.extend(interfaces.iter().filter(is_lower).filter(is_new).collect::<Vec<_>>());
    }
    Ok(())
}
