//! Where a job's text comes from.

use std::io::Write;

use super::Job;
use super::recipe::Recipe;
use crate::device::{Arena, Engine};
use crate::formats::{BUILT_IN_TEXT, Corpus, Destination, Source, cannot_write, replace_file};
use crate::model::{Model, Network, Transfer};
use crate::pipeline::{Author, Bookmark, Budget, Journal, Scribe, Span, Windows};
use crate::types::{Effort, Error, Level, Progress, Result, human_bytes, require};

/// The calibration and the held-out windows, or the plan to write them.
#[expect(clippy::large_enum_variant, reason = "a job has one")]
pub enum Text {
    None,
    Read([Windows; 2]),
    Own { budget: Budget, transfer: Transfer, network: Network, scribe: Scribe, saved: Option<Destination> },
}

impl Text {
    pub fn plan(
        job: &Job,
        source: &Source,
        recipe: &Recipe,
        engine: &Engine,
        arena: &mut Arena,
        journal: &mut Journal,
    ) -> Result<Self> {
        let is_needed = recipe.calibrates || recipe.effort > Effort::Fast;
        require(&[(is_needed || job.save_calibration.is_none(), "--save-calibration needs a job that calibrates")])?;
        let Some(model) = &recipe.model else { return Ok(Self::None) };
        let (calibration, held_out) = if engine.info().is_gpu || source.is_built_in() { (128, 16) } else { (16, 4) };
        let length = Windows::choose_length(&model.spec, job.seq_len)?;
        let budget = Budget { length, calibration: job.samples.unwrap_or(calibration), held_out };
        let takes_stories = source.is_built_in() && job.calibration.is_empty() && job.save_calibration.is_none();
        let names = if takes_stories { &[source.path.join(BUILT_IN_TEXT)] } else { &job.calibration[..] };
        if !names.is_empty() {
            let corpus = Corpus::open(names, job.text_field.as_deref(), &model.checkpoint.folder, journal.observer)?;
            return Windows::for_calibration(model, corpus, budget, journal).map(Self::Read);
        }
        if !is_needed {
            return Ok(Self::None);
        }
        let saved = job
            .save_calibration
            .as_ref()
            // The job that is resumed has saved it.
            .filter(|path| job.force || !job.resume || !path.exists())
            .map(|path| Destination::check(path, job.force && !path.is_dir(), &model.checkpoint.files()))
            .transpose()?;
        let text = arena.phase(|arena| {
            let (transfer, network) = (Transfer::new(arena), Network::new(arena, &model.spec, 1));
            Self::Own {
                budget,
                transfer,
                network,
                scribe: Scribe::new(arena, engine.room(), &model.spec, budget.whole()),
                saved,
            }
        });
        if arena.peak() > engine.room() {
            let [needed, room] = [arena.peak(), engine.room()].map(human_bytes);
            let why = format!(
                "the model needs {needed} on {} to write its own text, but may take only {room}",
                engine.info().id
            );
            return Err(Error::Device(format!(
                "{why}; give it text with --calibration, which needs one block at a time"
            )));
        }
        Ok(text)
    }

    pub fn spans(&self) -> [Span; 2] {
        match self {
            Self::None => Default::default(),
            Self::Read(windows) => windows.each_ref().map(Windows::span),
            Self::Own { budget, .. } => budget.spans(),
        }
    }

    /// What tells it from another text.
    pub fn digest(&self) -> String {
        match self {
            Self::None => "none".into(),
            Self::Own { .. } => "own".into(),
            Self::Read([first, second]) => format!(
                "{:016x}",
                xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&[&first.tokens[..], &second.tokens].concat()))
            ),
        }
    }

    /// Writes the text if it is the model's own, unless an earlier job has.
    pub fn obtain(
        self,
        engine: &Engine,
        author: Option<(&Model, &Author)>,
        bookmark: &mut Bookmark,
        journal: &mut Journal,
    ) -> Result<[Windows; 2]> {
        let (Self::Own { budget, transfer, network, scribe, saved }, Some((model, author))) = (&self, author) else {
            return Ok(if let Self::Read(windows) = self { windows } else { Default::default() });
        };
        let (span, path) = (budget.whole(), bookmark.workplace().join("text.u32"));
        let earlier = std::fs::read(&path).unwrap_or_default();
        let mut all = Windows {
            tokens: earlier.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect(),
            length: span.window,
        };
        if all.span().tokens != span.tokens {
            let looping;
            let mut progress = Progress::start(journal.observer, "writing text", span.tokens);
            network.load(engine, *transfer, model)?;
            (all, looping) = author.write(engine, (&model.spec, network), scribe, (0, span), &mut progress)?;
            let message = format!("{:.0}% of the documents were dropped as loops", 100.0 * looping);
            match looping > 0.5 {
                true => journal.fall_back("own text", format!("{message}; real text from --calibration may do better")),
                false => journal.observer.say(Level::Debug, message),
            }
            replace_file(&path, |file| {
                all.tokens.iter().try_for_each(|id| file.write_all(&id.to_le_bytes())).map_err(cannot_write(&path))
            })?;
            journal.lap("sample");
            bookmark.save(journal)?;
        }
        if let Some(destination) = saved {
            let mut staged = destination.clone().stage()?;
            let path = staged.new_folder()?.join("text.jsonl");
            std::fs::write(&path, author.to_rows(&all)?).map_err(cannot_write(&path))?;
            staged.commit(&path)?;
        }
        let held_out = Windows { tokens: all.tokens.split_off(budget.spans()[0].tokens as usize), length: all.length };
        Ok([all, held_out])
    }
}
