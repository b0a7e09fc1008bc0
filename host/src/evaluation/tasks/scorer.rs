//! The likelihood of every continuation of some tasks, with one block on the device at a time.

use std::ops::Range;
use std::sync::Arc;

use tb_kernels::ops::{CrossEntropy, Fill, GatherRows, Sample};

use super::batches::{Batch, Target, pack, rounds};
use super::task::{Likelihood, Tasks};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::evaluation::perplexity::{RESIDUAL_BYTES, scoring_blocks};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, Embedder, ExpertRoom, Head, KernelPolicy, Pass, RopeTables, SharedPrefixes, Spec, Transfer,
};
use crate::types::{DType, Matrix, Observer, Progress, Result};

/// The size of the logits that exist at once.
const LOGIT_BYTES: u64 = 256 << 20;
const COLUMNS: [fn(&Batch) -> &Vec<u32>; 4] =
    [|own| &own.ids, |own| &own.positions, |own| &own.places, |own| &own.rows];

/// The memory to score a model on some tasks. A round of batches goes through each block in turn.
pub struct TaskScorer<'a> {
    spec: &'a Spec,
    batches: Arc<[Batch]>,
    /// The batches of each round.
    rounds: Vec<Range<usize>>,
    continuations: usize,
    transfer: Transfer,
    /// The residual stream of a round.
    residual: Matrix,
    /// A round's [`COLUMNS`].
    columns: [Matrix; 4],
    embedder: Embedder,
    body: Body,
    top: Top,
}

struct Body {
    blocks: Vec<Block>,
    rope: RopeTables,
    activations: Activations,
    scratch: [Matrix; 4],
}

/// The LM head, with room for a slice of the targets.
struct Top {
    head: Head,
    picked: Matrix,
    normed: Matrix,
    logits: Matrix,
    /// The targets' rows and tokens, and three columns for [`Sample`].
    words: [Matrix; 5],
    losses: Matrix,
    zeros: Matrix,
}

impl<'a> TaskScorer<'a> {
    /// Gives none if there are no tasks.
    pub fn new(
        arena: &mut Arena,
        room: u64,
        device: &DeviceInfo,
        spec: &'a Spec,
        tasks: &Tasks,
        experts: ExpertRoom,
    ) -> Option<Self> {
        let longest = tasks.continuations.iter().map(|own| own.inputs().len()).max()?;
        let capacity = longest.max(if device.is_gpu { 32_768 } else { 4096 });
        let batches: Arc<[Batch]> = pack(&tasks.continuations, tasks.groups(), capacity).into();
        let (batch, width) = (batches.iter().map(|batch| batch.rows.len() as u64).max()?, spec.stream_width);
        let slice = (LOGIT_BYTES / 4 / spec.vocab_size).clamp(64, 4096);
        // Every round loads the whole model again, so a GPU, which computes far faster than it loads, gets long ones.
        let stream_bytes = device.is_gpu.then_some(RESIDUAL_BYTES).into_iter().chain([RESIDUAL_BYTES / 4]);
        Some(arena.first_fit(room, stream_bytes, |arena, bytes| {
            let rounds = rounds(&batches, (bytes / DType::F32.bytes() / width) as usize);
            let lengths = COLUMNS.map(|column| {
                let length = |round: &Range<usize>| batches[round.clone()].iter().map(|own| column(own).len()).sum();
                rounds.iter().map(length).fold(0, usize::max) as u64
            });
            Self {
                spec,
                batches: Arc::clone(&batches),
                rounds,
                continuations: tasks.continuations.len(),
                transfer: Transfer::new(arena),
                residual: arena.matrix(DType::F32, lengths[0], width),
                columns: lengths.map(|length| arena.matrix(DType::U32, length, 1)),
                embedder: arena.phase(|arena| Embedder::new(arena, spec, 1)),
                body: arena.phase(|arena| Body {
                    blocks: scoring_blocks(arena, device, spec, experts),
                    rope: RopeTables::new(arena, spec, longest as u64),
                    activations: Activations::new(arena, spec, batch),
                    scratch: SharedPrefixes::plan_scratch(arena, spec, batch),
                }),
                top: arena.phase(|arena| Top {
                    head: Head::new(arena, spec),
                    picked: arena.matrix(DType::F32, slice, width),
                    normed: arena.matrix(DType::Bf16, slice, spec.hidden_size),
                    logits: Head::plan_logits(arena, spec, DType::F32, slice),
                    words: [(); 5].map(|()| arena.matrix(DType::U32, slice, 1)),
                    losses: arena.matrix(DType::F32, slice, 1),
                    zeros: arena.matrix(DType::F32, slice, 1),
                }),
            }
        }))
    }

