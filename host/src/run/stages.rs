//! The chain of stages. Each writes a whole draft of the model, which is verified and scored before the next starts.

use std::path::PathBuf;

use super::Job;
use super::recipe::Recipe;
use crate::device::{Arena, Engine};
use crate::formats::{Checkpoint, HfWriter, Staged, Tensor};
use crate::pipeline::{
    self, Author, Bench, Distiller, GradientPruner, Guard, Journal, Layerwise, Selection, Span, Tensorwise, Tuner,
    Windows,
};
use crate::solvers::Goal;
use crate::types::{Effort, Error, Method, Result};

/// A whole model in the staging folder, removed when dropped.
pub struct Draft {
    pub checkpoint: Checkpoint,
    pub folder: PathBuf,
}

impl Drop for Draft {
    fn drop(&mut self) {
        // The staging folder goes in the end anyway; this only frees the disk sooner.
        std::fs::remove_dir_all(&self.folder).ok();
    }
}

/// What all stages share.
pub struct Workshop<'a, 'b> {
    pub engine: &'a Engine,
    pub selection: &'a Selection<'a>,
    pub staged: &'a Staged,
    pub journal: &'a mut Journal<'b>,
}

impl Workshop<'_, '_> {
    fn draft(&mut self, source: &Checkpoint, stage: impl FnOnce(&mut Bench) -> Result<()>) -> Result<Draft> {
        let folder = self.staged.new_folder()?;
        let writer = HfWriter::create(source, &folder, None)?;
        let mut bench = Bench { engine: self.engine, selection: self.selection, writer, journal: self.journal };
        stage(&mut bench)?;
        bench.writer.finish()?;
        self.journal.lap("write");
        Ok(Draft { checkpoint: Checkpoint::open(&folder)?, folder })
    }

    /// The first fault of a draft.
    fn fault(&mut self, draft: &Draft, goal: &Goal) -> Option<String> {
        let found = pipeline::verify(&draft.checkpoint, goal.sparsity, |tensor| self.selection.contains(&tensor.name));
        self.journal.lap("verify");
        found.problems.first().map(|problem| format!("{} {}", problem.tensor, problem.message))
    }
}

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
        let is_calibrated =
            |tensor: &Tensor| model_if(recipe.calibrates).is_some_and(|model| model.spec.has_layer(&tensor.name));
        let rest: Vec<_> = selection.chosen.iter().copied().filter(|tensor| !is_calibrated(tensor)).collect();
        Ok(Self {
            recipe,
            seed: job.seed,
            layerwise: model_if(recipe.calibrates && recipe.method != Method::Ehap).map(|model| {
                arena.phase(|arena| {
                    Layerwise::new(
                        arena,
                        device,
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
                    Tuner::new(arena, device, (&model.spec, selection), [calibration, held_out], &job.tuning, pattern)
                })
            }),
            distiller: model_if(recipe.effort == Effort::Max).map(|model| {
                arena.phase(|arena| {
                    Distiller::new(arena, room, (&model.spec, selection), calibration, &job.tuning, pattern)
                })
            }),
        })
    }

    /// Gives the best draft, and the dense and the pruned perplexity.
    pub fn run(
        mut self,
        shop: &mut Workshop,
        source: &Checkpoint,
        [calibration, held_out]: &[Windows; 2],
        author: Option<&mut Author>,
    ) -> Result<(Draft, [Option<f64>; 2])> {
        let (engine, goal, seed) = (shop.engine, &self.recipe.goal, self.seed);
        let mut best = self.prune(shop, source, calibration, 1)?;
        for round in 2..=goal.ehap.round_count() {
            best = self.prune(shop, &best.checkpoint, calibration, round)?;
        }
        if let Some(fault) = shop.fault(&best, goal) {
            return Err(Error::Numerical(format!(
                "the pruned {fault}; try --method wanda, which changes no kept weight"
            )));
        }
        let Some((guard, dense)) = self.guard.as_mut().zip(self.recipe.model.as_ref()) else {
            return Ok((best, [None; 2]));
        };

        guard.approves(engine, Effort::Fast, [&dense.with(&best.checkpoint), dense], held_out, shop.journal)?;
        let mut choose = |shop: &mut Workshop, effort, best: Draft, next: Draft| {
            if let Some(fault) = shop.fault(&next, goal) {
                shop.journal.fall_back(&format!("effort {effort}"), format!("its stage was dropped, because {fault}"));
                return Ok(best);
            }
            guard
                .approves(engine, effort, [&dense.with(&next.checkpoint), dense], held_out, shop.journal)
                .map(|approved| if approved { next } else { best })
        };
        if let Some(tuner) = &mut self.tuner {
            let models = [dense, &dense.with(&best.checkpoint)];
            let tuned =
                shop.draft(&best.checkpoint, |bench| tuner.run(bench, models, [calibration, held_out], seed))?;
            best = choose(shop, Effort::Balanced, best, tuned)?;
        }
        if let Some((distiller, author)) = self.distiller.as_mut().zip(author) {
            let models = [dense, &dense.with(&best.checkpoint)];
            let distilled = shop.draft(&best.checkpoint, |bench| distiller.run(bench, models, calibration, author))?;
            best = choose(shop, Effort::Max, best, distilled)?;
        }
        Ok((best, guard.conclude(shop.journal)))
    }

    /// One round of the method.
    fn prune(&self, shop: &mut Workshop, source: &Checkpoint, calibration: &Windows, round: u32) -> Result<Draft> {
        let goal = Goal { round, ..self.recipe.goal };
        shop.draft(source, |bench| {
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
        })
    }
}
