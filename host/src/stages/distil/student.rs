//! The model that distillation trains, with its optimizer's state. What does not fit on the device is kept on the host,
//! and the blocks then take turns in one place for it.
//!
//! Among several ranks, each block's state has one owner. It gets the sum of the block's gradients, takes the step, and
//! sends the new weights to the others, all while the backward pass goes on below.

use tb_kernels::ops::Convert;

use crate::device::{Arena, Collective, Engine, Replays, View};
use crate::formats::Checkpoint;
use crate::model::{
    Block, BlockLayout, Gradients, Network, Pass, Placement, Spec, Tape, Transfer, WeightFormat, Workspace,
};
use crate::solvers::{LrSchedule, MaskedOptimizer, RoundingRates, TrainedTensor};
use crate::stages::context::StageContext;
use crate::stages::parameter_group::ParameterGroup;
use crate::stages::selection::Selection;
use crate::types::{DType, Matrix, Rank, Result};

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
    /// The rank that has its optimizer's state.
    owner: u32,
    /// Among several ranks: where a backward pass leaves each gradient. It is copied from there, to be summed during the next.
    gradients: Vec<Matrix>,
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

    /// Starts summing the gradients for their owner.
    fn send_gradients(&self, engine: &Engine) -> Result<()> {
        for (&source, own) in self.gradients.iter().zip(self.group.tensors()) {
            engine.run(Convert { source, out: own.gradient, reverse: false })?;
        }
        engine.start_exchange(self.group.tensors().map(|own| Collective::Reduce(own.gradient, self.owner)))
    }

    /// Lets the owner take a step with those sums, and starts sending its weights.
    fn step(&mut self, engine: &Engine, optimizer: &MaskedOptimizer, schedule: LrSchedule) -> Result<()> {
        engine.finish_exchange()?;
        if engine.rank().index == self.owner {
            self.state.upload(engine)?;
            self.group.step(engine, optimizer, schedule)?;
        } else {
            self.group.parameters().for_each(|own| optimizer.count_step(own, schedule));
        }
        engine.start_exchange(self.group.tensors().map(|own| Collective::Broadcast(own.weights, self.owner)))?;
        if !self.weights.0.is_empty() {
            engine.finish_exchange()?;
        }
        self.download(engine)
    }
}

pub struct Student {
    pub network: Network,
    optimizer: MaskedOptimizer,
    /// One for each block, and then one for the final norm.
    parts: Vec<Part>,
    /// Each block's forward and backward pass, which a GPU runs as graphs.
    forwards: Vec<Replays>,
    backwards: Vec<Replays>,
    /// Whether a block's step waits until the backward pass has left the next one, so that the exchange overlaps that.
    steps_late: bool,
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
    pub rank: Rank,
}

impl Student {
    /// Plans for batches of as many tokens as `gradients` has room for.
    pub fn new(arena: &mut Arena, spec: &Spec, gradients: &Gradients, training: Training, saving: Saving) -> Self {
        let Training { optimizer, selection, rounding, format, rank } = training;
        let (offloads_state, offloads_weights) = (saving >= Saving::State, saving >= Saving::Student);
        let lay_out = if offloads_weights { Network::streamed } else { Network::new };
        let layout = BlockLayout { placement: &|_| Placement::Editable(format), gradients: Some(gradients) };
        let network = lay_out(arena, spec, gradients.residual.rows, layout);
        let group = |arena: &mut Arena, index: usize| match network.blocks.get(index) {
            Some(block) => ParameterGroup::of_block(arena, &optimizer, block.tensors(), selection, rounding),
            None => ParameterGroup::of_dense(arena, &optimizer, &spec.head.norm.name, network.head.norm.gain, rounding),
        };
        let move_gradients = |arena: &mut Arena, group: &mut ParameterGroup| {
            let moved = |own: &mut TrainedTensor| {
                let place = arena.like(own.gradient, DType::F32);
                std::mem::replace(&mut own.gradient, place)
            };
            Vec::from_iter(group.parameters().map(moved))
        };
        let indices = 0..=network.blocks.len();
        let shared = (offloads_state || !rank.is_alone()).then(|| Workspace::new(arena, indices.clone(), group));
        let exchanged = (!rank.is_alone()).then(|| {
            Workspace::new(arena, indices.clone(), |arena, index| {
                move_gradients(arena, &mut group(&mut Arena::default(), index))
            })
        });
        let part = |index: usize| {
            let owner = index as u32 % rank.count;
            let is_own = owner == rank.index;
            let mut group = match shared.filter(|_| offloads_state || !is_own) {
                Some(shared) => shared.lay_out(|arena| group(arena, index)),
                None => group(arena, index),
            };
            let gradients = exchanged.map(|place| place.lay_out(|arena| move_gradients(arena, &mut group)));
            let tensors = network.blocks.get(index).into_iter().flat_map(Block::tensors);
            let weights = HostCopy::of(tensors.map(|(_, own)| own.value), offloads_weights);
            let state = HostCopy::of(group.tensors().flat_map(TrainedTensor::state), offloads_state && is_own);
            Part { group, owner, gradients: gradients.unwrap_or_default(), weights, state }
        };
        let parts = indices.map(part).collect();
        let [forwards, backwards] =
            [(); 2].map(|()| network.blocks.iter().map(|_| Replays::new(spec.training_needs_host())).collect());
        Self { network, optimizer, parts, forwards, backwards, steps_late: !rank.is_alone() && !offloads_weights }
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

    /// Shows `look` each group of tensors while it is on the device. All ranks must call it together.
    pub fn visit(&self, engine: &Engine, mut look: impl FnMut(&ParameterGroup) -> Result<()>) -> Result<()> {
        self.parts.iter().try_for_each(|part| {
            part.upload(engine)?;
            let state = part.group.tensors().flat_map(TrainedTensor::state);
            engine.exchange(state.map(|matrix| Collective::Broadcast(matrix, part.owner)))?;
            look(&part.group)
        })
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
            self.forwards[index].run(pass.engine, residual.rows, || tape.forward_block(pass, index, block, residual))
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
        let (engine, Self { network, optimizer, parts, backwards, steps_late, .. }) = (pass.engine, self);
        let (last, mut waiting) = (network.blocks.len(), None);
        let mut hand_on = |parts: &mut [Part], index: usize| {
            waiting.take().map_or(Ok(()), |above: usize| parts[above].step(engine, optimizer, schedule))?;
            parts[index].send_gradients(engine)?;
            waiting = (*steps_late && index != last).then_some(index);
            if waiting.is_some() { Ok(()) } else { parts[index].step(engine, optimizer, schedule) }
        };
        for (index, block) in network.blocks.iter().enumerate().rev() {
            // The last block's weights are still there from the forward pass.
            if index + 1 < last {
                parts[index].weights.upload(engine)?;
                if tape.has_checkpoints() {
                    block.recompress(engine)?;
                }
            }
            backwards[index].run(engine, tokens, || tape.backward_block(pass, index, block, gradients, tokens))?;
            hand_on(parts, index)?;
        }
        hand_on(parts, last)?;
        engine.finish_exchange()
    }
}
