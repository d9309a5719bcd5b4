//! The documented limits, and the range of each key. Each limit is well above real use.

use std::{ops::RangeInclusive, time::Duration};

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
/// A rendezvous table's size times its backends. The time to build it grows with this product.
pub const RENDEZVOUS_SCORES: u64 = 2_000_000_000;
pub const WEIGHT: u32 = 1_000_000;
pub const NAME_BYTES: usize = 255;
/// How many bytes a check may send, and how many of the reply it searches.
pub const CHECK_BYTES: usize = 16 << 10;

pub(super) const MILLISECOND: Duration = Duration::from_millis(1);
pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const HOUR: Duration = Duration::from_hours(1);
pub(super) const DAY: Duration = Duration::from_hours(24);

pub(super) const IDLE_TIMEOUT: RangeInclusive<Duration> = SECOND..=DAY;
pub(super) const DRAIN_TIMEOUT: RangeInclusive<Duration> = Duration::ZERO..=DAY.saturating_mul(30);
/// For `connect_timeout`, a check's `timeout` and `eject_for`.
pub(super) const TIMEOUT: RangeInclusive<Duration> = MILLISECOND..=HOUR;
pub(super) const SLOW_START: RangeInclusive<Duration> = MILLISECOND..=DAY;
pub(super) const KEEPALIVE: RangeInclusive<Duration> = SECOND..=Duration::from_hours(9);
pub(super) const CHECK_INTERVAL: RangeInclusive<Duration> = Duration::from_millis(10)..=HOUR;
/// For `rise`, `fall` and `eject_after`.
pub(super) const RESULTS_IN_A_ROW: RangeInclusive<u32> = 1..=1000;
pub(super) const HTTP_STATUS: RangeInclusive<u16> = 100..=599;
pub(super) const POINTS: RangeInclusive<u32> = 1..=100_000;
pub(super) const RETRIES: RangeInclusive<u32> = 0..=100;
pub(super) const POSITIVE: RangeInclusive<u32> = 1..=u32::MAX;
pub(super) const PORT: RangeInclusive<u16> = 1..=u16::MAX;

/// A value whose range can be checked.
pub(super) trait InRange: PartialOrd + Sized {
    fn text(&self) -> String;

    fn within(self, range: &RangeInclusive<Self>) -> Result<Self, String> {
        if range.contains(&self) { Ok(self) } else { Err(Self::out_of(range)) }
    }

    fn out_of(range: &RangeInclusive<Self>) -> String {
        format!("must be from {} to {}", range.start().text(), range.end().text())
    }
}

impl InRange for Duration {
    fn text(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
}

macro_rules! bounded_numbers {
    ($($number:ty),*) => {$(
        impl InRange for $number {
            fn text(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
bounded_numbers!(u16, u32, u64, usize);
