//! One pass of a model over new tokens of some sequences, with a paged KV cache. On a GPU, a step that has no chunk of
//! a prompt is one CUDA graph.

use std::ops::Range;

use tb_kernels::ops::{GatherRows, Sample};

use crate::device::{Arena, Engine, Replays, View};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, Chunk, Head, KernelPolicy, KvAccess, Network, PAGE, Pass, RopeTables, Spec, Transfer,
};
use crate::types::{DType, Matrix, Result};

/// The most steps whose tokens stay on the device until the host fetches them.
pub const MOST_STEPS: usize = 8;
/// Far below any logit. It is finite, since a draw takes an infinite logit for an overflow.
const REPEAT_PENALTY: f32 = -1e9;

/// The most that a [`Decoder`] takes.
#[derive(Clone, Copy, Debug)]
pub struct DecoderShape {
    /// Sequences in a step.
    pub sequences: u64,
    /// Tokens in a sequence, its prompt included.
    pub seq_len: u64,
    /// Tokens in the chunks of a step; whole pages. With 0, prompts are read a token at a time.
    pub chunk_tokens: u64,
    /// Pages in the KV cache; at least those of the longest sequence.
    pub pages: u64,
}

impl DecoderShape {
    /// With room for all sequences at their longest, and for at least so many tokens in chunks.
    pub fn new(sequences: u64, seq_len: u64, chunk_tokens: u64) -> Self {
        let pages = sequences * seq_len.div_ceil(PAGE as u64);
        Self { sequences, seq_len, chunk_tokens: chunk_tokens.next_multiple_of(PAGE as u64), pages }
    }

    /// The bytes that one page takes in all blocks.
    pub fn page_bytes(spec: &Spec) -> u64 {
        spec.blocks.iter().map(|block| block.kv_cache_width()).sum::<u64>() * PAGE as u64 * DType::Bf16.bytes()
    }
}

/// The memory to decode a batch of sequences.
pub struct Decoder {
    pub(super) shape: DecoderShape,
    policy: KernelPolicy,
    rope: RopeTables,
    activations: Activations,
    /// For each block, all pages.
    kv_cache: Vec<Matrix>,
    /// For each block, the recurrent state of every sequence.
    states: Vec<Matrix>,
    gathered: Matrix,
    residual: Matrix,
    /// Each sequence's last row of the residual stream, in a step with chunks.
    last: Matrix,
    normed: Matrix,
    logits: Matrix,
    /// The [`Columns`] of a step, together so that it takes one upload.
    inputs: Matrix,
    /// The tokens of some steps, one step after another.
    shown: Matrix,
    /// Optional: for each token id up to one that may not follow itself, what is added to that one's logit after it.
    repeat_penalties: Matrix,
}

/// What a step reads, in the order that it lies in.
struct Columns<T> {
    /// For each token: its id, its position, its row of the cache, and its sequence's first row of the page table.
    by_token: [T; 4],
    /// For each sequence: its row of the states, its last token's row, its temperature and its noise's stream.
    by_sequence: [T; 4],
    page_table: T,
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
    /// Loads what stays on the device: the whole network, or the ends of a streamed one.
    pub(crate) fn load(
        engine: &Engine,
        network: &'a Network,
        is_streamed: bool,
        transfer: Transfer,
        checkpoint: &'a Checkpoint,
    ) -> Result<Self> {
        if is_streamed {
            network.load_ends(engine, transfer, checkpoint)?;
            Ok(Self::Streamed(network, transfer, checkpoint))
        } else {
            network.load(engine, transfer, checkpoint)?;
            Ok(Self::Resident(network))
        }
    }

    /// Makes one of their blocks ready to run.
    pub(crate) fn load_block(self, engine: &Engine, block: &Block) -> Result<()> {
        match self {
            Self::Resident(_) => Ok(()),
            Self::Streamed(_, transfer, checkpoint) => block.load(engine, transfer, checkpoint),
        }
    }

    /// Their places on the device.
    pub fn network(self) -> &'a Network {
        let (Self::Resident(network) | Self::Streamed(network, ..)) = self;
        network
    }
}

/// What one sequence adds to a step. Those with one token come first, and the others start a page.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// Its new tokens.
    pub tokens: &'a [u32],
    /// The position of the first of them.
    pub position: usize,
    /// Its pages, at least up to that of its last new token.
    pub pages: &'a [u32],
    /// Its row of any recurrent states, below the most sequences in a step. No other running sequence has the same.
    pub slot: u32,
    /// For [`Sample`].
    pub temperature: f32,
    /// For [`Sample`].
    pub stream: u32,
}

/// A decoder at work on one model.
pub struct DecodeSession<'a> {
    decoder: &'a Decoder,
    weights: Weights<'a>,
    pass: Pass<'a>,
    /// The steps that have only single tokens.
    steps: Replays,
    /// The tokens and the sequences in the last step.
    counts: (u64, u64),
}

