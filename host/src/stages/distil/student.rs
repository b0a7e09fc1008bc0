//! The model that distillation trains, with its optimizer's state. What does not fit on the device is kept on the host,
//! and the blocks then take turns in one place for it.

use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{
    Block, BlockLayout, Gradients, Network, Pass, Placement, Spec, Tape, Transfer, WeightFormat, Workspace,
};
use crate::solvers::{LrSchedule, MaskedOptimizer, RoundingRates, TrainedTensor};
use crate::stages::context::StageContext;
use crate::stages::parameter_group::ParameterGroup;
use crate::stages::selection::Selection;
use crate::types::{Matrix, Result};

/// What distillation gives up to take less of the device. Each level includes those before it, and none changes a bit.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Saving {
    None,
    /// Each block's activations are computed again for its backward pass.
    Activations,
    /// The optimizer's state is on the host.
    State,
    /// So are the student's weights.
    Student,
    /// The teacher's blocks are loaded again for every pass.
    Teacher,
}

impl Saving {
    /// The levels that a device allows, the fastest first.
    pub fn choices(can_offload: bool) -> impl Iterator<Item = Self> {
        let all = [Self::None, Self::Activations, Self::State, Self::Student, Self::Teacher];
        all.into_iter().filter(move |&level| can_offload || level < Self::State)
    }
}

/// The host's copies of some matrices, whose places on the device others use too.
#[derive(Default)]
struct HostCopy(Vec<(Matrix, Vec<u8>)>);

impl HostCopy {
    fn of(matrices: impl Iterator<Item = Matrix>, is_wanted: bool) -> Self {
        Self(matrices.filter(|_| is_wanted).map(|matrix| (matrix, Vec::new())).collect())
    }

    fn upload(&self, engine: &Engine) -> Result<()> {
        self.0.iter().try_for_each(|(matrix, bytes)| engine.upload(*matrix, bytes))
    }

    fn download(&mut self, engine: &Engine) -> Result<()> {
        self.0.iter_mut().try_for_each(|(matrix, bytes)| {
            bytes.resize(matrix.bytes(), 0);
            engine.download(*matrix, bytes)
        })
    }
}

/// A block's trained tensors, or the final norm's gain, with what of them is kept on the host.
struct Part {
    group: ParameterGroup,
    weights: HostCopy,
    state: HostCopy,
}

impl Part {
    fn upload(&self, engine: &Engine) -> Result<()> {
        self.weights.upload(engine).and_then(|()| self.state.upload(engine))
    }

    fn download(&mut self, engine: &Engine) -> Result<()> {
        self.weights.download(engine).and_then(|()| self.state.download(engine))
    }
}

pub struct Student {
    pub network: Network,
    optimizer: MaskedOptimizer,
    /// One for each block, and then one for the final norm.
    parts: Vec<Part>,
}

/// How a student is trained.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub optimizer: MaskedOptimizer,
    pub selection: &'a Selection<'a>,
    /// It is there if the layers are quantized.
    pub rounding: Option<RoundingRates>,
    /// What forward passes multiply by.
    pub format: WeightFormat,
}

impl Student {
    /// Plans for batches of as many tokens as `gradients` has room for.
    pub fn new(arena: &mut Arena, spec: &Spec, gradients: &Gradients, training: Training, saving: Saving) -> Self {
        let Training { optimizer, selection, rounding, format } = training;
        let (offloads_state, offloads_weights) = (saving >= Saving::State, saving >= Saving::Student);
        let lay_out = if offloads_weights { Network::streamed } else { Network::new };
        let layout = BlockLayout { placement: &|_| Placement::Editable(format), gradients: Some(gradients) };
        let network = lay_out(arena, spec, gradients.residual.rows, layout);
        let group = |arena: &mut Arena, block: &Block| {
            ParameterGroup::of_block(arena, &optimizer, block.tensors(), selection, rounding)
        };
        let shared = offloads_state.then(|| Workspace::new(arena, &network.blocks, group));
        let of_block = |block: &Block| {
            let group = match shared {
                Some(shared) => shared.lay_out(|arena| group(arena, block)),
                None => group(arena, block),
            };
            let weights = HostCopy::of(block.tensors().into_iter().map(|(_, own)| own.value), offloads_weights);
            Part { weights, state: HostCopy::of(group.tensors().flat_map(TrainedTensor::state), offloads_state), group }
        };
        let mut parts = Vec::from_iter(network.blocks.iter().map(of_block));
        let group = ParameterGroup::of_dense(arena, &optimizer, &spec.head.norm.name, network.head.norm.gain, rounding);
        parts.push(Part { group, weights: HostCopy::default(), state: HostCopy::default() });
        Self { network, optimizer, parts }
    }

