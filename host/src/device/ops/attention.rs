//! Attention, one query at a time. The parity harness judges every device against f64 here, the reference too.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use tb_kernels::ops::*;

use super::checks::{absent_or, all, is, shape};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U32};
use crate::types::Matrix;

impl Operation for Attention {
    fn is_valid(&self) -> bool {
        heads_fit(self.queries, self.keys, self.head_dim, self.scale)
            && self.head_dim <= Self::MAX_HEAD_DIM
            && self.window > 0
            && self.sliding_window > 0
            && self.cap >= 0.0
            && self.queries.rows.is_multiple_of(self.window.into())
            && self.past.is_multiple_of(AttentionDecode::PAGE)
            && (self.past == 0 || self.queries.rows == u64::from(self.window) && self.keys.rows < 1 << 31)
            && all(&[self.keys, self.values], &[Bf16], (u64::from(self.past) + self.queries.rows, self.keys.cols))
            && all(&[self.queries, self.out], &[Bf16], shape(self.queries))
            && absent_or(self.lse, &[F32], (self.heads_in_all_windows(), self.window.into()))
    }

    unsafe fn reference(self) {
        for head in 0..self.heads_in_all_windows() {
            for row in 0..self.window.into() {
                let keys = visible(u64::from(self.past) + row, self.sliding_window).collect();
                let lse = attend(self.head(head), row, keys, self.scale, self.cap);
                if self.lse.is_present() {
                    self.lse.put(head, row, lse);
                }
            }
        }
    }
}

impl Operation for AttentionDecode {
    fn is_valid(&self) -> bool {
        heads_fit(self.queries, self.keys, self.head_dim, self.scale)
            && self.head_dim <= Self::MAX_HEAD_DIM
            && [self.capacity.into(), self.keys.rows, self.page_table.rows]
                .iter()
                .all(|rows| (1..1 << 31).contains(rows))
            && self.keys.rows.is_multiple_of(Self::PAGE.into())
            && self.sliding_window > 0
            && self.cap >= 0.0
            && all(&[self.positions, self.first_pages], &[U32], (self.out.rows, 1))
            && is(self.page_table, &[U32], (self.page_table.rows, 1))
            && all(&[self.keys, self.values], &[Bf16], shape(self.keys))
            && all(&[self.queries, self.out], &[Bf16], shape(self.out))
    }

    unsafe fn reference(self) {
        // SAFETY: the engine checked the matrices of the positions and the pages.
        for group in (0..self.groups()).map(|index| unsafe { self.group(index) }) {
            for row in 0..group.queries.rows {
                // SAFETY: the same.
                let slots = (group.start..group.end).map(|position| unsafe { group.slot(position) }.into()).collect();
                attend([group.queries, group.keys, group.values, group.out], row, slots, self.scale, self.cap);
            }
        }
    }
}

impl Operation for AttentionBackward {
    fn is_valid(&self) -> bool {
        self.forward().is_valid()
            && all(&[self.lse, self.deltas], &[F32], shape(self.lse))
            && all(&[self.d_out, self.d_queries], &[Bf16], shape(self.queries))
            && all(&[self.d_keys, self.d_values], &[Bf16], shape(self.keys))
    }

    unsafe fn reference(self) {
        let (window, width, sharing) = (u64::from(self.window), u64::from(self.head_dim), u64::from(self.gqa_ratio()));
        for first_head in (0..self.forward().heads_in_all_windows()).step_by(sharing as usize) {
            let mut sums = [(); 3].map(|()| vec![0.0; (window * width) as usize]);
            for head in first_head..first_head + sharing {
                let ([queries, keys, values, out], gradients) =
                    (self.forward().head(head), self.gradients_of_head(head));
                sums[0].fill(0.0);
                for row in 0..window {
                    let delta = dot(gradients[3], row, out, row);
                    self.deltas.put(head, row, delta);
                    for key in visible(row, self.sliding_window) {
                        let score = score(dot(queries, row, keys, key), self.scale, self.cap);
                        let weight = (score * LOG2_E - self.lse.value(head, row)).exp2();
                        let cap_slope = if self.cap == 0.0 { 1.0 } else { 1.0 - (score / self.cap).powi(2) };
                        let d_score = weight * (dot(gradients[3], row, values, key) - delta) * self.scale * cap_slope;
                        for col in 0..width {
                            sums[0][(row * width + col) as usize] += d_score * keys.value(key, col);
                            sums[1][(key * width + col) as usize] += d_score * queries.value(row, col);
                            sums[2][(key * width + col) as usize] += weight * gradients[3].value(row, col);
                        }
                    }
                }
                for (gradient, sums) in gradients.iter().zip(&sums) {
                    gradient.put_all(|row, col| sums[(row * width + col) as usize]);
                }
            }
        }
    }
}

fn heads_fit(queries: Matrix, keys: Matrix, head_dim: u32, scale: f32) -> bool {
    head_dim > 0
        && scale > 0.0
        && (1..=queries.cols).contains(&keys.cols)
        && keys.cols.is_multiple_of(head_dim.into())
        && queries.cols.is_multiple_of(keys.cols)
}

fn dot(a: Matrix, a_row: u64, b: Matrix, b_row: u64) -> f32 {
    (0..a.cols).map(|col| a.value(a_row, col) * b.value(b_row, col)).sum()
}

fn score(dot: f32, scale: f32, cap: f32) -> f32 {
    if cap == 0.0 { dot * scale } else { cap * (dot * scale / cap).tanh() }
}

/// The keys that the causal mask and the sliding window leave to a query.
fn visible(row: u64, sliding_window: u32) -> Range<u64> {
    (row + 1).saturating_sub(sliding_window.into())..row + 1
}

/// Writes the output of one query of a head, and returns its base-2 log-sum-exp (LSE).
fn attend(head: [Matrix; 4], row: u64, visible: Vec<u64>, scale: f32, cap: f32) -> f32 {
    let [queries, keys, values, out] = head;
    let scores: Vec<f32> = visible.iter().map(|&key| score(dot(queries, row, keys, key), scale, cap)).collect();
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights: Vec<f32> = scores.iter().map(|score| (score - max).exp()).collect();
    let total: f32 = weights.iter().sum();
    for col in 0..out.cols {
        out.put(
            row,
            col,
            visible.iter().zip(&weights).map(|(&key, weight)| weight * values.value(key, col)).sum::<f32>() / total,
        );
    }
    (max + total.ln()) * LOG2_E
}
