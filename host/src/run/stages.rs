//! The chain of stages. Each writes a whole draft of the model, which is verified and scored before the next starts.

use std::collections::HashSet;

use super::Job;
use super::drafts::{Draft, Workshop};
use super::recipe::Recipe;
use crate::device::{Arena, Engine};
use crate::formats::{Checkpoint, Tensor};
use crate::pipeline::{
    Author, Bench, Distiller, GradientPruner, Guard, Layerwise, Selection, Span, Tensorwise, Tuner, Windows,
};
use crate::solvers::PruneTarget;
use crate::types::{Effort, Error, Method, Result};

/// The plans of a job's stages, which share the arena.
pub struct Stages<'a> {
    recipe: &'a Recipe<'a>,
    seed: u64,
    layerwise: Option<Layerwise<'a>>,
    by_gradients: Option<GradientPruner>,
    /// The tensors that neither of those reaches.
    rest: Vec<&'a Tensor>,
    tensorwise: Tensorwise<'a>,
    guard: Option<Guard>,
    tuner: Option<Tuner>,
    distiller: Option<Distiller>,
}

impl<'a> Stages<'a> {
    pub fn plan(
        arena: &mut Arena,
        engine: &Engine,
        (job, recipe): (&Job, &'a Recipe),
        selection: &Selection<'a>,
        [calibration, held_out]: [Span; 2],
        fishers: Option<&'a Checkpoint>,
    ) -> Result<Self> {
        let (device, room, goal, pattern) =
            (engine.info(), engine.room(), &recipe.goal, job.sparsity.pattern().unwrap_or_default());
        let model_if = |is_wanted: bool| recipe.model.as_ref().filter(|_| is_wanted);
        let calibrated: HashSet<String> =
            model_if(recipe.calibrates).into_iter().flat_map(|model| model.spec.layer_names()).collect();
        let rest: Vec<_> =
            selection.chosen.iter().copied().filter(|tensor| !calibrated.contains(&tensor.name)).collect();
        Ok(Self {
            recipe,
            seed: job.seed,
            layerwise: model_if(recipe.calibrates && recipe.method != Method::Ehap).map(|model| {
                arena.phase(|arena| {
                    Layerwise::new(
                        arena,
                        engine,
                        model,
                        calibration,
                        (recipe.method, goal.coring, recipe.reorders),
                        pattern,
                    )
                })
            }),
            by_gradients: model_if(recipe.calibrates && recipe.method == Method::Ehap)
                .map(|model| arena.phase(|arena| GradientPruner::new(arena, room, &model.spec, calibration, goal))),
            tensorwise: arena.phase(|arena| Tensorwise::new(arena, &rest, goal, fishers))?,
            rest,
            guard: model_if(held_out.tokens > 0)
                .map(|model| Guard::new(arena, device, &model.spec, held_out, recipe.effort)),
            tuner: model_if(recipe.effort >= Effort::Balanced).map(|model| {
                arena.phase(|arena| {
                    Tuner::new(arena, engine, (&model.spec, selection), [calibration, held_out], &job.tuning, pattern)
                })
            }),
            distiller: model_if(recipe.effort == Effort::Max).map(|model| {
                arena.phase(|arena| {
                    Distiller::new(arena, room, (&model.spec, selection), calibration, &job.tuning, pattern)
                })
            }),
        })
    }

    /// Takes the steps that the bookmark has not seen, and gives the best draft.
    pub fn run(
        mut self,
        shop: &mut Workshop,
        original: &Checkpoint,
        [calibration, held_out]: &[Windows; 2],
        author: Option<&Author>,
    ) -> Result<Draft> {
        let (recipe, rounds) = (self.recipe, self.recipe.goal.ehap.round_count());
        let repairs = [Effort::Balanced, Effort::Max].into_iter().filter(|&effort| effort <= recipe.effort);
        let steps = (1..=rounds).map(|round| (Effort::Fast, round)).chain(repairs.map(|effort| (effort, rounds)));
        let mut best = shop.earlier_best()?;
        for (effort, round) in steps.skip(shop.bookmark.steps) {
            let source = best.as_ref().map_or(original, |best| &best.checkpoint);
            let next = shop.draft(source, |bench| {
                match (effort, &recipe.model, &mut self.tuner, self.distiller.as_mut().zip(author)) {
                    (Effort::Balanced, Some(dense), Some(tuner), _) => {
                        tuner.run(bench, [dense, &dense.with(source)], [calibration, held_out], self.seed)
                    }
                    (Effort::Max, Some(dense), _, Some((distiller, author))) => {
                        distiller.run(bench, [dense, &dense.with(source)], calibration, author)
                    }
                    _ => self.prune(bench, source, calibration, round),
                }
            })?;
            let is_better = round < rounds || self.judge(shop, effort, &next, held_out)?;
            shop.settle(&mut best, next, is_better)?;
        }
        best.ok_or_else(|| Error::Internal("a job took no step".into()))
    }

    /// Whether a stage's draft is sound, and better than those before it.
    fn judge(&self, shop: &mut Workshop, effort: Effort, draft: &Draft, held_out: &Windows) -> Result<bool> {
        match (shop.fault(draft, self.recipe.goal.sparsity), self.guard.as_ref().zip(self.recipe.model.as_ref())) {
            (Some(fault), _) if effort == Effort::Fast => {
                Err(Error::Numerical(format!("the pruned {fault}; try --method wanda, which changes no kept weight")))
            }
            (Some(fault), _) => {
                shop.journal.fall_back(&format!("effort {effort}"), format!("its stage was dropped, because {fault}"));
                Ok(false)
            }
            (None, Some((guard, dense))) => {
                guard.approves(shop.engine, effort, [&dense.with(&draft.checkpoint), dense], held_out, shop.journal)
            }
            (None, None) => Ok(true),
        }
    }

    /// One round of the method.
    fn prune(&self, bench: &mut Bench, source: &Checkpoint, calibration: &Windows, round: u32) -> Result<()> {
        let goal = PruneTarget { round, ..self.recipe.goal };
        if let Some(layerwise) = &self.layerwise {
            layerwise.run(bench, calibration)?;
        }
        if let Some((pruner, model)) = self.by_gradients.as_ref().zip(self.recipe.model.as_ref()) {
            pruner.run(bench, &model.with(source), calibration, &goal)?;
        }
        for tensor in self.rest.iter().filter(|_| self.recipe.calibrates && round == 1) {
            bench.journal.fall_back(&tensor.name, "pruned by magnitude: only the blocks' layers are calibrated");
        }
        if self.rest.is_empty() { Ok(()) } else { self.tensorwise.run(bench, source, &self.rest, &goal) }
    }
}
