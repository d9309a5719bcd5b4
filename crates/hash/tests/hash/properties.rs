//! What must hold for any pool.

use crate::{ALLOCATED, FILLS, every_algorithm, keys, size};
use maglev_hash::{
    Algorithm, Backends, Bounded, Fill, Placement, Ring, Slots, Table, TableSize, jump,
};
use proptest::{collection::btree_map, prelude::*, sample::Index, test_runner::RngSeed};
use std::{collections::HashSet, ops::Range};
use xxhash_rust::xxh64::xxh64;

type Members = Vec<(String, u32)>;

/// Pools in random order, half of them with equal weights.
fn members(count: Range<usize>, heaviest: u32) -> impl Strategy<Value = Members> {
    prop_oneof![Just(1), Just(heaviest)]
        .prop_flat_map(move |heaviest| btree_map("[a-z0-9:.]{1,12}", 1..=heaviest, count.clone()))
        .prop_map(Vec::from_iter)
        .prop_shuffle()
}

fn set(members: &[(String, u32)]) -> Backends {
    Backends::weighted(members.iter().cloned()).unwrap()
}

fn names<'a>(placement: &'a impl Placement, key: &'a str) -> Vec<&'a str> {
    placement.replicas(key).map(|backend| backend.name()).collect()
}

/// The paper's algorithm, slowly, with the turns that these quotas give.
fn reference_table(backends: &Backends, quotas: &[u32], size: u64) -> Vec<u16> {
    let rounds = u64::from(*quotas.iter().max().unwrap());
    let mut turns = Vec::new();
    for (index, &quota) in quotas.iter().enumerate() {
        turns.extend((0..quota.into()).map(|turn: u64| (turn * rounds / u64::from(quota), index)));
    }
    turns.sort_unstable();
    let mut next = vec![0; backends.len()];
    let mut table = vec![u16::MAX; size as usize];
    for (_, index) in turns {
        let name = backends[index].name().as_bytes();
        let (offset, skip) = (xxh64(name, 0) % size, xxh64(name, 1) % (size - 1) + 1);
        while table[((offset + next[index] * skip) % size) as usize] != u16::MAX {
            next[index] += 1;
        }
        table[((offset + next[index] * skip) % size) as usize] = index as u16;
    }
    table
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn order_never_matters(members in members(1..12, 4)) {
        let mut sorted = members.clone();
        sorted.sort();
        for algorithm in every_algorithm().filter(|a| ![Algorithm::Jump, ALLOCATED].contains(a)) {
            let [one, other] = [&members, &sorted].map(|list| algorithm.build(&set(list)).unwrap());
            for key in keys(30) {
                prop_assert_eq!(names(&one, &key), names(&other, &key));
            }
        }
        for fill in FILLS {
            let [one, other] = [&members, &sorted].map(|list| Table::new(fill, &set(list), size(251)).unwrap());
            prop_assert_eq!(one.owners().fingerprint(), other.owners().fingerprint());
        }
    }

    #[test]
    fn the_fast_build_gives_the_papers_table(members in members(1..500, 1000), extra in 0..20_000u64) {
        let backends = set(&members);
        let size = TableSize::at_least(members.len() as u64 + extra * extra / 20_000).unwrap();
        let table = Table::maglev(&backends, size).unwrap();
        let expected = reference_table(&backends, &table.owners().counts(), size.get().into());
        prop_assert!(table.owners().slots() == expected);
    }

    #[test]
    fn maglev_shares_are_within_one_slot_of_their_quotas(members in members(1..60, 1000)) {
        let backends = set(&members);
        let counts = Table::maglev(&backends, TableSize::DEFAULT).unwrap().owners().counts();
        for (backend, count) in backends.iter().zip(counts) {
            let quota = 65537.0 * f64::from(backend.weight()) / backends.total_weight() as f64;
            prop_assert!((f64::from(count) - quota).abs() < 1.0, "{count} slots for a quota of {quota}");
        }
    }

    #[test]
    fn replica_lists_are_distinct_and_complete(members in members(1..20, 4)) {
        for placement in every_algorithm().flat_map(|algorithm| algorithm.build(&set(&members))) {
            for key in keys(20) {
                let list = names(&placement, &key);
                prop_assert_eq!(list[0], placement.lookup(&key).name());
                prop_assert_eq!(list.len(), members.len());
                prop_assert_eq!(HashSet::<&str>::from_iter(list).len(), members.len());
            }
        }
    }

    #[test]
    fn a_failure_moves_only_the_failed_backends_slots(members in members(1..80, 4), odds in 1..60u64, seed: u64) {
        let up = |index: usize| xxh64(&index.to_le_bytes(), seed).is_multiple_of(odds) == (seed % 4 != 0);
        for fill in FILLS {
            let table = Table::new(fill, &set(&members), size(1009)).unwrap();
            let Some(effective) = table.effective(up) else {
                prop_assert!(!(0..members.len()).any(up));
                continue;
            };
            for slot in 0..1009 {
                let (before, after) = (table.owner(slot), effective.owner(slot));
                prop_assert!(after == before || !up(before));
                prop_assert_eq!(Some(after), table.walk(slot).find(|&index| up(index)));
            }
        }
    }

    /// So a removal, like a failure, moves only that backend's keys, and an addition is its reverse.
    #[test]
    fn removing_a_backend_only_strikes_it_from_each_list(members in members(2..20, 9), gone: Index) {
        let mut rest = members.clone();
        let (gone, _) = rest.remove(gone.index(members.len()));
        let mut algorithms = vec![Algorithm::Ring { points: 20 }, Algorithm::Nginx, Algorithm::Rendezvous];
        algorithms.extend(set(&members).is_uniform().then_some(Algorithm::Ketama));
        for algorithm in algorithms {
            let [before, after] = [&members, &rest].map(|list| algorithm.build(&set(list)).unwrap());
            for key in keys(100) {
                let mut expected = names(&before, &key);
                expected.retain(|name| *name != gone);
                prop_assert_eq!(names(&after, &key), expected);
            }
        }
    }

    #[test]
    fn a_heavier_backend_only_gains_keys(members in members(2..40, 9), more in 1..20u32) {
        let mut heavier = members.clone();
        heavier[0].1 += more;
        for algorithm in [Algorithm::Ring { points: 20 }, Algorithm::Rendezvous] {
            let [before, after] = [&members, &heavier].map(|list| algorithm.build(&set(list)).unwrap());
            for key in keys(500) {
                let now = after.lookup(&key).name();
                prop_assert!(now == members[0].0 || now == before.lookup(&key).name());
            }
        }
    }

    #[test]
    fn a_newcomer_leaves_allocated_tokens_where_they_were(members in members(2..12, 3)) {
        let (last, earlier) = members.split_last().unwrap();
        let [before, after] = [earlier, &members].map(|list| Ring::allocated(&set(list), 16, 3).unwrap());
        prop_assert!(after.points().filter(|(_, owner)| owner.name() != last.0).eq(before.points()));
    }

    #[test]
    fn a_ring_finds_the_first_point_at_or_after_the_hash(members in members(1..30, 3), points in 1..30u32) {
        let ring = Ring::new(&set(&members), points).unwrap();
        let all: Vec<_> = ring.points().collect();
        let near = all.iter().flat_map(|&(at, _)| [at.wrapping_sub(1), at, at.wrapping_add(1)]);
        for hash in near.chain([0, u32::MAX]) {
            let (_, expected) = all[all.partition_point(|&(at, _)| at < hash) % all.len()];
            prop_assert_eq!(&ring.backends()[ring.owner(hash.into())], expected);
        }
    }

    #[test]
    fn a_slot_is_the_remainder_of_any_hash(slots in 2..5000u64, hash: u64) {
        let size = TableSize::at_least(slots).unwrap();
        let table = Table::new(Fill::Modulo, &Backends::new(["a", "b"]).unwrap(), size).unwrap();
        for hash in [hash, 0, u64::MAX, size.get().into()] {
            prop_assert_eq!(table.owners().slot(hash) as u64, hash % u64::from(size.get()));
            prop_assert_eq!(table.owner(hash), table.owners().slot(hash) % 2);
        }
    }

    #[test]
    fn jumping_in_batches_lands_where_single_jumps_do(seed: u64) {
        for buckets in (1..300).chain([65_535, i32::MAX as u32, u32::MAX]) {
            let key = xxh64(&buckets.to_le_bytes(), seed);
            let (mut state, mut last, mut next) = (key, 0, 0);
            while next < u64::from(buckets) {
                last = next;
                state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
                next = ((last + 1) as f64 * (2_147_483_648.0 / ((state >> 33) + 1) as f64)) as u64;
            }
            prop_assert_eq!(u64::from(jump(key, buckets.try_into().unwrap())), last);
        }
    }

    #[test]
    fn slots_rebalance_with_the_fewest_moves(members in members(2..30, 5), cut: Index, count in 200..3000u32) {
        let cut = cut.index(members.len() - 1) + 1;
        let (old, new) = (set(&members[..cut]), set(&members[cut / 2..]));
        let before = Slots::new(&old, count).unwrap();
        let after = before.rebalance(&new).unwrap();
        let held = before.owners().counts();
        let (mut surely_kept, mut could_keep, mut spare) = (0, 0, count);
        for (backend, got) in new.iter().zip(after.owners().counts()) {
            let quota = f64::from(count * backend.weight()) / new.total_weight() as f64;
            prop_assert!((f64::from(got) - quota).abs() < 1.0);
            let held = old.index_of(backend.name()).map_or(0, |index| held[index]);
            surely_kept += held.min(quota as u32);
            could_keep += held.min(quota.ceil() as u32) - held.min(quota as u32);
            spare -= quota as u32;
        }
        prop_assert_eq!(before.moves_to(&after).count() as u32, count - surely_kept - could_keep.min(spare));
        prop_assert_eq!(after.moves_to(&after.rebalance(&new).unwrap()).count(), 0);
    }

    #[test]
    fn bounded_loads_stay_within_their_factor(members in members(1..12, 4), factor in 1.0..2.0f64) {
        let backends = set(&members);
        for placement in every_algorithm().flat_map(|algorithm| algorithm.build(&backends)) {
            let mut pool = Bounded::new(placement, factor).unwrap();
            prop_assert_eq!(pool.acquire("hot"), pool.placement().owner(pool.placement().hash(b"hot")));
            for total in 2..200 {
                let index = pool.acquire(if total % 3 == 0 { total.to_string() } else { "hot".into() });
                let fair = f64::from(total * backends[index].weight()) / backends.total_weight() as f64;
                prop_assert!(pool.loads()[index] as f64 <= (factor * fair + 1e-9).ceil());
            }
        }
    }
}
