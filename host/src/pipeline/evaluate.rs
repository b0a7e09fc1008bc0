//! Perplexity, with one block on the device at a time.

use serde::Serialize;

use super::{Span, Windows};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::model::{Activations, Angles, Block, Embedder, Head, Loss, Model, Pass, Spec, Target, Transfer};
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
    /// The mean Kullback-Leibler divergence from a reference model's predictions, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl_divergence: Option<f64>,
    /// The share of tokens after which both models favour the same next one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top1_agreement: Option<f64>,
    /// The reference model's own perplexity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference_perplexity: Option<f64>,
    /// The mean divergence in each window.
    #[serde(skip)]
    pub(crate) window_divergences: Vec<f64>,
}

/// The memory to score models of one shape on some windows.
pub struct Evaluator {
    transfer: Transfer,
    angles: Angles,
    /// Of the model, then of a reference if there is one.
    residuals: Vec<Matrix>,
    embedder: Embedder,
    body: (Block, Activations),
    top: (Vec<Head>, Loss),
}

impl Evaluator {
    pub fn new(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, span: Span, has_reference: bool) -> Self {
        let (batch, models) = (span.batch(device), 0..=u64::from(has_reference));
        let round = ((RESIDUAL_BYTES / 4 / spec.width / batch).max(1) * batch).min(span.tokens);
        Self {
            transfer: Transfer::new(arena),
            angles: Angles::new(arena, spec, span.window),
            residuals: models.clone().map(|_| arena.matrix(DType::F32, round, spec.width)).collect(),
            embedder: arena.phase(|arena| Embedder::new(arena, spec, round)),
            body: arena.phase(|arena| (Block::new(arena, spec), Activations::new(arena, spec, batch))),
            top: arena.phase(|arena| {
                (models.map(|_| Head::new(arena, spec)).collect(), Loss::new(arena, spec, batch, has_reference, false))
            }),
        }
    }

    /// Scores the first of `models`, and compares it with a second.
    pub fn score(
        &self,
        engine: &Engine,
        models: &[&Model],
        windows: &Windows,

        observer: &dyn Observer,
    ) -> Result<Evaluation> {
        let ((_, activations), (heads, loss)) = (self.body, &self.top);
        let Span { tokens, window } = windows.span();
        let mut progress =
            Progress::start(observer, "scoring", tokens * (models.len() as u64 * models[0].spec.blocks + 1));
        // The windows' mean losses in the model and in the reference, and their divergences and agreements.
        let [mut own, mut theirs, mut compared]: [Vec<[f64; 2]>; 3] = Default::default();
        for round in windows.tokens.chunks(self.residuals[0].rows as usize) {
            let residuals: Vec<Matrix> =
                self.residuals.iter().map(|residual| residual.top(round.len() as u64)).collect();
            models
                .iter()
                .zip(&residuals)
                .try_for_each(|(model, &residual)| self.run_blocks(engine, model, round, residual, &mut progress))?;
            models.iter().zip(heads).try_for_each(|(model, head)| head.load(engine, self.transfer, model))?;
            let mut references = residuals.get(1).map(|&residual| activations.batches(residual));
            for (batch, ids) in activations.batches(residuals[0]).zip(round.chunks(activations.inputs[0].rows as usize))
            {
                // A window's last token predicts nothing.
                let means = |head, residual, target| {
                    loss.compute(engine, head, residual, target, None)?;
                    let mean = |results: &[[f32; 2]], part: usize| {
                        results[..results.len() - 1].iter().map(|result| f64::from(result[part])).sum::<f64>()
                            / (window - 1) as f64
                    };
                    let results = loss.fetch(engine, batch.rows)?;
                    Ok::<Vec<_>, Error>(
                        results.chunks(window as usize).map(|results| [0, 1].map(|part| mean(results, part))).collect(),
                    )
                };
                own.extend(means(&heads[0], batch, Target::NextTokens(ids, window))?);
                if let Some(reference) = references.as_mut().and_then(Iterator::next) {
                    theirs.extend(means(&heads[1], reference, Target::NextTokens(ids, window))?);
                    compared.extend(means(&heads[0], batch, Target::Teacher(&heads[1], reference))?);
                }
                progress.advance(batch.rows)?;
            }
        }
        let mean = |all: &[[f64; 2]], part: usize| {
            (!all.is_empty()).then(|| all.iter().map(|means| means[part]).sum::<f64>() / all.len() as f64)
        };
        Ok(Evaluation {
            perplexity: mean(&own, 0).map_or(f64::NAN, f64::exp),
            tokens,
            windows: tokens / window,
            seq_len: window,
            device: engine.info().id.clone(),
            kl_divergence: mean(&compared, 0),
            top1_agreement: mean(&compared, 1),
            reference_perplexity: mean(&theirs, 0).map(f64::exp),
            window_divergences: compared.iter().map(|[divergence, _]| *divergence).collect(),
        })
    }

    fn run_blocks(
        &self,
        engine: &Engine,
        model: &Model,
        tokens: &[u32],
        residual: Matrix,
        progress: &mut Progress,
    ) -> Result<()> {
        let (block, activations) = self.body;
        let pass = Pass::new(engine, &model.spec, self.angles, activations)?;
        self.embedder.load(engine, self.transfer, model)?;
        self.embedder.embed(engine, tokens, residual)?;
        for index in 0..model.spec.blocks {
            block.load(engine, self.transfer, model, index)?;
            for batch in activations.batches(residual) {
                pass.forward(&block, batch)?;
                progress.advance(batch.rows)?;
            }
        }
        Ok(())
    }
}

impl Evaluation {
    /// Refuses the score of a model whose arithmetic broke down.
    pub(crate) fn finite(self) -> Result<Self> {
        match self.perplexity.is_finite() && self.kl_divergence.is_none_or(f64::is_finite) {
            true => Ok(self),
            false => Err(Error::Numerical("a model's output overflows on this text, so it has no perplexity".into())),
        }
    }
}
