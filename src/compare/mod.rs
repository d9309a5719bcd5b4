//! Hashing algorithms side by side: what moves, how even the load is, and what it costs.

mod algorithm_name;
mod cost;
mod plot;
mod sample;

pub use algorithm_name::AlgorithmName;
pub use cost::Cost;
pub use plot::plot;

use anyhow::ensure;
use indicatif::ProgressBar;
use maglev_hash::{Algorithm, AnyPlacement, Backends};
use sample::{Keys, Sample};
use serde::Serialize;

/// The conditions of a comparison.
#[derive(Clone, Debug, Serialize)]
pub struct Conditions {
    /// The backend that is removed, failed and reweighted. The backend that is added has the same
    /// weight.
    pub target: String,
    /// Whether tables are measured exactly, slot by slot, instead of by a sample of keys.
    pub as_table: bool,
    pub keys: u32,
    pub replicas: usize,
    pub hit_ratio: f64,
    /// What a backend can carry, as a multiple of its fair share.
    pub capacity: f64,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub backends: usize,
    #[serde(flatten)]
    pub conditions: Conditions,
    /// The relative standard error of the lightest backend's load, caused by sampling the keys.
    pub sampling_error: f64,
    pub ideal: Figures,
    pub algorithms: Vec<AlgorithmResult>,
    pub skipped: Vec<Skipped>,
}

#[derive(Debug, Serialize)]
pub struct AlgorithmResult {
    pub algorithm: AlgorithmName,
    pub table_size: Option<u32>,
    pub points: Option<u32>,
    #[serde(flatten)]
    pub outcome: Figures,
    /// How many backends fail in all, if the target fails and then so does each overloaded one.
    pub cascade: usize,
    #[serde(flatten)]
    pub cost: Cost,
}

/// An algorithm that cannot serve this pool.
#[derive(Debug, Serialize)]
pub struct Skipped {
    pub algorithm: AlgorithmName,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Figures {
    /// The share of keys that change owner.
    pub moved: PerChange,
    /// Cache misses just afterwards, as a multiple of the usual number.
    pub miss_multiplier: PerChange,
    /// The share of all replicas that must be copied to a backend that lacks them.
    pub copied: PerChange,
    /// The highest ratio of a backend's load to its fair share.
    pub busiest: f64,
    pub busiest_with_replicas: f64,
}

/// A figure for each change to the pool, or none where the algorithm cannot make that change.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct PerChange<T = Option<f64>> {
    pub add: T,
    pub remove: T,
    pub fail: T,
    pub reweight: T,
}

