//! ADMM (Boža 2024): a least-squares fit and a projection in turn, while the mask tightens to N:M.
//!
//! The published round is `w' = (w H + z - u) (H + I)⁻¹`. Here it is `w' = w + (z - u - w) (H + I)⁻¹`, which is the
//! same but multiplies only the change. So bf16 tensor cores round the change, not the weights.

use tb_kernels::ops::{AdmmProject, Convert, Correlation, Epilogue, Gemm};

use super::damping::{Retry, factor_with_retries};
use super::workspace::Workspace;
use crate::device::{Engine, View, gemm};
use crate::types::{Matrix, Result};

const ROUNDS: u32 = 40;
/// Rounds over which the mask tightens, on a cubic schedule.
const RAMP: u32 = 25;
const _: () = assert!(RAMP <= ROUNDS, "the mask must reach N:M before the rounds end");

/// Prunes the workspace's weights, and returns the retry if the Hessian needed more damping.
pub fn solve(workspace: &Workspace, engine: &Engine, gram: Matrix, damping: f32) -> Result<Option<Retry>> {
    let Workspace { norms, fast_cholesky: cholesky, state, result: dense, a_operand: step, .. } = *workspace;
    norms.measure(engine, gram, 0.0)?;
    let retry = factor_with_retries(engine, &cholesky, damping, |damping| {
        engine.run(Correlation {
            lower: gram,
            scales: norms.inverse_scales,
            out: cholesky.matrix,
            diagonal: 2.0 + damping,
        })
    })?;
    cholesky.invert(engine)?;
    let inverse = workspace.b_operand();
    engine.run(Correlation { lower: cholesky.matrix, scales: Matrix::ABSENT, out: inverse, diagonal: 0.0 })?;

    workspace.scale_weights(engine, Matrix::ABSENT, dense)?;
    engine.run(Convert { source: dense, out: state, reverse: false })?;
    let (mask, pattern) = (workspace.selector.mask_of(state), workspace.pattern.nm());
    let candidates = mask.cols as u32 * (pattern.m - pattern.n);
    for round in 1..=ROUNDS {
        let share = (f64::from(round) / f64::from(RAMP)).powi(3);
        let drop = if round <= RAMP { 1 + (f64::from(candidates - 1) * share) as u32 } else { AdmmProject::KEEP_MASK };
        engine.run(AdmmProject { dense, state, step, mask, pattern, drop })?;
        engine.run(Gemm { allow_int16: true, ..gemm(state, Epilogue::Add, step, inverse.transposed()) })?;
    }
    workspace.selector.apply(engine, state)?;
    workspace.unscale_state(engine)?;
    Ok(retry)
}
