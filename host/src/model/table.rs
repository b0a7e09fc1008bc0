//! The token table or the LM head on the device. A narrow one is multiplied by its projection as it is loaded, so that all
//! other code sees rows as wide as the residual stream.

use tb_kernels::ops::Epilogue;

use super::spec::TableProjection;
use super::transfer::Transfer;
use crate::device::{Arena, Engine, View, gemm};
use crate::formats::Checkpoint;
use crate::types::{DType, Matrix, Result};

/// How a matrix of vocabulary x hidden size is loaded.
#[derive(Clone)]
pub(super) struct TableSource {
    name: String,
    out: Matrix,
    /// Any projection, with room for the narrow table and for itself.
    narrow: Option<(TableProjection, [Matrix; 2])>,
}

impl TableSource {
    /// `out` may be absent, and then has no tensors.
    pub fn new(arena: &mut Arena, name: &str, projection: Option<&TableProjection>, out: Matrix) -> Self {
        let narrow = projection.map(|own| {
            let [rows, cols] = if own.widens { [out.cols, own.width] } else { [own.width, out.cols] };
            (own.clone(), [arena.matrix(DType::Bf16, out.rows, own.width), arena.matrix(DType::Bf16, rows, cols)])
        });
        Self { name: name.into(), out, narrow }
    }

    /// Its tensors by their names, with the places that they are loaded to.
    pub fn tensors(&self) -> Vec<(String, Matrix)> {
        match &self.narrow {
            Some((own, [table, weights])) => vec![(self.name.clone(), *table), (own.name.clone(), *weights)],
            None => Vec::from_iter(self.out.is_present().then(|| (self.name.clone(), self.out))),
        }
    }

    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.tensors().into_iter().try_for_each(|(name, place)| transfer.load(engine, checkpoint, &name, place))?;
        let Some((own, [table, weights])) = &self.narrow else { return Ok(()) };
        engine.run(gemm(
            self.out,
            Epilogue::Assign,
            *table,
            if own.widens { weights.transposed() } else { (*weights).into() },
        ))
    }
}
