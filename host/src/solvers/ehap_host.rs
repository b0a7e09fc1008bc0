//! EHAP on host slices of f32 or f64. It covers the settings that have no kernel, and holds the formulas that the
//! device path shares.

use rayon::prelude::*;

use super::coring;
use super::ranking::{apply_mask, keep_more};
use super::target::PruneTarget;
use crate::device::{Removals, obs_prune};
use crate::types::{Compensation, EhapSettings, Real, Score, Strategy};

/// The factor that scales a Fisher diagonal with this sum of squares to a norm of 1.
pub fn normalizer(squares: f64) -> f64 {
    if squares > 0.0 { squares.sqrt().recip() } else { 1.0 }
}

/// The damping to add to a Fisher diagonal with this mean. Pass a mean of 0 if there is no diagonal.
pub fn damping(settings: &EhapSettings, mean: f64) -> f64 {
    settings.damping * if settings.absolute_damping || mean <= 0.0 { 1.0 } else { mean }
}

/// The `[a, b]` for which this kind of score is divided by `a + b w²`.
pub fn divisor(score: Score) -> [f32; 2] {
    match score {
        Score::Obd => [1.0, 0.0],
        Score::Obs => [2.0, 0.0],
        Score::Normalized => [1.0, 1.0],
    }
}

/// The weight in BlockOBS's Hessian of one of `count` snapshots, the oldest first. With none, the weights stand in.
pub fn snapshot_scale(settings: &EhapSettings, index: usize, count: usize) -> f64 {
    if count == 0 { settings.off_diagonal.sqrt() } else { (-(count.saturating_sub(index + 1) as f64) / 2.0).exp() }
}

/// The damped Fisher diagonal, or the damping alone if there is none or it is all zero.
fn diagonal<T: Real>(fisher: Option<&mut [T]>, settings: &EhapSettings) -> Result<Vec<T>, T> {
    let Some(fisher) = fisher.filter(|fisher| fisher.iter().any(|&value| value > T::zero())) else {
        return Err(T::of(damping(settings, 0.0)));
    };
    if settings.normalize_fisher {
        let scale = T::of(normalizer(fisher.iter().map(|value| value.wide().powi(2)).sum()));
        fisher.iter_mut().for_each(|value| *value = *value * scale);
    }
    let damping = T::of(damping(settings, fisher.iter().map(|value| value.wide()).sum::<f64>() / fisher.len() as f64));
    Ok(fisher.iter().map(|&value| value + damping).collect())
}

fn scores_of<T: Real>(weights: &[T], diagonal: Option<&Vec<T>>, score: Score) -> Vec<T> {
    let [constant, factor] = divisor(score).map(|part| T::of(part.into()));
    let squares = weights.iter().map(|&weight| weight * weight);
    match diagonal {
        None => squares.collect(),
        Some(diagonal) => squares.zip(diagonal).map(|(square, &d)| square * d / (constant + factor * square)).collect(),
    }
}

/// Each weight's importance score.
pub fn scores<T: Real>(weights: &[T], fisher: Option<&mut [T]>, settings: &EhapSettings) -> Vec<T> {
    scores_of(weights, diagonal(fisher, settings).as_ref().ok(), settings.score)
}

/// Moves the signed sum of the dropped weights onto kept ones. It must come before [`apply_mask`].
pub fn compensate<T: Real>(weights: &mut [T], scores: &[T], kept: &[bool], mode: Compensation) {
    let sum = |values: &[T], kept: &[bool], of_kept: bool| {
        T::of(values.iter().zip(kept).filter(|(_, kept)| **kept == of_kept).map(|(value, _)| value.wide()).sum())
    };
    match (mode, kept.iter().rposition(|&kept| kept)) {
        // The sum goes to the last kept weight, because the mask may drop the tensor's very last one.
        (Compensation::Bias, Some(last)) => weights[last] = weights[last] + sum(weights, kept, false),
        (Compensation::Redistribute, _) => {
            for ((weights, scores), kept) in weights.chunks_mut(8).zip(scores.chunks(8)).zip(kept.chunks(8)) {
                let (dropped, kept_score) = (sum(weights, kept, false), sum(scores, kept, true));
                for index in (0..weights.len()).filter(|&index| kept[index] && kept_score > T::zero()) {
                    weights[index] = weights[index] + dropped * (scores[index] / kept_score);
                }
            }
        }
        _ => {}
    }
}

