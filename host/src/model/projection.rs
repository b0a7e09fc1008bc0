//! A projection on the device: its weights and bias, with its forward and backward passes.

use std::cell::Cell;
use std::ops::Range;

use tb_kernels::ops::{AddBias, Epilogue};

use super::fp8_gradients::Fp8Gradients;
use super::host_experts::HostExperts;
use super::parameter::{Parameter, Placement, Placer};
use super::pass::{Gradients, Pass};
use super::spec::ProjectionSpec;
use super::transfer::Transfer;
use super::weight::{Weight, WeightFormat};
use super::workspace::Workspace;
use crate::device::{Engine, View, gemm};
use crate::formats::Checkpoint;
use crate::types::{DType, Matrix, Result};

/// The rows that a projection reads for a batch, or the gradients of those that it writes.
#[derive(Clone, Copy)]
pub struct Inputs {
    /// One row for each token, or in a mixture for each token of one expert after another.
    pub all: Matrix,
    /// In a mixture: each expert's number of rows, as a [`GroupedLinear`](tb_kernels::ops::GroupedLinear) reads them.
    pub(super) runs: Matrix,
}

impl From<Matrix> for Inputs {
    fn from(all: Matrix) -> Self {
        Self { all, runs: Matrix::ABSENT }
    }
}

impl Inputs {
    /// The rows of each of so many experts. In a mixture that waits for the device.
    pub fn expert_rows(self, engine: &Engine, experts: u64) -> Result<impl Iterator<Item = Range<u64>>> {
        let runs: Vec<[u32; 2]> = if self.runs.is_present() { engine.fetch(self.runs)? } else { Vec::new() };
        let count_of = move |expert: u64| match self.runs.is_present() {
            true => runs.iter().find(|run| u64::from(run[0]) == expert).map_or(0, |run| run[1].into()),
            false => self.all.rows,
        };
        Ok((0..experts).map(count_of).scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end)))
    }

    /// Another matrix, whose rows belong to the same experts.
    pub(super) fn with(self, all: Matrix) -> Self {
        Self { all, ..self }
    }
}

/// The smallest format of bf16 weights that holds all of a projection's tensors in a checkpoint.
pub(super) fn smallest_format(spec: &ProjectionSpec, checkpoint: &Checkpoint) -> WeightFormat {
    WeightFormat::COMPRESSED.into_iter().find(|&format| fits(format, spec, checkpoint)).unwrap_or(WeightFormat::Dense)
}

pub(super) fn fits(format: WeightFormat, spec: &ProjectionSpec, checkpoint: &Checkpoint) -> bool {
    format.supports(spec.inputs) && holds(format, spec, checkpoint)
}

/// Whether a format holds all of a projection's tensors in a checkpoint.
pub fn holds(format: WeightFormat, spec: &ProjectionSpec, checkpoint: &Checkpoint) -> bool {
    spec.layers().iter().all(|layer| checkpoint.get(&layer.name).is_some_and(|tensor| format.holds(checkpoint, tensor)))
}

/// The memory of a projection's weights, for each [`Placement`].
#[derive(Clone)]
enum Storage {
    Fixed(Weight),
    Smallest(Workspace),
    Editable { copy: Weight },
    Offloaded(Box<HostExperts>),
}

/// The linear layers that share one input.
#[derive(Clone)]
pub struct Projection {
    /// Its shape and the names of its tensors.
    pub spec: ProjectionSpec,
    /// The stacked weights in bf16. They are absent if the placement may hold compressed weights alone, or offloads them.
    pub dense: Parameter,
    /// Optional: one row.
    pub bias: Parameter,
    storage: Storage,
    staging: Matrix,
    /// What forward passes multiply by, which depends on what was last loaded.
    active: Cell<Weight>,
}

