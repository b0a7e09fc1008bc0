//! `--size`: gives each projection a type of weights, by its measured effect on the loss, so that the result fits.

use super::grids::takes_super_blocks;
use super::inputs::Inputs;
use super::knapsack::{Choice, choose};
use super::settings::Job;
use crate::calibration::{OwnTextPlan, TextBudget, TextSampler, Windows};
use crate::device::{Arena, Engine};
use crate::evaluation::require_finite;
use crate::formats::packed::{self, Packing};
use crate::formats::{Corpus, Tensor, gguf};
use crate::journal::Journal;
use crate::model::{Model, ProjectionSpec};
use crate::stages::{RoundingLoss, Selection};
use crate::types::{Error, Format, Grid, Rank, Result, Silent, WeightType};

/// The types to mix, from the smallest, each with its KL divergence after GPTQ as a share of int3's.
const LADDER: [(WeightType, f64); 4] =
    [(WeightType::Int3, 1.0), (WeightType::Int4, 0.24), (WeightType::Iq4, 0.15), (WeightType::Int8, 0.001)];
/// The length of the windows that the layers are measured on, and their number on a CPU and on a GPU.
const WINDOW_TOKENS: u64 = 256;
const WINDOWS: [u64; 2] = [4, 16];

/// A job's model, as `--size` sees it.
pub struct Sizing<'a, 'b> {
    pub job: &'a Job,
    pub inputs: &'a Inputs,
    pub model: &'b Model<'a>,
    /// It has the grids of a job without `--size`, and gets the mixed ones.
    pub selection: &'b mut Selection<'a>,
}

/// The layers that share an input, and so a type.
struct Unit<'a> {
    layers: Vec<&'a Tensor>,
    grids: Vec<Grid>,
    choices: Vec<Choice>,
}

