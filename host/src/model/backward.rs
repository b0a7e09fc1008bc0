//! The backward pass of a block, by hand. Every sum has a fixed order, so it gives the same bits each time.

use tb_kernels::ops::{ActivateBackward, Attention, AttentionBackward, Convert, Epilogue, NormBackward};

use super::{Block, Inputs, NormWeights, Pass, Site, Spec};
use crate::device::{Arena, Engine, View, gemm};
use crate::linalg::ColumnSums;
use crate::types::{DType, Matrix, Result};

/// The gradients of one block at a time, and that of the residual stream, which carries on to the block below.
pub struct Gradients {
    /// Of all its tensors, f32.
    pub block: Block,
    /// Of the residual stream, f32.
    pub residual: Matrix,
    /// The same in bf16.
    pub rounded: Matrix,
    pub(super) normed: Matrix,
    /// These two serve both halves in turn.
    mixed: Matrix,
    projected: Matrix,
    /// Optional: of the experts' outputs and then inputs, or of [`Activations`](super::Activations)' own spare matrix.
    pub(super) spare: Matrix,
    /// Optional: of the router's logits, and a number for each row of `spare`.
    pub(super) logits: Matrix,
    pub(super) by_slot: Matrix,
    deltas: Matrix,
    sums: ColumnSums,
    /// Of a gain that heads share, before their parts are added.
    by_head: Matrix,
}

impl Gradients {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let (family, queries) = (spec.family, spec.attention_widths().0);
        let (attention_rows, mlp_rows) =
            (spec.shape(Site::AttentionIn).0, spec.slots(spec.expert_shape(Site::MlpIn).0));
        let has_spare = spec.is_mixture() || family.interleaves_heads || family.post_norms.is_some();
        let widest = if spec.biases.contains(&true) { attention_rows.max(mlp_rows) } else { 0 };
        Self {
            block: Block::of_type(arena, spec, DType::F32),
            residual: arena.matrix(DType::F32, tokens, spec.width),
            rounded: arena.matrix(DType::Bf16, tokens, spec.width),
            normed: arena.matrix(DType::Bf16, tokens, spec.width),
            mixed: arena.matrix(DType::Bf16, tokens, spec.slots(spec.mlp_width).max(queries)),
            projected: arena.matrix(DType::Bf16, tokens, attention_rows.max(mlp_rows)),
            spare: arena.optional(
                has_spare,
                DType::Bf16,
                spec.slots(tokens),
                if family.interleaves_heads { attention_rows } else { spec.width },
            ),
            logits: arena.optional(spec.is_mixture(), DType::Bf16, tokens, spec.experts_in(Site::MlpIn)),
            by_slot: arena.optional(spec.is_mixture(), DType::F32, spec.slots(tokens), 1),
            deltas: arena.matrix(DType::F32, tokens, spec.heads),
            sums: ColumnSums::new(arena, tokens.max(spec.heads), widest.max(spec.width).max(queries)),
            by_head: arena.matrix(DType::F32, 1, queries),
        }
    }

    /// Takes a gradient back through a norm, and leaves those of the norm's weights.
    pub(super) fn through_norm(&self, engine: &Engine, op: NormBackward, own: NormWeights) -> Result<()> {
        let (d_out, runs) = (if op.d_out.is_present() { op.d_out } else { op.rounded }, op.scales.cols);
        if runs == 1 {
            self.sums.sum(engine, d_out, op.normalized, own.gain)?;
        } else {
            self.sums.sum(engine, d_out, op.normalized, self.by_head.cols_in(0..d_out.cols))?;
            self.sums.sum(engine, self.by_head.reused(DType::F32, runs, op.gain.cols), Matrix::ABSENT, own.gain)?;
        }
        if own.bias.is_present() {
            self.sums.sum(engine, d_out, Matrix::ABSENT, own.bias)?;
        }
        engine.run(op)
    }

    /// A norm's backward pass from [`Self::normed`] into the residual stream.
    pub(super) fn joining(&self, op: NormBackward) -> NormBackward {
        NormBackward {
            d_out: self.normed.top(op.normalized.rows),
            d_input: self.residual.top(op.normalized.rows),
            ..op
        }
    }
}

