//! The weights of stacked experts that the device has no room for. They stay on the host, and pass through a window.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::parameter::ExpertRoom;
use super::spec::ProjectionSpec;
use super::transfer::dtype_of;
use super::weight::{KernelPolicy, Weight, WeightFormat};
use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, values};
use crate::types::{DType, Matrix, Precision, Result};

#[derive(Clone)]
pub(super) struct HostExperts {
    spec: ProjectionSpec,
    /// The bf16 weights of all experts, while they are loaded.
    bytes: RefCell<Vec<u8>>,
    /// Room for a few of them, for a copy of those in another format, and for their runs of tokens.
    window: Matrix,
    copy: Weight,
    runs: Matrix,
    /// Whether that format holds the weights.
    uses_copy: Cell<bool>,
}

impl HostExperts {
    pub fn new(arena: &mut Arena, spec: &ProjectionSpec, format: WeightFormat) -> Self {
        let few = spec.experts.div_ceil(ExpertRoom::PARTS);
        let window = arena.matrix(DType::Bf16, few * spec.outputs, spec.inputs);
        let has_copy = format != WeightFormat::Dense && format.supports(spec.inputs);
        let copy = if has_copy { Weight::new(arena, format, window.rows, window.cols) } else { Weight::Dense(window) };
        let runs = arena.matrix(DType::U32, few, 2);
        Self { spec: spec.clone(), bytes: RefCell::default(), window, copy, runs, uses_copy: false.into() }
    }

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<()> {
        let mut all = self.bytes.borrow_mut();
        all.clear();
        all.reserve(self.bytes_of(0..self.spec.experts).end);
        self.spec.layers().iter().try_for_each(|layer| {
            let tensor = checkpoint.require(&layer.name)?;
            let precision = dtype_of(tensor).map(|_| tensor.precision().unwrap_or(Precision::F32))?;
            checkpoint.try_runs(tensor, |_, run| {
                all.extend_from_slice(&values::convert(precision, run, Precision::Bf16));
                Ok(())
            })
        })
    }

    /// Frees the host's memory.
    pub fn unload(&self) {
        self.bytes.take();
    }

    /// `holds` says whether a format holds the weights as they are now.
    pub fn choose_format(&self, holds: impl FnOnce(WeightFormat) -> bool) {
        self.uses_copy.set(holds(self.copy.format()));
    }

    fn bytes_of(&self, experts: Range<u64>) -> Range<usize> {
        let size = 2 * self.spec.outputs * self.spec.inputs;
        (experts.start * size) as usize..(experts.end * size) as usize
    }

    /// Where one expert is worked on.
    pub fn place(&self) -> Matrix {
        self.window.top(self.spec.outputs)
    }

    /// Uploads some experts to the top of the window.
    pub fn bring(&self, engine: &Engine, experts: Range<u64>) -> Result<Matrix> {
        let place = self.window.top((experts.end - experts.start) * self.spec.outputs);
        engine.upload(place, &self.bytes.borrow()[self.bytes_of(experts)]).map(|()| place)
    }

    /// Takes an expert's weights back from [`Self::place`].
    pub fn take_back(&self, engine: &Engine, expert: u64) -> Result<()> {
        engine.download(self.place(), &mut self.bytes.borrow_mut()[self.bytes_of(expert..expert + 1)])
    }

    /// Multiplies each expert's rows of the input by its weights.
    pub fn forward(
        &self,
        engine: &Engine,
        policy: KernelPolicy,
        rows: &[Range<u64>],
        [input, out]: [Matrix; 2],
    ) -> Result<()> {
        let few = self.runs.rows as usize;
        for (first, rows) in (0..).step_by(few).zip(rows.chunks(few)) {
            let tokens = rows[0].start..rows[rows.len() - 1].end;
            if tokens.is_empty() {
                continue;
            }
            let dense = self.bring(engine, first..first + rows.len() as u64)?;
            let weight = if self.uses_copy.get() { self.copy.rows_in(0..dense.rows) } else { Weight::Dense(dense) };
            weight.compress(engine, dense)?;
            let (runs, counts) =
                (self.runs.top(rows.len() as u64), rows.iter().map(|own| (own.end - own.start) as u32));
            engine.upload(runs, &Vec::from_iter((0..).zip(counts).flat_map(<[u32; 2]>::from)))?;
            engine.run(weight.grouped(policy, input.rows_in(tokens.clone()), runs, out.rows_in(tokens)))?;
        }
        Ok(())
    }
}
