//! How much the model's loss cares about each direction of each block's output: the Gram matrix of its gradients there.
//!
//! One block is on the device at a time. The way up leaves every block's input behind, and the way down turns each
//! into its gradient.

use half::bf16;
use tb_kernels::ops::{Convert, Correlation};

use super::{Span, Windows};
use crate::device::{Arena, Engine};
use crate::model::{
    Activations, Angles, Block, Embedder, Gradients, Head, Loss, LossGradients, Model, Pass, Spec, Target, Transfer,
};
use crate::solvers::add_to_gram;
use crate::types::{DType, Matrix, Progress, Result};

/// For the inputs of all blocks together.
const STREAM_BYTES: u64 = 2 << 30;
/// With fewer tokens for each channel, the matrices are mostly noise.
const FEWEST_TOKENS: u64 = 8;
/// More gain little.
const MOST_TOKENS: u64 = 64;
/// The mean of each matrix's diagonal, beside the 1 of the plain squared error.
const STRENGTH: f64 = 1.5;

/// The plan of the measurement.
pub struct Sensitivity {
    transfer: Transfer,
    angles: Angles,
    streams: Vec<Matrix>,
    gradients: Gradients,
    embedder: Embedder,
    top: (Head, Loss),
    body: (Block, Activations, [Matrix; 2]),
}

impl Sensitivity {
    /// None for a model so large that too few tokens fit, which is from about a billion weights on.
    pub fn new(arena: &mut Arena, spec: &Spec, calibration: Span) -> Option<Self> {
        let (window, affordable) = (calibration.window, STREAM_BYTES / 4 / spec.width / (spec.blocks + 1));
        let tokens = affordable.min(calibration.tokens).min(MOST_TOKENS * spec.width) / window * window;
        (tokens >= FEWEST_TOKENS * spec.width).then(|| Self {
            transfer: Transfer::new(arena),
            angles: Angles::new(arena, spec, window),
            streams: (0..=spec.blocks).map(|_| arena.matrix(DType::F32, tokens, spec.width)).collect(),
            gradients: Gradients::new(arena, spec, window),
            embedder: arena.phase(|arena| Embedder::new(arena, spec, tokens)),
            top: arena.phase(|arena| (Head::new(arena, spec), Loss::new(arena, spec, window, false, true))),
            body: arena.phase(|arena| {
                let grams = [(); 2].map(|()| arena.matrix(DType::F32, spec.width, spec.width));
                (Block::new(arena, spec), Activations::for_backward(arena, spec, window, window), grams)
            }),
        })
    }

    /// The bf16 bits of a width x width matrix for each block.
    pub fn measure(
        &self,
        engine: &Engine,
        model: &Model,
        windows: &Windows,
        progress: &mut Progress,
    ) -> Result<Vec<Vec<u16>>> {
        let (&(ref block, activations, [lower, whole]), (head, loss), gradients) =
            (&self.body, self.top, &self.gradients);
        let (pass, blocks) = (Pass::new(engine, &model.spec, self.angles, activations)?, model.spec.blocks as usize);
        let copy = |source, out| engine.run(Convert { source, out, reverse: false });
        self.embedder.load(engine, self.transfer, model)?;
        self.embedder.embed(
            engine,
            &windows.tokens[..self.streams[0].rows as usize],
            windows.length,
            self.streams[0],
        )?;
        for (index, pair) in (0..).zip(self.streams.windows(2)) {
            block.load(engine, self.transfer, model, index)?;
            copy(pair[0], pair[1])?;
            activations.batches(pair[1]).try_for_each(|batch| pass.forward(block, batch))?;
            progress.advance(0)?;
        }
        head.load(engine, self.transfer, model)?;
        for (batch, ids) in activations.batches(self.streams[blocks]).zip(windows.iter()) {
            let places = LossGradients { below: gradients, weights: Matrix::ABSENT };
            loss.compute(engine, (&model.spec, &head, batch), Target::text(ids, windows.length), Some(places))?;
            copy(gradients.residual, batch)?;
        }
        let mut grams = vec![Vec::new(); blocks];
        for index in (0..blocks).rev() {
            block.load(engine, self.transfer, model, index as u64)?;
            let [inputs, slopes] = [index, index + 1].map(|stream| activations.batches(self.streams[stream]));
            for (number, (input, slope)) in inputs.zip(slopes).enumerate() {
                copy(slope, gradients.residual)?;
                copy(slope, gradients.rounded)?;
                add_to_gram(engine, lower, gradients.rounded, number == 0)?;
                pass.forward(block, input)?;
                pass.backward(block, gradients, input.rows)?;
                copy(gradients.residual, input)?;
            }
            engine.run(Correlation { lower, scales: Matrix::ABSENT, out: whole, diagonal: 0.0 })?;
            grams[index] = scaled(&engine.fetch(whole)?, whole.cols as usize);
            progress.advance(0)?;
        }
        Ok(grams)
    }
}

fn scaled(gram: &[f32], width: usize) -> Vec<u16> {
    let mean = gram.iter().step_by(width + 1).copied().map(f64::from).sum::<f64>() / width as f64;
    let scale = |value: f32| if mean.is_normal() { (f64::from(value) * STRENGTH / mean) as f32 } else { 0.0 };
    gram.iter().map(|&value| bf16::from_f32(scale(value)).to_bits()).collect()
}
