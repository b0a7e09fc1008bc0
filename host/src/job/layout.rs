//! Lays out a whole job's memory, before any of it exists.

use super::guard::Guard;
use super::recipe::Recipe;
use super::runner::PlannedStage;
use super::text::Text;
use crate::calibration::{OwnTextPlan, TextFiles};
use crate::device::{Arena, Engine};
use crate::evaluation::{TaskScorer, Tasks};
use crate::formats::WriteBehind;
use crate::model::{ExpertRoom, ProjectionSpec};
use crate::stages::StageInputs;
use crate::types::{DType, Error, Result, human_bytes};

/// The places of all that a job computes. Its parts run one after another, so they share the arena.
pub struct Layout<'a> {
    pub arena: Arena,
    pub own_text: Option<OwnTextPlan>,
    /// The memory that sampling the own text takes.
    own_text_bytes: u64,
    pub stages: Vec<PlannedStage<'a>>,
    pub guard: Option<Guard<'a>>,
    pub scorer: Option<TaskScorer<'a>>,
    /// What those two offload to the host.
    scoring_bytes: u64,
    /// The arena before any of those.
    pub empty: Arena,
}

impl<'a> Layout<'a> {
    /// The fastest layout that takes at most `room` on the device, or else the smallest.
    pub fn new(recipe: &'a Recipe<'a>, text: &Text, tasks: &Tasks, room: u64) -> Result<Self> {
        let (model, machine, mut arena) = (recipe.model.as_ref(), &recipe.machine, Arena::default());
        if machine.tier.is_some() {
            // These pages are never touched. They stand for what the process takes of the same memory elsewhere.
            arena.matrix(DType::U8, 1, bytes_outside_arena(recipe, text));
        }
        let empty = arena.clone();
        let own_text = match (text, model) {
            (&Text::Own { budget, .. }, Some(model)) => {
                Some(arena.phase(|arena| OwnTextPlan::new(arena, room, &model.spec, budget, machine.rank)))
            }
            _ => None,
        };
        let own_text_bytes = if own_text.is_some() { arena.peak() } else { 0 };
        let inputs = StageInputs {
            device: &machine.device,
            rank: machine.rank,
            room,
            can_offload: machine.host_room.is_some(),
            has_repairs: recipe.stages.iter().any(|stage| stage.info().is_repair),
            model,
            selection: &recipe.selection,
            fishers: recipe.inputs.fishers.as_ref(),
            text: text.sizes(),
            files: TextFiles {
                names: &recipe.job.calibration,
                field: recipe.job.text_field.as_deref(),
                held_out_start: text.held_out_start(),
            },
            seed: recipe.job.seed,
        };
        let mut stages = Vec::new();
        for stage in &recipe.stages {
            stages.push(PlannedStage { info: stage.info(), plan: arena.phase(|arena| stage.plan(arena, inputs))? });
        }
        let (held_out, has_repairs) = (inputs.text.held_out, inputs.has_repairs);
        let scored_model = model.filter(|_| held_out.tokens > 0);
        let choices =
            model.map_or(vec![ExpertRoom::Whole], |own| ExpertRoom::choices(&own.spec, inputs.can_offload).collect());
        let (guard, scorer, scoring_bytes) = arena.first_fit(room, choices, |arena, experts| {
            let guard = scored_model.map(|own| Guard::new(arena, inputs.device, own, held_out, has_repairs, experts));
            let scorer = model.and_then(|own| {
                arena.phase(|arena| TaskScorer::new(arena, room, inputs.device, &own.spec, tasks, experts))
            });
            (guard, scorer, scored_model.map_or(0, |own| experts.offloaded_bytes(&own.spec)))
        });
        Ok(Self { arena, own_text, own_text_bytes, stages, guard, scorer, scoring_bytes, empty })
    }

    /// Fails if the device lacks the memory.
    pub fn check_device(&self, engine: &Engine) -> Result<()> {
        if self.own_text_bytes <= engine.room() {
            return engine.check_fits(&self.arena);
        }
        let [needed, for_text, room] = [self.arena.peak(), self.own_text_bytes, engine.room()].map(human_bytes);
        Err(Error::Device(format!(
            "the job needs {needed} on {}, and {for_text} to write its own text, but may take only {room}; \
             give it text with --calibration, lower --samples, or {}",
            engine.info().id,
            engine.remedy_for_room()
        )))
    }

    /// Fails if the host lacks the memory for what the stages offload to it.
    pub fn check_host(&self, recipe: &Recipe, text: &Text) -> Result<()> {
        let offloaded = self.stages.iter().map(|stage| stage.plan.offloaded_bytes()).fold(self.scoring_bytes, u64::max);
        let needed = offloaded.saturating_add(token_bytes(text));
        match recipe.machine.host_room.filter(|&room| needed > room) {
            Some(room) => Err(Error::Device(format!(
                "what does not fit on {} needs {} of the host's memory, but {} is free; \
                 lower --samples, --seq-len or --effort",
                recipe.machine.device.id,
                human_bytes(needed),
                human_bytes(room)
            ))),
            None => Ok(()),
        }
    }
}

/// The host's copies of the token ids: the windows, those of tuning, and a round of distillation's.
fn token_bytes(text: &Text) -> u64 {
    let sizes = text.sizes();
    sizes.calibration.tokens.saturating_add(sizes.held_out.tokens).saturating_mul(3 * size_of::<u32>() as u64)
}

/// A bound of what a job on the CPU takes beside its arena, its code, its tokenizer and its mapped files.
fn bytes_outside_arena(recipe: &Recipe, text: &Text) -> u64 {
    let tensors = recipe.inputs.checkpoint.tensors().iter();
    let mut sizes = Vec::from_iter(tensors.map(|tensor| tensor.count() * tensor.stored.bitsize() as u64 / 8));
    sizes.sort_unstable_by_key(|&bytes| std::cmp::Reverse(bytes));
    // Some tensors wait to be written, one is being converted or transposed, and the LM head is repacked for its GEMM.
    let copies = sizes.iter().take(WriteBehind::MOST_BUFFERS).sum::<u64>() + 2 * sizes[0];
    // The GEMMs repack their operands into three buffers of 16-bit values. An operand is a batch of activations, a
    // Hessian's inverse or a projection's weights.
    let operand = recipe.model.as_ref().filter(|_| !matches!(text, Text::None)).map_or(0, |model| {
        let batch = text.sizes().calibration.batch(&recipe.machine.device);
        let values = |own: &ProjectionSpec| own.inputs.max(own.outputs) * own.inputs.max(batch);
        2 * model.spec.projections().map(values).fold(0, u64::max)
    });
    token_bytes(text).saturating_add(copies + 3 * operand)
}