    pub fn offloaded_bytes(&self) -> u64 {
        let copies = self.parts.iter().flat_map(|part| part.weights.0.iter().chain(&part.state.0));
        copies.map(|(matrix, _)| matrix.bytes() as u64).sum()
    }

    /// Every trained tensor. Its matrices hold its own values only within [`Self::visit`].
    pub fn tensors(&self) -> impl Iterator<Item = &TrainedTensor> {
        self.parts.iter().flat_map(|part| part.group.tensors())
    }

    /// Loads the model, and starts the optimizer on it.
    pub fn load(&mut self, context: &StageContext, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.network.load_ends(context.engine, transfer, checkpoint)?;
        self.parts.iter_mut().enumerate().try_for_each(|(index, part)| {
            self.network.blocks.get(index).map_or(Ok(()), |block| block.load(context.engine, transfer, checkpoint))?;
            part.group.start(context, &self.optimizer, checkpoint)?;
            part.download(context.engine)
        })
    }

    pub fn freeze_masks(&mut self) {
        let tensors = self.parts.iter_mut().flat_map(|part| part.group.parameters());
        tensors.for_each(|own| self.optimizer.freeze_mask(own));
    }

    /// Shows `look` each group of tensors while it is on the device.
    pub fn visit(&self, engine: &Engine, mut look: impl FnMut(&ParameterGroup) -> Result<()>) -> Result<()> {
        self.parts.iter().try_for_each(|part| part.upload(engine).and_then(|()| look(&part.group)))
    }

    /// Lets `edit` change each trained tensor while it is on the device.
    pub fn edit(&mut self, engine: &Engine, mut edit: impl FnMut(&mut TrainedTensor) -> Result<()>) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| {
            part.upload(engine)?;
            part.group.parameters().try_for_each(&mut edit)?;
            part.download(engine)
        })
    }

    /// Takes a batch through all blocks, in place.
    pub fn forward(&self, pass: &Pass, tape: &Tape, residual: Matrix) -> Result<()> {
        self.network.blocks.iter().zip(&self.parts).enumerate().try_for_each(|(index, (block, part))| {
            part.weights.upload(pass.engine)?;
            block.recompress(pass.engine)?;
            tape.forward_block(pass, index, block, residual)
        })
    }

    /// Goes back from the loss's gradients. Each block takes its optimizer step as soon as the pass has left it, so
    /// only one block's gradients exist at a time.
    pub fn learn(
        &mut self,
        pass: &Pass,
        tape: &Tape,
        gradients: &Gradients,
        tokens: u64,
        schedule: LrSchedule,
    ) -> Result<()> {
        let (engine, Self { network, optimizer, parts }) = (pass.engine, self);
        tape.backward(pass, &network.blocks, gradients, tokens, 0, |index| {
            parts[index].state.upload(engine)?;
            parts[index].group.step(engine, optimizer, schedule)?;
            parts[index].download(engine)?;
            let Some(below) = index.checked_sub(1) else { return Ok(()) };
            parts[below].weights.upload(engine)?;
            if tape.has_checkpoints() { network.blocks[below].recompress(engine) } else { Ok(()) }
        })?;
        parts[network.blocks.len()].group.step(engine, optimizer, schedule)
    }
}
