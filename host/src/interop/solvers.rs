//! The layer solvers on borrowed matrices. The arguments are a user's, so each mismatch gets its own message.

use tb_kernels::ops::{Convert, Geometry, Im2col};

use super::borrowed::BorrowedCall;
use crate::device::View;
use crate::solvers::{LayerSolver, Selector, Solution, add_to_gram};
use crate::types::{CoringSettings, DType, Matrix, Method, Pattern, Result, require};

/// The most bf16 values of scratch memory that one update of a Gram matrix takes.
const STEP_VALUES: u64 = 1 << 25;

fn require_groups(weights: Matrix, pattern: Pattern) -> Result<()> {
    let whole = format!("rows of {} are not whole groups of {pattern}; choose another sparsity", weights.cols);
    require(&[
        (
            weights.rows > 0 && weights.cols > 0 && weights.stride == weights.cols,
            "the weights must be contiguous, and not empty",
        ),
        (pattern.divides(weights.cols), &whole),
    ])
}

impl BorrowedCall<'_, 2> {
    /// Adds rows of inputs, or the patches of images, to the lower triangle of a Gram matrix. The matrices are
    /// `[gram, inputs]`. Returns the number of rows added.
    pub fn add_to_gram(self, convolution: Option<Geometry>) -> Result<u64> {
        let [gram, inputs] = self.matrices();
        let in_row =
            convolution.map_or(1, |Geometry { axes, .. }| u64::from(axes[0].places()) * u64::from(axes[1].places()));
        let is_ready = convolution.is_none() && inputs.dtype == DType::Bf16;
        let step =
            if is_ready { inputs.rows } else { (STEP_VALUES / (in_row * gram.cols).max(1)).min(inputs.rows) }.max(1);
        self.with_scratch(
            |arena, _| arena.optional(!is_ready, DType::Bf16, step * in_row, gram.cols),
            |engine, [gram, inputs], scratch| {
                for source in
                    (0..inputs.rows).step_by(step as usize).map(|top| inputs.rows_in(top..inputs.rows.min(top + step)))
                {
                    let out = if is_ready { source } else { scratch.top(source.rows * in_row) };
                    match convolution {
                        Some(geometry) => engine.run(Im2col { images: source, patches: out, geometry })?,
                        None if !is_ready => engine.run(Convert { source, out, reverse: false })?,
                        None => {}
                    }
                    add_to_gram(engine, gram, out, false)?;
                }
                Ok(inputs.rows * in_row)
            },
        )
    }

    /// Prunes weights in place, given the Gram matrix of `tokens` inputs. The matrices are `[weights, gram]`.
    pub fn solve(self, tokens: u64, pattern: Pattern, method: Method) -> Result<Solution> {
        let [weights, gram] = self.matrices();
        require_groups(weights, pattern)?;
        let square = format!("the Hessian of {0} inputs must be {0} x {0}, of float32", weights.cols);
        require(&[
            ((gram.rows, gram.cols, gram.dtype) == (weights.cols, weights.cols, DType::F32), &square),
            (
                !matches!(method, Method::Gptq | Method::Rtn | Method::Recover),
                "gptq, rtn and recover prune nothing; use admm, sparsegpt, wanda or magnitude",
            ),
            (method != Method::Ehap, "ehap needs gradients; use admm, sparsegpt, wanda or magnitude"),
        ])?;
        self.with_scratch(
            |arena, engine| LayerSolver::new(arena, engine.info(), pattern, weights.rows, weights.cols),
            |engine, [weights, gram], solver| {
                engine.run(Convert { source: weights, out: solver.dense, reverse: false })?;
                let solution = match method {
                    Method::Magnitude => solver.by_magnitude(engine)?,
                    _ => solver.solve(engine, method, &CoringSettings::default(), gram, tokens)?,
                };
                engine.run(Convert { source: solution.weights, out: weights, reverse: false }).map(|()| solution)
            },
        )
    }

    /// In each group, keeps the weights whose scores have the largest magnitude. The matrices are `[weights, scores]`.
    pub fn keep_largest(self, pattern: Pattern) -> Result<()> {
        let [weights, scores] = self.matrices();
        [weights, scores].into_iter().try_for_each(|own| require_groups(own, pattern))?;
        require(&[((weights.rows, weights.cols) == (scores.rows, scores.cols), "each weight needs one score")])?;
        self.with_scratch(
            |arena, _| Selector::new(arena, pattern, weights.rows * weights.cols),
            |engine, [weights, scores], selector| selector.keep_largest(engine, weights, scores),
        )
    }
}
