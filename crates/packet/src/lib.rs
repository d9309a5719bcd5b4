//! The forwarding logic of maglev, compiled both natively and to eBPF.
#![no_std]
#![forbid(unsafe_code)]

mod hash;

pub use hash::{HashOn, Protocol, flow_hash};
