//! The `maglev` load balancer.

pub mod admin;
pub mod cli;
pub mod compare;
pub mod config;
pub mod control;
pub mod daemon;
mod demo;
pub mod dns;
mod fleet;
mod footprint;
pub mod health;
mod host;
pub mod kernel;
mod log;
pub mod metrics;
mod net;
pub mod plane;
pub mod proxy;
mod signals;
pub mod snapshot;
mod sys;
mod test_backend;
mod upgrade;
