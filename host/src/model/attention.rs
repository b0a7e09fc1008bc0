//! Causal attention, forward and backward: the QKV projection, QK norms, RoPE, the KV cache and the output projection.

use tb_kernels::Activation;
use tb_kernels::ops::{self, Activate, ActivateBackward, AttentionBackward, Convert, InterleavedRope, ScaleAndAdd};

use super::head_parts::{copy_parts, parts};
use super::norm::{Norm, NormGradients, NormStats};
use super::parameter::Placer;
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::Projection;
use super::spec::{AttentionSpec, Half, KvSource};
use super::weight::KernelPolicy;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub(super) struct Attention {
    spec: AttentionSpec,
    pub qkv: Projection,
    pub out: Projection,
    /// Those of the queries, the keys and the values, as far as it has any.
    pub norms: Vec<Norm>,
}

/// The activations of one batch.
pub(super) struct AttentionBuffers {
    /// Optional: the QKV projection's output, if its heads are interleaved or have gates.
    interleaved: Matrix,
    qkv: Matrix,
    stats: [NormStats; 3],
    /// The heads' outputs.
    context: Matrix,
    /// Optional: their gates, and their products with those.
    gates: Matrix,
    gated: Matrix,
    /// Optional: the log-sum-exp of each query's scores.
    lse: Matrix,
}

/// The gradients of those activations.
pub(super) struct AttentionScratch {
    d_interleaved: Matrix,
    d_qkv: Matrix,
    d_context: Matrix,
    d_gates: Matrix,
    d_gated: Matrix,
    /// For each query, the dot product of its output with that output's gradient.
    deltas: Matrix,
}

impl AttentionBuffers {
    pub fn new(arena: &mut Arena, spec: &AttentionSpec, BatchShape { tokens, for_backward }: BatchShape) -> Self {
        let widths = [spec.query_width(), spec.kv_width(), spec.kv_width()];
        let stats = |part: usize| {
            let planned = |norm| NormStats::new(arena, for_backward, norm, tokens, widths[part]);
            spec.norms.get(part).map_or(NormStats::NONE, planned)
        };
        Self {
            stats: std::array::from_fn(stats),
            interleaved: arena.optional(spec.interleaves_heads || spec.is_gated, DType::Bf16, tokens, spec.qkv.outputs),
            qkv: arena.matrix(DType::Bf16, tokens, spec.qkv_width()),
            context: arena.matrix(DType::Bf16, tokens, spec.query_width()),
            gates: arena.optional(spec.is_gated, DType::Bf16, tokens, spec.query_width()),
            gated: arena.optional(spec.is_gated, DType::Bf16, tokens, spec.query_width()),
            lse: arena.optional(for_backward, DType::F32, tokens, spec.heads),
        }
    }
}

impl AttentionScratch {
    pub fn new(arena: &mut Arena, spec: &AttentionSpec, tokens: u64) -> Self {
        Self {
            d_interleaved: arena.optional(
                spec.interleaves_heads || spec.is_gated,
                DType::Bf16,
                tokens,
                spec.qkv.outputs,
            ),
            d_qkv: arena.matrix(DType::Bf16, tokens, spec.qkv_width()),
            d_context: arena.matrix(DType::Bf16, tokens, spec.query_width()),
            d_gates: arena.optional(spec.is_gated, DType::Bf16, tokens, spec.query_width()),
            d_gated: arena.optional(spec.is_gated, DType::Bf16, tokens, spec.query_width()),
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
            norms: spec.norms.iter().map(|norm| Norm::new(placer, norm)).collect(),
        }
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> AttentionBuffers {
        pass.activations
            .of_operator(Half::Mixer, tokens, |arena, shape| AttentionBuffers::new(arena, &self.spec, shape))
    }

    /// Computes the heads' outputs, which are the input of the output projection.
    pub fn attend(&self, pass: &Pass, normed: Matrix) -> Result<Matrix> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        let projected = if buffers.interleaved.is_present() { buffers.interleaved } else { buffers.qkv };
        self.qkv.forward(pass, &normed.into(), projected.cols_in(0..self.spec.qkv.outputs))?;
        self.rearrange(engine, [buffers.interleaved, buffers.qkv, buffers.gates], false)?;
        let op = self.attention_op(pass, &buffers);
        let copy = |source, out| engine.run(Convert { source, out, reverse: false });
        let mut new_kv = self.keys_and_values(buffers.qkv);
        match &self.spec.kv_source {
            KvSource::Layers => {}
            KvSource::KeyLayer => copy(op.keys, op.values)?,
            KvSource::Block { cols, .. } => {
                // Single tokens read them from the cache alone.
                if pass.kv_cache.is_none_or(|cache| !cache.chunks.is_empty()) {
                    copy(pass.carried.cols_in(cols.clone()), new_kv)?;
                }
                new_kv = Matrix::ABSENT;
            }
        }
        for ((norm, stats), heads) in self.norms.iter().zip(buffers.stats).zip(self.split_qkv(buffers.qkv)) {
            norm.forward(engine, Matrix::ABSENT, heads, stats)?;
        }
        self.rotate(pass, buffers.qkv, false)?;
        match pass.kv_cache {
            None => pass.prefixes.map_or_else(|| engine.run(op), |prefixes| prefixes.attend(engine, op))?,
            Some(cache) => cache.attend(engine, op, new_kv, pass.policy == KernelPolicy::LowLatency)?,
        }
        if !self.spec.is_gated {
            return Ok(buffers.context);
        }
        let AttentionBuffers { gates: gate, context: up, gated: out, .. } = buffers;
        engine.run(Activate { gate, up, out, function: Activation::Sigmoid, is_last_reader: false }).map(|()| out)
    }

