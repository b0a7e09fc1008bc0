//! What a job's weights take on disk.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::formats::{Checkpoint, Tensor};
use crate::pipeline::LayerReport;
use crate::types::Sparsity;

/// The bytes of all tensors.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sizes {
    /// In the source.
    pub source_bytes: u64,
    /// In the result, as it is stored.
    pub output_bytes: u64,
    /// In the result, with each N:M layer as its kept values and an index for each.
    pub packed_bytes: u64,
}

impl Sizes {
    pub(crate) fn stored(checkpoint: &Checkpoint) -> u64 {
        checkpoint.tensors().iter().map(|tensor| checkpoint.bytes(tensor).len() as u64).sum()
    }

    /// What `inspect` would find, but from the shapes alone, which spares a pass over the weights.
    pub(crate) fn new(source_bytes: u64, output: &Checkpoint, sparsity: Sparsity, layers: &[LayerReport]) -> Self {
        let pruned: HashSet<_> = layers.iter().map(|layer| &layer.name).collect();
        let packed = |tensor: &Tensor| {
            let stored = output.bytes(tensor).len() as u64;
            sparsity.pattern().filter(|_| pruned.contains(&tensor.name)).map_or(stored, |pattern| {
                let kept = tensor.count() / u64::from(pattern.group()) * u64::from(pattern.kept());
                let bits = tensor.stored.bitsize() as u64 + u64::from(pattern.group().next_power_of_two().ilog2());
                (kept * bits).div_ceil(8).min(stored)
            })
        };
        Self {
            source_bytes,
            output_bytes: Self::stored(output),
            packed_bytes: output.tensors().iter().map(packed).sum(),
        }
    }
}
