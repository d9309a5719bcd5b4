//! The stated limits. Each is well above real use, and anything beyond is refused at once.

use std::time::Duration;

pub const FILE_BYTES: u64 = 16 << 20;
pub const REQUEST_BYTES: usize = 16 << 20;
pub const SERVICES: usize = 4096;
pub const BACKENDS_PER_SERVICE: usize = 16_384;
pub const BACKENDS: usize = 250_000;
pub const TABLE_SIZE: u64 = 5_000_011;
/// The sum of all services' table sizes.
pub const SLOTS: u64 = 500_000_000;
/// A ring's `points` times the sum of its weights.
pub const RING_POINTS: u64 = 16_000_000;
/// A rendezvous table's size times its backends, which is what a build costs.
pub const RENDEZVOUS_SCORES: u64 = 2_000_000_000;
pub const WEIGHT: u32 = 1_000_000;
pub const NAME_BYTES: usize = 255;
/// What a check may send, and how far into the reply it looks.
pub const CHECK_BYTES: usize = 16 << 10;

pub(super) const MILLISECOND: Duration = Duration::from_millis(1);
pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const HOUR: Duration = Duration::from_hours(1);
pub(super) const DAY: Duration = Duration::from_hours(24);