impl Projection {
    pub(super) fn new(placer: &mut Placer, spec: &ProjectionSpec) -> Self {
        let (rows, cols) = (spec.rows(), spec.inputs);
        let is_compressed = |format: WeightFormat| format != WeightFormat::Dense && format.supports(cols);
        let (dense, storage) = match (placer.placement)(spec) {
            Placement::Smallest => {
                let dense_room = |arena: &mut _, ()| Weight::new(arena, WeightFormat::Dense, rows, cols);
                (Parameter::ABSENT, Storage::Smallest(Workspace::new(placer.values, [()], dense_room)))
            }
            Placement::Offloaded(format) => {
                (Parameter::ABSENT, Storage::Offloaded(HostExperts::new(placer.values, spec, format).into()))
            }
            Placement::Fixed(format) if is_compressed(format) => {
                (Parameter::ABSENT, Storage::Fixed(Weight::new(placer.values, format, rows, cols)))
            }
            Placement::Editable(format) if is_compressed(format) => {
                let (dense, copy) = (placer.matrix(rows, cols), |arena: &mut _| Weight::new(arena, format, rows, cols));
                // A forward pass never comes between a gradient and its use, so the copy takes that memory.
                let copy = match dense.gradient.is_present() {
                    true => Workspace::within(dense.gradient).lay_out(copy),
                    false => copy(placer.values),
                };
                (dense, Storage::Editable { copy })
            }
            Placement::Fixed(_) | Placement::Editable(_) => {
                let dense = placer.matrix(rows, cols);
                (dense, Storage::Fixed(Weight::Dense(dense.value)))
            }
        };
        Self {
            spec: spec.clone(),
            dense,
            bias: placer.vector(spec.has_bias, rows),
            active: Cell::new(if let Storage::Fixed(weight) = storage { weight } else { Weight::Dense(dense.value) }),
            storage,
            staging: placer.staging,
        }
    }

    /// The weights that forward passes multiply by.
    pub fn weight(&self) -> Weight {
        self.active.get()
    }

