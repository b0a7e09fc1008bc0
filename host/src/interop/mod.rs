//! Kernels and solvers on matrices that another library owns, such as PyTorch. Arguments are a user's, so each misfit
//! is worded here.

use tb_kernels::ops::*;

use crate::device::{Arena, Engine, View};
use crate::solvers::{LayerSolver, Selector, Solution, add_to_gram};
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Result, require};

/// Of scratch memory for one step of a Gram matrix.
const STEP_VALUES: u64 = 1 << 25;

/// An engine whose arena is only scratch memory.
pub struct Interop(Engine);

/// A guest with some matrices, for one call.
pub struct BorrowedCall<'a, const N: usize> {
    engine: &'a mut Engine,
    matrices: [Matrix; N],
    stream: u64,
}

impl Interop {
    /// Takes an engine.
    pub fn new(engine: Engine) -> Self {
        Self(engine)
    }

    /// # Safety
    ///
    /// That of [`Engine::with_borrowed`], until the visit ends.
    pub unsafe fn visit<const N: usize>(&mut self, matrices: [Matrix; N], stream: u64) -> BorrowedCall<'_, N> {
        BorrowedCall { engine: &mut self.0, matrices, stream }
    }
}

impl<const N: usize> BorrowedCall<'_, N> {
    fn with_scratch<S, T>(
        self,
        lay_out: impl FnOnce(&mut Arena, &Engine) -> S,
        work: impl FnOnce(&Engine, [Matrix; N], S) -> Result<T>,
    ) -> Result<T> {
        let mut arena = Arena::default();
        let scratch = lay_out(&mut arena, self.engine);
        self.engine.reserve(&arena)?;
        // SAFETY: the contract of `Interop::visit`.
        let outcome = unsafe {
            self.engine.with_borrowed(self.matrices, self.stream, |engine, matrices| work(engine, matrices, scratch))
        };
        outcome.map_err(|error| match error {
            Error::Internal(why) => {
                Error::Usage(format!("these arrays do not suit the kernel; check their shapes and types ({why})"))
            }
            other => other,
        })
    }

    fn run<O: Into<crate::device::Op>>(self, op: impl FnOnce([Matrix; N]) -> O) -> Result<()> {
        self.with_scratch(|_, _| (), |engine, matrices, ()| engine.run(op(matrices)))
    }
}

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
    /// Adds rows of inputs, or the patches of images, to the lower triangle of a Gram matrix. Gives their number.
    pub fn add_to_gram(self, convolution: Option<Geometry>) -> Result<u64> {
        let [gram, inputs] = self.matrices;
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

    /// Prunes weights in place, given the Gram matrix of so many inputs.
    pub fn solve(self, tokens: u64, pattern: Pattern, method: Method) -> Result<Solution> {
        let [weights, gram] = self.matrices;
        require_groups(weights, pattern)?;
        let square = format!("the Hessian of {0} inputs must be {0} x {0}, of float32", weights.cols);
        require(&[
            ((gram.rows, gram.cols, gram.dtype) == (weights.cols, weights.cols, DType::F32), &square),
            (method != Method::Ehap, "ehap needs gradients; use admm, sparsegpt, wanda or magnitude"),
        ])?;
        self.with_scratch(
            |arena, engine| LayerSolver::new(arena, engine.info(), pattern, (weights.rows, weights.cols)),
            |engine, [weights, gram], solver| {
                engine.run(Convert { source: weights, out: solver.dense, reverse: false })?;
                let solution = match method {
                    Method::Magnitude => solver.by_magnitude(engine)?,
                    _ => solver.solve(engine, method, &CoringSettings::default(), (gram, tokens))?,
                };
                engine.run(Convert { source: solution.weights, out: weights, reverse: false }).map(|()| solution)
            },
        )
    }

    /// In each group, keeps the weights whose scores have the largest magnitude.
    pub fn keep_largest(self, pattern: Pattern) -> Result<()> {
        let [weights, scores] = self.matrices;
        [weights, scores].into_iter().try_for_each(|own| require_groups(own, pattern))?;
        require(&[((weights.rows, weights.cols) == (scores.rows, scores.cols), "each weight needs one score")])?;
        self.with_scratch(
            |arena, _| Selector::new(arena, pattern, weights.rows * weights.cols),
            |engine, [weights, scores], selector| selector.keep_largest(engine, weights, scores),
        )
    }

    /// See [`FisherDiagonal`].
    pub fn fisher_diagonal(self) -> Result<()> {
        self.run(|[gradients, fisher]| FisherDiagonal { gradients, fisher })
    }

    /// See [`Im2col`].
    pub fn im2col(self, geometry: Geometry) -> Result<()> {
        self.run(|[images, patches]| Im2col { images, patches, geometry })
    }

    /// See [`Col2im`].
    pub fn col2im(self, geometry: Geometry) -> Result<()> {
        self.run(|[patches, images]| Col2im { patches, images, geometry })
    }
}

impl BorrowedCall<'_, 3> {
    /// See [`EhapImportance`].
    pub fn importance(self, damping: f32) -> Result<()> {
        self.run(|[weights, fisher, scores]| EhapImportance {
            weights,
            fisher,
            scores,
            damping,
            divisor: EhapImportance::UNDIVIDED,
        })
    }

    /// See [`Compress`].
    pub fn compress(self) -> Result<()> {
        self.run(|[dense, values, indices]| Compress { dense, values, indices })
    }
}

impl BorrowedCall<'_, 4> {
    /// See [`Linear`].
    pub fn linear(self) -> Result<()> {
        self.run(|[input, weights, indices, out]| Linear { input, weights, indices, out, accumulate: false })
    }
}