impl Decoder {
    /// Plans for a model's spec.
    pub fn new(arena: &mut Arena, spec: &Spec, shape: DecoderShape, policy: KernelPolicy) -> Self {
        let DecoderShape { sequences, seq_len, chunk_tokens, pages } = shape;
        let (tokens, own_pages) = (sequences - 1 + chunk_tokens.max(1), seq_len.div_ceil(PAGE as u64));
        let widths = || spec.blocks.iter().map(|block| block.kv_cache_width());
        let (has_chunks, widest) = (chunk_tokens > 0, widths().max().unwrap_or(0));
        let caches = Vec::from_iter(widths().map(|width| arena.matrix(DType::Bf16, pages * PAGE as u64, width)));
        Self {
            shape,
            policy,
            rope: RopeTables::new(arena, spec, seq_len),
            activations: Activations::new(arena, spec, tokens),
            kv_cache: (0..)
                .zip(&spec.blocks)
                .map(|(index, block)| caches[block.kv_lender().unwrap_or(index)])
                .collect(),
            states: spec.blocks.iter().map(|block| arena.matrix(DType::F32, sequences, block.state_width())).collect(),
            gathered: arena.optional(has_chunks && own_pages > 1, DType::Bf16, own_pages * PAGE as u64, widest),
            residual: arena.matrix(DType::F32, tokens, spec.stream_width),
            last: arena.optional(has_chunks, DType::F32, sequences, spec.stream_width),
            normed: arena.matrix(DType::Bf16, sequences, spec.hidden_size),
            logits: Head::plan_logits(arena, spec, DType::F32, sequences),
            inputs: arena.matrix(DType::U32, 4 * tokens + (4 + own_pages) * sequences, 1),
            shown: arena.matrix(DType::U32, MOST_STEPS as u64 * sequences, 1),
            repeat_penalties: Matrix::ABSENT,
        }
    }

    /// The same, but a token is never drawn twice in a row. It is for a decoder that has no chunks.
    pub fn never_repeating(self, arena: &mut Arena, token: u32) -> Self {
        Self { repeat_penalties: arena.matrix(DType::F32, u64::from(token) + 1, 1), ..self }
    }

    /// Starts on a model, with a cache that holds nothing.
    pub fn start<'a>(&'a self, engine: &'a Engine, weights: Weights<'a>) -> Result<DecodeSession<'a>> {
        let pass = Pass::new(engine, &weights.network().spec, self.rope, self.activations)?;
        let pass = Pass { policy: self.policy, ..pass };
        if self.repeat_penalties.is_present() {
            let mut penalties = vec![0.0; self.repeat_penalties.rows as usize - 1];
            penalties.push(REPEAT_PENALTY);
            engine.upload(self.repeat_penalties, &penalties)?;
        }
        let steps = Replays::new(matches!(weights, Weights::Streamed(..)) || weights.network().spec.needs_host());
        Ok(DecodeSession { decoder: self, weights, pass, steps, counts: (0, 0) })
    }
}