impl<'a> Sizing<'a, '_> {
    /// Sets the grids. Without an engine, as in a dry run, all weights count as equally sensitive.
    pub fn fit(mut self, size: u64, engine: Option<&mut Engine>, journal: &mut Journal) -> Result<()> {
        let mut units = Vec::from_iter(self.model.spec.projections().map(|own| self.unit(own)));
        let least = self.apply(&units, &vec![0; units.len()])?;
        if least > size {
            let (megabytes, format) = (least.div_ceil(1000) as f64 / 1000.0, self.inputs.output.format);
            return Err(Error::Usage(format!(
                "--size is too small for this model in the format {format}; its narrowest weights need {megabytes}MB"
            )));
        }
        let by_count = || units.iter().map(|own| own.layers.iter().map(|layer| layer.count() as f64).sum()).collect();
        let losses = engine.map_or_else(|| Ok(by_count()), |engine| self.measure(engine, journal))?;
        for (unit, loss) in units.iter_mut().zip(losses) {
            // A layer that makes the model overflow comes first, and one without any effect still takes spare bytes.
            let loss = if loss.is_finite() { loss.max(1e-9) } else { 1e9 };
            unit.choices.iter_mut().for_each(|choice| choice.loss *= loss);
        }
        let (items, mut spare) = (Vec::from_iter(units.iter().map(|own| own.choices.clone())), size - least);
        // The header and the padding depend a little on the types.
        loop {
            let bytes = self.apply(&units, &choose(&items, spare))?;
            if bytes > size {
                spare = spare.saturating_sub(bytes - size);
                continue;
            }
            if bytes < size / 50 * 49 {
                journal.fall_back(
                    "size",
                    format!("the result has only {bytes} bytes, because no wider layer fits or is left"),
                );
            }
            return Ok(());
        }
    }

    fn unit(&self, projection: &ProjectionSpec) -> Unit<'a> {
        let tensors = projection.layers().into_iter().filter_map(|layer| self.inputs.checkpoint.get(&layer.name));
        let layers = Vec::from_iter(tensors.filter(|own| self.selection.grid(&own.name).is_some()));
        let Some(usual) = layers.first().and_then(|own| self.selection.grid(&own.name)) else {
            return Unit { layers, grids: Vec::new(), choices: vec![Choice { bytes: 0, loss: 0.0 }] };
        };
        let is_sparse = layers.iter().any(|own| self.selection.pattern_of(&own.name).is_some());
        let option = |(weights, loss): (WeightType, f64)| {
            let smaller =
                Grid::in_super_blocks(weights).filter(|own| self.is_gguf() && takes_super_blocks(layers[0], *own));
            let free = if weights == WeightType::Iq4 { Grid::GROUP_SIZES[0] } else { usual.group_size };
            let grid = smaller.unwrap_or(Grid::new(weights, free));
            let bytes = layers.iter().map(|own| self.tensor_bytes(own, grid)).sum::<Option<u64>>()?;
            // iq4 has no zero.
            (weights != WeightType::Iq4 || !is_sparse).then_some((grid, Choice { bytes, loss }))
        };
        let mut options = Vec::from_iter(LADDER.into_iter().filter_map(option));
        options.sort_by(|a, b| a.1.bytes.cmp(&b.1.bytes).then(a.1.loss.total_cmp(&b.1.loss)));
        let (grids, choices) = options.into_iter().unzip();
        Unit { layers, grids, choices }
    }

    fn is_gguf(&self) -> bool {
        self.inputs.output.format == Format::Gguf
    }

    fn packing<'t>(&self, tensor: &'t Tensor, grid: Option<Grid>) -> Packing<'t> {
        Packing::smallest_on(grid, tensor, self.job.storage.dtype, self.selection.pattern_of(&tensor.name))
    }

    fn tensor_bytes(&self, tensor: &Tensor, grid: Grid) -> Option<u64> {
        if self.is_gguf() { gguf::tensor_bytes(tensor, grid) } else { Some(self.packing(tensor, Some(grid)).bytes()) }
    }

    /// Sets each unit's grid, and gives the size of the result's files of weights.
    fn apply(&mut self, units: &[Unit<'a>], chosen: &[usize]) -> Result<u64> {
        for (unit, &index) in units.iter().zip(chosen) {
            unit.layers.iter().for_each(|layer| self.selection.set_grid(layer, unit.grids[index]));
        }
        let (source, grid_of) = (&self.inputs.checkpoint, |own: &Tensor| self.selection.grid(&own.name));
        if self.is_gguf() {
            return gguf::file_bytes(
                source,
                &Model::new(source)?.describe_as_gguf()?.0,
                self.job.storage.dtype,
                grid_of,
            );
        }
        Ok(packed::file_bytes(
            source,
            &Vec::from_iter(source.tensors().iter().map(|own| self.packing(own, grid_of(own)))),
        ))
    }

    fn measure(&self, engine: &mut Engine, journal: &mut Journal) -> Result<Vec<f64>> {
        require_finite(&self.inputs.checkpoint)?;
        let (text, mut arena) = (self.text(engine, journal)?, Arena::default());
        let plan = RoundingLoss::new(&mut arena, self.model, text.size());
        engine.reserve(&arena)?;
        let wanted = |own: &ProjectionSpec| own.layers().iter().any(|layer| self.selection.grid(&layer.name).is_some());
        let losses = plan.measure(engine, &self.inputs.checkpoint, &text, wanted, journal.observer)?;
        journal.lap("measure");
        Ok(losses)
    }

    /// A little text, none of which the job holds out.
    fn text(&self, engine: &mut Engine, journal: &mut Journal) -> Result<Windows> {
        let (job, model, calibration) = (self.job, self.model, WINDOWS[usize::from(engine.info().is_gpu)]);
        let seq_len = Windows::choose_length(&model.spec, job.seq_len)?.min(WINDOW_TOKENS);
        let budget = TextBudget { calibration, ..TextBudget::usual(engine.info().is_gpu, seq_len) };
        if !job.calibration.is_empty() {
            let corpus = Corpus::open(&job.calibration, job.text_field.as_deref(), &model.checkpoint.folder, &Silent)?;
            return Ok(Windows::for_calibration(model, corpus, budget, &mut Journal::new(&Silent))?.0.calibration);
        }
        let mut arena = Arena::default();
        let plan = OwnTextPlan::new(
            &mut arena,
            engine.room(),
            &model.spec,
            TextBudget { held_out: 0, ..budget },
            Rank::default(),
        );
        let sampler = TextSampler::new(model, job.seed.wrapping_add(1 << 32), &mut Journal::new(&Silent))?;
        engine.reserve(&arena)?;
        plan.sample(engine, model.checkpoint, &sampler, journal)
    }
}
