//! Time in the maps is whole seconds, counted from the kernel's jiffies, so that entries expire
//! even while no daemon runs.

use core::time::Duration;

/// Jiffies times [`jiffy_scale`], shifted right by this, are seconds.
pub const JIFFY_SHIFT: u32 = 28;

pub const fn jiffy_scale(jiffy: Duration) -> u64 {
    ((jiffy.as_nanos() << JIFFY_SHIFT) / 1_000_000_000) as u64
}

/// Seconds that are added to a deadline, so that most packets do not have to move it.
#[inline(always)]
pub(crate) fn slack(timeout: u32) -> u32 {
    (timeout / 8).min(32) + 1
}
