//! Gated DeltaNet, forward and backward: a projection, a short convolution, the recurrence, a gated norm and the output
//! projection.

use tb_kernels::Activation;
use tb_kernels::ops::{self, Activate, ActivateBackward, CausalConv, DeltaGates, DeltaGatesBackward, DeltaRule};
use tb_kernels::ops::{DeltaRuleBackward, Epilogue, Fill, NormBackward};

use super::head_parts::{copy, copy_parts, parts};
use super::norm::{Norm, NormGradients, NormStats};
use super::parameter::{Parameter, Placer};
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::Projection;
use super::spec::{DeltaNetSpec, Half};
use super::weight::Weight;
use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Matrix, Result};

/// Added to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Clone)]
pub(super) struct DeltaNet {
    spec: DeltaNetSpec,
    pub input: Projection,
    pub out: Projection,
    /// (2 x value heads) x hidden size. Like a router it stays as it is, since a small change in it moves a head's whole memory.
    gates: Parameter,
    convolution: Parameter,
    log_rates: Parameter,
    rate_bias: Parameter,
    norm: Norm,
}

/// The activations of one batch, or their gradients. The channels are the queries, the keys and the values.
pub(super) struct DeltaTensors {
    /// Optional: the projection's output, if its heads are interleaved.
    interleaved: Matrix,
    /// The channels, and then the output's gate.
    projected: Matrix,
    convolved: Matrix,
    /// The channels as the recurrence reads them.
    activated: Matrix,
    /// The recurrence's output, after its norm.
    normed: Matrix,
    /// The input of the output projection.
    gated: Matrix,
    /// f32, with two columns for each value head.
    gates: Matrix,
}

pub(super) struct DeltaBuffers {
    own: DeltaTensors,
    logits: Matrix,
    /// One row as wide as a key: the gain of norms that have none.
    zeros: Matrix,
    /// Optional: for the queries and for the keys, what their norms keep.
    unit_stats: [[Matrix; 2]; 2],
    stats: NormStats,
    /// Optional.
    errors: Matrix,
}

pub(super) struct DeltaScratch {
    d: DeltaTensors,
    d_logits: Matrix,
    d_updates: Matrix,
    d_by_head: Matrix,
    /// f32: the gradient of the input, which both of its layers add to.
    d_input: Matrix,
}

impl DeltaTensors {
    fn new(arena: &mut Arena, spec: &DeltaNetSpec, tokens: u64) -> Self {
        let interleaved = arena.optional(spec.interleaves_heads, DType::Bf16, tokens, spec.input.outputs);
        let widths = [spec.input.outputs, spec.channels(), spec.channels(), spec.out.inputs, spec.out.inputs];
        let [projected, convolved, activated, normed, gated] =
            widths.map(|cols| arena.matrix(DType::Bf16, tokens, cols));
        let gates = arena.matrix(DType::F32, tokens, 2 * u64::from(spec.heads.value_heads));
        Self { interleaved, projected, convolved, activated, normed, gated, gates }
    }

    /// The convolution's input, and the output's gate.
    fn channels_and_gate(&self) -> [Matrix; 2] {
        [0..self.convolved.cols, self.convolved.cols..self.projected.cols].map(|cols| self.projected.cols_in(cols))
    }

    fn qkv(&self) -> [Matrix; 3] {
        let keys = (self.activated.cols - self.normed.cols) / 2;
        [0..keys, keys..2 * keys, 2 * keys..self.activated.cols].map(|cols| self.activated.cols_in(cols))
    }

    /// What the input projection writes.
    fn of_projection(&self) -> Matrix {
        if self.interleaved.is_present() { self.interleaved } else { self.projected }
    }
}

impl DeltaBuffers {
    pub fn new(arena: &mut Arena, spec: &DeltaNetSpec, BatchShape { tokens, for_backward }: BatchShape) -> Self {
        let (own, heads) = (DeltaTensors::new(arena, spec, tokens), spec.heads);
        let stats = [(DType::Bf16, heads.key_width()), (DType::F32, heads.key_heads.into())];
        Self {
            logits: arena.like(own.gates, DType::F32),
            zeros: arena.matrix(DType::F32, 1, heads.key_dim.into()),
            unit_stats: [stats; 2]
                .map(|both| both.map(|(dtype, cols)| arena.optional(for_backward, dtype, tokens, cols))),
            stats: NormStats::new(arena, for_backward, &spec.norm, tokens, heads.value_width()),
            errors: arena.optional(for_backward, DType::F32, tokens, heads.value_width()),
            own,
        }
    }
}

