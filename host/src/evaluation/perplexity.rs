//! Perplexity and KL divergence, with one block on the device at a time.

use serde::Serialize;

use crate::calibration::{TextSize, Windows};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, BlockLayout, Embedder, Head, Loss, LossOptions, Pass, Placement, Prediction, RopeTables, Spec,
    Target, TokenLoss, Transfer, WeightFormat,
};
use crate::types::{DType, Error, Matrix, Observer, Progress, Result};

/// The most memory for one model's residual stream. A longer text goes through the model in several rounds.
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

/// The memory to score a model on some windows, alone or beside a reference model.
pub struct Evaluator<'a> {
    transfer: Transfer,
    /// The model that is scored, and then any reference.
    bodies: Vec<Body<'a>>,
    heads: Vec<Head>,
    loss: Loss,
}

/// One model up to its last block's output.
struct Body<'a> {
    spec: &'a Spec,
    residual: Matrix,
    embedder: Embedder,
    blocks: Vec<Block>,
    rope: RopeTables,
    activations: Activations,
}

/// The means of one window's [`TokenLoss`] figures.
struct WindowLoss {
    cross_entropy: f64,
    teacher_cross_entropy: f64,
    kl_divergence: f64,
    agreement: f64,
}

impl WindowLoss {
    fn new(tokens: &[TokenLoss]) -> Self {
        // A window's last token predicts nothing.
        let scored = &tokens[..tokens.len() - 1];
        let mean = |figure: fn(&TokenLoss) -> f32| {
            scored.iter().map(|token| f64::from(figure(token))).sum::<f64>() / scored.len() as f64
        };
        Self {
            cross_entropy: mean(|token| token.cross_entropy),
            teacher_cross_entropy: mean(|token| token.teacher_cross_entropy),
            kl_divergence: mean(|token| token.kl_divergence),
            agreement: mean(|token| token.agreement),
        }
    }
}

impl<'a> Evaluator<'a> {
    /// Plans for a model, and for a reference that [has its shape](Spec::has_shape_of).
    pub fn new(
        arena: &mut Arena,
        device: &DeviceInfo,
        spec: &'a Spec,
        reference: Option<&'a Spec>,
        size: TextSize,
    ) -> Self {
        let (batch, specs) = (size.batch(device), Vec::from_iter([spec].into_iter().chain(reference)));
        let round = ((RESIDUAL_BYTES / 4 / spec.hidden_size / batch).max(1) * batch).min(size.tokens);
        let compresses = WeightFormat::compression_pays(device, spec.hidden_size);
        let placement = if compresses { Placement::Smallest } else { Placement::DENSE };
        let layout = BlockLayout { placement: &|_| placement, gradients: None };

        let transfer = Transfer::new(arena);
        let residuals: Vec<_> = specs.iter().map(|_| arena.matrix(DType::F32, round, spec.hidden_size)).collect();
        let body = |(&spec, residual): (&&'a Spec, Matrix)| {
            let embedder = arena.phase(|arena| Embedder::new(arena, spec, round));
            arena.phase(|arena| Body {
                spec,
                residual,
                embedder,
                blocks: layout.streamed(arena, spec),
                rope: RopeTables::new(arena, spec, size.seq_len),
                activations: Activations::new(arena, spec, batch),
            })
        };
        let bodies = specs.iter().zip(residuals).map(body).collect();
        arena.phase(|arena| Self {
            transfer,
            bodies,
            heads: specs.iter().map(|spec| Head::new(arena, spec)).collect(),
            loss: Loss::new(arena, spec, batch, LossOptions { has_teacher: reference.is_some(), has_gradients: false }),
        })
    }

    /// Scores the first of `checkpoints`. A second one is the reference that was planned for.
    pub fn score(
        &self,
        engine: &Engine,
        checkpoints: &[&Checkpoint],
        windows: &Windows,
        observer: &dyn Observer,
    ) -> Result<Evaluation> {
        let (TextSize { tokens, seq_len }, first) = (windows.size(), &self.bodies[0]);
        let steps = tokens * (checkpoints.len() as u64 * first.spec.depth() + 1);
        let (mut progress, mut losses) = (Progress::start(observer, "scoring", steps), Vec::new());
        for round in windows.tokens.chunks(first.residual.rows as usize) {
            for (body, checkpoint) in self.bodies.iter().zip(checkpoints) {
                body.run(engine, self.transfer, checkpoint, round, &mut progress)?;
            }
            self.heads.iter().zip(checkpoints).try_for_each(|(head, own)| head.load(engine, self.transfer, own))?;
            let batch = first.activations.tokens() as usize;
            for (top, ids) in (0..).step_by(batch).zip(round.chunks(batch)) {
                let rows = top..top + ids.len() as u64;
                let prediction = |model: usize| Prediction {
                    head: &self.heads[model],
                    residual: self.bodies[model].residual.rows_in(rows.clone()),
                };
                let teacher = (checkpoints.len() > 1).then(|| prediction(1));
                self.loss.compute(engine, prediction(0), Target { teacher, ..Target::text(ids, seq_len) }, None)?;
                losses.extend(self.loss.fetch(engine, ids.len() as u64)?.chunks(seq_len as usize).map(WindowLoss::new));
                progress.advance(ids.len() as u64)?;
            }
        }
        let mean = |figure: fn(&WindowLoss) -> f64| losses.iter().map(figure).sum::<f64>() / losses.len() as f64;
        let compared = |figure| (checkpoints.len() > 1).then(|| mean(figure));
        Ok(Evaluation {
            perplexity: mean(|window| window.cross_entropy).exp(),
            tokens,
            windows: tokens / seq_len,
            seq_len,
            device: engine.info().id.clone(),
            kl_divergence: compared(|window| window.kl_divergence),
            top1_agreement: compared(|window| window.agreement),
            reference_perplexity: compared(|window| window.teacher_cross_entropy).map(f64::exp),
            window_divergences: losses.iter().map(|window| window.kl_divergence).collect(),
        })
    }
}

impl Body<'_> {
    /// Leaves the last block's output for some windows at the top of the residual stream.
    fn run(
        &self,
        engine: &Engine,
        transfer: Transfer,
        checkpoint: &Checkpoint,
        tokens: &[u32],
        progress: &mut Progress,
    ) -> Result<()> {
        let residual = self.residual.top(tokens.len() as u64);
        self.embedder.load(engine, transfer, checkpoint)?;
        self.embedder.embed(engine, tokens, self.rope.seq_len(), residual)?;
        let pass = Pass::new(engine, self.spec, self.rope, self.activations)?;
        for block in &self.blocks {
            block.load(engine, transfer, checkpoint)?;
            for batch in self.activations.batches(residual) {
                block.forward(&pass, batch)?;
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
