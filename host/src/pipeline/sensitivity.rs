//! How much the model's loss cares about each direction of each block's output: the Gram matrix of its gradients there.
//!
//! One block is on the device at a time. The way up leaves every block's input behind, and the way down turns each
//! into its gradient.

use tb_kernels::ops::{Convert, Correlation};

use super::{Span, Windows};
use crate::device::{Arena, Engine};
use crate::model::{
    Activations, Angles, Block, Embedder, Gradients, Head, Loss, LossGradients, Model, Pass, Spec, Target, Transfer,
};
use crate::solvers::add_to_gram;
use crate::types::{DType, Matrix, Result, knob};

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
    pub fn new(arena: &mut Arena, spec: &Spec, calibration: Span) -> Self {
        let window = calibration.window;
        let tokens = (knob("KW", 8.0) as u64 * window).min(calibration.tokens);
        Self {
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
        }
    }

    pub fn measure(&self, engine: &Engine, model: &Model, windows: &Windows) -> Result<Vec<Vec<u16>>> {
        let ((block, activations, [lower, whole]), (head, loss), gradients) = (self.body, self.top, &self.gradients);
        let (pass, blocks) = (Pass::new(engine, &model.spec, self.angles, activations)?, model.spec.blocks as usize);
        let copy = |source, out| engine.run(Convert { source, out, reverse: false });
        self.embedder.load(engine, self.transfer, model)?;
        self.embedder.embed(engine, &windows.tokens[..self.streams[0].rows as usize], self.streams[0])?;
        for (index, pair) in (0..).zip(self.streams.windows(2)) {
            block.load(engine, self.transfer, model, index)?;
            copy(pair[0], pair[1])?;
            activations.batches(pair[1]).try_for_each(|batch| pass.forward(&block, batch))?;
        }
        head.load(engine, self.transfer, model)?;
        for (batch, ids) in activations.batches(self.streams[blocks]).zip(windows.iter()) {
            let places = LossGradients { below: gradients, weights: Matrix::ABSENT };
            loss.compute(engine, &head, batch, Target::NextTokens(ids, windows.length), Some(places))?;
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
                pass.forward(&block, input)?;
                pass.backward(&block, gradients, input.rows)?;
                copy(gradients.residual, input)?;
            }
            engine.run(Correlation { lower, scales: Matrix::ABSENT, out: whole, diagonal: 0.0 })?;
            let gram: Vec<f32> = engine.fetch(whole)?;
            let width = whole.cols as usize;
            let mean = gram.iter().step_by(width + 1).map(|&x| f64::from(x)).sum::<f64>() / width as f64;
            let (scale, off) = ((knob("KC", 0.0) / mean) as f32, knob("KOFF", 1.0) as f32);
            grams[index] = gram
                .iter()
                .enumerate()
                .map(|(at, x)| {
                    half::bf16::from_f32(x * scale * if at % (width + 1) == 0 { 1.0 } else { off }).to_bits()
                })
                .collect();
        }
        Ok(grams)
    }
}
