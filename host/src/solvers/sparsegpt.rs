//! SparseGPT (Frantar and Alistarh 2023): sweep the columns, and push each dropped weight's error onto later ones.

use tb_kernels::ops::{Convert, Correlation, Epilogue, SparseGptSweep};

use super::damping::{Retry, factor_with_retries};
use super::workspace::Workspace;
use crate::device::{Engine, View, gemm};
use crate::types::{Matrix, Result};

const _: () = assert!(SparseGptSweep::MAX_WIDTH >= tb_kernels::MAX_GROUP, "a panel must hold a whole group");

/// Prunes the workspace's weights, and returns the retry if the Hessian needed more damping.
pub fn solve(workspace: &Workspace, engine: &Engine, gram: Matrix, damping: f32) -> Result<Option<Retry>> {
    let Workspace { norms, cholesky, state, result: all_errors, .. } = *workspace;
    // The sweep needs the upper factor of the inverse. Factoring the Hessian back to front gives it in one step.
    let reverse = || engine.run(Convert { source: cholesky.inverse_factor, out: cholesky.matrix, reverse: true });
    let retry = factor_with_retries(engine, &cholesky, damping, |damping| {
        norms.measure(engine, gram, damping)?;
        engine.run(Correlation {
            lower: gram,
            scales: norms.inverse_scales,
            out: cholesky.inverse_factor,
            diagonal: 1.0,
        })?;
        reverse()
    })?;
    reverse()?;

    workspace.scale_weights(engine, Matrix::ABSENT, state)?;
    let (mask, pattern, width) = (workspace.selector.mask_of(state), workspace.pattern.nm(), state.cols);
    let (m, panel) = (u64::from(pattern.m), u64::from(SparseGptSweep::MAX_WIDTH / pattern.m * pattern.m));
    for left in (0..width).step_by(panel as usize) {
        let right = width.min(left + panel);
        let (factor, errors) = (cholesky.matrix.rows_in(left..right), all_errors.cols_in(left..right));
        let (weights, mask) = (state.cols_in(left..right), mask.cols_in(left / m..right / m));
        engine.run(SparseGptSweep { weights, factor: factor.cols_in(left..right), errors, mask, pattern })?;
        engine.run(gemm(state.cols_in(right..width), Epilogue::Subtract, errors, factor.cols_in(right..width)))?;
    }
    workspace.unscale_state(engine)?;
    Ok(retry.map(|retry| Retry { column: width as u32 - 1 - retry.column, ..retry }))
}
