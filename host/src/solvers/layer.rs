//! One solve: the workspace that the methods share, the retries of a factorization, and the error that remains.

use tb_kernels::ops::{Convert, Correlation, Epilogue, GatherColumns, GatherRows, RowDot, ScaleColumns};

use super::gram::Norms;
use super::{Selector, admm, coring, plain, sparsegpt};
use crate::device::{Arena, DeviceInfo, Engine, View, gemm};
use crate::linalg::Cholesky;
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Result};

/// The published share of the diagonal that is added to it.
const DAMPING: f32 = 0.01;
/// Each is ten times the last.
const MOST_RETRIES: i32 = 6;

/// A factorization that needed more damping than usual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Retry {
    /// Where the first attempt failed.
    pub column: u32,
    /// What sufficed.
    pub damping: f32,
}

/// What a solve found.
pub struct Solution {
    /// The sparse weights, f32, in the solver's memory.
    pub weights: Matrix,
    /// For each row, the squared change of its output on the calibration tokens.
    pub errors: Vec<f32>,
    /// For each row, its squared dense output.
    pub outputs: Vec<f32>,
    /// What found it.
    pub method: Method,
    /// All that did not go as usual.
    pub remarks: Vec<String>,
}

impl Solution {
    /// Of all rows together, if it is known.
    pub fn relative_error(&self) -> Option<f64> {
        let [errors, outputs] =
            [&self.errors, &self.outputs].map(|rows| rows.iter().copied().map(f64::from).sum::<f64>());
        Some(errors / outputs).filter(|share| share.is_finite()).map(|share| share.max(0.0))
    }
}

/// Room to prune the stacked rows of layers that share an input.
#[derive(Clone, Copy)]
pub struct LayerSolver {
    /// Where the caller puts the weights: f32.
    pub dense: Matrix,
    pub(super) pattern: Pattern,
    pub(super) norms: Norms,

    pub(super) cholesky: Cholesky,
    /// The same, faster and less exact. It borrows the memory of the fields below.
    pub(super) quick_cholesky: Cholesky,
    pub(super) selector: Selector,
    /// The shape of `dense`, f32: the weights as they are being solved for.
    pub(super) state: Matrix,
    /// The shape of `dense`, f32: scratch, and at the end the result.
    pub(super) spare: Matrix,
    /// The shape of `dense`, bf16: the left operand of products.
    pub(super) step: Matrix,
    row_sums: Matrix,
}

impl LayerSolver {
    /// Plans for weights of this shape, whose width the pattern divides.
    pub fn new(arena: &mut Arena, device: &DeviceInfo, pattern: Pattern, (rows, width): (u64, u64)) -> Self {
        let (dense, cholesky) = (arena.matrix(DType::F32, rows, width), Cholesky::new(arena, width));
        Self {
            dense,
            pattern,
            norms: Norms::new(arena, width),
            cholesky,
            quick_cholesky: if device.is_gpu { arena.phase(|arena| cholesky.on_tensor_cores(arena)) } else { cholesky },
            selector: Selector::new(arena, pattern, rows * width),
            state: arena.like(dense, DType::F32),
            spare: arena.like(dense, DType::F32),
            step: arena.like(dense, DType::Bf16),
            row_sums: arena.matrix(DType::F32, rows, 1),
        }
    }

    /// Puts the columns of [`Self::dense`] in an order, which is one row of u32.
    pub fn reorder_columns(&self, engine: &Engine, order: Matrix) -> Result<()> {
        engine.run(Convert { source: self.dense, out: self.spare, reverse: false })?;
        engine.run(GatherColumns { source: self.spare, order, out: self.dense })
    }

    /// The last solution's weights, with each run of rows that is as long as an order put in it.
    pub fn reordered_solution(&self, engine: &Engine, order: Matrix) -> Result<Matrix> {
        for top in (0..self.dense.rows).step_by(order.cols as usize) {
            let [table, out] = [self.spare, self.state].map(|all| all.rows_in(top..top + order.cols));
            engine.run(GatherRows {
                table,
                picks: order.reused(DType::U32, order.cols, 1),
                weights: Matrix::ABSENT,
                out,
                scale: 1.0,
                accumulate: false,
            })?;
        }
        Ok(self.state)
    }

    /// Prunes the weights in [`Self::dense`], given the lower triangle of the Gram matrix of so many inputs. If that
    /// matrix is of no use, it goes by magnitude.
    pub fn solve(
        &self,
        engine: &Engine,
        method: Method,
        coring: &CoringSettings,
        (gram, tokens): (Matrix, u64),
    ) -> Result<Solution> {
        let why = match (tokens > 0).then(|| self.solve_by(engine, method, coring, (gram, tokens))) {
            None => "it saw no token".into(),
            Some(Err(Error::Numerical(why))) => why,
            Some(Ok(solution)) if !solution.errors.iter().all(|error| error.is_finite()) => {
                "its outputs overflow".into()
            }
            Some(outcome) => return outcome,
        };
        Ok(Solution { remarks: vec![format!("pruned by magnitude, because {why}")], ..self.by_magnitude(engine)? })
    }

    /// Keeps the largest of the weights in [`Self::dense`]. Its errors are NaN.
    pub fn by_magnitude(&self, engine: &Engine) -> Result<Solution> {
        engine.run(Convert { source: self.dense, out: self.spare, reverse: false })?;
        self.selector.keep_largest(engine, self.spare, self.dense)?;
        let (unknown, remarks) = (vec![f32::NAN; self.dense.rows as usize], Vec::new());
        Ok(Solution {
            weights: self.spare,
            errors: unknown.clone(),
            outputs: unknown,
            method: Method::Magnitude,
            remarks,
        })
    }

