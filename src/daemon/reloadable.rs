//! The settings that a reload cannot change.

use crate::config::Config;
use anyhow::bail;

/// Refuses a config that differs in what only a new process can change.
pub fn check_settings(old: &Config, new: &Config) -> anyhow::Result<()> {
    let in_kernel = |config: &Config| config.services.iter().any(|s| s.mode().is_packet());
    let fixed = [
        ("[admin]", old.admin != new.admin),
        ("`threads`", old.proxy.threads != new.proxy.threads),
        ("`access_log`", old.proxy.access_log != new.proxy.access_log),
        ("`route_table`", old.fleet.route_table != new.fleet.route_table),
        ("[packet]", old.packet != new.packet && in_kernel(old) && in_kernel(new)),
    ];
    match fixed.into_iter().find(|&(_, changed)| changed) {
        Some((what, _)) => bail!("a reload cannot change {what}: restart, or use `maglev upgrade`"),
        None => Ok(()),
    }
}