    /// Its weight tensors, by their names.
    pub fn weight_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        self.spec.layers().into_iter().map(|layer| (layer.name, self.dense.rows_in(layer.rows)))
    }

    /// Its bias tensors, by their names.
    pub fn bias_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        self.spec.bias_layers().into_iter().map(|layer| (layer.name, self.bias.cols_in(layer.rows)))
    }

    /// Loads the weights, but not the bias.
    pub(super) fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        let spec = &self.spec;
        let weight = match self.storage {
            Storage::Offloaded(ref experts) => {
                experts.choose_format(|format| holds(format, spec, checkpoint));
                return experts.load(checkpoint);
            }
            Storage::Fixed(weight) => weight,
            Storage::Smallest(room) => {
                room.lay_out(|arena| Weight::new(arena, smallest_format(spec, checkpoint), spec.rows(), spec.inputs))
            }
            Storage::Editable { .. } => Weight::Dense(self.dense.value),
        };
        for layer in spec.layers() {
            let tensor = checkpoint.require(&layer.name)?;
            weight.rows_in(layer.rows).load(engine, transfer, checkpoint, tensor, self.staging)?;
        }
        self.active.set(weight);
        self.weights_changed(engine, |format| holds(format, spec, checkpoint))
    }

    fn offloaded(&self) -> Option<&HostExperts> {
        if let Storage::Offloaded(experts) = &self.storage { Some(experts) } else { None }
    }

    /// Whether its experts are on the device only while they are worked on.
    pub fn is_offloaded(&self) -> bool {
        self.offloaded().is_some()
    }

    /// Frees any memory that it has on the host, until it is loaded again.
    pub(super) fn unload(&self) {
        self.offloaded().into_iter().for_each(HostExperts::unload);
    }

    /// Where an expert's dense weights are, after [`Self::bring`].
    pub fn place_of(&self, expert: u64) -> Matrix {
        self.offloaded().map_or_else(|| self.dense.value.rows_in(self.spec.expert_rows(expert)), HostExperts::place)
    }

    /// Has an expert's dense weights on the device, at least until the next forward pass or the next expert.
    pub fn bring(&self, engine: &Engine, expert: u64) -> Result<Matrix> {
        self.offloaded().map_or(Ok(self.place_of(expert)), |experts| experts.bring(engine, expert..expert + 1))
    }

    /// Keeps the changes that were made to them since.
    pub fn keep_changes(&self, engine: &Engine, expert: u64) -> Result<()> {
        self.offloaded().map_or(Ok(()), |experts| experts.take_back(engine, expert))
    }

    /// Must follow any change to the dense weights. `now_holds` says whether a format holds the new weights.
    pub fn weights_changed(&self, engine: &Engine, now_holds: impl FnOnce(WeightFormat) -> bool) -> Result<()> {
        if let Some(experts) = self.offloaded() {
            experts.choose_format(now_holds);
            return Ok(());
        }
        let Storage::Editable { copy } = self.storage else { return Ok(()) };
        self.active.set(if now_holds(copy.format()) { copy } else { Weight::Dense(self.dense.value) });
        self.weight().compress(engine, self.dense.value)
    }

    /// Computes the layers' outputs, which replace a bf16 `out` and are added to an f32 one.
    pub(super) fn forward(&self, pass: &Pass, inputs: &Inputs, out: Matrix) -> Result<()> {
        if let Some(experts) = self.offloaded() {
            let rows = Vec::from_iter(inputs.expert_rows(pass.engine, self.spec.experts)?);
            return experts.forward(pass.engine, pass.policy, &rows, [inputs.all, out]);
        }
        if inputs.runs.is_present() && self.spec.is_grouped() {
            return pass.engine.run(self.weight().grouped(pass.policy, inputs.all, inputs.runs, out));
        }
        let experts = inputs.expert_rows(pass.engine, self.spec.experts)?;
        for (expert, rows) in (0..).zip(experts).filter(|(_, rows)| !rows.is_empty()) {
            let weight = self.weight().rows_in(self.spec.expert_rows(expert));
            let [input, out] = [inputs.all, out].map(|all| all.rows_in(rows.clone()));
            weight.apply(pass.engine, pass.policy, input, out, out.dtype == DType::F32, self.staging)?;
        }
        if self.bias.value.is_present() { pass.engine.run(AddBias { bias: self.bias.value, out }) } else { Ok(()) }
    }

    /// From the gradient of the output, computes those of the weights, the bias and, if it has a place, the input.
    /// That replaces a bf16 `d_input`, and is added to an f32 one.
    pub(super) fn backward(
        &self,
        engine: &Engine,
        gradients: &Gradients,
        input: Matrix,
        d_out: &Inputs,
        d_input: Matrix,
    ) -> Result<()> {
        for (expert, rows) in (0..).zip(d_out.expert_rows(engine, self.spec.experts)?) {
            let weights = self.dense.rows_in(self.spec.expert_rows(expert));
            let [d_out, input, d_input] = [d_out.all, input, d_input].map(|all| all.rows_if_any(rows.clone()));
            let fp8 = gradients.fp8.filter(|_| Fp8Gradients::takes(&self.spec));
            match fp8 {
                Some(fp8) => fp8.of_weights(engine, d_out, input, weights.gradient),
                None => engine.run(gemm(weights.gradient, Epilogue::Assign, d_out.transposed(), input)),
            }?;
            let epilogue = if d_input.dtype == DType::F32 { Epilogue::Add } else { Epilogue::Assign };
            match fp8 {
                _ if !d_input.is_present() => Ok(()),
                Some(fp8) => fp8.of_input(engine, d_out, weights.value, d_input),
                None => engine.run(gemm(d_input, epilogue, d_out, weights.value)),
            }?;
        }
        if self.bias.gradient.is_present() {
            gradients.sums.sum(engine, d_out.all, Matrix::ABSENT, self.bias.gradient)?;
        }
        Ok(())
    }
}
