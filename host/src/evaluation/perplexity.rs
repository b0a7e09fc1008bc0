//! Perplexity and KL divergence, with one block on the device at a time.

use super::score::Evaluation;
use crate::calibration::{TextSize, Windows};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, BlockLayout, Embedder, ExpertRoom, Head, Loss, LossOptions, Pass, Placement, Prediction,
    RopeTables, Spec, Target, TokenLoss, Transfer, WeightFormat,
};
use crate::types::{DType, Matrix, Observer, Progress, Result};

/// The most memory for one model's residual stream. A longer text goes through the model in several rounds.
pub const RESIDUAL_BYTES: u64 = 2 << 30;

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
    fn new(scored: &[TokenLoss]) -> Self {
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

/// Plans for blocks that take turns in one place, compressed where that pays.
pub fn scoring_blocks(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, experts: ExpertRoom) -> Vec<Block> {
    let compresses = WeightFormat::compression_pays(device, spec.hidden_size);
    let (format, usual) = if compresses {
        (WeightFormat::Sparse24, Placement::Smallest)
    } else {
        (WeightFormat::Dense, Placement::DENSE)
    };
    BlockLayout { placement: &|own| experts.placement(own, format, usual), gradients: None }.streamed(arena, spec)
}

impl<'a> Evaluator<'a> {
    /// Plans for a model, and for a reference that [has its shape](Spec::has_shape_of).
    pub fn new(
        arena: &mut Arena,
        device: &DeviceInfo,
        spec: &'a Spec,
        reference: Option<&'a Spec>,
        size: TextSize,
        experts: ExpertRoom,
    ) -> Self {
        let (batch, specs) = (size.batch(device), Vec::from_iter([spec].into_iter().chain(reference)));
        let round = ((RESIDUAL_BYTES / 4 / spec.stream_width / batch).max(1) * batch).min(size.tokens);
        let transfer = Transfer::new(arena);
        let residuals: Vec<_> = specs.iter().map(|_| arena.matrix(DType::F32, round, spec.stream_width)).collect();
        let body = |(&spec, residual): (&&'a Spec, Matrix)| {
            let embedder = arena.phase(|arena| Embedder::new(arena, spec, round));
            arena.phase(|arena| Body {
                spec,
                residual,
                embedder,
                blocks: scoring_blocks(arena, device, spec, experts),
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
        let mut divergences = Vec::new();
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
                for window in self.loss.fetch(engine, ids.len() as u64)?.chunks(seq_len as usize) {
                    // A window's last token predicts nothing.
                    let scored = &window[..window.len() - 1];
                    losses.push(WindowLoss::new(scored));
                    divergences.extend(scored.iter().map(|token| token.kl_divergence));
                }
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
            kl_p99: (checkpoints.len() > 1).then(|| percentile_99(divergences)),
            top1_agreement: compared(|window| window.agreement),
            reference_perplexity: compared(|window| window.teacher_cross_entropy).map(f64::exp),
            window_divergences: losses.iter().map(|window| window.kl_divergence).collect(),
            ..Evaluation::default()
        })
    }
}

/// The least value that 99% of them do not exceed.
fn percentile_99(mut values: Vec<f32>) -> f64 {
    let rank = (99 * values.len()).div_ceil(100) - 1;
    f64::from(*values.select_nth_unstable_by(rank, |a, b| a.abs().total_cmp(&b.abs())).1)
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
            block.unload();
        }
        Ok(())
    }
}
