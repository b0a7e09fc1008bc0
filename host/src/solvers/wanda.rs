//! Wanda (Sun et al. 2023): keep the weights whose magnitude times the norm of their input is largest.

use tb_kernels::ops::{Convert, Correlation};

use super::workspace::Workspace;
use super::{coring, ranking};
use crate::device::Engine;
use crate::types::{CoringSettings, Matrix, Result};

/// Prunes the workspace's weights. Kept weights stay as they are, unless `settings` redistribute.
pub fn solve(workspace: &Workspace, engine: &Engine, gram: Matrix, settings: &CoringSettings) -> Result<()> {
    let Workspace { dense, norms, selector, state: scores, result, .. } = *workspace;
    norms.measure(engine, gram, 0.0)?;
    workspace.scale_weights(engine, Matrix::ABSENT, scores)?;
    engine.run(Convert { source: dense, out: result, reverse: false })?;
    if *settings == CoringSettings::default() {
        selector.keep_largest(engine, result, scores)
    } else {
        search_on_host(workspace, engine, gram, settings)
    }
}

/// Runs CORING's search and redistribution, which have no kernels, with the Gram matrix as the Hessian.
fn search_on_host(workspace: &Workspace, engine: &Engine, gram: Matrix, settings: &CoringSettings) -> Result<()> {
    let Workspace { dense, pattern, cholesky, state: scores, result, .. } = *workspace;
    engine.run(Correlation { lower: gram, scales: Matrix::ABSENT, out: cholesky.matrix, diagonal: 0.0 })?;
    let (mut weights, hessian) = (engine.fetch::<f32>(dense)?, engine.fetch(cholesky.matrix)?);
    let scores: Vec<f32> = engine.fetch::<f32>(scores)?.iter().map(|score| score * score).collect();
    let kept = coring::select_by_hessian(&weights, &hessian, pattern, settings);
    coring::redistribute(&mut weights, &scores, &kept, pattern, settings.redistribution);
    ranking::apply_mask(&mut weights, &kept);
    engine.upload(result, &weights)
}
