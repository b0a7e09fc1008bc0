//! Pruning one layer from the Hessian of its inputs: the choice of method, the fallback, and the error that remains.

use tb_kernels::ops::{Convert, Correlation, Epilogue, GatherColumns, GatherRows, RowDot};

use super::damping::damping_for;
use super::workspace::Workspace;
use super::{admm, sparsegpt, wanda};
use crate::device::{Arena, DeviceInfo, Engine, View, gemm};
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Result};

/// What a solve found.
pub struct Solution {
    /// The sparse weights or the codes, f32, in the solver's memory.
    pub weights: Matrix,
    /// For each row, the squared change of its output on the calibration tokens.
    pub errors: Vec<f32>,
    /// For each row, its squared dense output.
    pub outputs: Vec<f32>,
    /// The method that was used, which is one that needs no text after a fallback.
    pub method: Method,
    /// A warning for each thing that did not go as usual.
    pub remarks: Vec<String>,
}

impl Solution {
    /// One whose errors are not known, and so are NaN.
    pub(super) fn unmeasured(weights: Matrix, method: Method) -> Self {
        let unknown = vec![f32::NAN; weights.rows as usize];
        Self { weights, errors: unknown.clone(), outputs: unknown, method, remarks: Vec::new() }
    }

    /// What `solve` finds from so many tokens, or if their statistics are of no use, what `fall_back` does, given why.
    pub(super) fn or_else(
        tokens: u64,
        solve: impl FnOnce() -> Result<Self>,
        fall_back: impl FnOnce(&str) -> Result<Self>,
    ) -> Result<Self> {
        match (tokens > 0).then(solve) {
            None => fall_back("it saw no token"),
            Some(Err(Error::Numerical(why))) => fall_back(&why),
            Some(Ok(solution)) if !solution.errors.iter().all(|error| error.is_finite()) => {
                fall_back("its outputs overflow")
            }
            Some(outcome) => outcome,
        }
    }

    /// The squared change of the output over the squared dense output, for all rows together, if it is known.
    pub fn relative_error(&self) -> Option<f64> {
        let [errors, outputs] =
            [&self.errors, &self.outputs].map(|rows| rows.iter().copied().map(f64::from).sum::<f64>());
        Some(errors / outputs).filter(|share| share.is_finite()).map(|share| share.max(0.0))
    }
}

/// Prunes the stacked rows of layers that share an input.
#[derive(Clone, Copy)]
pub struct LayerSolver {
    /// Where the caller puts the weights, in f32.
    pub dense: Matrix,
    workspace: Workspace,
    row_sums: Matrix,
}

impl LayerSolver {
    /// Plans for weights of this shape, whose width the pattern divides.
    pub fn new(arena: &mut Arena, device: &DeviceInfo, pattern: Pattern, rows: u64, width: u64) -> Self {
        let workspace = Workspace::new(arena, device, pattern, rows, width);
        Self { dense: workspace.dense, workspace, row_sums: arena.matrix(DType::F32, rows, 1) }
    }

    /// Permutes the columns of [`Self::dense`]. `order` is one row of u32, with the source of each column.
    pub fn reorder_columns(&self, engine: &Engine, order: Matrix) -> Result<()> {
        engine.run(Convert { source: self.dense, out: self.workspace.result, reverse: false })?;
        engine.run(GatherColumns { source: self.workspace.result, order, out: self.dense })
    }

    /// The last solution's weights with their rows permuted. Each run of `order.cols` rows is permuted on its own.
    pub fn reordered_solution(&self, engine: &Engine, order: Matrix) -> Result<Matrix> {
        for top in (0..self.dense.rows).step_by(order.cols as usize) {
            let [table, out] =
                [self.workspace.result, self.workspace.state].map(|all| all.rows_in(top..top + order.cols));
            engine.run(GatherRows {
                table,
                picks: order.reused(DType::U32, order.cols, 1),
                weights: Matrix::ABSENT,
                out,
                scale: 1.0,
                accumulate: false,
            })?;
        }
        Ok(self.workspace.state)
    }

    /// Prunes the weights in [`Self::dense`], given the lower triangle of the Gram matrix of `tokens` inputs. If that
    /// matrix is of no use, it falls back to magnitude pruning.
    pub fn solve(
        &self,
        engine: &Engine,
        method: Method,
        coring: &CoringSettings,
        gram: Matrix,
        tokens: u64,
    ) -> Result<Solution> {
        Solution::or_else(
            tokens,
            || self.solve_by(engine, method, coring, gram, tokens),
            |why| {
                Ok(Solution {
                    remarks: vec![format!("pruned by magnitude, because {why}")],
                    ..self.by_magnitude(engine)?
                })
            },
        )
    }

    /// Keeps the largest of the weights in [`Self::dense`]. Its errors are NaN.
    pub fn by_magnitude(&self, engine: &Engine) -> Result<Solution> {
        engine.run(Convert { source: self.dense, out: self.workspace.result, reverse: false })?;
        self.workspace.selector.keep_largest(engine, self.workspace.result, self.dense)?;
        Ok(Solution::unmeasured(self.workspace.result, Method::Magnitude))
    }

    fn solve_by(
        &self,
        engine: &Engine,
        method: Method,
        coring: &CoringSettings,
        gram: Matrix,
        tokens: u64,
    ) -> Result<Solution> {
        let damping = damping_for(tokens, gram.rows);
        let retry = match method {
            Method::Admm => admm::solve(&self.workspace, engine, gram, damping)?,
            Method::SparseGpt => sparsegpt::solve(&self.workspace, engine, gram, damping)?,
            Method::Wanda => {
                wanda::solve(&self.workspace, engine, gram, coring)?;
                None
            }
            _ => return Err(Error::Internal(format!("{method} does not prune from a Gram matrix"))),
        };
        let dead = self.workspace.norms.measure(engine, gram, 0.0)?;
        engine.run(Correlation {
            lower: gram,
            scales: self.workspace.norms.inverse_scales,
            out: self.workspace.b_operand(),
            diagonal: 1.0,
        })?;
        let (errors, outputs) =
            (self.squared_outputs(engine, self.workspace.result)?, self.squared_outputs(engine, Matrix::ABSENT)?);
        let remedy = if method == Method::Wanda {
            "its scores are noisy".into()
        } else {
            format!("damping was raised to {damping:.2}")
        };
        let remarks = [
            (tokens < gram.rows)
                .then(|| format!("it saw only {tokens} tokens for its {} inputs, so {remedy}", gram.rows)),
            (dead > 0).then(|| format!("{dead} of its inputs are always 0 on this text, so their weights went first")),
            retry.map(|retry| retry.to_string()),
        ];
        Ok(Solution {
            weights: self.workspace.result,
            errors,
            outputs,
            method,
            remarks: remarks.into_iter().flatten().collect(),
        })
    }

    /// Computes `w H wᵀ` for each row `w` of `dense - minus`. The B operand must hold the scaled Hessian.
    fn squared_outputs(&self, engine: &Engine, minus: Matrix) -> Result<Vec<f32>> {
        let Workspace { state: product, a_operand: scaled, .. } = self.workspace;
        self.workspace.scale_weights(engine, minus, scaled)?;
        engine.run(gemm(product, Epilogue::Assign, scaled, self.workspace.b_operand().transposed()))?;
        engine.run(RowDot { a: product, b: scaled, out: self.row_sums })?;
        engine.fetch(self.row_sums)
    }
}
