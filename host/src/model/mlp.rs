//! The MLP, gated or not, forward and backward. The stacked experts of a mixture run through the same code.

use tb_kernels::ops::{Activate, ActivateBackward};

use super::parameter::Placer;
use super::pass::{Gradients, Pass};
use super::projection::{Inputs, Projection};
use super::spec::{Half, MlpSpec};
use crate::device::{Arena, View};
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub(super) struct Mlp {
    spec: MlpSpec,
    pub gate_up: Projection,
    pub down: Projection,
}

/// The activations of some rows, or their gradients.
#[derive(Clone, Copy)]
pub(super) struct MlpBuffers {
    gate_up: Matrix,
    /// The input of the down projection.
    pub hidden: Matrix,
}

/// What an MLP's backward pass reads and overwrites, beside the gradients of its input and output.
pub(super) struct MlpTape {
    pub input: Matrix,
    pub buffers: MlpBuffers,
    pub scratch: MlpBuffers,
}

impl MlpBuffers {
    pub fn new(arena: &mut Arena, spec: &MlpSpec, rows: u64) -> Self {
        Self {
            gate_up: arena.matrix(DType::Bf16, rows, spec.gate_up.outputs),
            hidden: arena.matrix(DType::Bf16, rows, spec.intermediate_size()),
        }
    }

    /// The input of the activation function, and what multiplies its result, which is absent without a gate.
    fn gate_and_up(self) -> [Matrix; 2] {
        let (all, width) = (self.gate_up, self.hidden.cols);
        [all.cols_in(0..width), if all.cols > width { all.cols_in(width..all.cols) } else { Matrix::ABSENT }]
    }
}

impl Mlp {
    pub fn new(placer: &mut Placer, spec: &MlpSpec) -> Self {
        Self {
            spec: spec.clone(),
            gate_up: Projection::new(placer, &spec.gate_up),
            down: Projection::new(placer, &spec.down),
        }
    }

    /// The buffers of an MLP that is a sublayer's operator.
    pub fn buffers(&self, pass: &Pass, tokens: u64) -> MlpBuffers {
        pass.activations.of_operator(Half::Ffn, tokens, |arena, _| MlpBuffers::new(arena, &self.spec, tokens))
    }

    /// The tape of an MLP that is a sublayer's operator.
    pub fn tape(&self, pass: &Pass, gradients: &Gradients, input: Matrix) -> MlpTape {
        let scratch = gradients.scratch.lay_out(|arena| MlpBuffers::new(arena, &self.spec, input.rows));
        MlpTape { input, buffers: self.buffers(pass, input.rows), scratch }
    }

    /// Computes the input of the down projection.
    pub fn activate(&self, pass: &Pass, inputs: Inputs, buffers: MlpBuffers) -> Result<Inputs> {
        let ([gate, up], is_last_reader) = (buffers.gate_and_up(), !pass.activations.largest.for_backward);
        let work = || {
            self.gate_up.forward(pass, &inputs, buffers.gate_up)?;
            pass.engine.run(Activate { gate, up, out: buffers.hidden, function: self.spec.activation, is_last_reader })
        };
        // No kernel fuses these for experts, whose rows the host may have to fetch.
        if inputs.runs.is_present() { work() } else { pass.engine.fuse(work) }?;
        Ok(inputs.with(buffers.hidden))
    }

    /// From the gradient of the down projection's result, computes that of the input and those of all weights.
    /// `d_input` may be the memory of `d_out`.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        MlpTape { input, buffers, scratch }: MlpTape,
        d_out: Inputs,
        d_input: Matrix,
    ) -> Result<()> {
        let (engine, [gate, up], [d_gate, d_up]) = (pass.engine, buffers.gate_and_up(), scratch.gate_and_up());
        self.down.backward(engine, gradients, buffers.hidden, &d_out, scratch.hidden)?;
        engine.run(ActivateBackward {
            gate,
            up,
            d_out: scratch.hidden,
            d_gate,
            d_up,
            function: self.spec.activation,
        })?;
        self.gate_up.backward(engine, gradients, input, &d_out.with(scratch.gate_up), d_input)
    }
}
