//! What a job's weights take on disk.

use serde::{Deserialize, Serialize};

use crate::formats::packed::Packing;
use crate::formats::{Checkpoint, Tensor};
use crate::types::Pattern;

/// The bytes of all tensors.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sizes {
    /// In the source.
    pub source_bytes: u64,
    /// In the result, as it is stored.
    pub output_bytes: u64,
    /// In the result, as the packed format would store it.
    pub packed_bytes: u64,
}

impl Sizes {
    pub(crate) fn stored(checkpoint: &Checkpoint) -> u64 {
        checkpoint.tensors().iter().map(Tensor::stored_bytes).sum()
    }

    /// What `inspect` would find, but from the shapes alone, which spares a pass over the weights.
    pub(crate) fn new(source_bytes: u64, output: &Checkpoint, pattern_of: impl Fn(&Tensor) -> Option<Pattern>) -> Self {
        let packed = |tensor| Packing::smallest(tensor, None, pattern_of(tensor)).bytes();
        Self {
            source_bytes,
            output_bytes: Self::stored(output),
            packed_bytes: output.tensors().iter().map(packed).sum(),
        }
    }
}
