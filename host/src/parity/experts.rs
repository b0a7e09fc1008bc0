//! Cases of the operations of a mixture of experts.

use tb_kernels::Levels;
use tb_kernels::ops::*;

use super::builder::Builder;
use super::rounding::packed;
use super::shapes::linear;
use crate::device::Op;
use crate::types::DType::{Bf16, F32, U32};
use crate::types::{DType, Matrix};

/// Builds the case of the operation `name`, if it is one of these.
pub fn build(b: &mut Builder, name: &str, [rows, cols, depth]: [u64; 3]) -> Option<Op> {
    let (groups, tokens) = (b.pick(&[1, 2, 3, 9]), rows % 11);
    let experts = groups * (1 + cols % 70);
    Some(match name {
        "GroupedLinear" => grouped_linear(b, rows, cols.max(1), depth).into(),
        "Route" => {
            let (router, logits, choices) = router(b, tokens, experts);
            let bias = if router.is_sigmoid { b.input(F32, 1, experts) } else { Matrix::ABSENT };
            let (choices, weights) = (b.output(U32, tokens, choices), b.output(F32, tokens, choices));
            // Groups that score NaN or infinity have no order.
            b.finite_values();
            let top_groups = b.rng.u32(1..=groups as u32);
            Route {
                logits,
                bias,
                groups: b.maybe(|b| b.input(F32, tokens, groups)),
                choices,
                weights,
                router,
                top_groups,
            }
            .into()
        }
        "ScoreGroups" => {
            let (logits, bias) = (b.input(F32, tokens, experts), b.input(F32, 1, experts));
            ScoreGroups { logits, bias, groups: b.output(F32, tokens, groups) }.into()
        }
        "RouteBackward" => {
            let (router, logits, count) = router(b, tokens, experts);
            let [choices, slots] =
                [experts, tokens * count].map(|end| b.matrix(U32, tokens, count, |b, _| b.rng.u32(..=end as u32)));
            let (weights, weighted) = (b.input(F32, tokens, count), b.input(F32, tokens * count, 1));
            RouteBackward {
                logits,
                choices,
                weights,
                slots,
                weighted,
                d_logits: b.output(Bf16, tokens, logits.cols),
                router,
            }
            .into()
        }
        "SortSlots" => {
            let (tokens, count, experts) = (b.pick(&[tokens, rows, 9 * rows]), 1 + depth % 9, 1 + experts as u32 % 23);
            let slots = tokens * count;
            let gapless = |row: Matrix| Matrix { rows: tokens, cols: count, stride: count, ..row };
            let choices = gapless(b.matrix(U32, 1, slots, |b, _| b.rng.u32(..=experts)));
            let column = |b: &mut Builder, dtype: DType| b.output(dtype, slots, 1);
            SortSlots {
                choices,
                weights: gapless(b.input(F32, 1, slots)),
                slots: gapless(b.output(U32, 1, slots)),
                tokens: column(b, U32),
                sorted_weights: column(b, F32),
                runs: b.output(U32, slots.min(experts.into()), 2),
                experts,
            }
            .into()
        }
        _ => return None,
    })
}

/// A router, its logits, and the choices of a token.
fn router(b: &mut Builder, tokens: u64, experts: u64) -> (Router, Matrix, u64) {
    let (top_k, [shared, gates]) = (b.rng.u64(1..=experts.min(10)), b.pick(&[[0, 0], [1, 0], [1, 1]]));
    let (is_sigmoid, normalizes, scale) = (b.rng.bool(), b.rng.bool(), b.pick(&[1.0, 2.5]));
    let router = Router { experts: experts as u32, top_k: top_k as u32, is_sigmoid, normalizes, scale };
    (router, b.input(F32, tokens, experts + gates), top_k + shared)
}

/// Its runs may be empty, name experts twice or that do not exist, and have too few tokens or too many.
fn grouped_linear(b: &mut Builder, rows: u64, features: u64, depth: u64) -> GroupedLinear {
    let (features, experts) = (if b.rng.bool() { features.next_multiple_of(8) } else { features }, b.rng.u64(1..=3));
    let out_is_aligned = std::mem::replace(&mut b.aligned, false);
    let Linear { mut input, mut weights, indices, .. } = linear(b, rows, experts * features, depth);
    let (indices, levels) =
        (b.pick(&[indices, Matrix::ABSENT]), b.pick(&[Levels::Int4, Levels::Iq4, Levels::Int8, Levels::Fp8]));
    let (fields, mut scales) = (input.cols >> u32::from(indices.is_present()), Matrix::ABSENT);
    if b.rng.bool() {
        [weights, scales] = packed(b, levels, weights.rows, fields);
    } else if !indices.is_present() {
        input.cols -= 8 * b.pick(&[0, 0, 1, 5]);
        weights = b.input(Bf16, weights.rows, input.cols);
    }
    let count = b.pick(&[1, 2, 5, 12]);
    let runs = b.matrix(U32, count, 2, |b, (_, col)| match col {
        0 => b.rng.u32(..=experts as u32),
        _ => b.rng.u32(..=(3 * input.rows).div_ceil(count) as u32) * b.pick(&[0, 1, 1, 1]),
    });
    b.aligned = out_is_aligned;
    let (out, small_batch, allow_int16) = (b.output(Bf16, input.rows, features), b.rng.bool(), b.rng.bool());
    GroupedLinear { input, weights, indices, scales, runs, out, levels, small_batch, allow_int16 }
}
