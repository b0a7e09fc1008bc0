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
            body: arena.phase(|arena| {
                (Block::new(arena, spec).packing_if_it_pays(arena, spec, device), Activations::new(arena, spec, batch))
            }),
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
        let ((_, activations), (heads, loss)) = (&self.body, &self.top);
        let Span { tokens, window } = windows.span();
        let mut progress =
            Progress::start(observer, "scoring", tokens * (models.len() as u64 * models[0].spec.blocks + 1));
        // For each window, the means of both losses, of the divergence and of the agreement.
        let mut means: Vec<[f64; 4]> = Vec::new();
        for round in windows.tokens.chunks(self.residuals[0].rows as usize) {
            let residuals: Vec<Matrix> =
                self.residuals.iter().map(|residual| residual.top(round.len() as u64)).collect();
            models
                .iter()
                .zip(&residuals)
                .try_for_each(|(model, &residual)| self.run_blocks(engine, model, round, residual, &mut progress))?;
            models.iter().zip(heads).try_for_each(|(model, head)| head.load(engine, self.transfer, model))?;
            let mut references = residuals.get(1).map(|&residual| activations.batches(residual));
            for (batch, ids) in activations.batches(residuals[0]).zip(round.chunks(activations.tokens() as usize)) {
                let teacher = references
                    .as_mut()
                    .and_then(Iterator::next)
                    .map(|reference| (&models[1].spec, &heads[1], reference));
                loss.compute(
                    engine,
                    (&models[0].spec, &heads[0], batch),
                    Target { teacher, ..Target::text(ids, window) },
                    None,
                )?;
                means.extend(loss.fetch(engine, batch.rows)?.chunks(window as usize).map(|tokens| {
                    // A window's last token predicts nothing.
                    let figures = || {
                        tokens[..tokens.len() - 1]
                            .iter()
                            .map(|token| [token.losses[0], token.losses[1], token.divergence, token.agreement])
                    };
                    [0, 1, 2, 3]
                        .map(|part| figures().map(|all| f64::from(all[part])).sum::<f64>() / (window - 1) as f64)
                }));
                progress.advance(batch.rows)?;
            }
        }
        let mean = |part: usize| means.iter().map(|all| all[part]).sum::<f64>() / means.len() as f64;
        let compared = |part: usize| (models.len() > 1).then(|| mean(part));
        Ok(Evaluation {
            perplexity: mean(0).exp(),
            tokens,
            windows: tokens / window,
            seq_len: window,
            device: engine.info().id.clone(),
            kl_divergence: compared(2),
            top1_agreement: compared(3),
            reference_perplexity: compared(1).map(f64::exp),
            window_divergences: means.iter().map(|all| all[2]).collect(),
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
        let &(ref block, activations) = &self.body;
        let pass = Pass::new(engine, &model.spec, self.angles, activations)?;
        self.embedder.load(engine, self.transfer, model)?;
        self.embedder.embed(engine, tokens, self.angles.window(), residual)?;
        for index in 0..model.spec.blocks {
            block.load(engine, self.transfer, model, index)?;
            for batch in activations.batches(residual) {
                pass.forward(block, batch)?;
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
