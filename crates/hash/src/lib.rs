//! Consistent hashing.

mod backends;
mod error;
mod maglev;
mod owners;
mod placement;
mod quota;
mod rendezvous;
mod ring;
mod size;
mod table;

pub use backends::{Backend, Backends};
pub use error::Error;
pub use owners::Owners;
pub use placement::{Placement, Stop, Walk};
pub use rendezvous::Rendezvous;
pub use ring::Ring;
pub use size::TableSize;
pub use table::{Fill, Table};
