//! The backward pass of a block, by hand. Every sum has a fixed order, so it gives the same bits each time.

use tb_kernels::ops::{Attention, AttentionBackward, RmsNormBackward, Rope, SwiGluBackward, Update};

use super::{Block, Pass, Site, Spec};
use crate::device::{Arena, Engine, View, product};
use crate::linalg::ColumnSums;
use crate::types::{DType, Matrix, Result};

/// The gradients of one block at a time, and that of the residual stream, which carries on to the block below.
#[derive(Clone, Copy)]
pub struct Gradients {
    /// Of the weights and gains, f32.
    pub block: Block,
    /// Of the residual stream, f32.
    pub residual: Matrix,
    /// The same in bf16.
    pub rounded: Matrix,
    pub(super) normed: Matrix,
    /// These two serve both halves in turn.
    mixed: Matrix,
    projected: Matrix,
    deltas: Matrix,
    sums: ColumnSums,
}

impl Gradients {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let ((attention_rows, _), (mlp_rows, _)) = (spec.shape(Site::AttentionIn), spec.shape(Site::MlpIn));
        Self {
            block: Block::of_type(arena, spec, DType::F32),
            residual: arena.matrix(DType::F32, tokens, spec.width),
            rounded: arena.matrix(DType::Bf16, tokens, spec.width),
            normed: arena.matrix(DType::Bf16, tokens, spec.width),
            mixed: arena.matrix(DType::Bf16, tokens, spec.mlp_width.max(spec.attention_widths().0)),
            projected: arena.matrix(DType::Bf16, tokens, attention_rows.max(mlp_rows)),
            deltas: arena.matrix(DType::F32, tokens, spec.heads),
            sums: ColumnSums::new(arena, tokens, spec.width),
        }
    }

    /// Takes the gradient in `normed` back through a norm, into the residual stream and `d_gain`.
    pub(super) fn through_norm(
        &self,
        engine: &Engine,
        [unit, scales]: [Matrix; 2],
        gain: Matrix,
        d_gain: Matrix,
    ) -> Result<()> {
        let [d_out, d_input, rounded] = [self.normed, self.residual, self.rounded].map(|all| all.top(unit.rows));
        self.sums.sum(engine, d_out, unit, d_gain)?;
        engine.run(RmsNormBackward { unit, scales, gain, d_out, d_input, rounded })
    }
}

impl Pass<'_> {
    /// Follows [`Self::forward`] on so many tokens, from the gradient of the block's output to that of its input.
    pub fn backward(&self, block: &Block, gradients: &Gradients, tokens: u64) -> Result<()> {
        let (engine, saved) = (self.engine, &self.activations);
        // From the gradient of a site's output to those of its weights and its input.
        let through_site = |site: usize, d_out: Matrix, d_input: Matrix| {
            engine.run(product(
                gradients.block.weights[site],
                Update::Assign,
                d_out.transposed(),
                saved.inputs[site].top(tokens),
            ))?;
            engine.run(product(d_input, Update::Assign, d_out, block.weights[site]))
        };
        for half in [1, 0] {
            let (projected, mixed) = (saved.projected[half].top(tokens), saved.inputs[2 * half + 1].top(tokens));
            let d_mixed = gradients.mixed.reused(DType::Bf16, tokens, mixed.cols);
            let d_projected = gradients.projected.reused(DType::Bf16, tokens, projected.cols);
            through_site(2 * half + 1, gradients.rounded.top(tokens), d_mixed)?;
            if half == 0 {
                self.attention_backward(self.attention(projected, mixed), d_mixed, d_projected, gradients.deltas)?;
            } else {
                let ([gate, up], [d_gate, d_up]) = (self.split_mlp(projected), self.split_mlp(d_projected));
                engine.run(SwiGluBackward { gate, up, d_out: d_mixed, d_gate, d_up })?;
            }
            through_site(2 * half, d_projected, gradients.normed.top(tokens))?;
            let norm = [saved.units[half], saved.scales[half]].map(|all| all.top(tokens));
            gradients.through_norm(engine, norm, block.gains[half], gradients.block.gains[half])?;
        }
        Ok(())
    }

    fn attention_backward(
        &self,
        forward: Attention,
        d_out: Matrix,
        d_projected: Matrix,
        scratch: Matrix,
    ) -> Result<()> {
        let Attention { queries, keys, values, out, log_totals, window, head_width, scale } = forward;
        let [d_queries, d_keys, d_values] = self.split_attention(d_projected);
        let deltas = scratch.reused(DType::F32, log_totals.rows, log_totals.cols);
        self.engine.run(AttentionBackward {
            queries,
            keys,
            values,
            out,
            log_totals,
            d_out,
            d_queries,
            d_keys,
            d_values,
            deltas,
            window,
            head_width,
            scale,
        })?;
        self.engine.run(Rope { inverse: true, ..self.rope(d_projected) })
    }
}