    /// What a model makes of each continuation.
    pub fn run(&self, engine: &Engine, checkpoint: &Checkpoint, observer: &dyn Observer) -> Result<Vec<Likelihood>> {
        let tokens: usize = self.batches.iter().map(|batch| batch.ids.len()).sum();
        let mut progress = Progress::start(observer, "answering", tokens as u64 * self.spec.depth());
        let mut found = vec![Likelihood { log_probability: 0.0, is_greedy: true }; self.continuations];
        for round in self.rounds.iter().map(|round| &self.batches[round.clone()]) {
            self.run_blocks(engine, checkpoint, round, &mut progress)?;
            self.top.head.load(engine, self.transfer, checkpoint)?;
            let (mut targets, mut first) = (Vec::new(), 0);
            for batch in round {
                targets.extend(batch.targets.iter().map(|own| Target { row: first + own.row, ..*own }));
                first += batch.ids.len() as u32;
            }
            for slice in targets.chunks(self.top.logits.rows as usize) {
                self.top.score(engine, self.residual, slice, &mut found)?;
                observer.stop_if_cancelled()?;
            }
        }
        Ok(found)
    }

    /// Leaves the last block's output for the batches at the top of the residual stream, one after another.
    fn run_blocks(&self, engine: &Engine, model: &Checkpoint, round: &[Batch], progress: &mut Progress) -> Result<()> {
        for (column, part) in self.columns.into_iter().zip(COLUMNS) {
            let words = Vec::from_iter(round.iter().flat_map(part).copied());
            engine.upload(column.top(words.len() as u64), &words)?;
        }
        let ([ids, positions, places, rows], Body { blocks, rope, activations, scratch }) = (self.columns, &self.body);
        let tokens = round.iter().map(|batch| batch.ids.len() as u64).sum();
        self.embedder.load(engine, self.transfer, model)?;
        self.embedder.look_up(engine, ids.top(tokens), positions.top(tokens), self.residual.top(tokens))?;
        let pass = Pass::new(engine, self.spec, *rope, *activations)?;
        for block in blocks {
            block.load(engine, self.transfer, model)?;
            let (mut own, mut windows) = (0..0, 0..0);
            for batch in round {
                own = own.end..own.end + batch.ids.len() as u64;
                windows = windows.end..windows.end + batch.rows.len() as u64;
                let [positions, places, residual] =
                    [positions, places, self.residual].map(|all| all.rows_in(own.clone()));
                let (rows, window) = (rows.rows_in(windows.clone()), batch.window as u32);
                let prefixes = Some(SharedPrefixes { positions, rows, places, window, scratch: *scratch });
                block.forward(&Pass { prefixes, ..pass }, residual)?;
                progress.advance(residual.rows)?;
            }
            block.unload();
        }
        Ok(())
    }
}

impl Top {
    /// Adds some targets to their continuations' likelihoods.
    fn score(&self, engine: &Engine, table: Matrix, slice: &[Target], found: &mut [Likelihood]) -> Result<()> {
        let count = slice.len() as u64;
        let [picks, targets, streams, tokens, shown] = self.words.map(|all| all.top(count));
        let [out, normed, logits, losses, temperatures] =
            [self.picked, self.normed, self.logits, self.losses, self.zeros].map(|all| all.top(count));
        engine.upload(picks, &Vec::from_iter(slice.iter().map(|own| own.row)))?;
        engine.upload(targets, &Vec::from_iter(slice.iter().map(|own| own.token)))?;
        engine.run(GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false })?;
        self.head.forward(engine, KernelPolicy::BatchInvariant, out, normed, logits)?;
        engine.run(CrossEntropy { logits, targets, losses, gradient: Matrix::ABSENT })?;
        engine.run(Fill { out: temperatures, value: 0.0 })?;
        engine.run(Sample { logits, temperatures, streams, tokens, shown })?;
        let (losses, likeliest) = (engine.fetch::<f32>(losses)?, engine.fetch::<u32>(shown)?);
        for ((target, loss), token) in slice.iter().zip(losses).zip(likeliest) {
            found[target.owner].log_probability -= f64::from(loss);
            found[target.owner].is_greedy &= token == target.token;
        }
        Ok(())
    }
}