impl Pass<'_> {
    /// Follows [`Self::forward`] on so many tokens, from the gradient of the block's output to that of its input.
    pub fn backward(&self, block: &Block, gradients: &Gradients, tokens: u64) -> Result<()> {
        let (engine, spec, saved) = (self.engine, self.spec, &self.activations);
        let [rounded, normed] = [gradients.rounded, gradients.normed].map(|all| all.top(tokens));
        for (half, [first, last]) in [(1, [Site::MlpIn, Site::MlpOut]), (0, [Site::AttentionIn, Site::AttentionOut])] {
            let (routes, post_norm) = (saved.routes.filter(|_| half == 1), block.norms[1][half]);
            let mut d_out =
                routes.map_or(Ok(rounded.into()), |routes| routes.spread_gradient(engine, gradients, tokens))?;
            if post_norm.gain.is_present() {
                d_out = gradients.spare.top(tokens).into();
                let op = NormBackward { d_out: rounded, ..post_norm.backward(spec, d_out.all, saved.traces[1][half]) };
                gradients.through_norm(engine, op, gradients.block.norms[1][half])?;
            }
            let rows = d_out.all.rows;
            let d_mixed = gradients.mixed.reused(DType::Bf16, rows, spec.shape(last).1);
            let mut d_projected = gradients.projected.reused(DType::Bf16, rows, spec.expert_shape(first).0);
            self.through_site(block, gradients, last, &d_out, d_mixed)?;
            if half == 0 {
                d_projected = self.through_attention(block, gradients, d_mixed, d_projected)?;
            } else {
                let ([gate, up], [d_gate, d_up]) =
                    (self.split_mlp(saved.projected[1].top(rows)), self.split_mlp(d_projected));
                engine.run(ActivateBackward { gate, up, d_out: d_mixed, d_gate, d_up, function: spec.activation })?;
            }
            let d_input = if routes.is_some() { d_out.all } else { normed };
            self.through_site(block, gradients, first, &Inputs { all: d_projected, ..d_out }, d_input)?;
            routes.map_or(Ok(()), |routes| routes.gather_gradient(engine, block, gradients, d_input, normed))?;
            let mut op = gradients.joining(block.norms[0][half].backward(spec, rounded, saved.traces[0][half]));
            // The other of two parallel halves still needs the gradient of the block's output.
            if spec.is_parallel && half == 1 {
                op.rounded = Matrix::ABSENT;
            }
            gradients.through_norm(engine, op, gradients.block.norms[0][half])?;
        }
        Ok(())
    }

    /// From the gradient of a site's output to those of its weights and its input.
    fn through_site(
        &self,
        block: &Block,
        gradients: &Gradients,
        site: Site,
        d_out: &Inputs,
        d_input: Matrix,
    ) -> Result<()> {
        let (engine, own) = (self.engine, site as usize);
        for (expert, share) in (0..).zip(d_out.shares()) {
            let [weights, d_weights] =
                [block, &gradients.block].map(|block| block.weights[own].rows_in(self.spec.expert_rows(site, expert)));
            let [d_out, input, d_input] =
                [d_out.all, self.activations.inputs[own], d_input].map(|all| all.rows_in(share.clone()));
            engine.run(gemm(d_weights, Epilogue::Assign, d_out.transposed(), input))?;
            engine.run(gemm(d_input, Epilogue::Assign, d_out, weights))?;
        }
        let d_bias = gradients.block.biases[own];
        if d_bias.is_present() { gradients.sums.sum(engine, d_out.all, Matrix::ABSENT, d_bias) } else { Ok(()) }
    }

    /// Gives the gradient of the first site's output.
    fn through_attention(
        &self,
        block: &Block,
        gradients: &Gradients,
        d_out: Matrix,
        d_projected: Matrix,
    ) -> Result<Matrix> {
        let forward = self.attention(block, self.activations.inputs[Site::AttentionOut as usize].top(d_out.rows));
        let Attention { queries, keys, values, out, lse, window, head_dim, scale, sliding_window, cap } = forward;
        let [d_queries, d_keys, d_values] = self.split_attention(d_projected);
        let deltas = gradients.deltas.reused(DType::F32, lse.rows, lse.cols);
        self.engine.run(AttentionBackward {
            queries,
            keys,
            values,
            out,
            lse,
            d_out,
            d_queries,
            d_keys,
            d_values,
            deltas,
            window,
            head_dim,
            scale,
            sliding_window,
            cap,
        })?;
        self.rotate(block, d_projected, true)?;
        for (which, d_heads) in
            [d_queries, d_keys].into_iter().enumerate().filter(|_| self.spec.family.head_norms.is_some())
        {
            let op = block.norms[2][which].backward(self.spec, d_heads, self.activations.traces[2][which]);
            gradients.through_norm(self.engine, op, gradients.block.norms[2][which])?;
        }
        if !self.spec.family.interleaves_heads {
            return Ok(d_projected);
        }
        for [out, source] in self.interleaved_parts(gradients.spare.top(d_out.rows), d_projected) {
            self.engine.run(Convert { source, out, reverse: false })?;
        }
        Ok(gradients.spare.top(d_out.rows))
    }
}
