//! From the last block's output to a loss, and back. Logits exist only for a slice of a batch at a time.

use tb_kernels::ops::{CrossEntropy, Divergence, Fill, RmsNorm, Update};

use super::{Gradients, Head, Spec};
use crate::device::{Arena, Engine, View, product};
use crate::types::{DType, Matrix, Result};

/// What a model's predictions are judged by.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The next token of each window of this length.
    NextTokens(&'a [u32], u64),
    /// Another model's, given by its head and its last block's output.
    Teacher(&'a Head, Matrix),
}

/// Where the gradients of a loss go.
#[derive(Clone, Copy)]
pub struct LossGradients<'a> {
    /// For the residual stream's.
    pub below: &'a Gradients,
    /// Optional: the shape of the output matrix, f32.
    pub weights: Matrix,
}

/// Room to compute the summed loss of a batch.
#[derive(Clone, Copy)]
pub struct Loss {
    /// The gradient of the last norm's gain.
    pub d_gain: Matrix,
    /// Of the model, then of its teacher.
    normed: [Matrix; 2],
    logits: [Matrix; 2],
    targets: Matrix,
    results: Matrix,
    unit: Matrix,
    scales: Matrix,
    d_logits: Matrix,
}

impl Loss {
    /// Plans for up to so many tokens, with or without a teacher and gradients.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64, has_teacher: bool, has_gradients: bool) -> Self {
        // Enough rows for the product back from the logits to fill a GPU, even if the model is narrow.
        let slice = tokens
            .div_ceil(tokens.div_ceil(((1 << 30) / 4 / spec.vocabulary).max(256)))
            .next_multiple_of(256)
            .min(tokens);
        let mut logits =
            |is_wanted, dtype| if is_wanted { Head::plan_logits(arena, spec, dtype, slice) } else { Matrix::ABSENT };
        Self {
            logits: [logits(true, DType::F32), logits(has_teacher, DType::F32)],
            d_logits: logits(has_gradients, DType::Bf16),
            d_gain: arena.matrix(DType::F32, 1, spec.width),
            normed: [true, has_teacher].map(|is_wanted| arena.optional(is_wanted, DType::Bf16, tokens, spec.width)),
            targets: arena.matrix(DType::U32, tokens, 1),
            results: arena.matrix(DType::F32, tokens, 2),
            unit: arena.optional(has_gradients, DType::Bf16, tokens, spec.width),
            scales: arena.optional(has_gradients, DType::F32, tokens, 1),
        }
    }

    /// Computes each token's loss, and the gradients of their sum if there is a place for them.
    pub fn compute(
        &self,
        engine: &Engine,
        head: &Head,
        residual: Matrix,
        target: Target,
        gradients: Option<LossGradients>,
    ) -> Result<()> {
        let tokens = residual.rows;
        let [normed, teacher_normed, unit, scales] =
            [self.normed[0], self.normed[1], self.unit, self.scales].map(|all| all.top(tokens));
        engine.run(RmsNorm { unit, scales, ..head.norm(residual, normed) })?;
        match target {
            Target::Teacher(teacher, residual) => engine.run(teacher.norm(residual, teacher_normed))?,
            Target::NextTokens(ids, window) => {
                // A window's last token has a target outside the vocabulary, which costs nothing.
                let next: Vec<u32> =
                    ids.chunks(window as usize).flat_map(|ids| ids[1..].iter().copied().chain([u32::MAX])).collect();
                engine.upload(self.targets.top(tokens), &next)?;
                engine.run(Fill { out: self.results.top(tokens), value: 0.0 })?;
            }
        }
        for top in (0..tokens).step_by(self.logits[0].rows as usize) {
            let slice = |all: Matrix| all.rows_in(top..tokens.min(top + self.logits[0].rows));
            let (results, count) = (slice(self.results), slice(normed).rows);
            let (logits, gradient) =
                (self.logits[0].top(count), gradients.map_or(Matrix::ABSENT, |_| self.d_logits.top(count)));
            head.logits(engine, slice(normed), logits)?;
            if let Target::Teacher(teacher, _) = target {
                teacher.logits(engine, slice(teacher_normed), self.logits[1].top(count))?;
                engine.run(Divergence { student: logits, teacher: self.logits[1].top(count), results, gradient })?;
            } else {
                engine.run(CrossEntropy {
                    logits,
                    targets: slice(self.targets),
                    losses: results.cols_in(0..1),
                    gradient,
                })?;
            }
            if let Some(LossGradients { below, weights }) = gradients {
                engine.run(product(slice(below.normed), Update::Assign, gradient, head.weights))?;
                if weights.is_present() {
                    let update = if top == 0 { Update::Assign } else { Update::Add };
                    engine.run(product(weights, update, gradient.transposed(), slice(normed)))?;
                }
            }
        }
        let Some(LossGradients { below, .. }) = gradients else { return Ok(()) };
        engine.run(Fill { out: below.residual.top(tokens), value: 0.0 })?;
        below.through_norm(engine, [unit, scales], head.gain, self.d_gain)
    }

    /// For each token of the last batch: its loss, and 1 if a teacher favoured the same token.
    pub fn fetch(&self, engine: &Engine, tokens: u64) -> Result<Vec<[f32; 2]>> {
        engine.fetch(self.results.top(tokens))
    }
}
