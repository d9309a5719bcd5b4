//! The forwarding logic of maglev, compiled both natively and to eBPF.
//!
//! | Module | Holds |
//! |---|---|
//! | [`wire`] | Packet formats, with no state |
//! | [`state`] | The layouts of the maps that the daemon shares with the kernel |
//! | [`stages`] | The way of one frame through a balancer. Start there. |
//! | [`agent`] | The way of one frame through the agent on a backend |
//!
//! The eBPF verifier shapes this code. Nothing may panic, every loop has a small fixed bound or
//! goes through [`state::Arrays::repeat`], and a function that is not inlined takes five arguments
//! at most and returns one word. `#[inline(never)]` gives a rare path a stack frame of its own.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![cfg_attr(not(target_arch = "bpf"), forbid(unsafe_code))]

mod access;
pub mod agent;
mod hash;
pub mod stages;
pub mod state;
mod verdict;
pub mod wire;

pub use access::{Value, opaque};
pub use hash::{HashOn, flow_hash};
pub use verdict::{Reason, Verdict};
pub use wire::Protocol;
