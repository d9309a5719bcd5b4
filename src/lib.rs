//! The `maglev` load balancer.

pub mod cli;
pub mod config;
pub mod control;
pub mod metrics;
pub mod plane;
pub mod proxy;
pub mod snapshot;
mod sys;
pub mod test_backend;
pub mod upgrade;
