//! What a job's weights take on disk.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::formats::packed::Layout;
use crate::formats::{Checkpoint, Tensor};
use crate::journal::LayerReport;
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
        checkpoint.tensors().iter().map(Tensor::stored_bytes).sum()
    }

    /// What `inspect` would find, but from the shapes alone, which spares a pass over the weights.
    pub(crate) fn new(source_bytes: u64, output: &Checkpoint, sparsity: Sparsity, layers: &[LayerReport]) -> Self {
        let pruned: HashSet<_> = layers.iter().map(|layer| &layer.name).collect();
        let packed = |tensor: &Tensor| {
            let pattern = sparsity.pattern().filter(|_| pruned.contains(&tensor.name));
            pattern.and_then(|pattern| Layout::of(tensor, pattern).bytes()).unwrap_or(tensor.stored_bytes())
        };
        Self {
            source_bytes,
            output_bytes: Self::stored(output),
            packed_bytes: output.tensors().iter().map(packed).sum(),
        }
    }
}
