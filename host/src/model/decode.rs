//! Continuing sequences a token at a time, over a cache of keys and values.

use super::attention::Memory;
use super::norm::Trace;
use super::{Activations, Angles, Head, Network, Pass, Spec};
use crate::device::{Arena, Engine, Recording, View};
use crate::types::{DType, Matrix, Result};

/// Room to continue a batch of sequences.
pub struct Decoder {
    angles: Angles,
    activations: Activations,
    /// For each block, a row for each position of each sequence.
    caches: Vec<Matrix>,
    residual: Matrix,
    logits: Matrix,
    /// The sequences' newest tokens, and then their positions.
    news: Matrix,
    is_urgent: bool,
}

/// A decoder at work on so many sequences.
pub struct Decoding<'a> {
    decoder: &'a Decoder,
    network: &'a Network,
    pass: Pass<'a>,
    sequences: u64,
    /// A step, unless it needs the host on the way, as a router does.
    recording: Option<Recording>,
}

impl Decoder {
    /// Plans for up to so many sequences of this length. A sequence's bits do not depend on the others.
    pub fn new(arena: &mut Arena, spec: &Spec, sequences: u64, length: u64) -> Self {
        Self { is_urgent: false, ..Self::for_prompts(arena, spec, [sequences, length], 1) }
    }

    /// Plans for speed instead, and for prompts of up to so many tokens that are read at once.
    pub fn for_prompts(arena: &mut Arena, spec: &Spec, [sequences, length]: [u64; 2], prompt: u64) -> Self {
        Self {
            angles: Angles::new(arena, spec, length),
            activations: Activations::new(arena, spec, sequences.max(prompt)),
            caches: (0..spec.blocks)
                .map(|_| arena.matrix(DType::Bf16, sequences * length, 2 * spec.attention_widths().1))
                .collect(),
            residual: arena.matrix(DType::F32, sequences.max(prompt), spec.width),
            logits: Head::plan_logits(arena, spec, DType::F32, sequences),
            news: arena.matrix(DType::U32, 2 * sequences, 1),
            is_urgent: true,
        }
    }

    /// The most sequences.
    pub fn batch(&self) -> u64 {
        self.logits.rows
    }

    /// Their length.
    pub fn length(&self) -> u64 {
        self.angles.window()
    }

    /// Starts on so many sequences.
    pub fn start<'a>(
        &'a self,
        engine: &'a Engine,
        (spec, network): (&'a Spec, &'a Network),
        sequences: u64,
    ) -> Result<Decoding<'a>> {
        let pass = Pass { is_urgent: self.is_urgent, ..Pass::new(engine, spec, self.angles, self.activations)? };
        let mut decoding = Decoding { decoder: self, network, pass, sequences, recording: None };
        decoding.recording = (!spec.is_mixture()).then(|| engine.record(|| decoding.run_step())).transpose()?;
        Ok(decoding)
    }
}

impl Decoding<'_> {
    /// For each sequence, those that follow its newest token.
    pub fn logits(&self) -> Matrix {
        self.decoder.logits.top(self.sequences)
    }

    /// The places of the next step's tokens, and of their positions.
    pub(super) fn news(&self) -> [Matrix; 2] {
        [0, 1].map(|half| self.decoder.news.rows_in(half * self.sequences..(half + 1) * self.sequences))
    }

    /// Reads the start of one sequence at once. The network's embedder must take that many tokens.
    pub fn read_prompt(&self, sequence: u64, prompt: &[u32]) -> Result<()> {
        let (count, top) = (prompt.len() as u64, sequence * self.decoder.length());
        let residual = self.decoder.residual.top(count);
        self.network.embedder.embed(self.pass.engine, prompt, count, residual)?;
        for (block, cache) in self.network.blocks.iter().zip(&self.decoder.caches) {
            let (angles, memory) = (self.pass.angles.first(count), Memory::Fill(cache.rows_in(top..top + count)));
            Pass { angles, memory, ..self.pass }.forward(block, residual)?;
        }
        self.predict(residual.rows_in(count - 1..count), self.logits().rows_in(sequence..sequence + 1))
    }

    /// Adds a token to each sequence, at one position.
    pub fn append(&self, tokens: &[u32], position: u64) -> Result<()> {
        let news = [tokens, &vec![position as u32; tokens.len()]].concat();
        self.pass.engine.upload(self.decoder.news.top(2 * self.sequences), &news)?;
        self.step()
    }

    /// The same, with what is in [`Self::news`].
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
        let (residual, [_, positions]) = (self.decoder.residual.top(self.sequences), self.news());
        self.network.embedder.look_up(self.pass.engine, self.news(), residual)?;
        for (block, cache) in self.network.blocks.iter().zip(&self.decoder.caches) {
            let memory = Memory::Step { cache: cache.top(self.sequences * self.decoder.length()), positions };
            Pass { memory, ..self.pass }.forward(block, residual)?;
        }
        self.predict(residual, self.logits())
    }

    fn predict(&self, residual: Matrix, logits: Matrix) -> Result<()> {
        let (Pass { engine, spec, activations, .. }, head) = (self.pass, &self.network.head);
        let normed = activations.inputs[0].top(residual.rows);
        engine.run(head.norm.forward(spec, residual, normed, Trace::NONE))?;
        let (linear, cap) = head.logits(spec, normed, logits);
        self.pass.multiply(linear)?;
        cap.map_or(Ok(()), |cap| engine.run(cap))
    }
}
