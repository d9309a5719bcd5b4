//! The `maglev` load balancer.

pub mod cli;
pub mod config;
pub mod plane;
pub mod snapshot;
