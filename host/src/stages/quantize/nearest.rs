//! Rounding tensors to their nearest levels, each on its own. It needs no text, and no model that can be run.

use tb_kernels::ops::Fill;

use crate::device::{Arena, View};
use crate::formats::{Checkpoint, Tensor};
use crate::model::Transfer;
use crate::solvers::{Codes, ScaleRule};
use crate::stages::context::StageContext;
use crate::types::{DType, Error, Grid, Matrix, Method, Progress, Result};

/// About so many weights are on the device at once.
const WEIGHTS: u64 = 1 << 20;

/// The memory to round some tensors, a few rows at a time.
pub struct NearestRounder<'a> {
    transfer: Transfer,
    rule: ScaleRule,
    tensors: Vec<TensorPlan<'a>>,
}

struct TensorPlan<'a> {
    tensor: &'a Tensor,
    weights: Matrix,
    importance: Matrix,
    codes: Codes,
}

impl<'a> NearestRounder<'a> {
    pub fn new(arena: &mut Arena, tensors: Vec<(&'a Tensor, Grid)>, rule: ScaleRule) -> Self {
        let transfer = Transfer::new(arena);
        let plan = |(tensor, grid): (&'a Tensor, Grid)| {
            let (rows, width) = (WEIGHTS.div_ceil(tensor.width()).min(tensor.rows()), tensor.width());
            arena.phase(|arena| TensorPlan {
                tensor,
                weights: arena.matrix(DType::F32, rows, width),
                importance: arena.matrix(DType::F32, 1, width),
                codes: Codes::new(arena, grid, rows, width),
            })
        };
        Self { transfer, rule, tensors: tensors.into_iter().map(plan).collect() }
    }

    /// Rounds the tensors that have these names in `input`.
    pub fn run(&self, context: &mut StageContext, input: &Checkpoint) -> Result<()> {
        let (engine, total) = (context.engine, self.tensors.iter().map(|plan| plan.tensor.count()).sum());
        let observer = context.journal.observer;
        let mut progress = if total > 0 { Progress::start(observer, "rounding", total) } else { return Ok(()) };
        for &TensorPlan { tensor, weights, importance, codes } in &self.tensors {
            let tensor = input.require(&tensor.name)?;
            let dtype = tensor.dtype().ok_or_else(|| Error::Internal(format!("{} has a grid", tensor.name)))?;
            let row_bytes = weights.cols * dtype.bytes();
            engine.run(Fill { out: importance, value: 1.0 })?;
            for bytes in input.bytes(tensor).chunks((weights.rows * row_bytes) as usize) {
                let rows = bytes.len() as u64 / row_bytes;
                let (weights, codes) = (weights.top(rows), codes.rows_in(0..rows));
                self.transfer.upload(engine, bytes, dtype, weights)?;
                codes.round(engine, weights, importance, self.rule)?;
                context.store_quantized(self.transfer, tensor, codes, weights)?;
                progress.advance(rows * weights.cols)?;
            }
            context.journal.lap("solve");
            if context.selection.contains(&tensor.name) {
                context.journal.solved(tensor, Method::Rtn, None);
            }
        }
        Ok(())
    }
}
