//! Multi-head latent attention, forward and backward.
//!
//! Whole sequences expand their latents into keys and values, for the usual kernels. Over a KV cache, the queries absorb the
//! expansion instead, and attend to the latents themselves.

use tb_kernels::ops::{Attention, AttentionBackward, Fill, HeadProduct, InterleavedRope};

use super::head_parts::{Parts, copy_parts, parts};
use super::norm::{Norm, NormGradients, NormStats};
use super::paged_attention::KvAccess;
use super::parameter::{Parameter, Placer};
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::Projection;
use super::spec::{Half, LatentSpec, ProjectionKind};
use super::weight::KernelPolicy;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub(super) struct LatentAttention {
    spec: LatentSpec,
    down: Projection,
    query_up: Option<(Norm, Projection)>,
    kv_norm: Norm,
    kv_up: Projection,
    pub out: Projection,
}

/// The activations of one batch, or their gradients.
pub(super) struct LatentTensors {
    /// The first projection's output, with its latents normed in place.
    down: Matrix,
    /// The queries as their layer writes them.
    raw_queries: Matrix,
    /// For each head, the plain part of its key and then its value.
    expanded: Matrix,
    /// The queries, keys, values and outputs as attention has them: the part that RoPE turns first, and values filled up with zeros.
    heads: [Matrix; 4],
    /// Over a KV cache, the same memory holds the queries and the outputs in the latents' space.
    absorbed: [Matrix; 2],
    /// The heads' outputs.
    context: Matrix,
    /// For each query, the log-sum-exp of its scores, or the dot product of its output with that output's gradient.
    by_query: Matrix,
}

pub(super) struct LatentBuffers {
    own: LatentTensors,
    /// Those of the queries' latent and of the other.
    stats: [NormStats; 2],
}

impl LatentTensors {
    pub fn new(arena: &mut Arena, spec: &LatentSpec, tokens: u64) -> Self {
        let rows = |arena: &mut Arena, cols| arena.matrix(DType::Bf16, tokens, cols);
        let (down, width) = (rows(arena, spec.down.outputs), spec.heads * spec.head_dim());
        Self {
            down,
            raw_queries: if spec.query_up.is_some() { rows(arena, width) } else { down.cols_in(0..width) },
            context: rows(arena, spec.out.inputs),
            by_query: arena.matrix(DType::F32, tokens, spec.heads),
            absorbed: arena.phase(|arena| [(); 2].map(|()| rows(arena, spec.heads * spec.cache_width()))),
            expanded: rows(arena, spec.kv_up.outputs),
            heads: [(); 4].map(|()| rows(arena, width)),
        }
    }

    /// The queries' latent, that of the keys and values, and the shared part of the keys.
    fn latents(&self, spec: &LatentSpec) -> [Matrix; 3] {
        let (end, start) = (self.down.cols, self.down.cols - spec.cache_width());
        [0..start, start..end - spec.rope_dim, end - spec.rope_dim..end].map(|cols| self.down.cols_in(cols))
    }

    /// Moves the heads' parts to where attention reads them, or their gradients back.
    fn rearrange(&self, engine: &Engine, spec: &LatentSpec, backward: bool) -> Result<()> {
        let (&LatentSpec { plain_dim: plain, rope_dim: turned, value_dim, .. }, width) = (spec, spec.head_dim());
        let ([queries, keys, values, _], expanded) =
            (self.heads, |first| parts(self.expanded, first, plain + value_dim));
        let moves = [
            (turned, parts(self.raw_queries, plain, width), parts(queries, 0, width)),
            (plain, parts(self.raw_queries, 0, width), parts(queries, turned, width)),
            (turned, parts(self.latents(spec)[2], 0, 0), parts(keys, 0, width)),
            (plain, expanded(0), parts(keys, turned, width)),
            (value_dim, expanded(plain), parts(values, 0, width)),
        ];
        moves.into_iter().try_for_each(|(cols, from, to)| copy_parts(engine, spec.heads, cols, [from, to], backward))
    }

    /// The heads' outputs in attention's layout, and in that of the output projection.
    fn outputs(&self, spec: &LatentSpec) -> [Parts; 2] {
        [parts(self.heads[3], 0, spec.head_dim()), parts(self.context, 0, spec.value_dim)]
    }
}

