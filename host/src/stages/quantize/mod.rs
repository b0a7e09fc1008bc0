//! The quantization stage. The blocks' layers are rounded by GPTQ if the job calibrates, and every other tensor that has
//! a grid is rounded to its nearest levels.

mod nearest;

use std::collections::HashSet;

use serde::Serialize;

use self::nearest::NearestRounder;
use super::context::StageContext;
use super::layerwise::{BlockTurn, Layerwise, LayerwiseSettings, StreamPlace};
use super::projection::{Action, ErrorSums, ProjectionTask};
use super::stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
use crate::device::Arena;
use crate::formats::Checkpoint;
use crate::model::{BlockSpec, ProjectionSpec, Spec, WeightFormat};
use crate::solvers::{GptqSolver, ScaleRule};
use crate::types::{Effort, Method, Quantization, Result};

/// The settings of the quantization stage.
#[derive(Clone, Copy, Serialize)]
pub struct Quantize {
    pub quantization: Quantization,
    /// Whether attention sinks count for more than other tokens, which the published GPTQ does not do.
    pub weights_sinks: bool,
    /// A hash of the layers' types if they were measured for `--size`, so that no other mix is resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mix: Option<u64>,
}

struct QuantizePlan<'a> {
    calibrated: Option<LayerQuantizer<'a>>,
    /// The tensors that GPTQ does not reach.
    others: NearestRounder<'a>,
}

/// The memory of GPTQ on a model's blocks.
struct LayerQuantizer<'a> {
    walk: Layerwise<'a>,
    rule: ScaleRule,
    /// For each block and each of its projections, if that is quantized.
    solvers: Vec<Vec<Option<GptqSolver>>>,
}

impl Stage for Quantize {
    fn info(&self) -> StageInfo {
        let text = if self.quantization.method == Method::Gptq { TextNeed::Calibration } else { TextNeed::None };
        StageInfo { name: "quantize", effort: Effort::Fast, is_repair: false, is_quantized: true, rounds: 1, text }
    }

    fn plan<'a>(&self, arena: &mut Arena, inputs: StageInputs<'a>) -> Result<Box<dyn StagePlan + 'a>> {
        // Round to nearest is the published baseline, whose scales just cover their groups.
        let calibrates = self.quantization.method == Method::Gptq;
        let rule = ScaleRule { searches: calibrates, is_signed: !self.quantization.positive_scales };
        let spec = calibrates.then(|| inputs.dense_model().map(|model| &model.spec)).transpose()?;
        let calibrated =
            spec.map(|spec| arena.phase(|arena| LayerQuantizer::new(arena, &inputs, spec, rule, self.weights_sinks)));
        let projections = spec.into_iter().flat_map(|spec| spec.projections());
        let reached: HashSet<_> = projections.flat_map(|own| own.layers()).map(|layer| layer.name).collect();
        let others = inputs.selection.quantized().filter(|(tensor, _)| !reached.contains(&tensor.name));
        Ok(Box::new(QuantizePlan { calibrated, others: NearestRounder::new(arena, others.collect(), rule) }))
    }
}

impl StagePlan for QuantizePlan<'_> {
    fn run(&mut self, context: &mut StageContext, input: &Checkpoint, _: u32) -> Result<()> {
        if let Some(quantizer) = &self.calibrated {
            quantizer.walk.run(context, input, "quantizing", |context, turn| quantizer.solve(context, input, turn))?;
        }
        self.others.run(context, input)
    }

    fn offloaded_bytes(&self) -> u64 {
        self.calibrated.as_ref().map_or(0, |quantizer| quantizer.walk.offloaded_bytes())
    }
}

impl<'a> LayerQuantizer<'a> {
    fn new(arena: &mut Arena, inputs: &StageInputs, spec: &'a Spec, rule: ScaleRule, weights_sinks: bool) -> Self {
        arena.first_fit(inputs.room, StreamPlace::choices(inputs, spec), |arena, (place, experts)| {
            let settings =
                LayerwiseSettings { is_sequential: true, weights_sinks, format: WeightFormat::Dense, place, experts };
            let (walk, ()) = Layerwise::new(arena, inputs, spec, settings, |_, _| ());
            let mut solver = |own: &ProjectionSpec| {
                let grid = own.layers().iter().find_map(|layer| inputs.selection.grid(&layer.name))?;
                Some(arena.phase(|arena| GptqSolver::new(arena, grid, own.outputs, own.inputs)))
            };
            let of_block = |block: &BlockSpec| block.projections().map(&mut solver).collect();
            Self { walk, rule, solvers: spec.blocks.iter().map(of_block).collect() }
        })
    }

    fn solve(&self, context: &mut StageContext, input: &Checkpoint, turn: BlockTurn) -> Result<()> {
        let (solvers, projections) = (&self.solvers[turn.index], Vec::from_iter(turn.block.projections()));
        let (engine, selection, transfer) = (context.engine, context.selection, self.walk.transfer);
        turn.solve_each(context, |context, turn| {
            let Some(solver) = &solvers[turn.index] else { return Ok(()) };
            let task = ProjectionTask::new(input, projections[turn.index], transfer, |tensor| {
                selection.grid(&tensor.name).map_or(Action::KeepDense, |_| Action::Solve)
            })?;
            let mut sums = ErrorSums::default();
            turn.for_experts(context, |context, expert, (hessian, tokens)| {
                task.load(engine, expert, solver.dense)?;
                let solution = solver.solve(engine, self.rule, hessian, tokens)?;
                context.journal.lap("solve");
                task.store(context, expert, &solution, &mut sums, |context, tensor, rows, place| {
                    context.store_quantized(transfer, tensor, solver.solution.rows_in(rows), place)
                })?;
                context.journal.lap("write");
                Ok(())
            })
        })
    }
}
