//! Factoring a Hessian with as much damping as it needs.

use crate::device::Engine;
use crate::linalg::Cholesky;
use crate::types::{Error, Result};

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
