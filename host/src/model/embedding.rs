//! From token ids to the residual stream, and the gradient of the token table.

use tb_kernels::ops::{EmbedBackward, Fill, GatherRows};

use super::per_layer_embedding::PerLayerEmbedder;
use super::spec::{EmbeddingSpec, Spec};
use super::table::TableSource;
use super::transfer::Transfer;
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::types::{DType, Matrix, Result};

/// The embedding tables on the device, and room for token ids.
#[derive(Clone)]
pub struct Embedder {
    spec: EmbeddingSpec,
    /// vocabulary x hidden size, bf16.
    pub table: Matrix,
    source: TableSource,
    /// Optional: the learned positions, f32.
    position_table: Matrix,
    per_layer: Option<PerLayerEmbedder>,
    ids: Matrix,
    positions: Matrix,
    /// For the backward pass: the first row of the batch that has each token.
    first_rows: Matrix,
}

impl Embedder {
    /// Plans for up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let table = arena.matrix(DType::Bf16, spec.vocab_size, spec.hidden_size);
        Self::with_table(arena, spec, table, tokens)
    }

    pub(super) fn with_table(arena: &mut Arena, spec: &Spec, table: Matrix, tokens: u64) -> Self {
        let learned = spec.embedding.positions.as_ref();
        Self {
            spec: spec.embedding.clone(),
            table,
            source: TableSource::new(arena, &spec.embedding.name, spec.embedding.projection.as_ref(), table),
            position_table: learned.map_or(Matrix::ABSENT, |own| arena.matrix(DType::F32, own.rows, spec.hidden_size)),
            per_layer: spec.embedding.per_layer.as_ref().map(|own| PerLayerEmbedder::new(arena, spec, own)),
            ids: arena.matrix(DType::U32, tokens, 1),
            positions: arena.optional(learned.is_some(), DType::U32, tokens, 1),
            first_rows: arena.matrix(DType::U32, table.rows, 1),
        }
    }

    /// Its tensors, by their names.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, Matrix)> {
        self.source.tensors().into_iter().chain(self.other_tensors())
    }

    /// All but the token table.
    fn other_tensors(&self) -> impl Iterator<Item = (String, Matrix)> {
        let positions = self.spec.positions.as_ref().map(|own| (own.name.clone(), self.position_table));
        positions.into_iter().chain(self.per_layer.iter().flat_map(PerLayerEmbedder::tensors))
    }

    /// Loads the tables.
    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.source.load(engine, transfer, checkpoint)?;
        self.load_others(engine, transfer, checkpoint)
    }

    /// Loads all but the token table.
    pub(super) fn load_others(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.other_tensors().try_for_each(|(name, place)| transfer.load(engine, checkpoint, &name, place))
    }

    /// Starts a residual stream of whole sequences of this length.
    pub fn embed(&self, engine: &Engine, tokens: &[u32], seq_len: u64, residual: Matrix) -> Result<()> {
        let [ids, positions] = [self.ids, self.positions].map(|all| all.top(residual.rows));
        engine.upload(ids, tokens)?;
        if positions.is_present() {
            engine.upload(positions, &(0..residual.rows).map(|row| (row % seq_len) as u32).collect::<Vec<_>>())?;
        }
        self.look_up(engine, ids, positions, residual)
    }

    /// Starts a residual stream from ids and positions that are on the device.
    pub fn look_up(&self, engine: &Engine, ids: Matrix, positions: Matrix, residual: Matrix) -> Result<()> {
        let [out, carried] = [0..self.table.cols, self.table.cols..residual.cols].map(|cols| residual.cols_in(cols));
        let (table, scale) = (self.table, self.spec.scale);
        let tokens = GatherRows { table, picks: ids, weights: Matrix::ABSENT, out, scale, accumulate: false };
        engine.run(tokens)?;
        if carried.cols > 0 {
            engine.run(Fill { out: carried, value: 0.0 })?;
        }
        self.per_layer.iter().try_for_each(|own| own.look_up(engine, tokens, carried))?;
        let Some(learned) = &self.spec.positions else { return Ok(()) };
        let table = self.position_table.rows_in(learned.offset..learned.rows);
        engine.run(GatherRows { table, picks: positions, scale: 1.0, accumulate: true, ..tokens })
    }

    /// Adds the gradient of the residual stream that `tokens` started to that of the table. It ignores any scale.
    pub fn backward(&self, engine: &Engine, tokens: &[u32], d_out: Matrix, d_table: Matrix) -> Result<()> {
        // The rows of each token form a linked list, so that they are summed in a fixed order without atomics.
        let (mut firsts, mut nexts) = (vec![u32::MAX; self.table.rows as usize], vec![0; tokens.len()]);
        for (row, &token) in tokens.iter().enumerate().rev() {
            nexts[row] = std::mem::replace(&mut firsts[token as usize], row as u32);
        }
        engine.upload(self.first_rows, &firsts)?;
        engine.upload(self.ids.top(d_out.rows), &nexts)?;
        engine.run(EmbedBackward { d_out, firsts: self.first_rows, nexts: self.ids.top(d_out.rows), d_table })
    }
}