impl<T> PerChange<T> {
    fn map<U>(self, mut f: impl FnMut(T) -> U) -> PerChange<U> {
        PerChange {
            add: f(self.add),
            remove: f(self.remove),
            fail: f(self.fail),
            reweight: f(self.reweight),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum PoolChange {
    Add,
    Remove,
    Fail,
    Reweight,
}

const POOL_CHANGES: PerChange<PoolChange> = PerChange {
    add: PoolChange::Add,
    remove: PoolChange::Remove,
    fail: PoolChange::Fail,
    reweight: PoolChange::Reweight,
};

/// The progress bar has a step for the unchanged pool, and one for each of the four changes.
const STEPS: u64 = 5;

/// Measures each algorithm on these backends.
pub fn compare(
    backends: &Backends,
    algorithms: &[(AlgorithmName, Algorithm)],
    mut conditions: Conditions,
    progress: &ProgressBar,
) -> anyhow::Result<Comparison> {
    ensure!(backends.len() >= 2, "a comparison needs at least 2 backends");
    let Some(target) = backends.index_of(&conditions.target) else {
        anyhow::bail!("--target: there is no backend named {:?}", conditions.target);
    };
    // There must be enough backends for every replica after one has gone.
    conditions.replicas = conditions.replicas.min(backends.len() - 1);
    let trial = Trial { backends, target, conditions: &conditions, progress };

    let (mut rows, mut skipped) = (Vec::new(), Vec::new());
    progress.set_length(algorithms.len() as u64 * STEPS);
    for &(family, algorithm) in algorithms {
        progress.set_message(family.to_string());
        match algorithm.build(backends) {
            Ok(placement) => rows.push(trial.row(family, algorithm, &placement)),
            Err(error) => {
                skipped.push(Skipped { algorithm: family, reason: error.to_string() });
                progress.inc(STEPS);
            }
        }
    }
    if let (true, Some(Skipped { algorithm, reason })) = (rows.is_empty(), skipped.first()) {
        anyhow::bail!("{algorithm}: {reason}");
    }
    let lightest = shares(backends, 1).into_iter().fold(1.0, f64::min);
    Ok(Comparison {
        backends: backends.len(),
        sampling_error: ((1.0 - lightest) / lightest / f64::from(conditions.keys)).sqrt(),
        ideal: trial.ideal(),
        conditions,
        algorithms: rows,
        skipped,
    })
}

/// Each backend's fair share of all replicas. A backend holds at most one replica of each key.
/// If its weight asks for more than that, the excess is shared among the other backends.
fn shares(backends: &Backends, replicas: usize) -> Vec<f64> {
    let most = 1.0 / replicas as f64;
    let mut weights: Vec<f64> = backends.iter().map(|backend| backend.weight().into()).collect();
    weights.sort_by(f64::total_cmp);
    let (mut left, mut total) = (1.0, backends.total_weight() as f64);
    for &weight in weights.iter().rev().take(replicas - 1) {
        if weight * left / total > most {
            (left, total) = (left - most, total - weight);
        }
    }
    backends.iter().map(|backend| most.min(f64::from(backend.weight()) * left / total)).collect()
}

struct Trial<'a> {
    backends: &'a Backends,
    target: usize,
    conditions: &'a Conditions,
    progress: &'a ProgressBar,
}

impl Trial<'_> {
    fn row(
        &self,
        family: AlgorithmName,
        algorithm: Algorithm,
        placement: &AnyPlacement,
    ) -> AlgorithmResult {
        let Conditions { as_table, keys, replicas, capacity, .. } = *self.conditions;
        let keys = match placement {
            AnyPlacement::Table(table) if as_table => Keys::Slots(table.size().get()),
            _ => Keys::Text(keys),
        };
        let cost = Cost::measure(algorithm, placement);
        let sample = Sample::new(placement, keys, replicas);
        let cascade = sample.cascade(self.target, capacity);
        self.progress.inc(1);

        let changes = POOL_CHANGES.map(|event| {
            let change = match event {
                PoolChange::Fail => Some(sample.failure(self.target)),
                _ => {
                    self.apply(event, algorithm, placement).ok().map(|next| sample.change_to(&next))
                }
            };
            self.progress.inc(1);
            change
        });
        let moved = changes.map(|change| Some(change?.moved));
        let outcome = Figures {
            moved,
            miss_multiplier: self.miss_multiplier(moved),
            copied: changes.map(|change| Some(change?.copied)),
            busiest: sample.busiest(1),
            busiest_with_replicas: sample.busiest(replicas),
        };
        let (table_size, points) = algorithm_name::settings(algorithm);
        AlgorithmResult { algorithm: family, table_size, points, outcome, cascade, cost }
    }

    /// The backends that take keys after this event.
    fn backends_after(&self, event: PoolChange) -> anyhow::Result<Backends> {
        let target = &self.backends[self.target];
        let mut newcomer = String::from("newcomer");
        while self.backends.index_of(&newcomer).is_some() {
            newcomer.push('+');
        }
        let mut members = Vec::new();
        for backend in
            self.backends.listed().iter().map(|&index| &self.backends[usize::from(index)])
        {
            let times = match event {
                PoolChange::Remove | PoolChange::Fail if backend == target => continue,
                PoolChange::Reweight if backend == target => 2,
                _ => 1,
            };
            members.push((backend.name(), (u64::from(backend.weight()) * times).try_into()?));
        }
        members.extend((event == PoolChange::Add).then_some((newcomer.as_str(), target.weight())));
        Ok(Backends::weighted(members)?)
    }

    /// The placement after a change to the list of backends, made as a user of the library would.
    fn apply(
        &self,
        event: PoolChange,
        algorithm: Algorithm,
        before: &AnyPlacement,
    ) -> anyhow::Result<AnyPlacement> {
        let backends = self.backends_after(event)?;
        Ok(match (before, algorithm) {
            (AnyPlacement::Slots(slots), _) => AnyPlacement::Slots(slots.rebalance(&backends)?),
            (AnyPlacement::Ring(ring), Algorithm::Allocated { tokens, replicas }) => {
                AnyPlacement::Ring(ring.reallocate(&backends, tokens, replicas)?)
            }
            _ => algorithm.build(&backends)?,
        })
    }

    /// The least that any algorithm with fair shares could move.
    fn ideal(&self) -> Figures {
        let gained = |event, replicas| {
            let (old, next) = (shares(self.backends, replicas), self.backends_after(event).ok()?);
            let gains = next.iter().zip(shares(&next, replicas)).map(|(backend, share)| {
                share - self.backends.index_of(backend.name()).map_or(0.0, |index| old[index])
            });
            Some(gains.map(|gain| gain.max(0.0)).sum())
        };
        let moved = POOL_CHANGES.map(|event| gained(event, 1));
        Figures {
            moved,
            miss_multiplier: self.miss_multiplier(moved),
            copied: POOL_CHANGES.map(|event| gained(event, self.conditions.replicas)),
            busiest: 1.0,
            busiest_with_replicas: 1.0,
        }
    }

    /// Every key that moved misses, and the others miss as often as before.
    fn miss_multiplier(&self, moved: PerChange) -> PerChange {
        let hit_ratio = self.conditions.hit_ratio;
        moved.map(|moved| Some(1.0 + moved? * hit_ratio / (1.0 - hit_ratio)))
    }
}
