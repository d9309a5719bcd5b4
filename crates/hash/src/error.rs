//! Why a set of backends or a placement could not be built.

use crate::{Backends, Ring, Slots, TableSize};

/// A refused input. Each message says what to change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("there are no backends: give at least one")]
    NoBackends,
    #[error("there are more than {} backends: split the pool", Backends::MAX)]
    TooManyBackends,
    #[error("a backend's name is empty")]
    EmptyName,
    #[error("two backends are named {0:?}: give each its own name")]
    DuplicateName(String),
    #[error("backend {0:?} has weight 0: give it 1 or more, or leave it out")]
    ZeroWeight(String),
    #[error("table size {size} is not prime: use {next}")]
    NotPrime { size: u64, next: TableSize },
    #[error("table size {0} is above the limit: use {max} or less", max = TableSize::MAX)]
    TableTooLarge(u64),
    #[error("table size {size} is too small for {backends} backends: use {enough}")]
    TableTooSmall { size: u32, backends: usize, enough: TableSize },
    #[error("a ring needs at least 1 point for each unit of weight")]
    NoPoints,
    #[error(
        "the ring would have {points} points, above the limit of {limit}: lower the weights or the points"
    )]
    TooManyPoints { points: u128, limit: u32 },
    #[error("tokens can be allocated for 1 to {max} replicas, not {0}", max = Ring::MAX_REPLICAS)]
    Replicas(usize),
    #[error(
        "jump hash has no weights: give every backend the same one, or choose another algorithm"
    )]
    JumpWithWeights,
    #[error("{slots} slots cannot serve {backends} backends: use from {backends} to {max}", max = Slots::MAX)]
    SlotCount { slots: usize, backends: usize },
    #[error("slot {slot} goes to {name:?}, which is not one of the backends")]
    UnknownOwner { slot: usize, name: String },
    #[error("the load factor must be a number no less than 1")]
    LoadFactor,
}
