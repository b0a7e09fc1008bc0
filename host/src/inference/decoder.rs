//! Prefill and the decode step of a batch of sequences. On a GPU, a step is one CUDA graph.

use std::ops::Range;

use tb_kernels::ops::Greedy;

use super::kv_cache::KvCache;
use super::sampling::overflow;
use crate::device::{Arena, Engine, Recording, View};
use crate::formats::Checkpoint;
use crate::model::{Activations, Head, KernelPolicy, KvAccess, Network, Pass, RopeTables, Spec, Transfer};
use crate::types::{DType, Matrix, Result};

/// The most greedy steps that a GPU takes before the host sees their tokens. A sequence may end that many steps late.
const GREEDY_STEPS: u64 = 8;

/// The most that a [`Decoder`] takes.
#[derive(Clone, Copy)]
pub struct DecoderShape {
    /// Sequences in a batch.
    pub sequences: u64,
    /// Tokens in a sequence, its prompt included.
    pub seq_len: u64,
    /// Tokens in a prompt that is read at once.
    pub prefill: u64,
}

/// The memory to decode a batch of sequences.
pub struct Decoder {
    policy: KernelPolicy,
    rope: RopeTables,
    activations: Activations,
    kv_cache: KvCache,
    residual: Matrix,
    normed: Matrix,
    logits: Matrix,
    /// The sequences' newest tokens and then their positions, together so that a step takes one upload.
    step_inputs: Matrix,
    /// The tokens of some greedy steps, one step after another.
    shown: Matrix,
}

/// The weights that a decoder runs.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    /// A network that is loaded whole.
    Resident(&'a Network),
    /// A [streamed](Network::streamed) network, whose blocks are loaded from the checkpoint again for every step.
    Streamed(&'a Network, Transfer, &'a Checkpoint),
}

impl<'a> Weights<'a> {
    /// Their places on the device.
    pub fn network(self) -> &'a Network {
        let (Self::Resident(network) | Self::Streamed(network, ..)) = self;
        network
    }
}

/// A decoder at work on some sequences of one model.
pub struct DecodeSession<'a> {
    decoder: &'a Decoder,
    weights: Weights<'a>,
    pass: Pass<'a>,
    sequences: u64,
    /// The decode step, unless it needs the host on the way, as streamed weights and a mixture's router do.
    recording: Option<Recording>,
}

impl Decoder {
    /// Plans for a model's spec.
    pub fn new(arena: &mut Arena, spec: &Spec, shape: DecoderShape, policy: KernelPolicy) -> Self {
        let DecoderShape { sequences, seq_len, prefill } = shape;
        Self {
            policy,
            rope: RopeTables::new(arena, spec, seq_len),
            activations: Activations::new(arena, spec, sequences.max(prefill)),
            kv_cache: KvCache::new(arena, spec, sequences, seq_len),
            residual: arena.matrix(DType::F32, sequences.max(prefill), spec.hidden_size),
            normed: arena.matrix(DType::Bf16, sequences, spec.hidden_size),
            logits: Head::plan_logits(arena, spec, DType::F32, sequences),
            step_inputs: arena.matrix(DType::U32, 2 * sequences, 1),
            shown: arena.matrix(DType::U32, GREEDY_STEPS * sequences, 1),
        }
    }

    /// The most sequences in a batch.
    pub fn batch(&self) -> u64 {
        self.logits.rows
    }

    /// Starts on so many sequences.
    pub fn start<'a>(&'a self, engine: &'a Engine, weights: Weights<'a>, sequences: u64) -> Result<DecodeSession<'a>> {
        let network = weights.network();
        let pass = Pass { policy: self.policy, ..Pass::new(engine, &network.spec, self.rope, self.activations)? };
        let mut session = DecodeSession { decoder: self, weights, pass, sequences, recording: None };
        if matches!(weights, Weights::Resident(_)) && !network.spec.has_experts() {
            session.recording = Some(engine.record(|| session.run_step())?);
        }
        Ok(session)
    }
}

