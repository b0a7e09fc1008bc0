//! The residual stream of a whole text. If the device has no room for it, it is offloaded to the host, and is copied in
//! a batch at a time.

use std::cell::RefCell;
use std::ops::Range;

use tb_kernels::ops::Convert;

use crate::device::{Arena, Engine, View};
use crate::model::Embedder;
use crate::types::{DType, Matrix, Result};

pub struct ResidualStream {
    tokens: u64,
    batch: u64,
    /// The device memory, which holds all tokens or one batch.
    place: Matrix,
    /// All tokens, once they are embedded, if they are not on the device.
    on_host: RefCell<Vec<f32>>,
}

impl ResidualStream {
    pub fn new(arena: &mut Arena, tokens: u64, batch: u64, width: u64, is_on_host: bool) -> Self {
        let place = arena.matrix(DType::F32, if is_on_host { batch } else { tokens }, width);
        Self { tokens, batch, place, on_host: RefCell::default() }
    }

    fn is_on_host(&self) -> bool {
        self.place.rows < self.tokens
    }

    /// The bytes that it keeps on the host.
    pub fn offloaded_bytes(&self) -> u64 {
        if self.is_on_host() { self.tokens.saturating_mul(4 * self.place.cols) } else { 0 }
    }

    fn values(&self, rows: &Range<u64>) -> Range<usize> {
        (rows.start * self.place.cols) as usize..(rows.end * self.place.cols) as usize
    }

    fn batches(&self) -> impl Iterator<Item = Range<u64>> {
        (0..self.tokens).step_by(self.batch as usize).map(|top| top..self.tokens.min(top + self.batch))
    }

    /// Gives some tokens, at most a batch, which stay on the device until the stream is next used.
    pub fn bring(&self, engine: &Engine, rows: Range<u64>) -> Result<Matrix> {
        if !self.is_on_host() {
            return Ok(self.place.rows_in(rows));
        }
        let place = self.place.top(rows.end - rows.start);
        self.copy(engine, rows, place).map(|()| place)
    }

    /// Starts the stream, with an embedder that takes a batch.
    pub fn embed(&self, engine: &Engine, embedder: &Embedder, ids: &[u32], seq_len: u64) -> Result<()> {
        if self.is_on_host() {
            self.on_host.replace(vec![0.0; self.values(&(0..self.tokens)).end]);
        }
        let mut batches = ids.chunks(self.batch as usize);
        self.update(engine, |batch| embedder.embed(engine, batches.next().unwrap_or_default(), seq_len, batch))
    }

    /// Frees the host's memory.
    pub fn close(&self) {
        self.on_host.take();
    }

    /// Shows `look` each batch.
    pub fn read(&self, engine: &Engine, mut look: impl FnMut(Matrix) -> Result<()>) -> Result<()> {
        self.batches().try_for_each(|rows| look(self.bring(engine, rows)?))
    }

    /// Lets each batch be changed in place.
    pub fn update(&self, engine: &Engine, mut change: impl FnMut(Matrix) -> Result<()>) -> Result<()> {
        self.batches().try_for_each(|rows| {
            let batch = self.bring(engine, rows.clone())?;
            change(batch)?;
            if self.is_on_host() {
                engine.download(batch, &mut self.on_host.borrow_mut()[self.values(&rows)])
            } else {
                Ok(())
            }
        })
    }

    /// Copies some tokens to another place on the device.
    pub fn copy(&self, engine: &Engine, rows: Range<u64>, out: Matrix) -> Result<()> {
        match self.is_on_host() {
            true => engine.upload(out, &self.on_host.borrow()[self.values(&rows)]),
            false => engine.run(Convert { source: self.place.rows_in(rows), out, reverse: false }),
        }
    }
}
