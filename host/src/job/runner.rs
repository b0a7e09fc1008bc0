//! Runs a job's stages in turn. Each round of a stage is a step, which writes a whole draft of the model. The draft is
//! verified and scored before the next step starts, and only the best draft so far is kept.
//!
//! All ranks run the stages. Only rank 0 writes and judges the drafts, which the others then read.

use std::path::{Path, PathBuf};

use super::guard::Guard;
use super::resume::ResumeState;
use crate::calibration::{Split, TextSampler, Windows};
use crate::device::Engine;
use crate::evaluation::verify;
use crate::formats::{Checkpoint, HfWriter, Tensor, WriteBehind, cannot_write, flush};
use crate::journal::Journal;
use crate::stages::{ResumePoints, Selection, StageContext, StageInfo, StagePlan};
use crate::types::{Error, Result};

/// A stage whose memory is laid out.
pub struct PlannedStage<'a> {
    pub info: StageInfo,
    pub plan: Box<dyn StagePlan + 'a>,
}

/// What all steps share.
pub struct Runner<'a, 'b> {
    pub engine: &'a Engine,
    pub source: &'a Checkpoint,
    pub selection: &'a Selection<'a>,
    pub text: &'a Split<Windows>,
    pub text_sampler: Option<&'a TextSampler>,
    pub guard: Option<&'a Guard<'a>>,
    pub resume: ResumeState,
    pub journal: &'a mut Journal<'b>,
}

impl Runner<'_, '_> {
    /// Takes the steps that no earlier job has finished, and gives the best draft.
    pub fn run(mut self, stages: &mut [PlannedStage]) -> Result<Checkpoint> {
        let (finished, is_first) = (self.resume.steps, self.engine.rank().index == 0);
        let mut best = (finished > 0).then(|| Checkpoint::open(&self.draft_folder(self.resume.best))).transpose()?;
        let steps = stages.iter().enumerate().flat_map(|(index, own)| (1..=own.info.rounds).map(move |n| (index, n)));
        for (index, round) in Vec::from_iter(steps.skip(finished)) {
            let stage = &mut stages[index];
            let folder = self.draft_folder(self.resume.steps);
            let mut files = self.write_draft(stage, best.as_ref().unwrap_or(self.source), &folder, round)?;
            let (mut draft, mut is_better) = (None, round < stage.info.rounds);
            if is_first {
                let draft = draft.insert(Checkpoint::open(&folder)?);
                is_better = is_better || self.judge(stage.info, draft)?;
                self.journal.count_repeats();
                files.flushed()?;
                flush(&folder)?;
                self.journal.lap("write");
            }
            let is_better = self.engine.gather(&[u8::from(is_better)])?[0] == 1;
            self.resume.finish_step(is_better);
            let beaten =
                if is_better { best.replace(draft.map_or_else(|| Checkpoint::open(&folder), Ok)?) } else { draft };
            if is_first {
                self.resume.save(self.journal)?;
                beaten.into_iter().for_each(discard);
            }
        }
        best.ok_or_else(|| Error::Internal("a job took no step".into()))
    }

    fn draft_folder(&self, step: usize) -> PathBuf {
        self.resume.folder().join(format!("draft-{step}"))
    }

    /// Lets a stage write the next draft, or the rest of it. The draft can be read while its files are being flushed.
    fn write_draft(
        &mut self,
        stage: &mut PlannedStage,
        input: &Checkpoint,
        folder: &Path,
        round: u32,
    ) -> Result<WriteBehind> {
        let partial_output = (self.resume.finished_blocks() > 0).then(|| Checkpoint::open(folder)).transpose()?;
        // All ranks must have opened it before rank 0 writes its side files again.
        self.engine.barrier()?;
        let grid_of = |tensor: &Tensor| self.selection.grid(&tensor.name).filter(|_| stage.info.is_quantized);
        let writer = if self.engine.rank().index == 0 {
            std::fs::create_dir_all(folder).map_err(cannot_write(folder))?;
            HfWriter::with_grids(input, folder, None, grid_of)?
        } else {
            HfWriter::discarding(input)
        };
        let mut context = StageContext {
            engine: self.engine,
            selection: self.selection,
            text: self.text,
            text_sampler: self.text_sampler,
            journal: self.journal,
            resume: &mut self.resume,
            writer,
            partial_output: partial_output.as_ref(),
            deferred: Vec::new(),
        };
        stage.plan.run(&mut context, input, round)?;
        let files = context.writer.finish()?;
        self.journal.lap("write");
        Ok(files)
    }

    /// Whether a stage's draft is sound, and replaces the best one so far.
    fn judge(&mut self, stage: StageInfo, draft: &Checkpoint) -> Result<bool> {
        let Self { engine, selection, text, guard, journal: &mut Journal { observer, .. }, .. } = *self;
        // The host verifies while the device scores.
        let mut problems = Vec::new();
        let scores = rayon::in_place_scope(|scope| {
            scope.spawn(|_| problems = verify(draft, selection.sparsity, |own| selection.contains(&own.name)).problems);
            let scores = guard.map(|guard| guard.score(engine, draft, &text.held_out, observer));
            scores.inspect(|_| self.journal.lap("score"))
        });
        self.journal.lap("verify");
        let Some(problem) = problems.first() else {
            return scores.map_or(Ok(true), |scores| Ok(Guard::approves(stage, &scores?, self.journal)));
        };
        let fault = format!("{} {}", problem.tensor, problem.message);
        if !stage.is_repair && stage.is_quantized {
            return Err(Error::Numerical(format!("the quantized {fault}; try --method rtn, or wider --weights")));
        }
        if !stage.is_repair {
            return Err(Error::Numerical(format!(
                "the pruned {fault}; try --method wanda, which changes no kept weight"
            )));
        }
        self.journal.fall_back(&format!("effort {}", stage.effort), format!("its stage was dropped, because {fault}"));
        Ok(false)
    }
}

/// Frees a draft's disk before the whole hidden folder is removed.
fn discard(draft: Checkpoint) {
    std::fs::remove_dir_all(&draft.folder).ok();
    // The files' pages are freed when they are unmapped, which takes seconds for a large model.
    std::thread::spawn(move || drop(draft));
}
