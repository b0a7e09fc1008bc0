//! The order in which an epoch of block tuning takes the windows.

use fastrand::Rng;

use crate::types::Rank;

/// An order of a rank's own windows. A lone rank takes from the two halves of the text in turn, so its steps have the
/// same windows as those of two ranks, and their results can be compared.
pub fn shuffled(count: u64, rank: Rank, seed: u64) -> Vec<u64> {
    let mut windows = Vec::from_iter(0..count);
    let part = windows.len().div_ceil(if rank.is_alone() { 2 } else { 1 }).max(1);
    for (index, own) in (u64::from(rank.index)..).zip(windows.chunks_mut(part)) {
        Rng::with_seed(seed.wrapping_add(index)).shuffle(own);
    }
    (0..part).flat_map(|place| windows.iter().copied().skip(place).step_by(part)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_rank_takes_each_window_once_and_in_the_steps_of_two_ranks() {
        for count in 1..12 {
            let mut order = shuffled(count, Rank::default(), 7);
            order.sort_unstable();
            assert_eq!(order, Vec::from_iter(0..count));
        }
        let [first, second] = [0, 1].map(|index| shuffled(8, Rank::local(index, 2), 7));
        let steps = Vec::from_iter(first.iter().zip(&second).flat_map(|(&a, &b)| [a, 8 + b]));
        assert!(shuffled(16, Rank::default(), 7) == steps && first != second);
    }
}