impl DecodeSession<'_> {
    /// Reads the sequences' new tokens, and computes the logits that follow each one's last.
    ///
    /// With `keeps_drawn`, each sequence's token is the one that [`Self::draw`] gave it, whatever `inputs` has.
    pub fn step(&mut self, inputs: &[Input], keeps_drawn: bool) -> Result<()> {
        let (Columns { by_token, by_sequence, page_table }, chunks) = describe(inputs);
        self.counts = (by_token[0].len() as u64, inputs.len() as u64);
        let words = [by_token.concat(), by_sequence.concat(), page_table].concat();
        let (engine, first) = (self.pass.engine, if keeps_drawn { inputs.len() } else { 0 });
        engine.upload(self.decoder.inputs.rows_in(first as u64..words.len() as u64), &words[first..])?;
        if !chunks.is_empty() {
            return self.forward(&chunks);
        }
        self.steps.run(engine, self.counts.1, || self.forward(&[]))
    }

    /// Draws each sequence's next token from its logits. `turn` counts the draws since the last [`Self::fetch_drawn`].
    pub fn draw(&self, turn: usize) -> Result<()> {
        let (Columns { by_token: [tokens, ..], by_sequence: [.., temperatures, streams], .. }, count) =
            (self.columns(), self.counts.1);
        self.pass.engine.run(Sample {
            logits: self.decoder.logits.top(count),
            temperatures: temperatures.reused(DType::F32, count, 1),
            streams,
            tokens: tokens.top(count),
            shown: self.decoder.shown.rows_in(turn as u64 * count..(turn as u64 + 1) * count),
        })
    }

    /// The tokens of so many draws, one after another, with [`Sample::OVERFLOW`] where a logit was not finite.
    pub fn fetch_drawn(&self, turns: usize) -> Result<Vec<u32>> {
        self.pass.engine.fetch(self.decoder.shown.top(turns as u64 * self.counts.1))
    }

    /// One row of the logits.
    pub fn fetch_logits(&self, row: usize) -> Result<Vec<f32>> {
        self.pass.engine.fetch(self.logits_row(row))
    }

    /// Replaces one row of the logits.
    pub fn store_logits(&self, row: usize, logits: &[f32]) -> Result<()> {
        self.pass.engine.upload(self.logits_row(row), logits)
    }

    /// Replaces the logits with those that follow some of the step's tokens, as many as a step has sequences at most.
    pub fn predict_after(&self, tokens: Range<usize>) -> Result<()> {
        self.predict(self.decoder.residual.rows_in(tokens.start as u64..tokens.end as u64))
    }

    fn network(&self) -> &Network {
        self.weights.network()
    }

    fn logits_row(&self, row: usize) -> Matrix {
        self.decoder.logits.rows_in(row as u64..row as u64 + 1)
    }

    fn columns(&self) -> Columns<Matrix> {
        let (mut rest, (tokens, sequences)) = (self.decoder.inputs, self.counts);
        let mut take = |rows| {
            let own = rest.top(rows);
            rest = rest.rows_in(rows..rest.rows);
            own
        };
        Columns { by_token: [tokens; 4].map(&mut take), by_sequence: [sequences; 4].map(&mut take), page_table: rest }
    }

    fn forward(&self, chunks: &[Chunk]) -> Result<()> {
        let Columns {
            by_token: [ids, positions, slots, first_pages],
            by_sequence: [state_slots, picks, ..],
            page_table,
        } = self.columns();
        let (gathered, engine, residual) =
            (self.decoder.gathered, self.pass.engine, self.decoder.residual.top(ids.rows));
        self.network().embedder.look_up(engine, ids, positions, residual)?;
        for ((block, &cache), &state) in
            self.network().blocks.iter().zip(&self.decoder.kv_cache).zip(&self.decoder.states)
        {
            self.weights.load_block(engine, block)?;
            let kv_cache = Some(KvAccess {
                cache,
                state,
                state_slots,
                positions,
                slots,
                first_pages,
                page_table,
                chunks,
                gathered,
            });
            block.forward(&Pass { kv_cache, ..self.pass }, residual)?;
        }
        if chunks.is_empty() {
            return self.predict(residual).and_then(|()| self.penalize_repeats(ids));
        }
        let (out, weights) = (self.decoder.last.top(picks.rows), Matrix::ABSENT);
        engine.run(GatherRows { table: residual, picks, weights, out, scale: 1.0, accumulate: false })?;
        self.predict(out)
    }

    /// It runs on the device, so that steps still go ahead of the host.
    fn penalize_repeats(&self, ids: Matrix) -> Result<()> {
        let table = self.decoder.repeat_penalties;
        if !table.is_present() {
            return Ok(());
        }
        let out = self.decoder.logits.top(ids.rows).cols_in(table.rows - 1..table.rows);
        self.pass.engine.run(GatherRows {
            table,
            picks: ids,
            weights: Matrix::ABSENT,
            out,
            scale: 1.0,
            accumulate: true,
        })
    }

    fn predict(&self, residual: Matrix) -> Result<()> {
        let [normed, logits] = [self.decoder.normed, self.decoder.logits].map(|all| all.top(residual.rows));
        self.network().head.forward(self.pass.engine, self.pass.policy, residual, normed, logits)
    }
}

/// The words that a step reads, and its chunks.
fn describe(inputs: &[Input]) -> (Columns<Vec<u32>>, Vec<Chunk>) {
    let ([mut ids, mut positions, mut slots, mut first_pages, mut page_table], mut chunks) =
        ([const { Vec::new() }; 5], Vec::new());
    let mut by_sequence = [const { Vec::new() }; 4];
    for &Input { tokens, position, pages, slot, temperature, stream } in inputs {
        let (own, first_row, first_page) = (position..position + tokens.len(), ids.len(), page_table.len());
        ids.extend(tokens);
        positions.extend(own.clone().map(|at| at as u32));
        page_table.extend(&pages[..own.end.div_ceil(PAGE)]);
        slots.extend(own.map(|at| pages[at / PAGE] * PAGE as u32 + (at % PAGE) as u32));
        first_pages.resize(ids.len(), first_page as u32);
        let words = [slot, ids.len() as u32 - 1, temperature.to_bits(), stream];
        by_sequence.iter_mut().zip(words).for_each(|(column, word)| column.push(word));
        if tokens.len() > 1 {
            let (rows, pages) = (first_row as u64..ids.len() as u64, first_page as u64..page_table.len() as u64);
            chunks.push(Chunk { rows, pages, position: position as u64 });
        }
    }
    (Columns { by_token: [ids, positions, slots, first_pages], by_sequence, page_table }, chunks)
}