impl LatentBuffers {
    pub fn new(arena: &mut Arena, spec: &LatentSpec, BatchShape { tokens, for_backward }: BatchShape) -> Self {
        let norms = [spec.query_up.as_ref().map(|up| &up.0), Some(&spec.kv_norm)];
        let stats = norms
            .map(|norm| norm.map_or(NormStats::NONE, |own| NormStats::new(arena, for_backward, own, tokens, own.size)));
        Self { stats, own: LatentTensors::new(arena, spec, tokens) }
    }
}

impl LatentAttention {
    pub fn new(placer: &mut Placer, spec: &LatentSpec) -> Self {
        Self {
            spec: spec.clone(),
            down: Projection::new(placer, &spec.down),
            query_up: spec.query_up.as_ref().map(|up| (Norm::new(placer, &up.0), Projection::new(placer, &up.1))),
            kv_norm: Norm::new(placer, &spec.kv_norm),
            kv_up: Projection::new(placer, &spec.kv_up),
            out: Projection::new(placer, &spec.out),
        }
    }

    /// Its projections, in the order that data reaches them.
    pub fn projections(&self) -> Vec<&Projection> {
        [&self.down].into_iter().chain(self.query_up.iter().map(|up| &up.1)).chain([&self.kv_up, &self.out]).collect()
    }

    pub fn norm_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        self.query_up.iter().map(|up| &up.0).chain([&self.kv_norm]).flat_map(Norm::tensors)
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> LatentBuffers {
        pass.activations.of_operator(Half::Mixer, tokens, |arena, shape| LatentBuffers::new(arena, &self.spec, shape))
    }

    /// Runs the forward pass as far as the input of one of its later projections.
    pub fn input_of(&self, pass: &Pass, kind: ProjectionKind, input: Matrix) -> Result<Matrix> {
        let (engine, spec, LatentBuffers { own, stats }) = (pass.engine, &self.spec, self.buffers(pass, input.rows));
        let [query_latent, kv_latent, shared_key] = own.latents(spec);
        self.down.forward(pass, &input.into(), own.down)?;
        self.query_up.iter().try_for_each(|(norm, _)| norm.forward(engine, Matrix::ABSENT, query_latent, stats[0]))?;
        self.kv_norm.forward(engine, Matrix::ABSENT, kv_latent, stats[1])?;
        match kind {
            ProjectionKind::QueryUp => return Ok(query_latent),
            ProjectionKind::KvUp => return Ok(kv_latent),
            _ => {}
        }
        self.query_up.iter().try_for_each(|(_, up)| up.forward(pass, &query_latent.into(), own.raw_queries))?;
        self.rotate(pass, shared_key, spec.rope_dim, false)?;
        if let Some(cache) = pass.kv_cache {
            return self.attend_absorbed(pass, cache, &own).map(|()| own.context);
        }
        self.kv_up.forward(pass, &kv_latent.into(), own.expanded)?;
        engine.run(Fill { out: own.heads[2], value: 0.0 })?;
        own.rearrange(engine, spec, false)?;
        self.rotate(pass, own.heads[0], spec.head_dim(), false)?;
        engine.run(self.attention_op(pass, &own))?;
        copy_parts(engine, spec.heads, spec.value_dim, own.outputs(spec), false).map(|()| own.context)
    }

