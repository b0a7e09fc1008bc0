//! What a checkpoint holds, and what it would take if its zeros were left out.

use serde::Serialize;

use crate::formats::{Checkpoint, Tensor, packed, values};
use crate::types::{Pattern, WeightType};

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorSummary {
    /// Its name.
    pub name: String,
    /// Its element type, as safetensors names it.
    pub dtype: String,
    /// The type of its codes, if it is quantized. `dtype` is then the type that it is expanded to.
    pub weights: Option<WeightType>,
    /// The inputs that share a scale, if it is quantized.
    pub group_size: Option<u64>,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// The share of zeros in a tensor of floats.
    pub zeros: Option<f64>,
    /// The pattern that explains those zeros, if one does.
    pub pattern: Option<Pattern>,
    /// Its size in the file.
    pub stored_bytes: u64,
    /// Its size in the packed format.
    pub packed_bytes: u64,
}

/// A whole checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Values in all tensors.
    pub parameters: u64,
    /// The sum of the tensors' stored sizes.
    pub stored_bytes: u64,
    /// The sum of their packed sizes.
    pub packed_bytes: u64,
    /// In the order of their bytes.
    pub tensors: Vec<TensorSummary>,
}

pub fn inspect(checkpoint: &Checkpoint) -> Inspection {
    let tensors: Vec<_> =
        checkpoint.tensors().iter().map(|tensor| summarize(tensor, &checkpoint.bytes(tensor))).collect();
    Inspection {
        parameters: checkpoint.tensors().iter().map(Tensor::count).sum(),
        stored_bytes: tensors.iter().map(|tensor| tensor.stored_bytes).sum(),
        packed_bytes: tensors.iter().map(|tensor| tensor.packed_bytes).sum(),
        tensors,
    }
}

fn summarize(tensor: &Tensor, bytes: &[u8]) -> TensorSummary {
    let zeros = values::zeros(tensor.stored, bytes).map(|zeros| zeros as f64 / tensor.count().max(1) as f64);
    let pattern = tensor.pattern.or_else(|| find_pattern(tensor, bytes, zeros?));
    let (name, dtype, shape) = (tensor.name.clone(), format!("{:?}", tensor.stored), tensor.shape.clone());
    TensorSummary {
        name,
        dtype,
        weights: tensor.grid().map(|grid| grid.weights),
        group_size: tensor.grid().map(|grid| grid.group_size),
        shape,
        zeros,
        pattern,
        stored_bytes: tensor.stored_bytes(),
        packed_bytes: packed::Packing::smallest(tensor, None, pattern).bytes(),
    }
}

/// The pattern of a tensor's zeros, if they have one.
pub fn pattern_in(checkpoint: &Checkpoint, tensor: &Tensor) -> Option<Pattern> {
    summarize(tensor, &checkpoint.bytes(tensor)).pattern
}

/// The pattern with the smallest groups that accounts for nearly all zeros.
fn find_pattern(tensor: &Tensor, bytes: &[u8], zeros: f64) -> Option<Pattern> {
    let groups = (2..=tb_kernels::MAX_GROUP)
        .filter(|&group| zeros * f64::from(group) > 0.99 && tensor.width().is_multiple_of(group.into()));
    let mut patterns =
        groups.filter_map(|group| Pattern::new(values::fullest_group(tensor.stored, bytes, group)?, group).ok());
    // Rounding makes zeros of its own, so in a quantized tensor the pattern accounts for fewer of them.
    let share = if tensor.grid().is_some() { 0.7 } else { 0.9 };
    patterns.find(|pattern| 1.0 - f64::from(pattern.kept()) / f64::from(pattern.group()) > share * zeros)
}