/// Shares `budget` removals among blocks, in proportion to `exp(-4 mean / largest mean)` of their scores.
///
/// A block keeps at least one weight while the budget allows. What full blocks cannot take goes to the others in the
/// same proportion.
pub fn allocate_quotas<T: Real>(scores: &[T], length: usize, budget: u64) -> Vec<u32> {
    let means: Vec<f64> =
        scores.chunks(length).map(|block| block.iter().map(|s| s.wide()).sum::<f64>() / block.len() as f64).collect();
    let largest = means.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let proportions: Vec<f64> = means.iter().map(|mean| (-4.0 * (mean / largest).min(1.0)).exp()).collect();
    let spared = usize::from(budget as usize + means.len() <= scores.len());
    let quotas = |scale: f64| {
        let caps = scores.chunks(length).map(move |block| block.len() - spared);
        proportions
            .iter()
            .zip(caps)
            .map(move |(proportion, cap)| ((proportion * scale).round() as usize).min(cap) as u32)
    };
    let (mut low, mut high) = (0.0, 100.0 * length as f64);
    for _ in 0..50 {
        let middle = f64::midpoint(low, high);
        *if quotas(middle).map(u64::from).sum::<u64>() < budget { &mut low } else { &mut high } = middle;
    }
    // Between the two scales only tied blocks differ, and the first of them take what is left.
    let mut left = budget - quotas(low).map(u64::from).sum::<u64>();
    let top_up = |(low, high): (u32, u32)| {
        let more = left.min((high - low).into());
        left -= more;
        low + more as u32
    };
    quotas(low).zip(quotas(high)).map(top_up).collect()
}

/// Prunes for one round: scores, selects, compensates, redistributes and applies the mask, or else runs BlockOBS.
pub fn prune<T: Real>(weights: &mut [T], fisher: Option<&mut [T]>, snapshots: &[Vec<T>], target: &PruneTarget) {
    let (diagonal, count) = (diagonal(fisher, &target.ehap), weights.len() as u64);
    if target.ehap.strategy == Strategy::BlockObs {
        return block_obs(
            weights,
            &diagonal.unwrap_or_else(|damping| vec![damping; count as usize]),
            snapshots,
            target,
        );
    }
    let (scores, pattern) = (scores_of(weights, diagonal.as_ref().ok(), target.ehap.score), target.sparsity.pattern());
    let mut kept = pattern.map_or(vec![false; scores.len()], |pattern| coring::select(&scores, pattern));
    keep_more(&scores, &mut kept, target.kept(count));
    compensate(weights, &scores, &kept, target.ehap.compensation);
    if let Some(pattern) = pattern {
        coring::redistribute(weights, &scores, &kept, pattern, target.coring.redistribution);
    }
    apply_mask(weights, &kept);
}

fn block_obs<T: Real>(weights: &mut [T], diagonal: &Vec<T>, snapshots: &[Vec<T>], target: &PruneTarget) {
    let (length, count) = (target.block_length() as usize, weights.len() as u64);
    let quotas = allocate_quotas(&scores_of(weights, Some(diagonal), Score::Obd), length, count - target.kept(count));
    weights.par_chunks_mut(length).enumerate().for_each(|(block, weights)| {
        let own = block * length..block * length + weights.len();
        let column = |index: usize| {
            let (scale, values) = (snapshot_scale(&target.ehap, index, snapshots.len()), snapshots.get(index));
            values.map_or(&*weights, |values| &values[own.clone()]).iter().map(|&value| value * T::of(scale)).collect()
        };
        let columns: Vec<Vec<T>> = (0..snapshots.len().max(1)).map(column).collect();
        let removals = target
            .sparsity
            .pattern()
            .map_or(Removals::Count(quotas[block] as usize), |pattern| Removals::Until(pattern.nm()));
        obs_prune(weights, &diagonal[own], &columns, removals);
    });
}