    fn attend_absorbed(&self, pass: &Pass, cache: KvAccess, own: &LatentTensors) -> Result<()> {
        let (engine, spec, [queries, out]) = (pass.engine, &self.spec, own.absorbed);
        let (&LatentSpec { heads, plain_dim: plain, rope_dim: turned, value_dim, .. }, rank) =
            (spec, spec.kv_up.inputs);
        let (width, raw, rotated) = (
            spec.cache_width(),
            |first| parts(own.raw_queries, first, spec.head_dim()),
            out.cols_in(0..heads * turned),
        );
        let product = |input: Parts, first_row: u64, out: Parts, widths @ [inputs, outputs]: [u64; 2], is_k_major| {
            let (pitch, rows) = (plain + value_dim, if is_k_major { outputs } else { inputs });
            engine.run(HeadProduct {
                input: input.span(heads, inputs),
                weights: self.kv_up.dense.value.rows_in(first_row..first_row + (heads - 1) * pitch + rows),
                out: out.span(heads, outputs),
                heads: heads as u32,
                widths: widths.map(|own| own as u32),
                pitches: [input.pitch, pitch, out.pitch].map(|own| own as u32),
                is_k_major,
            })
        };
        product(raw(0), 0, parts(queries, 0, width), [plain, rank], false)?;
        // RoPE turns the start of a head, so this part passes through the outputs' place.
        copy_parts(engine, heads, turned, [raw(plain), parts(rotated, 0, turned)], false)?;
        self.rotate(pass, rotated, turned, false)?;
        copy_parts(engine, heads, turned, [parts(rotated, 0, turned), parts(queries, rank, width)], false)?;
        let keys = own.down.cols_in(own.down.cols - width..own.down.cols);
        let op = Attention { queries, keys, values: keys, out, head_dim: width as u32, ..self.attention_op(pass, own) };
        cache.attend_to_latents(engine, op, pass.policy == KernelPolicy::LowLatency)?;
        product(parts(out, 0, width), plain, parts(own.context, 0, value_dim), [rank, value_dim], true)
    }

    /// From the gradient of the output projection's result, computes that of the input and those of all weights.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        input: Matrix,
        d_out: Matrix,
        d_input: Matrix,
    ) -> Result<()> {
        let (engine, spec, LatentBuffers { own, stats }) = (pass.engine, &self.spec, self.buffers(pass, input.rows));
        let d = gradients.scratch.lay_out(|arena| LatentTensors::new(arena, spec, input.rows));
        self.out.backward(engine, gradients, own.context, &d_out.into(), d.context)?;
        let [d_queries, d_keys, d_values, d_out] = d.heads;
        engine.run(Fill { out: d_out, value: 0.0 })?;
        copy_parts(engine, spec.heads, spec.value_dim, d.outputs(spec), true)?;
        let Attention { queries, keys, values, out, lse, window, head_dim, scale, sliding_window, cap, .. } =
            self.attention_op(pass, &own);
        let deltas = d.by_query.reused(DType::F32, lse.rows, lse.cols);
        engine.run(AttentionBackward {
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
        self.rotate(pass, d_queries, spec.head_dim(), true)?;
        d.rearrange(engine, spec, true)?;

        let (latents, d_latents) = (own.latents(spec), d.latents(spec));
        self.rotate(pass, d_latents[2], spec.rope_dim, true)?;
        let of_queries = self.query_up.as_ref().map(|(norm, up)| (0, norm, up, d.raw_queries));
        for (which, norm, up, d_expanded) in of_queries.into_iter().chain([(1, &self.kv_norm, &self.kv_up, d.expanded)])
        {
            up.backward(engine, gradients, latents[which], &d_expanded.into(), d_latents[which])?;
            let in_place = NormGradients { d_out: Matrix::ABSENT, d_input: Matrix::ABSENT, rounded: d_latents[which] };
            norm.backward(engine, gradients, stats[which], in_place)?;
        }
        self.down.backward(engine, gradients, input, &d.down.into(), d_input)
    }

    fn rotate(&self, pass: &Pass, heads: Matrix, head_dim: u64, inverse: bool) -> Result<()> {
        let (angles, positions) =
            (pass.rope.tables(0)[1].top(pass.window()), pass.kv_cache.map_or(Matrix::ABSENT, |own| own.positions));
        pass.rotate(
            InterleavedRope { heads, angles, positions, head_dim: head_dim as u32, inverse },
            self.spec.interleaves_rope,
        )
    }

    fn attention_op(&self, pass: &Pass, own: &LatentTensors) -> Attention {
        let ([queries, keys, values, out], window) = (own.heads, pass.window());
        let (head_dim, scale) = (self.spec.head_dim() as u32, self.spec.scale);
        let lse = own.by_query.reused(DType::F32, out.rows / window * self.spec.heads, window);
        Attention {
            queries,
            keys,
            values,
            out,
            lse,
            window: window as u32,
            past: 0,
            head_dim,
            scale,
            sliding_window: u32::MAX,
            cap: 0.0,
        }
    }
}
