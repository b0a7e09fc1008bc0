//! Cross-entropy and KL divergence, from the last block's output and back. Logits are large, so they exist only for a
//! slice of a batch at a time.

use tb_kernels::ops::{CrossEntropy, Epilogue, Fill, KlDivergence, SoftCap};

use super::head::Head;
use super::norm::{NormGradients, NormStats};
use super::pass::Gradients;
use super::spec::Spec;
use super::weight::KernelPolicy;
use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Matrix, Result};

/// The size of one slice's logits. It has enough rows for the backward GEMM to fill a GPU, even in a narrow model.
const SLICE_BYTES: u64 = 1 << 30;

/// A model's head, with a batch of its last block's output.
#[derive(Clone, Copy)]
pub struct Prediction<'a> {
    /// The final norm and the LM head.
    pub head: &'a Head,
    /// The residual stream after the last block.
    pub residual: Matrix,
}

/// What predictions are compared with: the text, a teacher, or both. With both, a gradient is the teacher's.
#[derive(Clone, Copy, Default)]
pub struct Target<'a> {
    /// The batch's tokens, and the length of its sequences.
    pub text: Option<(&'a [u32], u64)>,
    /// Another model's predictions for the same tokens.
    pub teacher: Option<Prediction<'a>>,
}

impl<'a> Target<'a> {
    /// The next token in each sequence of this length.
    pub fn text(ids: &'a [u32], seq_len: u64) -> Self {
        Self { text: Some((ids, seq_len)), teacher: None }
    }
}

/// How one token was predicted. A figure that the target does not give is 0.
#[derive(Clone, Copy, Debug)]
pub struct TokenLoss {
    /// The model's cross-entropy on the text.
    pub cross_entropy: f32,
    /// The teacher's cross-entropy on the text.
    pub teacher_cross_entropy: f32,
    /// The model's KL divergence from the teacher.
    pub kl_divergence: f32,
    /// 1 if both favour the same token.
    pub agreement: f32,
}

/// Where the gradients of a loss go. Those of the final norm go to the head's own places.
#[derive(Clone, Copy)]
pub struct LossGradients<'a> {
    /// Receives the gradient of the residual stream.
    pub below: &'a Gradients,
    /// Optional: receives the f32 gradient of the LM head.
    pub head: Matrix,
}

/// What a [`Loss`] needs room for.
#[derive(Clone, Copy)]
pub struct LossOptions {
    /// A teacher's logits.
    pub has_teacher: bool,
    /// A backward pass.
    pub has_gradients: bool,
}

/// One model's buffers.
#[derive(Clone, Copy)]
struct Buffers {
    normed: Matrix,
    stats: NormStats,
    logits: Matrix,
}

/// Room to compute the summed loss of a batch.
#[derive(Clone, Copy)]
pub struct Loss {
    student: Buffers,
    teacher: Option<Buffers>,
    next_tokens: Matrix,
    /// A row for each token, with the fields of [`TokenLoss`].
    results: Matrix,
    d_logits: Matrix,
}

impl Loss {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64, options: LossOptions) -> Self {
        let slices = tokens.div_ceil((SLICE_BYTES / 4 / spec.vocab_size).max(256));
        let slice = tokens.div_ceil(slices).next_multiple_of(256).min(tokens);
        let mut buffers = |keeps_stats| Buffers {
            normed: arena.matrix(DType::Bf16, tokens, spec.hidden_size),
            stats: NormStats::new(arena, keeps_stats, &spec.head.norm, tokens, spec.hidden_size),
            logits: Head::plan_logits(arena, spec, DType::F32, slice),
        };
        Self {
            student: buffers(options.has_gradients),
            teacher: options.has_teacher.then(|| buffers(false)),
            next_tokens: arena.matrix(DType::U32, tokens, 1),
            results: arena.matrix(DType::F32, tokens, 4),
            d_logits: match options.has_gradients {
                true => Head::plan_logits(arena, spec, DType::Bf16, slice),
                false => Matrix::ABSENT,
            },
        }
    }

    /// Computes each token's loss, and the gradients of their sum if there are places for them.
    pub fn compute(
        &self,
        engine: &Engine,
        student: Prediction,
        target: Target,
        gradients: Option<LossGradients>,
    ) -> Result<()> {
        let (tokens, slice_rows) = (student.residual.rows, self.student.logits.rows);
        let teacher = target.teacher.zip(self.teacher);
        let models = || [(student, self.student)].into_iter().chain(teacher);
        engine.run(Fill { out: self.results.top(tokens), value: 0.0 })?;
        for (model, buffers) in models() {
            let hidden = model.residual.cols_in(0..buffers.normed.cols);
            model.head.norm.forward(engine, hidden, buffers.normed.top(tokens), buffers.stats.top(tokens))?;
        }
        if let Some((ids, seq_len)) = target.text {
            // A sequence's last token gets a target outside the vocabulary, which has no loss.
            let next: Vec<u32> =
                ids.chunks(seq_len as usize).flat_map(|ids| ids[1..].iter().copied().chain([u32::MAX])).collect();
            engine.upload(self.next_tokens.top(tokens), &next)?;
        }
        for top in (0..tokens).step_by(slice_rows as usize) {
            let slice = |all: Matrix| all.rows_in(top..tokens.min(top + slice_rows));
            let results = slice(self.results);
            let student_logits = self.student.logits.top(results.rows);
            let gradient = gradients.map_or(Matrix::ABSENT, |_| self.d_logits.top(results.rows));
            for (column, (model, buffers)) in (0..).zip(models()) {
                let logits = buffers.logits.top(results.rows);
                model.head.project(engine, KernelPolicy::BatchInvariant, slice(buffers.normed), logits)?;
                if target.text.is_some() {
                    let (targets, losses) = (slice(self.next_tokens), results.cols_in(column..column + 1));
                    engine.run(CrossEntropy { logits, targets, losses, gradient })?;
                }
            }
            if let Some((_, buffers)) = teacher {
                let (teacher, results) = (buffers.logits.top(results.rows), results.cols_in(2..4));
                engine.run(KlDivergence { student: student_logits, teacher, results, gradient })?;
            }
            let Some(LossGradients { below, head }) = gradients else { continue };
            if student.head.soft_cap != 0.0 {
                engine.run(SoftCap { logits: student_logits, gradient, cap: student.head.soft_cap })?;
            }
            engine.run(gemm(slice(below.normed), Epilogue::Assign, gradient, student.head.weights))?;
            if head.is_present() {
                let epilogue = if top == 0 { Epilogue::Assign } else { Epilogue::Add };
                engine.run(gemm(head, epilogue, gradient.transposed(), slice(self.student.normed)))?;
            }
        }
        let Some(LossGradients { below, .. }) = gradients else { return Ok(()) };
        engine.run(Fill { out: below.residual.top(tokens), value: 0.0 })?;
        let [d_input, rounded] = below.of_hidden(tokens);
        let around = NormGradients { d_out: below.normed.top(tokens), d_input, rounded };
        student.head.norm.backward(engine, below, self.student.stats.top(tokens), around)
    }

    /// The figures of each token of the last batch.
    pub fn fetch(&self, engine: &Engine, tokens: u64) -> Result<Vec<TokenLoss>> {
        let token = |[cross_entropy, teacher_cross_entropy, kl_divergence, agreement]: [f32; 4]| TokenLoss {
            cross_entropy,
            teacher_cross_entropy,
            kl_divergence,
            agreement,
        };
        Ok(engine.fetch(self.results.top(tokens))?.into_iter().map(token).collect())
    }
}
