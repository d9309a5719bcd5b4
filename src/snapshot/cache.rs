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

/// Asks for a table: which of a service's backends are its members, and which of those serve.
pub struct TableRequest {
    spec: TableSpec,
    members: Vec<TableMember>,
}

impl TableRequest {
    /// `None` if no member serves. The members must be sorted by name.
    pub fn new(
        pool: &Pool,
        backends: &[BackendSnapshot],
        in_pool: impl Fn(&BackendSnapshot) -> bool,
    ) -> Option<Self> {
        let selected = || (0..).zip(backends).filter(|(_, backend)| in_pool(backend));
        let members: Vec<_> =
            selected().map(|(backend, b)| TableMember { backend, serving: b.serving }).collect();
        let spec = || TableSpec::new(pool, selected().map(|(_, backend)| backend));
        members.iter().any(|member| member.serving).then(|| Self { spec: spec(), members })
    }
}

/// Finds the tables that are in use. It holds only weak references, so an unused table is freed.
#[derive(Clone, Default)]
pub struct TableCache {
    bases: WeakCache<TableSpec, BaseTable>,
    /// The key has the base table's address. That address cannot be reused while the lookup table
    /// lives, because the lookup table holds a reference to it.
    tables: WeakCache<(usize, Vec<TableMember>), LookupTable>,
}

impl TableCache {
    /// One table for each request, in the same order.
    pub fn get(&mut self, requests: Vec<TableRequest>) -> Vec<Arc<LookupTable>> {
        let (specs, members): (Vec<_>, Vec<_>) =
            requests.into_iter().map(|request| (request.spec, request.members)).unzip();
        let bases = self.bases.get(&specs, |index| BaseTable::build(&specs[index]));
        let keys: Vec<_> = bases.iter().map(|base| Arc::as_ptr(base).addr()).zip(members).collect();
        self.tables
            .get(&keys, |index| LookupTable::build(bases[index].clone(), keys[index].1.clone()))
    }
}

struct WeakCache<K, V>(HashMap<K, Weak<V>>);

impl<K: Clone + Eq + Hash, V: Send + Sync> WeakCache<K, V> {
    /// Returns each key's value. For each distinct key that has no value yet, `build` is called
    /// once with that key's index.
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
