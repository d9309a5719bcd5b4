//! The forwarding logic of maglev, compiled both natively and to eBPF.
//!
//! [`balance`] handles one frame on a balancer and [`agent::receive`] one on a backend. Both see
//! the frame through [`Frame`], and the balancer sees its state through [`Tables`]: arrays of
//! atomic words that the daemon shares with the kernel. Each record's layout is written once, in
//! the module that uses it, together with what the daemon needs to fill it in.
//!
//! The eBPF verifier shapes this code. Nothing may panic, every loop has a small fixed bound or
//! goes through [`Tables::repeat`], and a function that is not inlined takes five arguments at
//! most and returns one word. `#[inline(never)]` keeps a rare path's stack out of the common one.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![cfg_attr(not(target_arch = "bpf"), forbid(unsafe_code))]

mod access;
mod address;
pub mod agent;
pub mod allow;
pub mod backend;
mod balance;
mod buffer;
pub mod chain;
mod choose;
pub mod counters;
mod direct;
pub mod flows;
mod fragments;
mod frame;
mod hash;
pub mod history;
pub mod nat;
mod parse;
pub mod probe;
pub mod recent;
mod reply;
mod rewrite;
pub mod service;
pub mod table;
pub mod tables;
pub mod tunnel;
mod wire;

pub use access::{Value, opaque};
pub use address::{Address, Family, Tuple};
pub use balance::{Scratch, balance, first_stage, second_stage};
pub use buffer::Buffer;
pub use choose::locate;
pub use frame::{Change, Frame, Reason, Room, Verdict};
pub use hash::{HashOn, Protocol, flow_hash};
pub use tables::Tables;
