//! Routing tokens to experts, and the experts' grouped GEMM.

use tb_kernels::math::{exp, sigmoid};
use tb_kernels::ops::*;

use super::checks::{absent_or, is, shape};
use super::elements::{Elements, slot_sum};
use super::operation::Operation;
use super::products::has_usual_rows;
use crate::device::view::is_contiguous;
use crate::types::DType::{Bf16, F32, U32};
use crate::types::Matrix;

/// The layers of a grouped GEMM's runs, given each one's expert and number of tokens.
pub fn layers_of_runs(op: GroupedLinear, runs: impl Iterator<Item = [u32; 2]>) -> impl Iterator<Item = AnyLinear> {
    let layers = runs.scan(0, move |first, [expert, count]| {
        let count = u64::from(count).min(op.out.rows - *first);
        *first += count;
        Some(op.of_run(expert, *first - count, count))
    });
    layers.filter(|layer| layer.linear.out.rows > 0)
}

impl Operation for GroupedLinear {
    fn is_valid(&self) -> bool {
        let (Self { input, weights, indices, scales, runs, out, .. }, features) = (*self, self.out.cols);
        let is_stacked = features > 0
            && (1..1 << 30).contains(&weights.rows)
            && weights.rows.is_multiple_of(features)
            && [indices, scales].iter().all(|own| !own.is_present() || own.rows == weights.rows);
        let layer = AnyLinear {
            linear: Linear { out: Matrix { cols: weights.rows, ..out }, ..self.stacked().linear },
            ..self.stacked()
        };
        let is_layer = match layer.quantized() {
            Some(quantized) => quantized.is_valid(),
            None if indices.is_present() => layer.linear.is_valid(),
            None => {
                layer.linear.as_gemm().is_valid()
                    && [input, weights].iter().all(has_usual_rows)
                    && (8..1 << 30).contains(&input.cols)
                    && input.cols.is_multiple_of(8)
            }
        };
        is_stacked
            && is_layer
            && is(out, &[Bf16], (out.rows.min(1 << 30), features))
            && out.rows.div_ceil(16).saturating_mul(features) < 1 << 36
            && is(runs, &[U32], (runs.rows.min(1 << 24), 2))
            && [shape(indices), shape(scales)]
                .iter()
                .zip([indices, scales])
                .all(|(size, own)| own.is_present() || *size == (0, 0))
    }

    unsafe fn reference(self) {
        for layer in layers_of_runs(self, (0..self.runs.rows).map(|row| [0, 1].map(|col| self.runs.word(row, col)))) {
            // SAFETY: each layer's matrices are parts of this operation's.
            unsafe { layer.quantized().map_or_else(|| layer.linear.reference(), |own| own.reference()) }
        }
    }
}

/// Whether logits, choices and weights have the shapes that go with a router.
fn are_routed(logits: Matrix, choices: Matrix, weights: Matrix, router: Router) -> bool {
    let [experts, top_k] = [router.experts, router.top_k].map(u64::from);
    (1..=experts).contains(&top_k)
        && experts < 1 << 24
        && (top_k..=top_k + 1).contains(&choices.cols)
        && (experts..=experts + choices.cols - top_k).contains(&logits.cols)
        && is(logits, &[F32], shape(logits))
        && is(choices, &[U32], (logits.rows, choices.cols))
        && is(weights, &[F32], shape(choices))
}

/// The columns whose keys are finite, from the highest key down.
fn ranking(cols: u64, key: impl Fn(u64) -> f32) -> Vec<u64> {
    let mut finite = Vec::from_iter((0..cols).filter(|&col| key(col).is_finite()));
    finite.sort_by(|&a, &b| (key(b) + 0.0).total_cmp(&(key(a) + 0.0)));
    finite
}

impl Operation for Route {
    fn is_valid(&self) -> bool {
        let (experts, groups) = (u64::from(self.router.experts), self.groups);
        are_routed(self.logits, self.choices, self.weights, self.router)
            && absent_or(self.bias, &[F32], (1, experts))
            && self.bias.is_present() == self.router.is_sigmoid
            && absent_or(groups, &[F32], (self.logits.rows, groups.cols))
            && (!groups.is_present()
                || experts.is_multiple_of(groups.cols) && u64::from(self.top_groups) <= groups.cols)
    }

    unsafe fn reference(self) {
        let Self { logits, bias, groups, choices, weights, router, top_groups } = self;
        let [experts, top_k] = [router.experts, router.top_k].map(u64::from);
        for row in 0..logits.rows {
            let (logit, best_groups) =
                (|col| logits.value(row, col), ranking(groups.cols, |col| groups.value(row, col)));
            let counts = |col: u64| {
                best_groups.iter().take(top_groups as usize).any(|&own| own == col / (experts / groups.cols))
            };
            let key = |col| match router.is_sigmoid {
                _ if groups.is_present() && !counts(col) => f32::NEG_INFINITY,
                true => sigmoid(logit(col)) + bias.value(0, col),
                false => logit(col),
            };
            let mut chosen = ranking(experts, key);
            chosen.resize(top_k as usize, 0);
            let score = |col| if router.is_sigmoid { sigmoid(logit(col)) } else { exp(logit(col) - logit(chosen[0])) };
            let total = match (router.normalizes, router.is_sigmoid) {
                (true, _) => chosen.iter().fold(1e-20, |sum, &col| sum + score(col)),
                (false, true) => 1.0,
                (false, false) => slot_sum(experts, |sum, col| sum + score(col)),
            };
            let gate = if logits.cols > experts { sigmoid(logit(experts)) } else { 1.0 };
            let routed = chosen.iter().map(|&col| (col, score(col) * (router.scale / total)));
            for (choice, (expert, weight)) in (0..choices.cols).zip(routed.chain([(experts, gate)])) {
                choices.put_word(row, choice, expert as u32);
                weights.put(row, choice, weight);
            }
        }
    }
}

