//! The pruning stage. The blocks' layers are pruned from calibration text if the method takes any, and every other
//! chosen tensor is pruned on its own.

mod calibrated;
mod ehap;
mod tensorwise;

use std::collections::HashSet;

use serde::Serialize;

use self::calibrated::{LayerPruner, SolverSettings};
use self::ehap::GradientPruner;
use self::tensorwise::Tensorwise;
use super::context::StageContext;
use super::stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
use crate::device::Arena;
use crate::formats::{Checkpoint, Tensor};
use crate::solvers::PruneTarget;
use crate::types::{CoringSettings, Effort, EhapSettings, Method, Result};

/// The settings of the pruning stage.
#[derive(Clone, Copy, Serialize)]
pub struct Prune {
    pub method: Method,
    /// For a method that prunes by EHAP's scores.
    pub ehap: Option<EhapSettings>,
    /// For a method that chooses masks by CORING.
    pub coring: Option<CoringSettings>,
    /// Whether the MLPs' inner channels are put in an order that prunes better.
    pub reorders_channels: bool,
    /// Whether the method runs the model on text.
    pub calibrates: bool,
}

struct PrunePlan<'a> {
    target: PruneTarget,
    calibrated: Option<Calibrated<'a>>,
    /// The chosen tensors that no calibrated method reaches.
    others: Vec<&'a Tensor>,
    tensorwise: Tensorwise<'a>,
}

#[expect(clippy::large_enum_variant, reason = "a job has one")]
enum Calibrated<'a> {
    Layerwise(LayerPruner<'a>),
    Gradients(GradientPruner),
}

impl Stage for Prune {
    fn info(&self) -> StageInfo {
        StageInfo {
            name: "prune",
            effort: Effort::Fast,
            is_repair: false,
            is_quantized: false,
            rounds: self.ehap.unwrap_or_default().round_count(),
            text: if self.calibrates { TextNeed::Calibration } else { TextNeed::None },
        }
    }

    fn plan<'a>(&self, arena: &mut Arena, inputs: StageInputs<'a>) -> Result<Box<dyn StagePlan + 'a>> {
        let Self { method, ehap, coring, reorders_channels, calibrates } = *self;
        let (sparsity, ehap, coring) =
            (inputs.selection.sparsity, ehap.unwrap_or_default(), coring.unwrap_or_default());
        let target = PruneTarget { sparsity, round: 1, ehap, coring };
        let spec = calibrates.then(|| inputs.dense_model().map(|model| &model.spec)).transpose()?;
        let calibrated = spec.map(|spec| {
            arena.phase(|arena| {
                if method == Method::Ehap {
                    return Calibrated::Gradients(GradientPruner::new(arena, &inputs, spec, &target));
                }
                let pattern = sparsity.pattern().unwrap_or_default();
                let settings = SolverSettings { method, coring, pattern, reorders_channels };
                Calibrated::Layerwise(LayerPruner::new(arena, &inputs, spec, settings))
            })
        });
        let projections = spec.into_iter().flat_map(|spec| spec.projections());
        let reached: HashSet<_> = projections.flat_map(|own| own.layers()).map(|layer| layer.name).collect();
        let others: Vec<_> =
            inputs.selection.chosen.iter().copied().filter(|own| !reached.contains(&own.name)).collect();
        let tensorwise = Tensorwise::new(arena, &others, &target, inputs.fishers)?;
        Ok(Box::new(PrunePlan { target, calibrated, others, tensorwise }))
    }
}

impl StagePlan for PrunePlan<'_> {
    fn run(&mut self, context: &mut StageContext, input: &Checkpoint, round: u32) -> Result<()> {
        let target = PruneTarget { round, ..self.target };
        match &self.calibrated {
            Some(Calibrated::Layerwise(pruner)) => pruner.run(context, input)?,
            Some(Calibrated::Gradients(pruner)) => pruner.run(context, input, &target)?,
            None => {}
        }
        for tensor in self.others.iter().filter(|_| self.calibrated.is_some() && round == 1) {
            context.journal.fall_back(&tensor.name, "pruned by magnitude: only the blocks' layers are calibrated");
        }
        if self.others.is_empty() { Ok(()) } else { self.tensorwise.run(context, input, &self.others, &target) }
    }

    fn offloaded_bytes(&self) -> u64 {
        if let Some(Calibrated::Layerwise(pruner)) = &self.calibrated { pruner.offloaded_bytes() } else { 0 }
    }
}
