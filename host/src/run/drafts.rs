//! The copies of the model that a job's steps write, and the record of which is the best.

use std::path::PathBuf;

use crate::device::Engine;
use crate::formats::{Checkpoint, HfWriter, WriteBehind, cannot_write, flush};
use crate::pipeline::{self, Bench, Bookmark, Journal, Selection};
use crate::types::{Result, Sparsity};

/// A whole model in the job's workplace.
pub struct Draft {
    pub checkpoint: Checkpoint,
    /// While it is on its way to the disk.
    flushing: Option<WriteBehind>,
}

/// What all steps share.
pub struct Workshop<'a, 'b> {
    pub engine: &'a Engine,
    pub selection: &'a Selection<'a>,
    pub bookmark: Bookmark,
    pub journal: &'a mut Journal<'b>,
}

impl Workshop<'_, '_> {
    fn folder(&self, step: usize) -> PathBuf {
        self.bookmark.workplace().join(format!("draft-{step}"))
    }

    /// The best draft of an earlier job.
    pub fn earlier_best(&self) -> Result<Option<Draft>> {
        let open = || Ok(Draft { checkpoint: Checkpoint::open(&self.folder(self.bookmark.best))?, flushing: None });
        (self.bookmark.steps > 0).then(open).transpose()
    }

    /// Lets the next step write its draft, or the rest of it.
    pub fn draft(&mut self, source: &Checkpoint, step: impl FnOnce(&mut Bench) -> Result<()>) -> Result<Draft> {
        let folder = self.folder(self.bookmark.steps);
        let earlier = (self.bookmark.blocks > 0).then(|| Checkpoint::open(&folder)).transpose()?;
        std::fs::create_dir_all(&folder).map_err(cannot_write(&folder))?;
        let (Self { engine, selection, bookmark, journal }, writer) =
            (&mut *self, HfWriter::create(source, &folder, None)?);
        let mut bench = Bench { engine, selection, writer, journal, bookmark, earlier: earlier.as_ref() };
        step(&mut bench)?;
        let flushing = Some(bench.writer.finish()?);
        self.journal.lap("write");
        Ok(Draft { checkpoint: Checkpoint::open(&folder)?, flushing })
    }

    /// The first fault of a draft.
    pub fn fault(&mut self, draft: &Draft, sparsity: Sparsity) -> Option<String> {
        let found = pipeline::verify(&draft.checkpoint, sparsity, |tensor| self.selection.contains(&tensor.name));
        self.journal.lap("verify");
        found.problems.first().map(|problem| format!("{} {}", problem.tensor, problem.message))
    }

    /// Ends a step, and removes the draft that is no longer needed.
    pub fn settle(&mut self, best: &mut Option<Draft>, mut next: Draft, is_better: bool) -> Result<()> {
        next.flushing.take().map_or(Ok(()), |mut files| files.flushed())?;
        flush(&next.checkpoint.folder)?;
        self.journal.lap("write");
        let Bookmark { steps, best: best_step, blocks, .. } = &mut self.bookmark;
        (*best_step, *steps, *blocks) = (if is_better { *steps } else { *best_step }, *steps + 1, 0);
        self.bookmark.save(self.journal)?;
        if let Some(beaten) = if is_better { best.replace(next) } else { Some(next) } {
            // The workplace goes in the end anyway; this only frees the disk sooner.
            std::fs::remove_dir_all(&beaten.checkpoint.folder).ok();
        }
        Ok(())
    }
}
