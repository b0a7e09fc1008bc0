//! How much the model's loss depends on each direction of each block's output: the Gram matrix of its gradients' directions.
//!
//! One block is on the device at a time. The forward pass keeps every block's input, and the backward pass replaces
//! each by its gradient.

use half::bf16;
use rayon::prelude::*;
use tb_kernels::ops::{Convert, Correlation, Fill, Norm};

use crate::calibration::{TextSize, Windows};
use crate::device::{Arena, Engine};
use crate::model::{
    Activations, Block, BlockLayout, Embedder, Gradients, Head, Loss, LossGradients, LossOptions, Model, Pass,
    Prediction, RopeTables, Spec, Target, Transfer,
};
use crate::solvers::add_to_gram;
use crate::types::{DType, Matrix, Progress, Result};

/// The most memory for the inputs of all blocks together.
const STREAM_BYTES: u64 = 4 << 30;
/// With fewer tokens than this for each channel, the matrices are mostly noise.
const FEWEST_TOKENS: u64 = 8;
/// More tokens than this for each channel gain little.
const MOST_TOKENS: u64 = 64;
/// The mean of each matrix's diagonal, beside the 1 of the plain squared error.
const STRENGTH: f64 = 1.5;

/// The memory of the measurement. The embedder, the head and the blocks take turns in one part of it.
pub struct Sensitivity {
    transfer: Transfer,
    rope: RopeTables,
    /// The residual stream before each block, and after the last.
    streams: Vec<Matrix>,
    gradients: Gradients,
    embedder: Embedder,
    head: Head,
    loss: Loss,
    blocks: Vec<Block>,
    activations: Activations,
    /// The Gram matrix's lower triangle, and the whole of it.
    lower: Matrix,
    whole: Matrix,
    /// One row, as the gain of a norm. It shares its memory with the head, so it is filled after that.
    ones: Matrix,
}

impl Sensitivity {
    /// Gives none for a model so large that too few tokens fit, which is from about two billion weights on.
    pub fn new(arena: &mut Arena, spec: &Spec, calibration: TextSize) -> Option<Self> {
        let (seq_len, hidden_size) = (calibration.seq_len, spec.hidden_size);
        let affordable = STREAM_BYTES / 4 / spec.stream_width / (spec.depth() + 1);
        let tokens = affordable.min(calibration.tokens).min(MOST_TOKENS * hidden_size) / seq_len * seq_len;
        if tokens < FEWEST_TOKENS * hidden_size {
            return None;
        }
        let (transfer, rope) = (Transfer::new(arena), RopeTables::new(arena, spec, seq_len));
        let streams = (0..=spec.depth()).map(|_| arena.matrix(DType::F32, tokens, spec.stream_width)).collect();
        let gradients = Gradients::new(arena, spec, seq_len);
        let embedder = arena.phase(|arena| Embedder::new(arena, spec, tokens));
        let options = LossOptions { has_teacher: false, has_gradients: true };
        let (head, loss) = arena.phase(|arena| (Head::new(arena, spec), Loss::new(arena, spec, seq_len, options)));
        Some(arena.phase(|arena| Self {
            blocks: BlockLayout::trainable(&gradients).streamed(arena, spec),
            activations: Activations::for_backward(arena, spec, seq_len),
            lower: arena.matrix(DType::F32, hidden_size, hidden_size),
            whole: arena.matrix(DType::F32, hidden_size, hidden_size),
            ones: arena.matrix(DType::F32, 1, hidden_size),
            transfer,
            rope,
            streams,
            gradients,
            embedder,
            head,
            loss,
        }))
    }

    /// Gives the bf16 bits of a square matrix for each block.
    pub fn measure(
        &self,
        engine: &Engine,
        model: &Model,
        text: &Windows,
        progress: &mut Progress,
    ) -> Result<Vec<Vec<u16>>> {
        let Self { transfer, ref streams, ref gradients, activations, lower, whole, .. } = *self;
        let pass = Pass::new(engine, &model.spec, self.rope, activations)?;
        let copy = |source, out| engine.run(Convert { source, out, reverse: false });
        self.embedder.load(engine, transfer, model.checkpoint)?;
        self.embedder.embed(engine, &text.tokens[..streams[0].rows as usize], text.seq_len, streams[0])?;
        for (block, pair) in self.blocks.iter().zip(streams.windows(2)) {
            block.load(engine, transfer, model.checkpoint)?;
            copy(pair[0], pair[1])?;
            activations.batches(pair[1]).try_for_each(|batch| block.forward(&pass.forward_only(), batch))?;
            progress.advance(0)?;
        }

        self.head.load(engine, transfer, model.checkpoint)?;
        for (residual, ids) in activations.batches(streams[self.blocks.len()]).zip(text.iter()) {
            let places = LossGradients { below: gradients, head: Matrix::ABSENT };
            let prediction = Prediction { head: &self.head, residual };
            self.loss.compute(engine, prediction, Target::text(ids, text.seq_len), Some(places))?;
            copy(gradients.residual, residual)?;
        }

        engine.run(Fill { out: self.ones, value: 1.0 })?;
        let mut grams = vec![Vec::new(); self.blocks.len()];
        for (index, block) in self.blocks.iter().enumerate().rev() {
            block.load(engine, transfer, model.checkpoint)?;
            let [inputs, d_outputs] = [index, index + 1].map(|stream| activations.batches(streams[stream]));
            for (batch, (input, d_output)) in inputs.zip(d_outputs).enumerate() {
                copy(d_output, gradients.residual)?;
                add_to_gram(engine, lower, self.directions(engine)?, batch == 0)?;
                copy(d_output, gradients.rounded)?;
                block.forward(&pass, input)?;
                block.backward(&pass, gradients, input.rows)?;
                copy(gradients.residual, input)?;
            }
            engine.run(Correlation { lower, scales: Matrix::ABSENT, out: whole, diagonal: 0.0 })?;
            grams[index] = scaled(&engine.fetch(whole)?, whole.cols as usize);
            progress.advance(0)?;
        }
        Ok(grams)
    }

    /// Each token's gradient at an RMS of 1. Those of attention sinks would otherwise make up the first blocks' matrices alone.
    fn directions(&self, engine: &Engine) -> Result<Matrix> {
        let ([input, out], gain) = (self.gradients.of_hidden(self.rope.seq_len()), self.ones);
        let ([bias, normalized, scales], epsilon) = ([Matrix::ABSENT; 3], 1e-30);
        engine.run(Norm { input, gain, bias, out, normalized, scales, epsilon, offset: 0.0, centers: false })?;
        Ok(out)
    }
}

/// A Gram matrix in bf16, with the mean of its diagonal at [`STRENGTH`].
fn scaled(gram: &[f32], width: usize) -> Vec<u16> {
    let mean = gram.iter().step_by(width + 1).copied().map(f64::from).sum::<f64>() / width as f64;
    let scale = |value: f32| if mean.is_normal() { (f64::from(value) * STRENGTH / mean) as f32 } else { 0.0 };
    gram.par_iter().with_min_len(1 << 14).map(|&value| bf16::from_f32(scale(value)).to_bits()).collect()
}