impl Operation for ScoreGroups {
    fn is_valid(&self) -> bool {
        is(self.logits, &[F32], shape(self.logits))
            && is(self.bias, &[F32], (1, self.logits.cols))
            && is(self.groups, &[F32], (self.logits.rows, self.groups.cols))
            && self.logits.cols.is_multiple_of(self.groups.cols)
    }

    unsafe fn reference(self) {
        let Self { logits, bias, groups } = self;
        groups.put_all(|row, group| {
            let size = logits.cols / groups.cols;
            let keys =
                (group * size..(group + 1) * size).map(|col| sigmoid(logits.value(row, col)) + bias.value(0, col));
            let mut keys = Vec::from_iter(keys.filter(|key| !key.is_nan()).chain([f32::NEG_INFINITY; 2]));
            keys.sort_by(|a, b| b.total_cmp(a));
            keys[0] + keys[1]
        });
    }
}

impl Operation for RouteBackward {
    fn is_valid(&self) -> bool {
        are_routed(self.logits, self.choices, self.weights, self.router)
            && is(self.slots, &[U32], shape(self.choices))
            && is(self.weighted, &[F32], (self.choices.rows * self.choices.cols, 1))
            && is(self.d_logits, &[Bf16], shape(self.logits))
    }

    unsafe fn reference(self) {
        let Self { logits, choices, weights, slots, weighted, d_logits, router } = self;
        let [experts, top_k] = [router.experts, router.top_k].map(u64::from);
        d_logits.put_all(|row, col| {
            let expert = |choice| u64::from(choices.word(row, choice)).min(experts - 1);
            let weighted = |choice| weighted.value(u64::from(slots.word(row, choice)).min(weighted.rows - 1), 0);
            if col == experts {
                return weighted(top_k) * (1.0 - weights.value(row, top_k));
            }
            let (logit, choice) = (logits.value(row, col), (0..top_k).rfind(|&choice| expert(choice) == col));
            let share = match (router.normalizes, router.is_sigmoid) {
                (true, _) => choice.map_or(0.0, |own| weights.value(row, own) / router.scale),
                (false, true) => 0.0,
                (false, false) => exp(logit - logits.value(row, expert(0))) * (weights.value(row, 0) / router.scale),
            };
            let gradient = choice.map_or(0.0, weighted) - share * (0..top_k).fold(0.0, |sum, own| sum + weighted(own));
            if router.is_sigmoid { gradient * (1.0 - sigmoid(logit)) } else { gradient }
        });
    }
}

impl Operation for SortSlots {
    fn is_valid(&self) -> bool {
        let Self { choices, weights, slots, tokens, sorted_weights, runs, experts } = *self;
        let count = choices.rows.saturating_mul(choices.cols);
        [(choices, U32), (weights, F32), (slots, U32)]
            .iter()
            .all(|(own, dtype)| is(*own, &[*dtype], shape(choices)) && is_contiguous(own))
            && count < 1 << 30
            && (1..=1 << 24).contains(&experts)
            && is(tokens, &[U32], (count, 1))
            && is(sorted_weights, &[F32], (count, 1))
            && is(runs, &[U32], (count.min(experts.into()), 2))
    }

    unsafe fn reference(self) {
        let Self { choices, weights, slots, tokens, sorted_weights, runs, experts } = self;
        let places = (0..choices.rows).flat_map(|row| (0..choices.cols).map(move |col| (row, col)));
        let mut sorted = Vec::from_iter(places.map(|(row, col)| (choices.word(row, col).min(experts - 1), row, col)));
        sorted.sort_unstable();
        for (slot, &(_, row, col)) in (0..).zip(&sorted) {
            slots.put_word(row, col, slot as u32);
            tokens.put_word(slot, 0, row as u32);
            sorted_weights.put_word(slot, 0, weights.word(row, col));
        }
        let start_of = |expert: u32| sorted.partition_point(|own| own.0 < expert) as u64;
        for row in 0..runs.rows {
            let is_by_slot = runs.rows < experts.into();
            let expert = if is_by_slot { sorted[row as usize].0 } else { row as u32 };
            let count = if is_by_slot && row > start_of(expert) { 0 } else { start_of(expert + 1) - start_of(expert) };
            runs.put_word(row, 0, expert);
            runs.put_word(row, 1, count as u32);
        }
    }
}
