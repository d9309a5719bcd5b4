//! The system calls that no library wraps safely. All of this crate's unsafe code is here.
#![allow(unsafe_code, reason = "each block states why it is sound")]

pub mod datagrams;
pub mod ethtool;
pub mod mapping;
pub mod memory;
pub mod socket;
pub mod tun;
