//! Counters and flows, as the data planes report them.

use crate::Name;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

/// Packets dropped or flows refused, by a `snake_case` reason.
pub type Drops = BTreeMap<String, u64>;

/// "In" is from client to backend and "out" is the way back. A count that a mode cannot see
/// stays zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub packets_in: u64,
    pub packets_out: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// Flows begun.
    pub flows: u64,
    /// Flows open now, where they are counted.
    pub live_flows: Option<u64>,
    pub connect_failures: u64,
}

impl std::ops::AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        self.packets_in += more.packets_in;
        self.packets_out += more.packets_out;
        self.bytes_in += more.bytes_in;
        self.bytes_out += more.bytes_out;
        self.flows += more.flows;
        self.live_flows = self.live_flows.into_iter().chain(more.live_flows).reduce(|a, b| a + b);
        self.connect_failures += more.connect_failures;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowTable {
    pub used: u64,
    pub capacity: u64,
    /// Packets whose flow could not be recorded because the table was full. Only their hash chose
    /// their backend.
    pub untracked_packets: u64,
}

/// A histogram of durations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// Samples by [`Latency::bucket`]; not cumulative.
    pub buckets: [u64; Latency::BOUNDS.len() + 1],
    pub sum: Duration,
}

impl Latency {
    /// Each bucket's upper bound. One more bucket holds the rest.
    pub const BOUNDS: [Duration; 7] = [
        Duration::from_micros(250),
        Duration::from_millis(1),
        Duration::from_millis(5),
        Duration::from_millis(25),
        Duration::from_millis(100),
        Duration::from_millis(500),
        Duration::from_millis(2500),
    ];

    pub fn bucket(sample: Duration) -> usize {
        Self::BOUNDS.partition_point(|&bound| bound < sample)
    }
}

/// A flow under NAT.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowStatus {
    pub service: Name,
    pub client: SocketAddr,
    /// What the client connected to.
    pub to: SocketAddr,
    /// What the backend sees as its client.
    pub source: SocketAddr,
    pub backend: Name,
    pub backend_address: SocketAddr,
    pub state: String,
    pub expires_in_seconds: u32,
}
