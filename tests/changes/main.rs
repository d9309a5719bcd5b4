//! The changes of config that must keep live flows, with a row for every key.
#![expect(dead_code, reason = "only the keys of each row are tested")]

mod config;
mod keys;
mod table;