    fn solve_by(
        &self,
        engine: &Engine,
        method: Method,
        coring: &CoringSettings,
        (gram, tokens): (Matrix, u64),
    ) -> Result<Solution> {
        // With fewer tokens than inputs, many weights fit them equally well. Damping prefers those near the dense ones.
        let damping = if tokens < gram.rows { (0.1 * gram.rows as f32 / tokens as f32).min(1.0) } else { DAMPING };
        let retry = match method {
            Method::Admm => admm::solve(self, engine, gram, damping)?,
            Method::SparseGpt => sparsegpt::solve(self, engine, gram, damping)?,
            Method::Wanda => {
                self.norms.measure(engine, gram, 0.0)?;
                self.enter_coordinates(engine, Matrix::ABSENT, self.state)?;
                engine.run(Convert { source: self.dense, out: self.spare, reverse: false })?;
                if *coring == CoringSettings::default() {
                    self.selector.keep_largest(engine, self.spare, self.state)?;
                } else {
                    self.search_on_host(engine, coring, gram)?;
                }
                None
            }
            Method::Magnitude | Method::Ehap => return Err(Error::Internal(format!("{method} takes no Gram matrix"))),
        };
        let dead = self.norms.measure(engine, gram, 0.0)?;
        engine.run(Correlation {
            lower: gram,
            scales: self.norms.backward,
            out: self.right_operand(),
            diagonal: 1.0,
        })?;
        let (errors, outputs) =
            (self.squared_outputs(engine, self.spare)?, self.squared_outputs(engine, Matrix::ABSENT)?);
        let remedy = if method == Method::Wanda {
            "its scores are noisy".into()
        } else {
            format!("damping was raised to {damping:.2}")
        };
        let remarks = [
            (tokens < gram.rows)
                .then(|| format!("it saw only {tokens} tokens for its {} inputs, so {remedy}", gram.rows)),
            (dead > 0).then(|| format!("{dead} of its inputs are always 0 on this text, so their weights went first")),
            retry.map(|Retry { column, damping }| {
                format!("its Hessian would not factor at column {column}; damping was raised to {damping}")
            }),
        ];
        Ok(Solution { weights: self.spare, errors, outputs, method, remarks: remarks.into_iter().flatten().collect() })
    }

    /// Wanda's scores, then CORING with the Gram matrix as its Hessian.
    fn search_on_host(&self, engine: &Engine, settings: &CoringSettings, gram: Matrix) -> Result<()> {
        engine.run(Correlation { lower: gram, scales: Matrix::ABSENT, out: self.cholesky.matrix, diagonal: 0.0 })?;
        let (mut weights, hessian) = (engine.fetch::<f32>(self.dense)?, engine.fetch(self.cholesky.matrix)?);
        let scores: Vec<f32> = engine.fetch::<f32>(self.state)?.iter().map(|score| score * score).collect();
        let kept = coring::select_by_hessian(&weights, &hessian, self.pattern, settings);
        coring::redistribute(&mut weights, &scores, &kept, self.pattern, settings.redistribution);
        plain::apply(&mut weights, &kept);
        engine.upload(self.spare, &weights)
    }

    /// Of the rows of `dense - minus`, with the correlation in the right operand.
    fn squared_outputs(&self, engine: &Engine, minus: Matrix) -> Result<Vec<f32>> {
        self.enter_coordinates(engine, minus, self.step)?;
        engine.run(gemm(self.state, Epilogue::Assign, self.step, self.right_operand().transposed()))?;
        engine.run(RowDot { a: self.state, b: self.step, out: self.row_sums })?;
        engine.fetch(self.row_sums)
    }

    /// A symmetric bf16 matrix, in memory that the factorization has done with.
    pub(super) fn right_operand(&self) -> Matrix {
        self.cholesky.inverse_factor.reused(DType::Bf16, self.dense.cols, self.dense.cols)
    }

    /// `out = dense - minus`, in unit-diagonal coordinates.
    pub(super) fn enter_coordinates(&self, engine: &Engine, minus: Matrix, out: Matrix) -> Result<()> {
        engine.run(ScaleColumns { source: self.dense, minus, scales: self.norms.forward, out })
    }

    /// Turns the state into the result.
    pub(super) fn leave_coordinates(&self, engine: &Engine) -> Result<()> {
        engine.run(ScaleColumns {
            source: self.state,
            minus: Matrix::ABSENT,
            scales: self.norms.backward,
            out: self.spare,
        })
    }

    /// Factors the matrix that `lay_out` makes for a damping, with more damping until that works.
    pub(super) fn factor(
        engine: &Engine,
        cholesky: &Cholesky,
        least_damping: f32,
        lay_out: impl Fn(f32) -> Result<()>,
    ) -> Result<Option<Retry>> {
        let mut first_failure = None;
        for damping in (0..=MOST_RETRIES).map(|retries| least_damping * 10f32.powi(retries)) {
            lay_out(damping)?;
            match cholesky.factor(engine)? {
                None => return Ok(first_failure.map(|column| Retry { column, damping })),
                failure => first_failure = first_failure.or(failure),
            }
        }
        Err(Error::Numerical("its Hessian will not factor with any damping".into()))
    }
}
