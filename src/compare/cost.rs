//! What an algorithm costs on this machine.

use super::sample::key;
use maglev_hash::{Algorithm, AnyPlacement, Placement};
use serde::Serialize;
use std::{
    hint::black_box,
    time::{Duration, Instant},
};

const KEYS: u32 = 20_000;
const RUNS: usize = 9;
/// No further run is started after this long.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize)]
pub struct Cost {
    /// From a key's text to its backend.
    pub lookup_ns: f64,
    pub build_ms: f64,
    pub memory_bytes: usize,
}

impl Cost {
    pub fn measure(algorithm: Algorithm, placement: &AnyPlacement) -> Self {
        let keys: Vec<String> = (0..KEYS).map(key).collect();
        let lookups = median(|| keys.iter().for_each(|key| _ = black_box(placement.lookup(key))));
        let build = median(|| _ = black_box(algorithm.build(placement.backends())));
        Self {
            lookup_ns: lookups.as_secs_f64() * 1e9 / f64::from(KEYS),
            build_ms: build.as_secs_f64() * 1e3,
            memory_bytes: placement.memory(),
        }
    }
}

fn median(mut job: impl FnMut()) -> Duration {
    let mut times = Vec::new();
    while times.len() < RUNS && times.iter().sum::<Duration>() < PATIENCE {
        let start = Instant::now();
        job();
        times.push(start.elapsed());
    }
    times.sort_unstable();
    times[times.len() / 2]
}
