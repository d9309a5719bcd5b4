//! Waiting on conditions.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take before a test gives up on it. Generous, for loaded machines.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// [`PATIENCE`], or `MAGLEV_WAIT_SECONDS`. The scripts that use an emulated CPU set that.
fn wait_limit() -> Duration {
    let seconds = std::env::var("MAGLEV_WAIT_SECONDS").ok();
    seconds.map_or(PATIENCE, |text| Duration::from_secs(text.parse().expect("a number of seconds")))
}

/// Polls `attempt` until it gives a value. Panics, naming `what`, after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let (start, limit) = (Instant::now(), wait_limit());
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        let waited = start.elapsed();
        assert!(waited < limit, "gave up after {waited:.0?} waiting until {what}");
        sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// Polls `condition` until it holds. Panics, naming `what`, after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Repeats `call` while it is interrupted. That can happen to a socket with a timeout, when a child
/// process ends while another thread is starting one.
pub fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
