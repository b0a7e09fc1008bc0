//! Ranking scores and applying masks, on host slices.

use std::cmp::Ordering;

use crate::types::Real;

/// Orders two indices as weights are kept: NaN first, then the larger score, and of equal scores the lower index.
pub fn by_importance<T: Real>(scores: &[T], a: usize, b: usize) -> Ordering {
    scores[b].partial_cmp(&scores[a]).unwrap_or(scores[b].is_nan().cmp(&scores[a].is_nan())).then(a.cmp(&b))
}

/// Marks the best of the unmarked scores until `count` are marked.
pub fn keep_more<T: Real>(scores: &[T], kept: &mut [bool], count: u64) {
    let mut others: Vec<usize> = (0..scores.len()).filter(|&index| !kept[index]).collect();
    let missing = (count as usize + others.len()).saturating_sub(scores.len());
    if (1..others.len()).contains(&missing) {
        others.select_nth_unstable_by(missing, |&a, &b| by_importance(scores, a, b));
    }
    others.iter().take(missing).for_each(|&index| kept[index] = true);
}

/// Stores +0 in the weights that are not kept.
pub fn apply_mask<T: Real>(weights: &mut [T], kept: &[bool]) {
    weights.iter_mut().zip(kept).filter(|(_, kept)| !**kept).for_each(|(weight, _)| *weight = T::zero());
}
