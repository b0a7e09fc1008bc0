//! Causal attention, forward and backward: the QKV projection, QK norms, RoPE, the KV cache and the output projection.

use tb_kernels::ops::{self, AttentionBackward, Convert, InterleavedRope, Rope};

use super::norm::{Norm, NormGradients, NormStats};
use super::parameter::Placer;
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::Projection;
use super::spec::{AttentionSpec, Half};
use super::weight::KernelPolicy;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub(super) struct Attention {
    spec: AttentionSpec,
    pub qkv: Projection,
    pub out: Projection,
    /// Those of the queries and of the keys, or none.
    pub qk_norms: Vec<Norm>,
}

/// The activations of one batch.
pub(super) struct AttentionBuffers {
    /// Optional: the QKV projection's output, if its heads are interleaved.
    interleaved: Matrix,
    qkv: Matrix,
    qk_stats: [NormStats; 2],
    /// The heads' outputs.
    context: Matrix,
    /// Optional: the log-sum-exp of each query's scores.
    lse: Matrix,
}

/// The gradients of those activations.
pub(super) struct AttentionScratch {
    d_interleaved: Matrix,
    d_qkv: Matrix,
    d_context: Matrix,
    /// For each query, the dot product of its output with that output's gradient.
    deltas: Matrix,
}

impl AttentionBuffers {
    pub fn new(arena: &mut Arena, spec: &AttentionSpec, BatchShape { tokens, for_backward }: BatchShape) -> Self {
        let mut stats = |norm, width| NormStats::new(arena, for_backward, norm, tokens, width);
        Self {
            qk_stats: match &spec.qk_norms {
                Some([queries, keys]) => [stats(queries, spec.query_width()), stats(keys, spec.kv_width())],
                None => [NormStats::NONE; 2],
            },
            interleaved: arena.optional(spec.interleaves_heads, DType::Bf16, tokens, spec.qkv.outputs),
            qkv: arena.matrix(DType::Bf16, tokens, spec.qkv.outputs),
            context: arena.matrix(DType::Bf16, tokens, spec.query_width()),
            lse: arena.optional(for_backward, DType::F32, tokens, spec.heads),
        }
    }
}

impl AttentionScratch {
    pub fn new(arena: &mut Arena, spec: &AttentionSpec, tokens: u64) -> Self {
        Self {
            d_interleaved: arena.optional(spec.interleaves_heads, DType::Bf16, tokens, spec.qkv.outputs),
            d_qkv: arena.matrix(DType::Bf16, tokens, spec.qkv.outputs),
            d_context: arena.matrix(DType::Bf16, tokens, spec.query_width()),
            deltas: arena.matrix(DType::F32, tokens, spec.heads),
        }
    }
}

impl Attention {
    pub fn new(placer: &mut Placer, spec: &AttentionSpec) -> Self {
        Self {
            spec: spec.clone(),
            qkv: Projection::new(placer, &spec.qkv),
            out: Projection::new(placer, &spec.out),
            qk_norms: spec.qk_norms.iter().flatten().map(|norm| Norm::new(placer, norm)).collect(),
        }
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> AttentionBuffers {
        pass.activations
            .of_operator(Half::Mixer, tokens, |arena, shape| AttentionBuffers::new(arena, &self.spec, shape))
    }

    /// Computes the heads' outputs, which are the input of the output projection.
    pub fn attend(&self, pass: &Pass, normed: Matrix) -> Result<Matrix> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        if self.spec.interleaves_heads {
            self.qkv.forward(pass, &normed.into(), buffers.interleaved)?;
            for (source, out) in self.interleaved_parts(buffers.interleaved, buffers.qkv) {
                copy(engine, source, out)?;
            }
        } else {
            self.qkv.forward(pass, &normed.into(), buffers.qkv)?;
        }
        let op = self.attention_op(pass, &buffers);
        for ((norm, stats), heads) in self.qk_norms.iter().zip(buffers.qk_stats).zip([op.queries, op.keys]) {
            norm.forward(engine, Matrix::ABSENT, heads, stats)?;
        }
        self.rotate(pass, buffers.qkv, false)?;
        match pass.kv_cache {
            None => pass.prefixes.map_or_else(|| engine.run(op), |prefixes| prefixes.attend(engine, op))?,
            Some(cache) => {
                let both =
                    (!self.spec.interleaves_heads).then(|| buffers.qkv.cols_in(op.queries.cols..buffers.qkv.cols));
                cache.attend(engine, op, both, pass.policy == KernelPolicy::LowLatency)?
            }
        }
        Ok(buffers.context)
    }