    /// After [`Self::attend`], leaves its keys and values in the residual stream, if later blocks read them.
    pub fn lend_kv(&self, pass: &Pass) -> Result<()> {
        let Some(cols) = self.spec.lends_kv.clone() else { return Ok(()) };
        let source = self.keys_and_values(self.buffers(pass, pass.carried.rows).qkv);
        pass.engine.run(Convert { source, out: pass.carried.cols_in(cols), reverse: false })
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
        if self.spec.is_gated {
            self.out.backward(engine, gradients, buffers.gated, &d_out.into(), scratch.d_gated)?;
            let AttentionScratch { d_gated: d_out, d_gates: d_gate, d_context: d_up, .. } = scratch;
            let (gate, up, function) = (buffers.gates, buffers.context, Activation::Sigmoid);
            engine.run(ActivateBackward { gate, up, d_out, d_gate, d_up, function })?;
        } else {
            self.out.backward(engine, gradients, buffers.context, &d_out.into(), scratch.d_context)?;
        }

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
        let add = |addend, out| engine.run(ScaleAndAdd { factor: Matrix::ABSENT, addend, out });
        let (d_kv, d_carried) = (self.keys_and_values(scratch.d_qkv), gradients.of_carried(normed.rows));
        if let KvSource::Block { cols, .. } = &self.spec.kv_source {
            add(d_kv, d_carried.cols_in(cols.clone()))?;
        }
        self.spec.lends_kv.iter().try_for_each(|cols| add(d_carried.cols_in(cols.clone()), d_kv))?;
        self.rotate(pass, scratch.d_qkv, true)?;
        for ((norm, stats), rounded) in self.norms.iter().zip(buffers.stats).zip([d_queries, d_keys, d_values]) {
            let in_place = NormGradients { d_out: Matrix::ABSENT, d_input: Matrix::ABSENT, rounded };
            norm.backward(engine, gradients, stats, in_place)?;
        }
        if self.spec.kv_source == KvSource::KeyLayer {
            add(d_values, d_keys)?;
        }

        self.rearrange(engine, [scratch.d_interleaved, scratch.d_qkv, scratch.d_gates], true)?;
        let d_projected = if scratch.d_interleaved.is_present() { scratch.d_interleaved } else { scratch.d_qkv };
        self.qkv.backward(engine, gradients, normed, &d_projected.cols_in(0..self.spec.qkv.outputs).into(), d_normed)
    }

    /// Takes the queries, keys, values and gates out of a projection's interleaved output, or puts their gradients into that.
    fn rearrange(&self, engine: &Engine, [interleaved, qkv, gates]: [Matrix; 3], backward: bool) -> Result<()> {
        let (&AttentionSpec { heads, head_dim: width, .. }, own) = (&self.spec, self.split_qkv(qkv));
        if self.spec.interleaves_heads {
            let layouts =
                |part: usize| [parts(interleaved, part as u64 * width, 3 * width), parts(own[part], 0, width)];
            (0..3).try_for_each(|part| copy_parts(engine, heads, width, layouts(part), backward))?;
        } else if self.spec.is_gated {
            for (first, out) in [(0, own[0]), (width, gates)] {
                copy_parts(
                    engine,
                    heads,
                    width,
                    [parts(interleaved, first, 2 * width), parts(out, 0, width)],
                    backward,
                )?;
            }
            let layouts = [parts(interleaved, 2 * heads * width, 0), parts(qkv, heads * width, 0)];
            copy_parts(engine, 1, 2 * self.spec.kv_width(), layouts, backward)?;
        }
        Ok(())
    }

    /// Applies RoPE to the queries and keys, or its inverse to their gradients.
    fn rotate(&self, pass: &Pass, qkv: Matrix, inverse: bool) -> Result<()> {
        let Some([for_queries, for_keys]) = self.spec.rope.map(|variant| pass.rope.tables(variant)) else {
            return Ok(());
        };
        let shared = pass.prefixes.map_or(Matrix::ABSENT, |prefixes| prefixes.positions);
        let positions = pass.kv_cache.map_or(shared, |cache| cache.positions);
        let head_dim = self.spec.head_dim as u32;
        let rotate = |heads, angles| {
            pass.rotate(InterleavedRope { heads, angles, positions, head_dim, inverse }, self.spec.interleaves_rope)
        };
        let [queries, keys, _] = self.split_qkv(qkv);
        if matches!(self.spec.kv_source, KvSource::Block { .. }) {
            rotate(queries, for_queries)
        } else if for_queries.address != for_keys.address {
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

    fn keys_and_values(&self, qkv: Matrix) -> Matrix {
        qkv.cols_in(self.spec.query_width()..qkv.cols)
    }

    /// The queries, keys and values.
    fn split_qkv(&self, qkv: Matrix) -> [Matrix; 3] {
        let (queries, keys) = (self.spec.query_width(), self.spec.kv_width());
        [0..queries, queries..queries + keys, queries + keys..qkv.cols].map(|cols| qkv.cols_in(cols))
    }
}
