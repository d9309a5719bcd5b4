//! How much a scrape delays traffic.

use super::rig::{Rig, WATCHED};
use crate::median;
use maglev_testkit::{Balancer, greeting};
use std::{
    io::{Read, Write},
    thread,
    time::{Duration, Instant},
};

const TRIPS: usize = 2000;
const SPACING: Duration = Duration::from_millis(1);

/// Times round trips on one connection, in turn with no scrape and with scrapes back to back.
pub fn show_delay(rig: &Rig, balancer: &Balancer, rounds: u32) {
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        runs[0].push(round_trips(rig));
        runs[1].push(thread::scope(|scope| {
            let trips = scope.spawn(|| round_trips(rig));
            while !trips.is_finished() {
                balancer.metrics();
            }
            trips.join().expect("round trips")
        }));
    }
    for (what, runs) in ["round trip, no scrape", "round trip, during scrapes"].iter().zip(runs) {
        let [p50, p99] = [50, 99]
            .map(|rank| median(runs.iter().map(|times| times[TRIPS * rank / 100]).collect()));
        println!("  {what:<38}{p50:>7.2} ms (99th percentile {p99:.2})");
    }
}

/// Milliseconds, in rising order. Each counts from when it was due, so that a stall weighs on
/// every trip that it holds up.
fn round_trips(rig: &Rig) -> Vec<f64> {
    let mut stream = rig.world.connect(WATCHED).expect("a connection");
    greeting(&stream).expect("a greeting");
    let mut due = Instant::now();
    let trip = |_| {
        due += SPACING;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        stream.write_all(b"x").and_then(|()| stream.read_exact(&mut [0])).expect("an echo");
        due.elapsed().as_secs_f64() * 1e3
    };
    let mut times: Vec<_> = (0..TRIPS).map(trip).collect();
    times.sort_by(f64::total_cmp);
    times
}