impl DeltaScratch {
    pub fn new(arena: &mut Arena, spec: &DeltaNetSpec, tokens: u64) -> Self {
        let d = DeltaTensors::new(arena, spec, tokens);
        Self {
            d_logits: arena.like(d.gates, DType::Bf16),
            d_updates: arena.like(d.normed, DType::F32),
            d_by_head: arena.matrix(DType::F32, tokens, d.gates.cols * u64::from(spec.heads.key_dim)),
            d_input: arena.matrix(DType::F32, tokens, spec.input.inputs),
            d,
        }
    }
}

impl DeltaNet {
    pub fn new(placer: &mut Placer, spec: &DeltaNetSpec) -> Self {
        let heads = spec.heads.value_heads.into();
        Self {
            spec: spec.clone(),
            input: Projection::new(placer, &spec.input),
            out: Projection::new(placer, &spec.out),
            gates: placer.constant(DType::Bf16, 2 * heads, spec.input.inputs),
            convolution: placer.constant(DType::F32, spec.channels(), CausalConv::TAPS as u64),
            log_rates: placer.constant(DType::F32, 1, heads),
            rate_bias: placer.constant(DType::F32, 1, heads),
            norm: Norm::new(placer, &spec.norm),
        }
    }

    /// All its tensors but the projections', by their names.
    pub fn small_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        let (spec, rows) = (&self.spec, self.gates.value.rows / self.spec.gates.len() as u64);
        let gates =
            (0..).zip(&spec.gates).map(move |(at, name)| (name, self.gates.rows_in(at * rows..(at + 1) * rows)));
        let others = [
            (&spec.convolution, self.convolution),
            (&spec.log_rates, self.log_rates),
            (&spec.rate_bias, self.rate_bias),
        ];
        self.norm.tensors().chain(gates.chain(others).map(|(name, own)| (name.clone(), own)))
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> DeltaBuffers {
        pass.activations.of_operator(Half::Mixer, tokens, |arena, shape| DeltaBuffers::new(arena, &self.spec, shape))
    }

    /// Computes the input of the output projection.
    pub fn mix(&self, pass: &Pass, input: Matrix) -> Result<Matrix> {
        let (engine, DeltaBuffers { own, logits, zeros, unit_stats, stats, errors }) =
            (pass.engine, self.buffers(pass, input.rows));
        let ([channels, gate], [queries, keys, values], function) =
            (own.channels_and_gate(), own.qkv(), Activation::Silu);
        self.input.forward(pass, &input.into(), own.of_projection())?;
        self.rearrange(engine, &own, false)?;
        Weight::Dense(self.gates.value).apply(engine, pass.policy, input, logits, false, Matrix::ABSENT)?;
        let (log_rates, bias) = (self.log_rates.value, self.rate_bias.value);
        engine.run(DeltaGates { logits, log_rates, bias, gates: own.gates, group: self.gate_group() })?;

        self.for_sequences(pass, input.rows, 0, |rows, window, [slots, positions, state]| {
            let ([input, out], weights) = ([channels, own.convolved].map(rows), self.convolution.value);
            engine.run(CausalConv { input, weights, slots, positions, state, out, window, reverse: false })
        })?;
        engine.run(Activate {
            gate: own.convolved,
            up: Matrix::ABSENT,
            out: own.activated,
            function,
            is_last_reader: false,
        })?;
        engine.run(Fill { out: zeros, value: 0.0 })?;
        for ((out, [normalized, scales]), offset) in [queries, keys].into_iter().zip(unit_stats).zip(self.unit_gains())
        {
            let ([input, bias], epsilon) = ([Matrix::ABSENT; 2], LENGTH_EPSILON / zeros.cols as f32);
            engine.run(ops::Norm {
                input,
                gain: zeros,
                bias,
                out,
                normalized,
                scales,
                epsilon,
                offset,
                centers: false,
            })?;
        }
        self.for_sequences(pass, input.rows, 1, |rows, window, [slots, positions, state]| {
            let [queries, keys, values, gates, out, errors] =
                [queries, keys, values, own.gates, own.normed, errors].map(rows);
            let heads = self.spec.heads;
            engine.run(DeltaRule { queries, keys, values, gates, slots, positions, state, out, errors, heads, window })
        })?;
        self.norm.forward(engine, Matrix::ABSENT, own.normed, stats)?;
        engine
            .run(Activate { gate, up: own.normed, out: own.gated, function, is_last_reader: false })
            .map(|()| own.gated)
    }

