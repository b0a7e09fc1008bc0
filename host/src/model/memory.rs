//! Plans the device memory of a model's blocks: their weights, their activations and their gradients.

use super::block::Block;
use super::fp8_gradients::Fp8Gradients;
use super::operator::Operator;
use super::parameter::{Placement, Placer};
use super::pass::{Activations, BatchShape, Gradients};
use super::spec::{BlockSpec, ProjectionSpec, Spec, SublayerSpec};
use super::sublayer::{NormBuffers, Sublayer};
use super::tail::TailScratch;
use super::weight::WeightFormat;
use super::workspace::{BlockWorkspace, Workspace};
use crate::device::{Arena, DeviceInfo};
use crate::linalg::ColumnSums;
use crate::types::{DType, Matrix};

/// The most dense weights that are on their way into or out of a compressed format at once. Smaller copies are slower.
const STAGING_VALUES: u64 = 16 << 20;

/// How the blocks of a model are put on the device.
#[derive(Clone, Copy)]
pub struct BlockLayout<'a> {
    /// The formats of each projection's weights.
    pub placement: &'a dyn Fn(&ProjectionSpec) -> Placement,
    /// Where backward passes put the parameters' gradients. All blocks share these places.
    pub gradients: Option<&'a Gradients>,
}

impl<'a> BlockLayout<'a> {
    /// Dense weights, for forward passes alone.
    pub const DENSE: Self = Self { placement: &|_| Placement::DENSE, gradients: None };

    /// Dense weights, for forward and backward passes.
    pub fn trainable(gradients: &'a Gradients) -> Self {
        Self { gradients: Some(gradients), ..Self::DENSE }
    }

    /// Plans all blocks, each in memory of its own.
    pub fn resident(self, arena: &mut Arena, spec: &Spec) -> Vec<Block> {
        let staging = self.staging(arena, spec);
        spec.blocks.iter().map(|block| assemble(block, |sublayer| self.place(arena, staging, sublayer))).collect()
    }

    /// Plans all blocks in the same memory, so that only the one that was last loaded can run. Mixers and feed-forward
    /// networks have separate regions, so one can be loaded while the other works.
    pub fn streamed(self, arena: &mut Arena, spec: &Spec) -> Vec<Block> {
        let staging = self.staging(arena, spec);
        let weights = BlockWorkspace::new(arena, spec, |arena, sublayer| self.place(arena, staging, sublayer));
        let place = |sublayer: &SublayerSpec| {
            weights.of(sublayer.operator.half()).lay_out(|arena| self.place(arena, staging, sublayer))
        };
        spec.blocks.iter().map(|block| assemble(block, place)).collect()
    }

    fn place(self, values: &mut Arena, staging: Matrix, spec: &SublayerSpec) -> Sublayer {
        let placement = self.placement;
        match self.gradients {
            None => Sublayer::new(&mut Placer { values, gradients: None, placement, staging }, spec),
            Some(gradients) => gradients.parameters.of(spec.operator.half()).lay_out(|gradients| {
                Sublayer::new(&mut Placer { values, gradients: Some(gradients), placement, staging }, spec)
            }),
        }
    }

    /// Room for some dense rows of any projection that may be held compressed alone.
    fn staging(self, arena: &mut Arena, spec: &Spec) -> Matrix {
        let values = |projection: &ProjectionSpec| match (self.placement)(projection) {
            Placement::Fixed(WeightFormat::Dense) | Placement::Editable(_) | Placement::Offloaded(_) => 0,
            Placement::Fixed(_) | Placement::Smallest => {
                projection.rows().min((STAGING_VALUES / projection.inputs).max(1)) * projection.inputs
            }
        };
        let most = spec.projections().map(values).max().unwrap_or(0);
        arena.optional(most > 0, DType::Bf16, 1, most)
    }
}

fn assemble(spec: &BlockSpec, mut place: impl FnMut(&SublayerSpec) -> Sublayer) -> Block {
    Block { mixer: place(&spec.mixer), ffn: place(&spec.ffn), is_parallel: spec.is_parallel }
}

impl Activations {
    /// Plans for forward passes of any of a model's blocks, on batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        Self::of_shape(arena, spec, BatchShape { tokens, for_backward: false })
    }

    /// Plans for forward passes that a backward pass follows, on batches of up to so many tokens.
    pub fn for_backward(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        Self::of_shape(arena, spec, BatchShape { tokens, for_backward: true })
    }

    fn of_shape(arena: &mut Arena, spec: &Spec, largest: BatchShape) -> Self {
        Self {
            largest,
            norms: BlockWorkspace::new(arena, spec, |arena, own| NormBuffers::new(arena, own, largest)),
            operators: BlockWorkspace::new(arena, spec, |arena, own| {
                Operator::plan_buffers(arena, &own.operator, largest);
            }),
        }
    }
}

impl Gradients {
    /// Plans for backward passes of any of a model's blocks, on batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let parameters = |gradients: &mut Arena, sublayer: &SublayerSpec| {
            let (values, placement) = (&mut Arena::default(), BlockLayout::DENSE.placement);
            let mut placer = Placer { values, gradients: Some(gradients), placement, staging: Matrix::ABSENT };
            Sublayer::new(&mut placer, sublayer)
        };
        let has_post_norm = spec.sublayers().any(|sublayer| sublayer.post_norm.is_some());
        // Every norm and bias is as wide as some projection's input or output, or narrower.
        let widest = spec.projections().map(|projection| projection.inputs.max(projection.outputs)).max().unwrap_or(0);
        Self {
            residual: arena.matrix(DType::F32, tokens, spec.stream_width),
            rounded: arena.matrix(DType::Bf16, tokens, spec.stream_width),
            normed: arena.matrix(DType::Bf16, tokens, spec.hidden_size),
            unnormed: arena.optional(has_post_norm, DType::Bf16, tokens, spec.hidden_size),
            parameters: BlockWorkspace::new(arena, spec, parameters),
            scratch: Workspace::new(arena, spec.sublayers(), |arena, own| {
                arena.phase(|arena| Operator::plan_scratch(arena, &own.operator, tokens));
                own.tail.iter().for_each(|tail| _ = TailScratch::new(arena, tail, tokens));
            }),
            sums: ColumnSums::new(arena, tokens, widest),
            by_head: arena.matrix(DType::F32, 1, widest),
            fp8: None,
        }
    }

    /// The same for an optimizer, whose gradients may be a little noisy if that makes them faster.
    pub fn for_training(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, tokens: u64) -> Self {
        Self { fp8: Fp8Gradients::if_faster(arena, device, spec, tokens), ..Self::new(arena, spec, tokens) }
    }
}
