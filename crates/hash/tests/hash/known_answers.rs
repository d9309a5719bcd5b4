//! Answers that other programs give, and our own, which no release may change.

use crate::{equal, every_algorithm, keys, pool, size};
use maglev_hash::{
    Algorithm, Backends, Placement, Ring, Slots, Table, TableSize, jump, redis_slot,
};
use xxhash_rust::xxh64::Xxh64;

#[test]
fn envoys_tables_come_out_exactly() {
    for (prefix, expected) in [("127.0.0.1:", [2, 4, 0, 1, 5, 0, 3]), ("", [2, 5, 0, 3, 4, 1, 0])] {
        let backends = Backends::new((90..=95).map(|port| format!("{prefix}{port}"))).unwrap();
        assert_eq!(Table::maglev(&backends, size(7)).unwrap().owners().slots(), expected);
    }
}

#[test]
fn jump_agrees_with_guava() {
    let buckets: Vec<_> = (0..10).map(|key| jump(key, 100.try_into().unwrap())).collect();
    assert_eq!(buckets, [0, 55, 62, 8, 45, 59, 86, 97, 82, 59]);
    assert_eq!(jump(2, 100_001.try_into().unwrap()), 80343);
}

#[test]
fn slots_agree_with_redis_cluster() {
    let slots = Slots::new(&equal(3), Slots::REDIS).unwrap();
    for (key, slot) in [
        ("123456789", 12739),
        ("{}foo", 9500),
        ("foo{}{bar}", 8363),
        ("somekey", 11058),
        ("foo{hash_tag}", 2515),
    ] {
        assert_eq!(redis_slot(key.as_bytes()), slot, "{key}");
        assert_eq!(Some(slots.lookup(key)), slots.owners().iter().nth(slot.into()));
    }
}

#[test]
fn ketama_rounds_its_shares_as_libketama_does() {
    for (servers, digests) in [(7, 40), (60, 40), (61, 39)] {
        assert_eq!(Ring::ketama(&equal(servers)).points().len(), servers * digests * 4);
    }
}

#[test]
fn the_default_tables_fingerprints_are_frozen() {
    let fingerprint =
        |backends| Table::maglev(&backends, TableSize::DEFAULT).unwrap().owners().fingerprint();
    let actual = [equal(3), equal(1000), pool(1..=50)].map(fingerprint);
    let frozen = [0xe290_3bd4_ec46_0c6d, 0xa416_c8b7_cda2_11a3, 0x29bd_cd13_9725_e9cb];
    assert_eq!(actual, frozen, "{actual:#018x?}");
}

/// Balancers of different versions run side by side, and must agree on every owner and fallback.
#[test]
fn every_algorithms_walks_are_frozen() {
    let digest = |algorithm: Algorithm| {
        let mut digest = Xxh64::new(0);
        for placement in [equal(12), pool(1..=7)].iter().flat_map(|pool| algorithm.build(pool)) {
            for key in keys(2000) {
                placement
                    .replicas(key)
                    .for_each(|backend| digest.update(backend.name().as_bytes()));
            }
        }
        digest.digest()
    };
    let actual: Vec<_> = every_algorithm().map(digest).collect();
    let frozen = [
        0x5bbe_7bde_594b_9e2c,
        0x36b3_e9d9_5a87_8b6e,
        0x9817_2e05_b0f1_81a7,
        0x2b10_0432_f418_70cb,
        0x8f0b_8c19_719c_7474,
        0x0c64_3123_ba63_ae65,
        0xacb4_5031_7234_9270,
        0x7cd9_b3c2_c60d_0238,
        0x8d0b_9ca2_3f1b_b518,
        0xad11_800f_793d_38c6,
        0x6632_372d_8dc8_54f6,
        0x15dc_649e_54d4_7939,
        0xcb42_6a75_6f31_250d,
    ];
    assert_eq!(actual, frozen, "{actual:#018x?}");
}
