//! `maglev upgrade`: the running process hands everything to a new one, and exits.

mod channel;

pub use channel::{Channel, Parcel};
