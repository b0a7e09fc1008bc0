//! Channel permutation: an order of a layer's inputs in which large weights seldom share a group, so that fewer of them
//! are dropped.
//!
//! What a group loses depends on all its members, but the sum of its pairs' overlaps ranks orders as well, for any N:M.
//! So the device measures each pair once, and a search on the host only adds those numbers.

use std::sync::mpsc::{Receiver, channel};

use rayon::prelude::*;
use tb_kernels::ops::{Overlap, ScaleColumns};

use crate::device::{Arena, Engine, View};
use crate::linalg::ColumnSums;
use crate::types::{DType, Matrix, Pattern, Result};

/// Channels change places within bands of about this many. Wider ones cost their square and gain under 1% of the error.
const BAND: u64 = 512;
const MAX_SWEEPS: usize = 6;

/// Finds channel permutations for layers of one shape.
#[derive(Clone, Copy)]
pub struct ChannelPermuter {
    group: usize,
    norms: Matrix,
    sums: ColumnSums,
    scores: Matrix,
    overlaps: Matrix,
}

impl ChannelPermuter {
    /// Plans for a width that the pattern divides, and inputs of up to `tokens` tokens.
    pub fn new(arena: &mut Arena, pattern: Pattern, rows: u64, width: u64, tokens: u64) -> Self {
        let band = width.div_ceil(width.div_ceil(BAND)).next_multiple_of(8 * u64::from(pattern.group()));
        Self {
            group: pattern.group() as usize,
            norms: arena.matrix(DType::F32, 1, width),
            sums: ColumnSums::new(arena, tokens, width),
            scores: arena.matrix(DType::Bf16, rows, width),
            overlaps: arena.matrix(DType::F32, width, band),
        }
    }

    /// Starts a search, which will send the channel to put in each position. A weight's score is its magnitude times
    /// the norm of its channel in `inputs`, as in Wanda.
    pub fn sort(&self, engine: &Engine, weights: Matrix, inputs: Matrix) -> Result<Receiver<Vec<u32>>> {
        self.sums.sum(engine, inputs, inputs, self.norms)?;
        engine.upload(self.norms, &engine.fetch(self.norms)?.into_iter().map(f32::sqrt).collect::<Vec<_>>())?;
        engine.run(ScaleColumns { source: weights, minus: Matrix::ABSENT, scales: self.norms, out: self.scores })?;
        engine.run(Overlap { scores: self.scores, out: self.overlaps })?;
        let (overlaps, band) = (engine.fetch::<f32>(self.overlaps.flat())?, self.overlaps.cols as usize);
        let (group, (sender, order)) = (self.group, channel());
        let of_band = move |(number, overlaps): (usize, &[f32])| {
            regroup(overlaps, band, group).into_iter().map(move |member| (number * band + member) as u32)
        };
        let search =
            move || drop(sender.send(overlaps.par_chunks(band * band).enumerate().flat_map_iter(of_band).collect()));
        // The cores are idle while a GPU works. The caller will block one of the pool's threads, so the pool needs
        // more.
        if engine.info().is_gpu && rayon::current_num_threads() > 2 {
            rayon::spawn(search)
        } else {
            search()
        }
        Ok(order)
    }
}

/// A greedy local search: each channel in turn makes its best swap with one of another group, until none helps.
fn regroup(overlaps: &[f32], stride: usize, size: usize) -> Vec<usize> {
    let count = overlaps.len() / stride;
    let mut pairs: Vec<Vec<f32>> = overlaps.chunks(stride).map(|row| row[..count].to_vec()).collect();
    (0..count).for_each(|channel| pairs[channel][channel] = 0.0);
    // For each group, the sum of its members' overlaps with each channel.
    let mut totals: Vec<Vec<f32>> = pairs
        .chunks(size)
        .map(|members| (0..count).map(|other| members.iter().map(|row| row[other]).sum()).collect())
        .collect();
    let mut groups: Vec<usize> = (0..count).map(|channel| channel / size).collect();
    for _ in 0..MAX_SWEEPS {
        let before = groups.clone();
        for own in 0..count {
            let home = groups[own];
            let change = |other: usize| {
                let away = &totals[groups[other]];
                (away[own] - totals[home][own]) + (totals[home][other] - away[other]) - 2.0 * pairs[own][other]
            };
            let offers = (0..count).filter(|&other| groups[other] != home).map(|other| (change(other), other));
            let (_, best) = offers.fold((0.0, own), |best, next| if next.0 < best.0 { next } else { best });
            for (group, [leaves, joins]) in [(home, [own, best]), (groups[best], [best, own])] {
                let changes = pairs[joins].iter().zip(&pairs[leaves]).map(|(gained, lost)| gained - lost);
                totals[group].iter_mut().zip(changes).for_each(|(total, change)| *total += change);
            }
            groups.swap(own, best);
        }
        if groups == before {
            break;
        }
    }
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_key(|&channel| groups[channel]);
    order
}

#[cfg(test)]
mod tests {
    use super::regroup;

    #[test]
    fn large_channels_are_spread_over_the_groups() {
        let sizes = [9f32, 8.0, 9.0, 7.0, 1.0, 0.0, 1.0, 2.0];
        let overlaps: Vec<f32> = sizes.iter().flat_map(|own| sizes.map(|other| own.min(other))).collect();
        assert!(
            regroup(&overlaps, 8, 4).chunks(4).all(|group| group.iter().filter(|&&channel| channel < 4).count() == 2)
        );
        assert_eq!(regroup(&[f32::NAN; 64], 8, 4), [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}
