//! Changes under live flows: a walk through every config key, and a short random run.

mod config;
mod flows;
mod keys;
mod random;
mod site;
mod table;
mod walk;

const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");
