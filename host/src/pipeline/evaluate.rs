//! Perplexity, with one block on the device at a time.

use serde::Serialize;

use super::{Windows, batch_tokens};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::model::{Activations, Angles, Block, Embedder, Head, Model, Pass, Spec, Transfer};
use crate::types::{DType, Error, Matrix, Observer, Progress, Result};

/// Longer texts go through the model in several rounds.
const RESIDUAL_BYTES: u64 = 2 << 30;

/// A model's score on a text.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// e to the mean loss of each window's tokens but its first.
    pub perplexity: f64,
    /// Tokens in all windows.
    pub tokens: u64,
    /// Windows.
    pub windows: u64,
    /// Tokens in a window.
    pub seq_len: u64,
    /// `cpu` or `cuda:N`.
    pub device: String,
}

/// The memory to score models of one shape on some windows.
pub struct Evaluator<'a> {
    windows: &'a Windows,
    transfer: Transfer,
    angles: Angles,
    residual: Matrix,
    embedder: Embedder,
    body: (Block, Activations),
    head: Head,
}

impl<'a> Evaluator<'a> {
    pub fn new(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, windows: &'a Windows) -> Self {
        let batch = batch_tokens(device, windows.length, windows.total());
        let round = ((RESIDUAL_BYTES / 4 / spec.width / batch).max(1) * batch).min(windows.total());
        Self {
            windows,
            transfer: Transfer::new(arena),
            angles: Angles::new(arena, spec, windows.length),
            residual: arena.matrix(DType::F32, round, spec.width),
            embedder: arena.phase(|arena| Embedder::new(arena, spec, round)),
            body: arena.phase(|arena| (Block::new(arena, spec), Activations::new(arena, spec, batch))),
            head: arena.phase(|arena| Head::new(arena, spec, batch)),
        }
    }

    /// Scores a model; `stage` names that in the progress.
    pub fn score(&self, engine: &Engine, model: &Model, stage: &str, observer: &dyn Observer) -> Result<Evaluation> {
        let (block, activations) = self.body;
        let (tokens, seq_len) = (self.windows.total(), self.windows.length);
        let mut progress = Progress::start(observer, stage, tokens * (model.spec.blocks + 1));
        let pass = Pass::new(engine, &model.spec, self.angles, activations)?;
        let mut loss = 0.0;
        for round in self.windows.tokens.chunks(self.residual.rows as usize) {
            let residual = self.residual.top(round.len() as u64);
            self.embedder.load(engine, self.transfer, model)?;
            self.embedder.embed(engine, round, residual)?;
            for index in 0..model.spec.blocks {
                block.load(engine, self.transfer, model, index)?;
                for batch in activations.batches(residual) {
                    pass.forward(&block, batch)?;
                    progress.advance(batch.rows)?;
                }
            }
            self.head.load(engine, self.transfer, model)?;
            for (batch, tokens) in activations.batches(residual).zip(round.chunks(activations.inputs[0].rows as usize))
            {
                loss += self.head.loss(engine, batch, &Head::targets(tokens, seq_len))?;
                progress.advance(batch.rows)?;
            }
        }
        let windows = tokens / seq_len;
        let perplexity = (loss / (tokens - windows) as f64).exp();
        if !perplexity.is_finite() {
            return Err(Error::Numerical(format!(
                "{stage}: the model's output overflows; `tb-prune verify` checks its weights"
            )));
        }
        Ok(Evaluation { perplexity, tokens, windows, seq_len, device: engine.info().id.clone() })
    }
}