    /// From the gradient of the output projection's result, computes that of the input and those of the trained weights.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        input: Matrix,
        d_out: Matrix,
        d_normed: Matrix,
    ) -> Result<()> {
        let (engine, DeltaBuffers { own, logits, zeros, unit_stats, stats, errors }) =
            (pass.engine, self.buffers(pass, input.rows));
        let DeltaScratch { d, d_logits, d_updates, d_by_head, d_input } =
            gradients.scratch.lay_out(|arena| DeltaScratch::new(arena, &self.spec, input.rows));
        let ([_, gate], [d_channels, d_gate], function) =
            (own.channels_and_gate(), d.channels_and_gate(), Activation::Silu);
        let (window, absent) = (pass.window() as u32, Matrix::ABSENT);
        self.out.backward(engine, gradients, own.gated, &d_out.into(), d.gated)?;
        engine.run(ActivateBackward { gate, up: own.normed, d_out: d.gated, d_gate, d_up: d.normed, function })?;
        self.norm.backward(
            engine,
            gradients,
            stats,
            NormGradients { d_out: absent, d_input: absent, rounded: d.normed },
        )?;

        let ([queries, keys, values], [d_queries, d_keys, d_values]) = (own.qkv(), d.qkv());
        let (gates, d_gates, heads) = (own.gates, d.gates, self.spec.heads);
        engine.run(DeltaRuleBackward {
            queries,
            keys,
            values,
            gates,
            errors,
            d_out: d.normed,
            d_updates,
            d_by_head,
            d_queries,
            d_keys,
            d_values,
            d_gates,
            heads,
            window,
        })?;
        for ((rounded, [normalized, scales]), offset) in
            [d_queries, d_keys].into_iter().zip(unit_stats).zip(self.unit_gains())
        {
            engine.run(NormBackward {
                normalized,
                scales,
                gain: zeros,
                d_out: absent,
                d_input: absent,
                rounded,
                offset,
                centers: false,
            })?;
        }
        engine.run(ActivateBackward {
            gate: own.convolved,
            up: absent,
            d_out: d.activated,
            d_gate: d.convolved,
            d_up: absent,
            function,
        })?;
        let ([slots, positions, state], weights) = ([absent; 3], self.convolution.value);
        engine.run(CausalConv {
            input: d.convolved,
            weights,
            slots,
            positions,
            state,
            out: d_channels,
            window,
            reverse: true,
        })?;
        self.rearrange(engine, &d, true)?;

        if !d_normed.is_present() {
            return self.input.backward(engine, gradients, input, &d.of_projection().into(), absent);
        }
        let (log_rates, bias) = (self.log_rates.value, self.rate_bias.value);
        engine.run(DeltaGatesBackward {
            logits,
            log_rates,
            bias,
            d_gates,
            d_logits,
            group: self.gate_group(),
            window,
        })?;
        engine.run(gemm(d_input, Epilogue::Assign, d_logits, self.gates.value))?;
        self.input.backward(engine, gradients, input, &d.of_projection().into(), d_input)?;
        copy(engine, d_input, d_normed)
    }

    /// The gains with which an RMSNorm gives a key the length 1, and a query that of attention's usual scale.
    fn unit_gains(&self) -> [f32; 2] {
        let width = self.spec.heads.key_dim as f32;
        [width.recip(), width.sqrt().recip()]
    }

    /// The heads whose gates' logits lie together.
    fn gate_group(&self) -> u32 {
        if self.spec.interleaves_heads { self.spec.heads.group() } else { self.spec.heads.value_heads }
    }

    /// Puts an interleaved projection's queries, keys, values and gate side by side, or their gradients back.
    fn rearrange(&self, engine: &Engine, own: &DeltaTensors, backward: bool) -> Result<()> {
        let (heads, mut first) = (self.spec.heads, 0);
        let ([keys, values], count) =
            ([heads.key_dim, heads.group() * heads.value_dim].map(u64::from), heads.key_heads.into());
        for width in [keys, keys, values, values].into_iter().filter(|_| self.spec.interleaves_heads) {
            let layouts =
                [parts(own.interleaved, first, 2 * (keys + values)), parts(own.projected, count * first, width)];
            copy_parts(engine, count, width, layouts, backward)?;
            first += width;
        }
        Ok(())
    }

    /// Gives `run` each part of a batch whose sequences are equally long: how to cut its rows from a matrix, that length, and
    /// any slots and positions with one `part` of the state.
    fn for_sequences(
        &self,
        pass: &Pass,
        tokens: u64,
        part: usize,
        run: impl Fn(&dyn Fn(Matrix) -> Matrix, u32, [Matrix; 3]) -> Result<()>,
    ) -> Result<()> {
        let Some(cache) = pass.kv_cache else {
            return run(&|all| all.top(tokens), pass.window() as u32, [Matrix::ABSENT; 3]);
        };
        let [first, _] = self.spec.state_widths();
        let state = cache.state.cols_in([0..first, first..cache.state.cols][part].clone());
        cache.equal_parts().try_for_each(|(rows, sequences)| {
            let (slots, positions) = (cache.state_slots.rows_in(sequences), cache.positions.rows_in(rows.clone()));
            run(&|all| all.rows_if_any(rows.clone()), (positions.rows / slots.rows) as u32, [slots, positions, state])
        })
    }
}