    /// From the gradient of the output projection's result, computes that of `normed` and those of all weights.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        normed: Matrix,
        d_out: Matrix,
        d_normed: Matrix,
    ) -> Result<()> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        let scratch = gradients.scratch.lay_out(|arena| AttentionScratch::new(arena, &self.spec, normed.rows));
        self.out.backward(engine, gradients, buffers.context, &d_out.into(), scratch.d_context)?;

        let ops::Attention { queries, keys, values, out, lse, window, head_dim, scale, sliding_window, cap, .. } =
            self.attention_op(pass, &buffers);
        let [d_queries, d_keys, d_values] = self.split_qkv(scratch.d_qkv);
        engine.run(AttentionBackward {
            queries,
            keys,
            values,
            out,
            lse,
            d_out: scratch.d_context,
            d_queries,
            d_keys,
            d_values,
            deltas: scratch.deltas.reused(DType::F32, lse.rows, lse.cols),
            window,
            head_dim,
            scale,
            sliding_window,
            cap,
        })?;
        self.rotate(pass, scratch.d_qkv, true)?;
        for ((norm, stats), rounded) in self.qk_norms.iter().zip(buffers.qk_stats).zip([d_queries, d_keys]) {
            let in_place = NormGradients { d_out: Matrix::ABSENT, d_input: Matrix::ABSENT, rounded };
            norm.backward(engine, gradients, stats, in_place)?;
        }

        let mut d_qkv = scratch.d_qkv;
        if self.spec.interleaves_heads {
            for (out, source) in self.interleaved_parts(scratch.d_interleaved, scratch.d_qkv) {
                copy(engine, source, out)?;
            }
            d_qkv = scratch.d_interleaved;
        }
        self.qkv.backward(engine, gradients, normed, &d_qkv.into(), d_normed)
    }

    /// Applies RoPE to the queries and keys, or its inverse to their gradients.
    fn rotate(&self, pass: &Pass, qkv: Matrix, inverse: bool) -> Result<()> {
        let Some([for_queries, for_keys]) = self.spec.rope.map(|variant| pass.rope.tables(variant)) else {
            return Ok(());
        };
        let shared = pass.prefixes.map_or(Matrix::ABSENT, |prefixes| prefixes.positions);
        let positions = pass.kv_cache.map_or(shared, |cache| cache.positions);
        let head_dim = self.spec.head_dim as u32;
        let rotate = |heads, angles| match self.spec.interleaves_rope {
            true => pass.engine.run(InterleavedRope { heads, angles, positions, head_dim, inverse }),
            false => pass.engine.run(Rope { heads, angles, positions, head_dim, inverse }),
        };
        let [queries, keys, _] = self.split_qkv(qkv);
        if self.spec.interleaves_heads || for_queries.address != for_keys.address {
            rotate(queries, for_queries).and_then(|()| rotate(keys, for_keys))
        } else {
            rotate(qkv.cols_in(0..queries.cols + keys.cols), for_keys)
        }
    }

    fn attention_op(&self, pass: &Pass, buffers: &AttentionBuffers) -> ops::Attention {
        let (spec, seq_len, mut lse) = (&self.spec, pass.rope.seq_len(), buffers.lse);
        if lse.is_present() {
            lse = lse.reused(DType::F32, lse.rows / seq_len * spec.heads, seq_len);
        }
        let [queries, keys, values] = self.split_qkv(buffers.qkv);
        ops::Attention {
            queries,
            keys,
            values,
            out: buffers.context,
            lse,
            window: seq_len as u32,
            past: 0,
            head_dim: spec.head_dim as u32,
            scale: spec.scale,
            sliding_window: spec.sliding_window.unwrap_or(u32::MAX),
            cap: spec.soft_cap,
        }
    }

    /// The queries, keys and values. They lie side by side, or one below another if they came interleaved.
    fn split_qkv(&self, qkv: Matrix) -> [Matrix; 3] {
        let (queries, keys, tokens) = (self.spec.query_width(), self.spec.kv_width(), qkv.rows);
        if self.spec.interleaves_heads {
            let stacked = qkv.reused(DType::Bf16, 3 * tokens, queries);
            return [0, 1, 2].map(|part| stacked.rows_in(part * tokens..(part + 1) * tokens));
        }
        [0..queries, queries..queries + keys, queries + keys..qkv.cols].map(|cols| qkv.cols_in(cols))
    }

    /// For the queries, the keys and the values, with a row for each head: their places in `interleaved` and in `qkv`.
    fn interleaved_parts(&self, interleaved: Matrix, qkv: Matrix) -> [(Matrix, Matrix); 3] {
        let (heads, width, parts) = (qkv.rows * self.spec.heads, self.spec.head_dim, self.split_qkv(qkv));
        let by_head = interleaved.reused(DType::Bf16, heads, 3 * width);
        [0, 1, 2].map(|part| {
            (by_head.cols_in(part * width..(part + 1) * width), parts[part as usize].reused(DType::Bf16, heads, width))
        })
    }
}

fn copy(engine: &Engine, source: Matrix, out: Matrix) -> Result<()> {
    engine.run(Convert { source, out, reverse: false })
}
