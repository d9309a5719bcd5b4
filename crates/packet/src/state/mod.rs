//! The layouts of the maps. Each is written once here, for the stages and the daemon alike.
//!
//! Every map is an array of rows of atomic words, and a row of zeros always means "nothing".
//! Arrays are the only kind of map whose lookups the kernel inlines, and the daemon can map them
//! into its own memory. [`Map`] lists them, with the version of each.

pub mod allow;
pub mod backend;
pub mod chain;
pub mod clock;
pub mod counters;
pub mod directory;
pub mod flows;
pub mod fragments;
pub mod history;
pub mod in_use;
mod maps;
pub mod nat;
pub mod probes;
pub mod recent;
mod root;
pub mod service;
mod service_address;
pub mod slots;
pub(crate) mod words;

pub use maps::{Arrays, Map};
pub use root::Root;
pub use service_address::{DirectoryKey, ServiceAddress};
pub use words::Row;
