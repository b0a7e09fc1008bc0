//! From the last block's output to a loss, and back. Logits exist only for a slice of a batch at a time.

use tb_kernels::ops::{CrossEntropy, Epilogue, Fill, KlDivergence, SoftCap};

use super::norm::Trace;
use super::{Gradients, Head, NormWeights, Spec};
use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Matrix, Result};

/// A model's end, with its last block's output.
pub type Outcome<'a> = (&'a Spec, &'a Head, Matrix);

/// What a model's predictions are judged by: one of these, or both. A gradient is then the teacher's.
#[derive(Clone, Copy, Default)]
pub struct Target<'a> {
    /// The next token of each window of this length.
    pub next_tokens: Option<(&'a [u32], u64)>,
    /// Another model's.
    pub teacher: Option<Outcome<'a>>,
}

impl<'a> Target<'a> {
    /// The text alone.
    pub fn text(ids: &'a [u32], window: u64) -> Self {
        Self { next_tokens: Some((ids, window)), teacher: None }
    }
}

/// How one token was predicted. What was not asked for is 0.
#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    /// The cross-entropy of the model, and of the teacher.
    pub losses: [f32; 2],
    /// From the teacher.
    pub divergence: f32,
    /// 1 if both favour the same token.
    pub agreement: f32,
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
    /// The gradients of the last norm's weights.
    pub d_norm: NormWeights,
    /// Of the model, then of its teacher.
    normed: [Matrix; 2],
    logits: [Matrix; 2],
    targets: Matrix,
    results: Matrix,
    trace: Trace,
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
            d_norm: NormWeights::new(arena, spec, true, spec.width),
            normed: [true, has_teacher].map(|is_wanted| arena.optional(is_wanted, DType::Bf16, tokens, spec.width)),
            targets: arena.matrix(DType::U32, tokens, 1),
            results: arena.matrix(DType::F32, tokens, 4),
            trace: Trace::new(arena, has_gradients, tokens, [1, spec.width]),
        }
    }

    /// Computes each token's loss, and the gradients of their sum if there is a place for them.
    pub fn compute(
        &self,
        engine: &Engine,
        own: Outcome,
        target: Target,
        gradients: Option<LossGradients>,
    ) -> Result<()> {
        let ((spec, head, residual), models) = (own, [Some(own), target.teacher]);
        let tokens = residual.rows;
        engine.run(Fill { out: self.results.top(tokens), value: 0.0 })?;
        for (((spec, head, residual), normed), trace) in
            models.into_iter().flatten().zip(self.normed).zip([self.trace, Trace::NONE])
        {
            engine.run(head.norm.forward(spec, residual, normed.top(tokens), trace))?;
        }
        if let Some((ids, window)) = target.next_tokens {
            // A window's last token has a target outside the vocabulary, which costs nothing.
            let next: Vec<u32> =
                ids.chunks(window as usize).flat_map(|ids| ids[1..].iter().copied().chain([u32::MAX])).collect();
            engine.upload(self.targets.top(tokens), &next)?;
        }
        for top in (0..tokens).step_by(self.logits[0].rows as usize) {
            let slice = |all: Matrix| all.rows_in(top..tokens.min(top + self.logits[0].rows));
            let (results, count) = (slice(self.results), slice(residual).rows);
            let (logits, gradient) =
                (self.logits.map(|all| all.top(count)), gradients.map_or(Matrix::ABSENT, |_| self.d_logits.top(count)));
            for (which, (spec, head, _)) in models.into_iter().flatten().enumerate() {
                let (linear, cap) = head.logits(spec, slice(self.normed[which]), logits[which]);
                engine.run(linear.as_gemm())?;
                cap.map_or(Ok(()), |cap| engine.run(cap))?;
                if target.next_tokens.is_some() {
                    let (targets, losses) = (slice(self.targets), results.cols_in(which as u64..which as u64 + 1));
                    engine.run(CrossEntropy { logits: logits[which], targets, losses, gradient })?;
                }
            }
            if target.teacher.is_some() {
                engine.run(KlDivergence {
                    student: logits[0],
                    teacher: logits[1],
                    results: results.cols_in(2..4),
                    gradient,
                })?;
            }
            let Some(LossGradients { below, weights }) = gradients else { continue };
            if spec.logit_cap != 0.0 {
                engine.run(SoftCap { logits: logits[0], gradient, cap: spec.logit_cap })?;
            }
            engine.run(gemm(slice(below.normed), Epilogue::Assign, gradient, head.weights))?;
            if weights.is_present() {
                let epilogue = if top == 0 { Epilogue::Assign } else { Epilogue::Add };
                engine.run(gemm(weights, epilogue, gradient.transposed(), slice(self.normed[0])))?;
            }
        }
        let Some(LossGradients { below, .. }) = gradients else { return Ok(()) };
        engine.run(Fill { out: below.residual.top(tokens), value: 0.0 })?;
        below.through_norm(
            engine,
            below.joining(head.norm.backward(spec, below.rounded.top(tokens), self.trace)),
            self.d_norm,
        )
    }

    /// Of each token of the last batch.
    pub fn fetch(&self, engine: &Engine, tokens: u64) -> Result<Vec<Judgement>> {
        let judgement =
            |[own, theirs, divergence, agreement]: [f32; 4]| Judgement { losses: [own, theirs], divergence, agreement };
        Ok(engine.fetch(self.results.top(tokens))?.into_iter().map(judgement).collect())
    }
}
