//! Moves one projection between the checkpoint and a layer solver, an expert at a time.

use std::ops::Range;

use tb_kernels::ops::{Convert, GatherColumns};

use super::context::StageContext;
use crate::device::{Engine, View};
use crate::formats::{Checkpoint, Tensor};
use crate::model::{Layer, Projection, Transfer};
use crate::solvers::Solution;
use crate::types::{DType, Matrix, Result};

/// What happens to one tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Solve,
    /// It has the pattern already, and a solver could only harm it.
    KeepSparse,
    KeepDense,
}

/// One of a projection's tensors, and what happens to it.
struct LayerTask<'a> {
    layer: Layer,
    tensor: &'a Tensor,
    action: Action,
}

/// The rows that one tensor and one expert have in common.
struct Part<'a> {
    task: &'a LayerTask<'a>,
    in_projection: Range<u64>,
    in_expert: Range<u64>,
}

/// The squared error and the squared dense output of a tensor's rows so far. A tensor may span several experts.
#[derive(Default)]
pub struct ErrorSums {
    error: f64,
    output: f64,
}

/// A projection of the block that is on the device, with what happens to each of its tensors.
pub struct ProjectionTask<'a> {
    pub projection: &'a Projection,
    checkpoint: &'a Checkpoint,
    transfer: Transfer,
    layers: Vec<LayerTask<'a>>,
}

impl<'a> ProjectionTask<'a> {
    /// Asks `decide` what happens to each tensor.
    pub fn new(
        checkpoint: &'a Checkpoint,
        projection: &'a Projection,
        transfer: Transfer,
        mut decide: impl FnMut(&Tensor) -> Action,
    ) -> Result<Self> {
        let task = |layer: Layer| {
            let tensor = checkpoint.require(&layer.name)?;
            Ok(LayerTask { layer, tensor, action: decide(tensor) })
        };
        let layers = projection.spec.layers().into_iter().map(task).collect::<Result<_>>()?;
        Ok(Self { projection, checkpoint, transfer, layers })
    }

    pub fn solves_all(&self) -> bool {
        self.layers.iter().all(|task| task.action == Action::Solve)
    }

    pub fn solves_any(&self) -> bool {
        self.layers.iter().any(|task| task.action == Action::Solve)
    }

    /// Whether all its tensors have the pattern in the end.
    pub fn ends_sparse(&self) -> bool {
        self.layers.iter().all(|task| task.action != Action::KeepDense)
    }

    fn parts(&self, expert: u64) -> impl Iterator<Item = Part<'_>> {
        let own = self.projection.spec.expert_rows(expert);
        self.layers.iter().filter_map(move |task| {
            let (start, end) = (task.layer.rows.start.max(own.start), task.layer.rows.end.min(own.end));
            (start < end).then(|| Part {
                task,
                in_projection: start..end,
                in_expert: start - own.start..end - own.start,
            })
        })
    }

    /// Copies an expert's weights to `out`, with all the precision that the checkpoint has.
    pub fn load(&self, engine: &Engine, expert: u64, out: Matrix) -> Result<()> {
        let dense = self.projection.bring(engine, expert)?;
        self.parts(expert).try_for_each(|Part { task, in_projection, in_expert }| {
            let first = in_projection.start - task.layer.rows.start;
            let (source, out) = (dense.rows_in(in_expert.clone()), out.rows_in(in_expert));
            match task.tensor.dtype() == Some(source.dtype) {
                true => engine.run(Convert { source, out, reverse: false }),
                false => self.transfer.load_rows(engine, self.checkpoint, task.tensor, first, out),
            }
        })
    }

    /// Records an expert's solved tensors. `put` gets each with its rows of the solution and their place in the block,
    /// and must put them there and into the stage's output.
    pub fn store(
        &self,
        context: &mut StageContext,
        expert: u64,
        solution: &Solution,
        sums: &mut ErrorSums,
        put: impl Fn(&mut StageContext, &Tensor, Range<u64>, Matrix) -> Result<()>,
    ) -> Result<()> {
        let mut remarks = &solution.remarks[..];
        for part in self.parts(expert).filter(|part| part.task.action == Action::Solve) {
            let Part { task: LayerTask { layer, tensor, .. }, in_projection, in_expert } = part;
            let place = self.projection.place_of(expert).rows_in(in_expert.clone());
            put(context, tensor, in_expert.clone(), place)?;
            // The remarks are about the Hessian, which the tensors share, so they are recorded for the first alone.
            for remark in std::mem::take(&mut remarks) {
                let whose = if tensor.is_stack_of_experts() { format!(", expert {expert}") } else { String::new() };
                context.journal.fall_back(&format!("{}{whose}", layer.name), remark);
            }
            let total = |rows: &[f32]| -> f64 {
                in_expert.clone().map(|row| f64::from(rows[row as usize])).filter(|value| !value.is_nan()).sum()
            };
            sums.error += total(&solution.errors);
            sums.output += total(&solution.outputs);
            if in_projection.end == layer.rows.end {
                let ErrorSums { error, output } = std::mem::take(sums);
                let relative_error = Some(error / output).filter(|share| share.is_finite()).map(|share| share.max(0.0));
                context.journal.solved(tensor, solution.method, relative_error);
            }
        }
        // The next expert takes the same place.
        if self.projection.is_offloaded() {
            context.write_deferred()?;
        }
        self.projection.keep_changes(context.engine, expert)
    }

    /// Permutes the biases of the gate and of the up projection by `order`, and writes them.
    pub fn reorder_biases(&self, context: &mut StageContext, order: Matrix, scratch: Matrix) -> Result<()> {
        for (name, bias) in self.projection.bias_tensors() {
            let runs = bias.value.cols / order.cols;
            let [source, out] = [bias.value, scratch].map(|all| all.reused(DType::F32, runs, order.cols));
            context.engine.run(GatherColumns { source, order, out })?;
            context.store(self.transfer, self.checkpoint.require(&name)?, out.flat(), bias.value)?;
        }
        Ok(())
    }
}
