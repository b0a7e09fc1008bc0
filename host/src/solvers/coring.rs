//! CORING on host slices: three ways to choose N of M, and redistribution within a group.

use rayon::prelude::*;

use super::ranking::by_importance;
use crate::types::{CoringSettings, MaskSearch, Pattern, Real, Redistribution};

/// Beyond this, trying every choice is too slow, and the optimal search keeps the N largest.
const LARGEST_SEARCHED_GROUP: u32 = 16;

/// The N largest scores of each group. Scores add, so no other choice has a larger sum and no swap helps.
pub fn select<T: Real>(scores: &[T], pattern: Pattern) -> Vec<bool> {
    let (n, m) = (pattern.kept() as usize, pattern.group() as usize);
    let is_kept = |index: usize| {
        (index / m * m..index / m * m + m).filter(|&other| by_importance(scores, other, index).is_lt()).count() < n
    };
    (0..scores.len()).into_par_iter().map(is_kept).collect()
}

/// Chooses for each row of `weights` so as to lower `δᵀ H δ`, where `δ` are its dropped weights.
///
/// All searches start from the largest `w² H[i][i]`. The optimal one then gives each group in turn the best of all its
/// choices, with the other groups as they stand; swap refinement makes each group's best swap, for some sweeps.
pub fn select_by_hessian<T: Real>(
    weights: &[T],
    hessian: &[T],
    pattern: Pattern,
    settings: &CoringSettings,
) -> Vec<bool> {
    let (width, m) = (hessian.len().isqrt(), pattern.group() as usize);
    let scores: Vec<T> = weights.iter().enumerate().map(|(at, &w)| w * w * hessian[at % width * (width + 1)]).collect();
    let mut kept = select(&scores, pattern);
    let sweeps = match settings.selection {
        MaskSearch::Optimal if pattern.group() <= LARGEST_SEARCHED_GROUP => 1,
        MaskSearch::SwapRefine => settings.rounds,
        _ => return kept,
    };
    let is_optimal = settings.selection == MaskSearch::Optimal;
    let all_choices: Vec<u32> =
        (0..if is_optimal { 1 << m } else { 0 }).filter(|choice: &u32| choice.count_ones() == pattern.kept()).collect();
    kept.par_chunks_mut(width).zip(weights.par_chunks(width)).for_each(|(kept, weights)| {
        let mut row = Row { weights, hessian, kept, gradient: vec![T::zero(); width] };
        (0..width).for_each(|col| {
            if !row.kept[col] {
                row.add_to_gradient(col, weights[col])
            }
        });
        for _ in 0..sweeps {
            let mut has_changed = false;
            for first in (0..width).step_by(m) {
                let now: u32 = (0..m).map(|member| u32::from(row.kept[first + member]) << member).sum();
                let swaps = members(now).flat_map(|out| {
                    members(!now).take_while(|&member| member < m).map(move |into| now ^ 1 << out ^ 1 << into)
                });
                has_changed |= if is_optimal {
                    row.improve(first, now, all_choices.iter().copied())
                } else {
                    row.improve(first, now, swaps)
                };
            }
            if !has_changed {
                break;
            }
        }
    });
    kept
}

/// The positions of the set bits, lowest first.
fn members(mask: u32) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(mask), |&rest| Some(rest & rest.wrapping_sub(1)))
        .take_while(|&rest| rest != 0)
        .map(|rest| rest.trailing_zeros() as usize)
}

/// The state of the search in one row.
struct Row<'a, T> {
    weights: &'a [T],
    hessian: &'a [T],
    kept: &'a mut [bool],
    /// `H δ`, which is half the gradient of the error.
    gradient: Vec<T>,
}

impl<T: Real> Row<'_, T> {
    fn add_to_gradient(&mut self, col: usize, change: T) {
        let line = &self.hessian[col * self.weights.len()..];
        self.gradient.iter_mut().zip(line).for_each(|(gradient, &h)| *gradient = *gradient + h * change);
    }

    /// Gives the group at `first`, whose mask is `now`, the best of `choices` if that lowers the error.
    fn improve(&mut self, first: usize, now: u32, choices: impl Iterator<Item = u32>) -> bool {
        let (weights, width) = (self.weights, self.weights.len());
        // These are the elements of `δ` that a choice changes, and by how much.
        let changes = |choice: u32| {
            members(choice ^ now).map(move |member| {
                (
                    first + member,
                    if now >> member & 1 == 1 { weights[first + member] } else { -weights[first + member] },
                )
            })
        };
        let error_change = |choice: u32| {
            let crossed = |i: usize| {
                changes(choice).fold(self.gradient[i] + self.gradient[i], |sum, (j, change)| {
                    sum + self.hessian[i * width + j] * change
                })
            };
            changes(choice).fold(T::zero(), |sum, (i, change)| sum + change * crossed(i))
        };
        let (_, best) = choices
            .map(|choice| (error_change(choice), choice))
            .fold((T::zero(), now), |best, next| if next.0 < best.0 { next } else { best });
        for (col, change) in changes(best) {
            self.kept[col] = !self.kept[col];
            self.add_to_gradient(col, change);
        }
        best != now
    }
}

/// Grows each group's kept weights, away from zero, by the magnitudes of its dropped ones. It must come before the
/// zeroing.
pub fn redistribute<T: Real>(weights: &mut [T], scores: &[T], kept: &[bool], pattern: Pattern, mode: Redistribution) {
    let m = pattern.group() as usize;
    let groups =
        weights.chunks_mut(m).zip(scores.chunks(m)).zip(kept.chunks(m)).filter(|_| mode != Redistribution::None);
    for ((weights, scores), kept) in groups {
        let share = |member: usize| if mode == Redistribution::Uniform { T::one() } else { scores[member] };
        let dropped = (0..m).filter(|&member| !kept[member]).fold(T::zero(), |sum, member| sum + weights[member].abs());
        let total_share = (0..m).filter(|&member| kept[member]).fold(T::zero(), |sum, member| sum + share(member));
        for member in (0..m).filter(|&member| kept[member] && dropped > T::zero() && total_share > T::zero()) {
            let signed = if weights[member] >= T::zero() { dropped } else { -dropped };
            weights[member] = weights[member] + signed * (share(member) / total_share);
        }
    }
}
