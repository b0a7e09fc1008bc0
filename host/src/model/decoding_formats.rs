//! The formats that a model's weights have on the device while it decodes.

use std::collections::HashMap;

use super::parameter::Placement;
use super::projection::{fits, smallest_format};
use super::spec::{ProjectionKind, ProjectionSpec, Spec};
use super::weight::WeightFormat;
use crate::device::DeviceInfo;
use crate::formats::{Checkpoint, Tensor};

/// A format for each projection and for the LM head.
pub struct DecodingFormats {
    /// By the name of each projection's first tensor.
    projections: HashMap<String, WeightFormat>,
    pub(super) head: WeightFormat,
}

fn first_name(projection: &ProjectionSpec) -> String {
    projection.layers().swap_remove(0).name
}

impl DecodingFormats {
    /// The formats that hold a checkpoint's weights in the fewest bytes. Finding them reads the weights.
    ///
    /// On a CPU, quantized weights keep their zeros, because its integer dot products gain nothing from 2:4.
    pub fn smallest(spec: &Spec, checkpoint: &Checkpoint, device: &DeviceInfo) -> Self {
        let quantized = |tensor: &Tensor| tensor.grid().map(WeightFormat::Quantized);
        let head = checkpoint.get(&spec.head.name).filter(|_| spec.head.projection.is_none()).and_then(|tensor| {
            quantized(tensor).filter(|format| format.supports(spec.hidden_size) && format.holds(checkpoint, tensor))
        });
        let own = Self::chosen(spec, |projection| {
            let grid = checkpoint.get(&first_name(projection)).and_then(Tensor::grid);
            let sparse = grid.filter(|_| device.is_gpu).map(WeightFormat::SparseQuantized);
            (sparse.into_iter().chain(grid.map(WeightFormat::Quantized)))
                .find(|&own| fits(own, projection, checkpoint))
                .unwrap_or_else(|| smallest_format(projection, checkpoint))
        });
        Self { head: head.unwrap_or(own.head), ..own }
    }

    /// The formats that `choose` gives for the projections, whatever a checkpoint holds, and a dense head.
    pub fn chosen(spec: &Spec, choose: impl Fn(&ProjectionSpec) -> WeightFormat) -> Self {
        let projections = spec.projections().map(|projection| (first_name(projection), choose(projection))).collect();
        Self { projections, head: WeightFormat::Dense }
    }

    pub(super) fn placement(&self, projection: &ProjectionSpec) -> Placement {
        // Latent attention multiplies by a part of this layer's transpose as it decodes, which no compressed format allows.
        if projection.kind == ProjectionKind::KvUp {
            return Placement::DENSE;
        }
        Placement::Fixed(self.projections[&first_name(projection)])
    }
}
