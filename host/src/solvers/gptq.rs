//! GPTQ (Frantar et al. 2023): round the columns in turn, and push each one's error onto the later ones.
//!
//! The columns go in the order of their inputs' norms, the largest first, while the most weights are left to make up
//! for them. The scales are chosen beforehand, so the groups stay where they are and nothing is reordered at run time.

use tb_kernels::ops::{
    Convert, Correlation, Epilogue, Fill, GatherColumns, GatherRows, GptqSweep, RowDot, ScaleColumns,
};

use super::damping::{Retry, damping_for, factor_with_retries};
use super::gram::InputNorms;
use super::layer::Solution;
use super::rounding::{Codes, ScaleRule};
use crate::device::{Arena, Engine, View, gemm};
use crate::linalg::Cholesky;
use crate::types::{DType, Grid, Matrix, Method, Result};

/// The rows whose output errors are measured at once.
const PRODUCT_ROWS: u64 = 4096;

/// Quantizes the stacked rows of layers that share an input.
#[derive(Clone, Copy)]
pub struct GptqSolver {
    /// Where the caller puts the weights, in f32. A weight that is 0 stays so.
    pub dense: Matrix,
    /// Where a solve leaves the codes and scales.
    pub solution: Codes,
    norms: InputNorms,
    cholesky: Cholesky,
    /// The weights in the order of the sweep, which become their codes.
    state: Matrix,
    /// The errors of one panel.
    errors: Matrix,
    /// One row of u32: a permutation of the columns.
    order: Matrix,
    /// One row of f32: a number for each column.
    factors: Matrix,
    /// Some rows of weights times the Hessian.
    product: Matrix,
    row_sums: Matrix,
}

impl GptqSolver {
    /// Plans for weights of this shape, whose width is whole groups.
    pub fn new(arena: &mut Arena, grid: Grid, rows: u64, width: u64) -> Self {
        Self {
            dense: arena.matrix(DType::F32, rows, width),
            solution: Codes::new(arena, grid, rows, width),
            norms: InputNorms::new(arena, width),
            cholesky: Cholesky::new(arena, width),
            state: arena.matrix(DType::F32, rows, width),
            errors: arena.matrix(DType::F32, rows, GptqSweep::MAX_WIDTH.into()),
            order: arena.matrix(DType::U32, 1, width),
            factors: arena.matrix(DType::F32, 1, width),
            product: arena.matrix(DType::F32, rows.min(PRODUCT_ROWS), width),
            row_sums: arena.matrix(DType::F32, rows, 1),
        }
    }

    /// Quantizes the weights in [`Self::dense`], given the lower triangle of the Gram matrix of `tokens` inputs. If that
    /// matrix is of no use, it rounds each weight to its nearest level.
    pub fn solve(&self, engine: &Engine, rule: ScaleRule, gram: Matrix, tokens: u64) -> Result<Solution> {
        Solution::or_else(
            tokens,
            || self.solve_by_gptq(engine, rule, gram, tokens),
            |why| {
                engine.run(Fill { out: self.factors, value: 1.0 })?;
                self.solution.round(engine, self.dense, self.factors, rule)?;
                let remarks = vec![format!("rounded to nearest, because {why}")];
                Ok(Solution { remarks, ..Solution::unmeasured(self.solution.codes, Method::Rtn) })
            },
        )
    }

    fn solve_by_gptq(&self, engine: &Engine, rule: ScaleRule, gram: Matrix, tokens: u64) -> Result<Solution> {
        let damping = damping_for(tokens, gram.rows);
        self.norms.measure(engine, gram, damping)?;
        let inverse_norms: Vec<f32> = engine.fetch(self.norms.inverse_scales)?;
        let mut order = Vec::from_iter(0..gram.rows as u32);
        order.sort_by(|&a, &b| inverse_norms[a as usize].total_cmp(&inverse_norms[b as usize]));
        let mut places = vec![0u32; order.len()];
        (0..).zip(&order).for_each(|(place, &col)| places[col as usize] = place);

        let (retry, factor) = (self.factor(engine, gram, damping, &order)?, self.cholesky.inverse_factor);
        // Once the later columns have made up for it, an error in a column counts as 1 over that column's pivot.
        let pivots = self.factors.reused(DType::F32, factor.rows, 1);
        let diagonal = Matrix { cols: 1, stride: factor.stride + 1, ..factor };
        engine.run(Convert { source: diagonal, out: pivots, reverse: false })?;
        let pivots: Vec<f32> = engine.fetch(pivots)?;
        engine.upload(self.factors, &Vec::from_iter(places.iter().map(|&place| pivots[place as usize].recip())))?;
        self.solution.round(engine, self.dense, self.factors, rule)?;
        self.sweep(engine, factor)?;
        engine.upload(self.order, &places)?;
        engine.run(GatherColumns { source: self.state, order: self.order, out: self.solution.codes })?;

        let [errors, outputs] = self.measure(engine, gram)?;
        let remarks = [
            (tokens < gram.rows).then(|| {
                format!(
                    "it saw only {tokens} tokens for its {} inputs, so damping was raised to {damping:.2}",
                    gram.rows
                )
            }),
            retry.map(|retry| Retry { column: order[order.len() - 1 - retry.column as usize], ..retry }.to_string()),
        ];
        let remarks = remarks.into_iter().flatten().collect();
        Ok(Solution { weights: self.solution.codes, errors, outputs, method: Method::Gptq, remarks })
    }

