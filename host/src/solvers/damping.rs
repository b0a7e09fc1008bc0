//! Factoring a Hessian with as much damping as it needs.

use std::fmt;

use crate::device::Engine;
use crate::linalg::Cholesky;
use crate::types::{Error, Result};

/// The share of the Hessian's diagonal that is added to it, as published for SparseGPT and GPTQ.
const DAMPING: f32 = 0.01;
/// Each retry has ten times the damping of the attempt before it.
const MAX_RETRIES: i32 = 6;

/// A factorization that needed more damping than usual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    /// The column at which the first attempt failed.
    pub column: u32,
    /// The damping that succeeded.
    pub damping: f32,
}

impl fmt::Display for Retry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "its Hessian would not factor at column {}; damping was raised to {}",
            self.column, self.damping
        )
    }
}

/// With fewer tokens than inputs, many weights fit them equally well. More damping prefers those near the dense ones.
pub fn damping_for(tokens: u64, inputs: u64) -> f32 {
    if tokens < inputs { (0.1 * inputs as f32 / tokens as f32).min(1.0) } else { DAMPING }
}

/// Factors a damped Hessian, raising the damping until it is positive definite. `write_hessian(damping)` must put the
/// Hessian in `cholesky.matrix`.
pub fn factor_with_retries(
    engine: &Engine,
    cholesky: &Cholesky,
    least_damping: f32,
    write_hessian: impl Fn(f32) -> Result<()>,
) -> Result<Option<Retry>> {
    let mut first_failure = None;
    for damping in (0..=MAX_RETRIES).map(|retries| least_damping * 10f32.powi(retries)) {
        write_hessian(damping)?;
        match cholesky.factor(engine)? {
            None => return Ok(first_failure.map(|column| Retry { column, damping })),
            failure => first_failure = first_failure.or(failure),
        }
    }
    Err(Error::Numerical("its Hessian will not factor with any damping".into()))
}