impl DecodeSession<'_> {
    /// For each sequence, the logits that follow its newest token.
    pub fn logits(&self) -> Matrix {
        self.decoder.logits.top(self.sequences)
    }

    /// Where the next step reads each sequence's token.
    pub(super) fn tokens(&self) -> Matrix {
        self.decoder.step_inputs.top(self.sequences)
    }

    /// Where the next step reads each sequence's position.
    pub(super) fn positions(&self) -> Matrix {
        self.decoder.step_inputs.rows_in(self.sequences..2 * self.sequences)
    }

    /// Reads the start of one sequence at once. The network's embedder must take that many tokens.
    pub fn prefill(&self, sequence: u64, prompt: &[u32]) -> Result<()> {
        let tokens = prompt.len() as u64;
        let (residual, rope) = (self.decoder.residual.top(tokens), self.pass.rope.truncated(tokens));
        self.weights.network().embedder.embed(self.pass.engine, prompt, tokens, residual)?;
        self.run_blocks(Pass { rope, ..self.pass }, self.decoder.kv_cache.prefill(sequence, tokens), residual)?;
        self.predict(residual.rows_in(tokens - 1..tokens), self.logits().rows_in(sequence..sequence + 1))
    }

    /// Adds a token to each sequence, all at one position.
    pub fn append(&self, tokens: &[u32], position: u64) -> Result<()> {
        let inputs = [tokens, &vec![position as u32; tokens.len()]].concat();
        self.pass.engine.upload(self.decoder.step_inputs.top(2 * self.sequences), &inputs)?;
        self.step()
    }

    /// Gives each sequence its likeliest tokens at these positions. `take` sees those of each position, until it gives
    /// false. The last tokens are not read, so the logits that follow them are not computed.
    pub(super) fn continue_greedily(
        &self,
        positions: Range<u64>,
        mut take: impl FnMut(&[u32]) -> Result<bool>,
    ) -> Result<()> {
        let (engine, count, mut first) = (self.pass.engine, self.sequences, positions.start);
        let most = if engine.info().is_gpu { GREEDY_STEPS } else { 1 };
        while first < positions.end {
            // The first tokens are shown one by one, so that a short answer is not late.
            let steps = (first - positions.start).clamp(1, most).min(positions.end - first);
            for (step, position) in (0..steps).zip(first..) {
                let shown = self.decoder.shown.rows_in(step * count..(step + 1) * count);
                let (logits, tokens) = (self.logits(), self.tokens());
                engine.run(Greedy { logits, tokens, positions: self.positions(), shown, position: position as u32 })?;
                if position + 1 < positions.end {
                    self.step()?;
                }
            }
            for tokens in engine.fetch(self.decoder.shown.top(steps * count))?.chunks(count as usize) {
                if tokens.contains(&Greedy::OVERFLOW) {
                    return Err(overflow());
                }
                if !take(tokens)? {
                    return Ok(());
                }
            }
            first += steps;
        }
        Ok(())
    }

    /// Adds the tokens that are in [`Self::tokens`], at [`Self::positions`].
    pub(super) fn step(&self) -> Result<()> {
        self.recording.as_ref().map_or_else(|| self.run_step(), |recording| self.pass.engine.replay(recording))
    }

    /// Replaces `rows` with the logits. Each row is as long as their stride.
    pub fn fetch_logits(&self, rows: &mut Vec<f32>) -> Result<()> {
        let whole = Matrix { cols: self.logits().stride, ..self.logits() };
        rows.resize(whole.bytes() / size_of::<f32>(), 0.0);
        self.pass.engine.download(whole, rows)
    }

    fn run_step(&self) -> Result<()> {
        let residual = self.decoder.residual.top(self.sequences);
        self.weights.network().embedder.look_up(self.pass.engine, self.tokens(), self.positions(), residual)?;
        self.run_blocks(self.pass, self.decoder.kv_cache.decode(self.positions()), residual)?;
        self.predict(residual, self.logits())
    }

    fn run_blocks(&self, pass: Pass, caches: impl Iterator<Item = KvAccess>, residual: Matrix) -> Result<()> {
        for (block, kv_cache) in self.weights.network().blocks.iter().zip(caches) {
            if let Weights::Streamed(_, transfer, checkpoint) = self.weights {
                block.load(pass.engine, transfer, checkpoint)?;
            }
            block.forward(&Pass { kv_cache, ..pass }, residual)?;
        }
        Ok(())
    }

    fn predict(&self, residual: Matrix, logits: Matrix) -> Result<()> {
        let normed = self.decoder.normed.top(residual.rows);
        self.weights.network().head.forward(self.pass.engine, self.pass.policy, residual, normed, logits)
    }
}