    /// Leaves the upper Cholesky factor of the permuted Hessian's inverse in `cholesky.inverse_factor`. Factoring the
    /// Hessian back to front gives it in one step. It also leaves `order` on the device, for the sweep.
    fn factor(&self, engine: &Engine, gram: Matrix, damping: f32, order: &[u32]) -> Result<Option<Retry>> {
        let (Self { norms, cholesky, .. }, side) = (*self, gram.rows);
        let Cholesky { matrix, inverse_factor: spare, .. } = cholesky;
        engine.upload(self.order, &Vec::from_iter(order.iter().rev().copied()))?;
        let retry = factor_with_retries(engine, &cholesky, damping, |damping| {
            norms.measure(engine, gram, damping)?;
            engine.run(Correlation { lower: gram, scales: norms.inverse_scales, out: matrix, diagonal: 1.0 })?;
            let (picks, weights) = (self.order.reused(DType::U32, side, 1), Matrix::ABSENT);
            engine.run(GatherRows { table: matrix, picks, weights, out: spare, scale: 1.0, accumulate: false })?;
            engine.run(GatherColumns { source: spare, order: self.order, out: matrix })
        })?;
        engine.run(Convert { source: spare, out: matrix, reverse: true })?;
        // The grid is in the weights' own units, so the factor is scaled back and the weights are left as they are.
        engine.upload(self.order, order)?;
        engine.run(GatherColumns { source: norms.inverse_scales, order: self.order, out: self.factors })?;
        engine.run(ScaleColumns { source: matrix, minus: Matrix::ABSENT, scales: self.factors, out: spare })?;
        Ok(retry)
    }

    fn sweep(&self, engine: &Engine, factor: Matrix) -> Result<()> {
        let Self { dense: layer, state, solution: Codes { grid, scales, .. }, .. } = *self;
        engine.run(GatherColumns { source: layer, order: self.order, out: state })?;
        for left in (0..state.cols).step_by(self.errors.cols as usize) {
            let right = state.cols.min(left + self.errors.cols);
            let (factor, errors) = (factor.rows_in(left..right), self.errors.cols_in(0..right - left));
            let [weights, own, order] = [state, factor, self.order].map(|all| all.cols_in(left..right));
            engine.run(GptqSweep {
                weights,
                factor: own,
                order,
                scales,
                layer,
                errors,
                levels: grid.weights.levels(),
            })?;
            let [later, factor] = [state, factor].map(|all| all.cols_in(right..state.cols));
            engine.run(gemm(later, Epilogue::Subtract, errors, factor))?;
        }
        Ok(())
    }

    /// For each row, the squared change of its output on the calibration tokens, and its squared dense output.
    fn measure(&self, engine: &Engine, gram: Matrix) -> Result<[Vec<f32>; 2]> {
        let Self { dense, norms, state, .. } = *self;
        let hessian = self.cholesky.matrix.reused(DType::Bf16, gram.rows, gram.rows);
        norms.measure(engine, gram, 0.0)?;
        engine.run(Correlation { lower: gram, scales: norms.inverse_scales, out: hessian, diagonal: 1.0 })?;
        let halves = state.reused(DType::Bf16, 2 * dense.rows, dense.cols);
        let [change, whole] = [0, dense.rows].map(|top| halves.rows_in(top..top + dense.rows));
        self.solution.expand(engine, whole, Matrix::ABSENT)?;
        engine.run(ScaleColumns { source: dense, minus: whole, scales: norms.scales, out: change })?;
        engine.run(ScaleColumns { source: dense, minus: Matrix::ABSENT, scales: norms.scales, out: whole })?;
        let squares = |scaled: Matrix| {
            for top in (0..dense.rows).step_by(PRODUCT_ROWS as usize) {
                let [b, out] = [scaled, self.row_sums].map(|all| all.rows_in(top..dense.rows.min(top + PRODUCT_ROWS)));
                engine.run(gemm(self.product.top(b.rows), Epilogue::Assign, b, hessian.transposed()))?;
                engine.run(RowDot { a: self.product.top(b.rows), b, out })?;
            }
            engine.fetch(self.row_sums)
        };
        Ok([squares(change)?, squares(whole)?])
    }
}
