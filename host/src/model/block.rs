//! One transformer block on the device, forward and backward.
//!
//! Backward passes are written by hand. Every sum has a fixed order, so they give the same bits each time.

use super::parameter::Parameter;
use super::pass::{Gradients, Pass};
use super::projection::{Inputs, Projection};
use super::sublayer::{Reach, Sublayer};
use super::transfer::Transfer;
use crate::device::Engine;
use crate::formats::Checkpoint;
use crate::types::{Matrix, Result};

/// The weights of a [`BlockSpec`](super::BlockSpec) on the device.
#[derive(Clone)]
pub struct Block {
    /// The sublayer through which tokens see one another.
    pub mixer: Sublayer,
    /// The sublayer that works on each token alone.
    pub ffn: Sublayer,
    /// Whether both sublayers read the block's input.
    pub is_parallel: bool,
}

impl Block {
    /// Both sublayers, in the order that data reaches them.
    pub fn sublayers(&self) -> [&Sublayer; 2] {
        [&self.mixer, &self.ffn]
    }

    /// The projections of both sublayers, in the order that data reaches them.
    pub fn projections(&self) -> impl Iterator<Item = &Projection> {
        self.sublayers().into_iter().flat_map(Sublayer::projections)
    }

    /// Its tensors by their names: the projections' weights, then each sublayer's norms, biases and router.
    ///
    /// Distillation stores its optimizer state in this order, so the order is part of the resume format.
    pub fn tensors(&self) -> Vec<(String, Parameter)> {
        let small = self.sublayers().into_iter().flat_map(Sublayer::small_tensors);
        self.projections().flat_map(Projection::weight_tensors).chain(small).collect()
    }

    /// Loads all its tensors.
    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.sublayers().iter().try_for_each(|sublayer| sublayer.load(engine, transfer, checkpoint))
    }

    /// Frees the host's memory of any offloaded experts, until it is loaded again.
    pub fn unload(&self) {
        self.projections().for_each(Projection::unload);
    }

    /// Updates the compressed copies of its weights, after a change to the dense ones that kept their patterns.
    pub fn recompress(&self, engine: &Engine) -> Result<()> {
        self.projections().try_for_each(|own| own.weights_changed(engine, |format| format == own.weight().format()))
    }

    /// Takes a batch of the residual stream through the block, in place.
    pub fn forward(&self, pass: &Pass, residual: Matrix) -> Result<()> {
        let [mixed, hidden] = self.last_inputs(pass, residual)?;
        if self.is_parallel {
            self.mixer.finish(pass, &mixed, residual)?;
        }
        self.ffn.finish(pass, &hidden, residual)
    }

    /// Runs the forward pass as far as the input of each sublayer's last projection.
    fn last_inputs(&self, pass: &Pass, residual: Matrix) -> Result<[Inputs; 2]> {
        let mixed = self.mixer.input_of(pass, self.mixer.last_kind(), residual)?;
        if !self.is_parallel {
            self.mixer.finish(pass, &mixed, residual)?;
        }
        Ok([mixed, self.ffn.input_of(pass, self.ffn.last_kind(), residual)?])
    }

    /// Shows `visit` the input of each projection in turn, and leaves the residual stream unspecified.
    pub fn visit_inputs(
        &self,
        pass: &Pass,
        residual: Matrix,
        mut visit: impl FnMut(&Inputs) -> Result<()>,
    ) -> Result<()> {
        for (sublayer, feeds_the_next) in [(&self.mixer, !self.is_parallel), (&self.ffn, false)] {
            for projection in sublayer.projections() {
                let inputs = sublayer.input_of(pass, projection.spec.kind, residual)?;
                visit(&inputs)?;
                if feeds_the_next && projection.spec.kind == sublayer.last_kind() {
                    sublayer.finish(pass, &inputs, residual)?;
                }
            }
        }
        Ok(())
    }

    /// Computes only the activations that a backward pass needs, and leaves the residual stream unspecified.
    pub(super) fn recompute(&self, pass: &Pass, residual: Matrix) -> Result<()> {
        if self.sublayers().iter().any(|sublayer| sublayer.backward_needs_output()) {
            return self.forward(pass, residual);
        }
        self.last_inputs(pass, residual).map(drop)
    }

    /// Follows [`Self::forward`] on so many tokens. It turns the gradient of the block's output into that of its input,
    /// and leaves those of its parameters.
    pub fn backward(&self, pass: &Pass, gradients: &Gradients, tokens: u64) -> Result<()> {
        self.backward_to(pass, gradients, tokens, Reach::RoundedInput)
    }

    /// The same without the gradients of the block's input and of its mixer's norm, which spares a GEMM.
    pub fn backward_to_weights(&self, pass: &Pass, gradients: &Gradients, tokens: u64) -> Result<()> {
        self.backward_to(pass, gradients, tokens, Reach::Operator)
    }

    fn backward_to(&self, pass: &Pass, gradients: &Gradients, tokens: u64, reach: Reach) -> Result<()> {
        // A parallel mixer still needs the rounded gradient of the block's output.
        let between = if self.is_parallel { Reach::Input } else { Reach::RoundedInput };
        self.ffn.backward(pass, gradients, tokens, between)?;
        self.mixer.backward(pass, gradients, tokens, reach)
    }
}
