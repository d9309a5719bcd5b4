#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod algorithm;
mod backends;
mod bounded;
mod error;
mod jump;
mod maglev;
mod modulo;
mod owners;
mod placement;
mod quota;
mod rendezvous;
mod ring;
mod size;
mod slots;
mod table;

pub use algorithm::{Algorithm, AnyPlacement};
pub use backends::{Backend, Backends};
pub use bounded::{Bounded, load_limit};
pub use error::Error;
pub use jump::{Jump, jump};
pub use modulo::Modulo;
pub use owners::Owners;
pub use placement::{Placement, Stop, Walk};
pub use rendezvous::Rendezvous;
pub use ring::Ring;
pub use size::TableSize;
pub use slots::{Move, Slots, redis_slot};
pub use table::{Fill, Table};
