//! How many slots each backend is owed, and the order in which backends take them.

use crate::Backends;
use std::cmp::Reverse;

/// Divides `slots` in proportion to the weights, by largest remainder, with at least one each.
/// There are no fewer slots than backends.
pub(crate) fn quotas(backends: &Backends, slots: u32) -> Vec<u32> {
    quotas_favouring(backends, slots, |_, _| false)
}

/// As [`quotas`], but fractions are rounded up first where `favoured(index, rounded_down)`.
pub(crate) fn quotas_favouring(
    backends: &Backends,
    slots: u32,
    favoured: impl Fn(usize, u32) -> bool,
) -> Vec<u32> {
    let weight = |index: usize| u64::from(backends[index].weight());
    let mut by_weight: Vec<usize> = (0..backends.len()).collect();
    by_weight.sort_by_key(|&index| weight(index));

    // Those owed less than a slot get one, and the others divide what is left.
    let (mut left, mut total) = (u64::from(slots), backends.total_weight());
    let mut others = by_weight.as_mut_slice();
    while weight(others[0]) * left < total {
        left -= 1;
        total -= weight(others[0]);
        others = &mut others[1..];
    }

    let mut quotas = vec![1; backends.len()];
    for &index in &*others {
        quotas[index] = (weight(index) * left / total) as u32;
    }
    others.sort_by_cached_key(|&index| {
        let remainder = weight(index) * left % total;
        (Reverse((remainder > 0 && favoured(index, quotas[index]), remainder)), index)
    });
    let spare = slots - quotas.iter().sum::<u32>();
    for &index in &others[..spare as usize] {
        quotas[index] += 1;
    }
    quotas
}

/// Whose turn it is, for each of `slots` turns.
///
/// There are as many rounds as the largest quota. A backend's turn `k` falls in round
/// ⌊k × rounds ÷ quota⌋, and a round goes in order of name. Equal weights simply take turns.
pub(crate) fn turns(backends: &Backends, slots: u32) -> Vec<u16> {
    if backends.is_uniform() {
        let round: Vec<u16> = (0..backends.len() as u16).collect();
        let mut turns = round.repeat((slots as usize).div_ceil(round.len()));
        turns.truncate(slots as usize);
        return turns;
    }
    let quotas = quotas(backends, slots);
    let rounds = quotas.iter().copied().max().unwrap_or(0);

    // A counting sort by round.
    let mut next = vec![0u32; rounds as usize];
    for &quota in &quotas {
        spread(quota, rounds).for_each(|round| next[round] += 1);
    }
    let mut start = 0;
    for count in &mut next {
        start += std::mem::replace(count, start);
    }
    let mut turns = vec![0; slots as usize];
    for (index, &quota) in quotas.iter().enumerate() {
        for round in spread(quota, rounds) {
            turns[next[round] as usize] = index as u16;
            next[round] += 1;
        }
    }
    turns
}

/// ⌊k × rounds ÷ quota⌋ for each k below `quota`.
fn spread(quota: u32, rounds: u32) -> impl Iterator<Item = usize> {
    // Rounded up to 64 binary places, the stride's error stays below 1 ÷ quota: the floor is exact.
    let stride = (u128::from(rounds) << 64).div_ceil(u128::from(quota));
    (0..quota).map(move |turn| ((u128::from(turn) * stride) >> 64) as usize)
}
