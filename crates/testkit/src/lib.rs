//! What the tests and the benchmarks share: hosts, processes, backends, a balancer and load.
//!
//! Everything here cleans up when dropped, and panics with the evidence when it cannot do its job.

mod backend;
mod balancer;
pub mod ebpf;
mod host;
pub mod lab;
mod load;
mod nginx;
pub mod packets;
mod process;
pub mod random;
mod reactor;
mod relay;
pub mod rig;
mod wait;

pub use backend::{Backend, Identity, greeting, udp_identity};
pub use balancer::Balancer;
pub use host::{Host, free_address, free_port};
pub use load::{Load, LoadReport, LoadShape, pattern};
pub use nginx::Nginx;
pub use process::{Process, Signal, stdout_of};
pub use relay::{LinkFaults, Relay};
pub use wait::{PATIENCE, uninterrupted, wait_for, wait_until};
