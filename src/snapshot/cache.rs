//! Builds each distinct table once, on all cores, however many services use it.

use super::{
    BackendSnapshot, LookupTable,
    table::{BaseTable, TableMember, TableSpec},
};
use crate::config::Pool;
use rayon::prelude::*;
use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::{Arc, Weak},
};

/// Which of a service's backends form its pool, and which of those serve.
pub struct TableRequest {
    recipe: TableSpec,
    seats: Vec<TableMember>,
}

impl TableRequest {
    /// `None` if no backend in the pool serves. The pool's members must be in order of name.
    pub fn new(
        pool: &Pool,
        backends: &[BackendSnapshot],
        in_pool: impl Fn(&BackendSnapshot) -> bool,
    ) -> Option<Self> {
        let members = || (0..).zip(backends).filter(|(_, backend)| in_pool(backend));
        let seats: Vec<_> =
            members().map(|(backend, b)| TableMember { backend, serving: b.serving }).collect();
        let recipe = || TableSpec::new(pool, members().map(|(_, backend)| backend));
        seats.iter().any(|seat| seat.serving).then(|| Self { recipe: recipe(), seats })
    }
}

/// The tables that are in use. It keeps none alive.
#[derive(Clone, Default)]
pub struct TableCache {
    pools: WeakCache<TableSpec, BaseTable>,
    /// A table holds its pool, so the pool's address names it for as long as the table lives.
    tables: WeakCache<(usize, Vec<TableMember>), LookupTable>,
}

impl TableCache {
    /// One table for each selection, in order.
    pub fn get(&mut self, selections: Vec<TableRequest>) -> Vec<Arc<LookupTable>> {
        let (recipes, seats): (Vec<_>, Vec<_>) =
            selections.into_iter().map(|selection| (selection.recipe, selection.seats)).unzip();
        let pools = self.pools.get(&recipes, |index| BaseTable::build(&recipes[index]));
        let keys: Vec<_> = pools.iter().map(|pool| Arc::as_ptr(pool).addr()).zip(seats).collect();
        self.tables
            .get(&keys, |index| LookupTable::build(pools[index].clone(), keys[index].1.clone()))
    }
}

struct WeakCache<K, V>(HashMap<K, Weak<V>>);

impl<K: Clone + Eq + Hash, V: Send + Sync> WeakCache<K, V> {
    /// Each key's value. `build` is given the index of one key of each kind that has none yet.
    fn get(&mut self, keys: &[K], build: impl Fn(usize) -> V + Sync) -> Vec<Arc<V>> {
        self.0.retain(|_, value| value.strong_count() > 0);
        let found: Vec<_> = keys.iter().map(|key| self.find(key)).collect();
        let mut seen = HashSet::new();
        let missing: Vec<_> =
            (0..keys.len()).filter(|&i| found[i].is_none() && seen.insert(&keys[i])).collect();
        let built: Vec<_> = missing.par_iter().map(|&index| Arc::new(build(index))).collect();
        for (&index, value) in missing.iter().zip(&built) {
            self.0.insert(keys[index].clone(), Arc::downgrade(value));
        }
        let values =
            found.into_iter().zip(keys).map(|(found, key)| found.or_else(|| self.find(key)));
        values.map(|value| value.expect("`built` holds every missing value")).collect()
    }

    fn find(&self, key: &K) -> Option<Arc<V>> {
        self.0.get(key)?.upgrade()
    }
}

impl<K, V> Default for WeakCache<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Clone, V> Clone for WeakCache<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
