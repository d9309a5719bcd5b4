//! What a reload may change.

use crate::config::Config;
use anyhow::{bail, ensure};
use std::collections::HashMap;

/// Refuses a config that differs in what only a new process can change.
pub fn check(old: &Config, new: &Config) -> anyhow::Result<()> {
    let in_kernel = |config: &Config| config.services.iter().any(|s| s.forward.is_packet());
    let fixed = [
        ("[admin]", old.admin != new.admin),
        ("`threads`", old.proxy.threads != new.proxy.threads),
        ("`access_log`", old.proxy.access_log != new.proxy.access_log),
        ("`route_table`", old.fleet.route_table != new.fleet.route_table),
        ("[packet]", old.packet != new.packet && in_kernel(old) && in_kernel(new)),
    ];
    let chained = |config: &Config| -> HashMap<_, _> {
        let services = config.services.iter().filter(|s| s.has_second_chance());
        services.map(|s| (s.listen, (s.table_size, s.hash_on))).collect()
    };
    let before = chained(old);
    for (listen, slots) in chained(new) {
        ensure!(
            before.get(&listen).is_none_or(|before| *before == slots),
            "under second chance, a new `table_size` or `hash_on` would break the connections to \
             {listen}: restart the balancers to do that, or start a service on another address"
        );
    }
    match fixed.into_iter().find(|&(_, changed)| changed) {
        Some((what, _)) => bail!("a reload cannot change {what}: restart, or use `maglev upgrade`"),
        None => Ok(()),
    }
}
