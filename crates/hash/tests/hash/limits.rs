//! Bad and extreme input, and what a lookup may cost.

use crate::{equal, every_algorithm, keys, pool, size};
use maglev_hash::{
    Algorithm, Backends, Bounded, Error, Fill, Jump, Placement, Ring, Slots, Table, TableSize,
};
use std::{collections::HashSet, hint::black_box};

#[test]
fn bad_backends_are_refused() {
    assert_eq!(Backends::new([""; 0]).unwrap_err(), Error::NoBackends);
    assert_eq!(Backends::new(["a", ""]).unwrap_err(), Error::EmptyName);
    assert_eq!(Backends::new(["a", "b", "a"]).unwrap_err(), Error::DuplicateName("a".into()));
    assert_eq!(Backends::weighted([("a", 0)]).unwrap_err(), Error::ZeroWeight("a".into()));
    assert_eq!(Backends::new((0u64..).map(|n| n.to_string())).unwrap_err(), Error::TooManyBackends);
}

#[test]
fn a_bad_size_is_refused_with_one_that_serves() {
    for (bad, next) in [(0, 2), (1, 2), (49, 53), (65536, 65537)] {
        assert_eq!(TableSize::new(bad), Err(Error::NotPrime { size: bad, next: size(next) }));
    }
    assert_eq!(TableSize::new(16_777_213), Ok(TableSize::MAX));
    assert_eq!(TableSize::new(u64::MAX), Err(Error::TableTooLarge(u64::MAX)));
    let refusal = Table::maglev(&equal(8), size(7)).unwrap_err();
    assert_eq!(refusal.to_string(), "table size 7 is too small for 8 backends: use 809");
}

#[test]
fn bad_settings_are_refused() {
    let two = equal(2);
    assert_eq!(Jump::new(&pool([1, 2])).unwrap_err(), Error::JumpWithWeights);
    assert_eq!(Ring::new(&two, 0).unwrap_err(), Error::NoPoints);
    assert!(matches!(Ring::new(&two, u32::MAX), Err(Error::TooManyPoints { .. })));
    assert_eq!(Ring::allocated(&two, 16, 0).unwrap_err(), Error::Replicas(0));
    assert!(matches!(Slots::new(&two, 1), Err(Error::SlotCount { .. })));
    assert!(matches!(
        Slots::from_owners(&two, ["other"]),
        Err(Error::UnknownOwner { slot: 0, .. })
    ));
    for factor in [0.99, -1.0, f64::NAN] {
        assert_eq!(Bounded::new(Ring::ketama(&two), factor).unwrap_err(), Error::LoadFactor);
    }
}

#[test]
fn huge_weights_work_or_are_refused() {
    for backends in [pool([u32::MAX]), pool([u32::MAX; 3]), pool([1, u32::MAX, 7, u32::MAX - 1])] {
        for algorithm in every_algorithm() {
            match algorithm.build(&backends) {
                Ok(placement) => assert_eq!(placement.replicas("").count(), placement.reachable()),
                Err(error) => {
                    assert!(matches!(error, Error::TooManyPoints { .. } | Error::JumpWithWeights))
                }
            }
        }
    }
}

#[test]
fn a_table_may_be_exactly_full() {
    for slots in [2, 3, 7, 257] {
        for fill in crate::FILLS {
            let table = Table::new(fill, &pool(1..=slots), size(slots.into())).unwrap();
            assert_eq!(table.owners().counts(), vec![1; slots as usize]);
            assert_eq!(table.effective(|index| index == 1).unwrap().counts()[1], slots);
        }
    }
}

#[test]
fn a_ring_may_have_one_token_a_backend() {
    for count in 1..6 {
        for ring in [Ring::new(&equal(count), 1), Ring::allocated(&equal(count), 1, 8)] {
            assert_eq!(ring.unwrap().replicas("key").count(), count);
        }
    }
}

#[test]
fn the_largest_pool_is_walked_to_its_end() {
    let table = Table::maglev(&equal(Backends::MAX), TableSize::DEFAULT).unwrap();
    let walk: Vec<usize> = table.walk(1).collect();
    assert_eq!(
        (walk.len(), HashSet::<&usize>::from_iter(&walk).len()),
        (Backends::MAX, Backends::MAX)
    );
}

#[test]
fn a_backend_without_points_is_on_no_walk() {
    let ring = Ring::ketama(&pool([1, 1000]));
    assert_eq!(ring.walk(0).collect::<Vec<_>>(), [1]);
    assert_eq!(Bounded::new(ring, 1.0).unwrap().acquire("key"), 1);
}

#[test]
fn lookups_and_replica_lists_do_not_allocate() {
    let keys: Vec<String> = keys(20).collect();
    for (backends, replicas) in [(pool(1..=9), 9), (equal(200), 200), (equal(1100), 64)] {
        for placement in every_algorithm().flat_map(|algorithm| algorithm.build(&backends)) {
            let used = allocation_counter::measure(|| {
                for key in &keys {
                    black_box((placement.lookup(key), placement.replicas(key).nth(replicas - 1)));
                }
            });
            assert_eq!(used.count_total, 0);
        }
    }
}

#[test]
fn a_maglev_build_needs_memory_in_proportion_to_slots_plus_backends() {
    let algorithm = Algorithm::Table(Fill::Maglev, TableSize::DEFAULT);
    for backends in [equal(200), equal(10_000), pool(1..=1000), pool([1, 1000])] {
        let used = allocation_counter::measure(|| _ = black_box(algorithm.build(&backends)));
        assert!(used.bytes_max < 10 * 65537 + 64 * backends.len() as u64, "{used:?}");
    }
}
