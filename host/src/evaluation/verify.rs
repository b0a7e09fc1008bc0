//! Checks that a checkpoint is finite and N:M, and says where it is not.

use serde::Serialize;

use crate::formats::{Checkpoint, Tensor, values};
use crate::types::{Error, Result, Sparsity, WeightType};

/// The first fault of one tensor.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// Its name.
    pub tensor: String,
    /// What is wrong, and where.
    pub message: String,
}

/// What a check of a whole checkpoint found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether there are no problems.
    pub ok: bool,
    /// What was checked.
    pub sparsity: Sparsity,
    /// Tensors checked for NaN and infinity.
    pub tensors: u64,
    /// Layers checked for the pattern.
    pub layers: u64,
    /// Tensors that are quantized.
    pub quantized_tensors: u64,
    /// Linear layers of the blocks that were not meant to be pruned.
    pub layers_left_dense: Vec<String>,
    /// What is wrong.
    pub problems: Vec<Problem>,
}

fn place(tensor: &Tensor, index: u64) -> String {
    let (output, input) = (index / tensor.width(), index % tensor.width());
    let (row, column) = if tensor.is_transposed { (input, output) } else { (output, input) };
    format!("row {row}, column {column}")
}

fn non_finite(checkpoint: &Checkpoint, tensor: &Tensor) -> Option<String> {
    let find = |bytes: &[u8]| values::first_non_finite(tensor.stored, bytes);
    // GPT-NeoX stores the score of a hidden token under this name. It is no weight, and in f16 it is -∞.
    // Gemma 4's towers store bounds to clip at, which are ±∞ where nothing is clipped.
    if [".masked_bias", ".input_min", ".input_max", ".output_min", ".output_max"]
        .iter()
        .any(|end| tensor.name.ends_with(end))
    {
        return None;
    }
    // Floats are scanned as they are stored, and unpacked only to say where a fault is.
    match tensor.grid() {
        None => _ = find(&checkpoint.as_stored(tensor))?,
        // Only fp8 has a code for NaN, and no other level takes such a scale to infinity.
        Some(grid) if grid.weights != WeightType::Fp8 && checkpoint.all_scales(tensor, |scale| scale.abs() < 1e30) => {
            return None;
        }
        Some(_) => {}
    }
    let index = checkpoint.position(tensor, find)?;
    Some(format!("holds NaN or infinity at {}", place(tensor, index)))
}

fn off_pattern(checkpoint: &Checkpoint, tensor: &Tensor, sparsity: Sparsity) -> Option<String> {
    if sparsity == Sparsity::Dense {
        return None;
    }
    let Some(pattern) = sparsity.pattern() else {
        let (zeros, wanted) =
            (values::zeros(tensor.stored, &checkpoint.bytes(tensor))?, tensor.count() - sparsity.kept(tensor.count()));
        return (zeros < wanted).then(|| format!("has {zeros} zeros, but sparsity {sparsity} needs {wanted}"));
    };
    let (kept, group) = (pattern.kept(), pattern.group());
    if !pattern.divides(tensor.width()) {
        return Some(format!("is {} wide, which {group} does not divide", tensor.width()));
    }
    let index = checkpoint.position(tensor, |run| values::first_overfull_group(tensor.stored, run, kept, group))?;
    Some(format!("is not {pattern}: the group at {} has more than {kept} non-zeros", place(tensor, index)))
}

fn off_mask(checkpoint: &Checkpoint, tensor: &Tensor) -> Option<String> {
    let (mask, group) = (checkpoint.mask(tensor)?, tensor.pattern?.group());
    let index = values::first_unmasked(tensor.stored, &checkpoint.bytes(tensor), mask, group)?;
    Some(format!("has a non-zero at {} that its mask drops", place(tensor, index)))
}

/// Refuses an input that holds NaN or infinity.
pub fn require_finite(checkpoint: &Checkpoint) -> Result<()> {
    match checkpoint.tensors().iter().find_map(|tensor| Some((&tensor.name, non_finite(checkpoint, tensor)?))) {
        Some((name, fault)) => Err(Error::Model(format!("{name} {fault}; fetch or export the model again"))),
        None => Ok(()),
    }
}

/// Checks that every tensor is finite, and that those that `is_pruned` picks have the pattern.
pub fn verify(checkpoint: &Checkpoint, sparsity: Sparsity, is_pruned: impl Fn(&Tensor) -> bool) -> Verification {
    let tensors = checkpoint.tensors();
    let problem = |tensor: &Tensor| {
        let message = non_finite(checkpoint, tensor)
            .or_else(|| is_pruned(tensor).then(|| off_pattern(checkpoint, tensor, sparsity))?)
            .or_else(|| off_mask(checkpoint, tensor));
        Some(Problem { tensor: tensor.name.clone(), message: message? })
    };
    let problems: Vec<_> = tensors.iter().filter_map(problem).collect();
    let left_dense = tensors.iter().filter(|tensor| tensor.is_block_linear() && !is_pruned(tensor));
    Verification {
        ok: problems.is_empty(),
        sparsity,
        tensors: tensors.len() as u64,
        layers: tensors.iter().filter(|tensor| is_pruned(tensor)).count() as u64,
        quantized_tensors: tensors.iter().filter(|tensor| tensor.grid().is_some()).count() as u64,
        layers_left_dense: left_dense.map(|tensor| tensor.name.clone()).collect(),
        problems,
    }
}
