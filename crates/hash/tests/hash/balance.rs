//! Shares follow weights.

use crate::{FILLS, equal, keys, pool};
use maglev_hash::{Algorithm, Backends, Fill, Placement, Rendezvous, Ring, Table, TableSize};

/// Each backend's load over its fair share, exactly, when every arc has this many replicas.
fn ring_loads(ring: &Ring, replicas: usize) -> Vec<f64> {
    let backends = ring.backends();
    let mut loads = vec![0.0; backends.len()];
    let mut previous = ring.points().last().unwrap().0;
    for (position, _) in ring.points() {
        let arc = f64::from(position.wrapping_sub(previous)) / 2f64.powi(32) / replicas as f64;
        for index in ring.walk(position.into()).take(replicas) {
            loads[index] +=
                arc * backends.total_weight() as f64 / f64::from(backends[index].weight());
        }
        previous = position;
    }
    loads
}

fn busiest(loads: Vec<f64>) -> f64 {
    loads.into_iter().fold(0.0, f64::max)
}

#[test]
fn allocated_tokens_reach_cassandras_bound() {
    let weighted = pool([1, 2, 3].repeat(10));
    for backends in (3..=40).chain([100, 1000]).map(equal).chain([weighted]) {
        let ring = Ring::allocated(&backends, 16, 3).unwrap();
        for replicas in 1..=3 {
            let busiest = busiest(ring_loads(&ring, replicas));
            assert!(
                busiest <= 1.083,
                "{busiest} with {} backends, {replicas} replicas",
                backends.len()
            );
        }
    }
    assert!(
        busiest(ring_loads(&Ring::new(&equal(100), 16).unwrap(), 3)) > 1.2,
        "chance does worse"
    );
}

#[test]
fn reallocation_keeps_tokens_and_restores_the_balance() {
    let before = Ring::allocated(&equal(20), 16, 3).unwrap();
    let backends = pool([1, 1, 3].into_iter().chain([1; 22]));
    let after = before.reallocate(&backends, 16, 3).unwrap();
    let has = |ring: &Ring, position: u32, name: &str| {
        ring.points().any(|(at, b)| (at, b.name()) == (position, name))
    };
    assert!(before.points().all(|(position, owner)| has(&after, position, owner.name())));
    assert!(busiest(ring_loads(&after, 3)) <= 1.083);

    let shrunk = after.reallocate(&equal(10), 16, 3).unwrap();
    assert_eq!(shrunk.points().len(), 160);
    assert!(shrunk.points().all(|(position, owner)| has(&after, position, owner.name())));
}

#[test]
fn tables_follow_weights_and_starve_nobody() {
    for heavy in [2, 10, 1000, 100_000] {
        for fill in FILLS {
            let table = Table::new(fill, &pool([1, heavy]), TableSize::DEFAULT).unwrap();
            let light = f64::from(table.owners().counts()[0]);
            let quota = 65537.0 / f64::from(heavy + 1);
            let tolerance = match fill {
                Fill::Maglev | Fill::Modulo => 1.0,
                Fill::Rendezvous => 4.0 * quota.sqrt(),
                Fill::Ring { points } => 4.0 * (quota.sqrt() + quota / f64::from(points).sqrt()),
            };
            assert!(
                light >= 1.0 && (light - quota).abs() < tolerance,
                "{fill:?} 1:{heavy} gave {light}"
            );
        }
    }
}

#[test]
fn those_owed_less_than_a_slot_get_one() {
    let table = Table::maglev(&pool([1, 3_000_000, 1, 1_000_000, 1]), TableSize::DEFAULT).unwrap();
    assert_eq!(table.owners().counts(), [1, 49151, 1, 16383, 1]);
}

#[test]
fn keys_follow_weights() {
    let backends = pool([1, 2, 3, 4]);
    for algorithm in crate::every_algorithm().filter(|&algorithm| algorithm != Algorithm::Jump) {
        let placement = algorithm.build(&backends).unwrap();
        for (backend, count) in backends.iter().zip(count_keys(&placement, 20_000)) {
            let load = count / (2000.0 * f64::from(backend.weight()));
            assert!((0.7..1.3).contains(&load), "{algorithm:?} gave {backend:?} {load}");
        }
    }
}

fn count_keys(placement: &impl Placement, count: usize) -> Vec<f64> {
    let mut counts = vec![0.0; placement.backends().len()];
    keys(count).for_each(|key| counts[placement.owner(placement.hash(key.as_bytes()))] += 1.0);
    counts
}

/// Draws that were not independent would favour some backends by more than chance does.
#[test]
fn rendezvous_is_as_even_as_chance_allows() {
    for backends in [equal(200), pool((1..=10).cycle().take(200))] {
        let counts = count_keys(&Rendezvous::new(&backends), 400_000);
        let chi_square = backends.iter().zip(counts).map(|(backend, count)| {
            let expected = 400_000.0 * f64::from(backend.weight()) / backends.total_weight() as f64;
            (count - expected).powi(2) / expected
        });
        let chi_square: f64 = chi_square.sum();
        assert!((130.0..270.0).contains(&chi_square), "{chi_square} at 199 degrees of freedom");
    }
}

#[test]
fn the_walk_spreads_a_failed_backends_slots_by_weight() {
    let check = |backends: Backends, up: fn(usize) -> bool, bound: f64| {
        let shares =
            Table::maglev(&backends, TableSize::DEFAULT).unwrap().effective(up).unwrap().shares();
        let weight = |index: usize| f64::from(backends[index].weight());
        let total: f64 = (0..backends.len()).filter(|&index| up(index)).map(weight).sum();
        let busiest = busiest(
            (0..backends.len()).map(|index| shares[index] * total / weight(index)).collect(),
        );
        assert!(busiest < bound, "{busiest} with {} backends", backends.len());
    };
    check(equal(10), |index| index != 0, 1.02);
    check(equal(100), |index| index % 2 == 0, 1.08);
    check(equal(1000), |index| index % 100 == 0, 1.05);
    check(pool([8, 1, 2, 5]), |index| index != 0, 1.03);
}
