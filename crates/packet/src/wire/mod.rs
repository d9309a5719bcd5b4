//! Packet formats: reading headers, rewriting them and building answers. Nothing here has state.

mod address;
pub(crate) mod answer;
mod buffer;
mod checksum;
mod frame;
pub(crate) mod header;
mod link;
mod mode;
pub(crate) mod parse;
pub(crate) mod rewrite;
pub(crate) mod timestamps;
pub(crate) mod tunnel;

pub use address::{Address, Family, Protocol, Tuple};
pub use buffer::Buffer;
pub use checksum::ChecksumChange;
pub use frame::{Frame, Room};
pub use header::{gue, gue_chain};
pub use link::{Hop, Macs};
pub use mode::BackendMode;
