//! ADMM (Boža 2024): a least-squares fit and a projection onto N:M in turn.
//!
//! The published round is `w' = (w H + ρ (z - u)) (H + ρ I)⁻¹`. Here it is `w' = w + ρ (z - u - w) (H + ρ I)⁻¹`, which is
//! the same but multiplies only the change. So bf16 tensor cores round the change, not the weights.
//!
//! The paper tightens its mask gradually. Ours is N:M from the start, and dropped weights may come back, at first eagerly.

use tb_kernels::ops::{AdmmProject, Convert, Correlation, Epilogue, Gemm};

use super::damping::{Retry, factor_with_retries};
use super::workspace::Workspace;
use crate::device::{Engine, View, gemm};
use crate::types::{Matrix, Result};

const ROUNDS: u32 = 16;
/// The rounds in which the mask moves. The others fit the kept weights.
const MOVING_ROUNDS: u32 = 14;
/// ρ, beside a Hessian's diagonal of 1.
const PENALTY: f32 = 0.5;
const FIRST_EAGERNESS: f32 = 1.2;

/// A dropped weight's `v` settles at its gradient over ρ. So at an eagerness of ρ it comes back only if that alone lowers the
/// error. Above that the mask can leave a local minimum, but never comes to rest.
fn eagerness(round: u32) -> f32 {
    match round {
        0 => 1.0,
        MOVING_ROUNDS.. => 0.0,
        _ => FIRST_EAGERNESS + (PENALTY - FIRST_EAGERNESS) * round as f32 / (MOVING_ROUNDS - 1) as f32,
    }
}

/// Prunes the workspace's weights, and returns the retry if the Hessian needed more damping.
pub fn solve(workspace: &Workspace, engine: &Engine, gram: Matrix, damping: f32) -> Result<Option<Retry>> {
    let Workspace { norms, fast_cholesky: cholesky, state, result: dense, a_operand: step, .. } = *workspace;
    norms.measure(engine, gram, 0.0)?;
    let retry = factor_with_retries(engine, &cholesky, damping, |damping| {
        engine.run(Correlation {
            lower: gram,
            scales: norms.inverse_scales,
            out: cholesky.matrix,
            diagonal: 1.0 + PENALTY + damping,
        })
    })?;
    cholesky.invert(engine)?;
    let inverse = workspace.b_operand();
    engine.run(Correlation { lower: cholesky.matrix, scales: Matrix::ABSENT, out: inverse, diagonal: 0.0 })?;

    workspace.scale_weights(engine, Matrix::ABSENT, dense)?;
    engine.run(Convert { source: dense, out: state, reverse: false })?;
    let (mask, pattern) = (workspace.selector.mask_of(state), workspace.pattern.nm());
    for round in 0..ROUNDS {
        engine.run(AdmmProject { dense, state, step, mask, pattern, penalty: PENALTY, eagerness: eagerness(round) })?;
        engine.run(Gemm { allow_int16: true, ..gemm(state, Epilogue::Add, step, inverse.transposed()) })?;
    }
    workspace.selector.apply(engine, state)?;
    workspace.unscale_state(engine)?;
    Ok(retry)
}
