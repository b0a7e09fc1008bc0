//! Scores any number of models on one text and the same tasks, for `eval` and `compare`.

use std::path::{Path, PathBuf};

use crate::calibration::{OwnTextPlan, TextBudget, TextSampler, Windows};
use crate::device::{Arena, Engine};
use crate::evaluation::{
    Evaluation, Evaluator, Evidence, Likelihood, Making, TaskScorer, Tasks, Verdict, accuracies, broken_share,
    has_collapsed, pattern_in,
};
use crate::formats::{Corpus, Tensor};
use crate::journal::Journal;
use crate::model::ExpertRoom;
use crate::model::Model;
use crate::types::{Error, Observer, Rank, Result, require};

/// Which text to score on, and which tasks.
pub struct Exam<'a> {
    /// With none, the reference writes the text that a job would hold out.
    pub text: &'a [PathBuf],
    pub text_field: Option<&'a str>,
    pub tasks: &'a [PathBuf],
    pub seq_len: Option<u64>,
    pub windows: Option<u64>,
    pub seed: u64,
}

/// A model, and its name as the user gave it.
pub type Named<'a> = (&'a Path, &'a Model<'a>);

/// An exam that is read, with the reference's answers to it.
pub struct Examiner<'a> {
    windows: Option<Windows>,
    own_text: bool,
    tasks: Tasks,
    reference: Option<(Named<'a>, Vec<Likelihood>)>,
    observer: &'a dyn Observer,
}

/// Fails unless a model can be compared with a reference token by token.
pub fn require_same_shape((name, model): Named, reference: &Model, role: &str) -> Result<()> {
    let remedy = format!("name the model that {} was pruned from", name.display());
    match reference.spec.has_shape_of(&model.spec) {
        true => Ok(()),
        false => Err(Error::Model(format!("the {role} model has another shape; {remedy}"))),
    }
}

impl Exam<'_> {
    /// Refuses what is quick to refuse, before any download.
    pub fn check(&self) -> Result<()> {
        require(&[
            (self.windows != Some(0), "--windows must be at least 1"),
            (self.windows < Some(1 << 16) || !self.text.is_empty(), "--windows must be below 2^16 for own text"),
            (self.text_field.is_none() || !self.text.is_empty(), "--text-field needs --text"),
        ])?;
        [self.text, self.tasks].into_iter().try_for_each(|names| crate::formats::local_text_files(names).map(drop))
    }

    /// Reads the files with a model's tokenizer.
    pub fn read<'a>(&self, model: &Model, observer: &'a dyn Observer) -> Result<Examiner<'a>> {
        let length = Windows::choose_length(&model.spec, self.seq_len)?;
        let read = || {
            let corpus = Corpus::open(self.text, self.text_field, &model.checkpoint.folder, observer)?;
            Windows::for_scoring(model, corpus, length, self.windows, observer)
        };
        let (windows, tasks) =
            ((!self.text.is_empty()).then(read).transpose()?, Tasks::read(self.tasks, model, observer)?);
        Ok(Examiner { windows, own_text: false, tasks, reference: None, observer })
    }

    fn sample(&self, engine: &mut Engine, dense: &Model, observer: &dyn Observer) -> Result<Windows> {
        let usual = TextBudget::usual(engine.info().is_gpu, Windows::choose_length(&dense.spec, self.seq_len)?);
        // The last held-out token depends on the document after it.
        let budget = TextBudget { calibration: 1, held_out: self.windows.unwrap_or(usual.held_out), ..usual };
        let (mut arena, mut journal) = (Arena::default(), Journal::new(observer));
        let plan = OwnTextPlan::new(&mut arena, engine.room(), &dense.spec, budget, Rank::default());
        let sampler = TextSampler::new(dense, self.seed, &mut journal)?;
        engine.reserve(&arena)?;
        Ok(plan.sample(engine, dense.checkpoint, &sampler, &mut journal)?.split(budget.calibration).held_out)
    }
}

impl<'a> Examiner<'a> {
    /// Lets a reference answer the tasks, and write the text if there is none.
    pub fn set_reference(&mut self, engine: &mut Engine, exam: &Exam, reference: Named<'a>) -> Result<()> {
        if self.windows.is_none() {
            (self.windows, self.own_text) = (Some(exam.sample(engine, reference.1, self.observer)?), true);
        }
        self.reference = Some((reference, self.answer(engine, reference.1)?));
        Ok(())
    }

    /// A model's scores, and against any reference the verdict on it.
    pub fn score(&self, engine: &mut Engine, (name, model): Named) -> Result<Evaluation> {
        let mut score = self.score_text(engine, model, self.reference.as_ref().map(|((_, dense), _)| *dense))?;
        let task_scores = self.tasks.mark(&self.answer(engine, model)?, self.reference.as_ref().map(|own| &own.1[..]));
        if let Some((((dense, _), _), dense_perplexity)) = self.reference.as_ref().zip(score.reference_perplexity) {
            let broken = broken_share([&score.window_divergences[..]].into_iter());
            let has_collapsed = has_collapsed(score.perplexity / dense_perplexity, broken);
            let evidence =
                Evidence { kl: score.kl_divergence, kl_p99: score.kl_p99, has_collapsed, tasks: &task_scores };
            let layers = || model.checkpoint.tensors().iter().filter(|own| own.is_block_linear());
            let making = Making {
                dense: Some(&dense.to_string_lossy()),
                result: &name.to_string_lossy(),
                is_pruned: layers().any(|own| own.pattern.or_else(|| pattern_in(model.checkpoint, own)).is_some()),
                weights: layers().find_map(Tensor::grid).map(|grid| grid.weights),
                size: None,
                effort: None,
            };
            score.verdict = Some(Verdict::new(&evidence, &making));
        }
        Ok(Evaluation { tasks: accuracies(&task_scores), task_scores, ..score })
    }

    /// The reference's own scores, which diverge from nothing.
    pub fn score_reference(&self, engine: &mut Engine) -> Result<Evaluation> {
        let ((_, dense), answers) = self.reference.as_ref().ok_or(Error::Internal("there is no reference".into()))?;
        let (task_scores, score) = (self.tasks.mark(answers, None), self.score_text(engine, dense, None)?);
        let (tasks, [kl_divergence, kl_p99, top1_agreement]) = (accuracies(&task_scores), [0.0, 0.0, 1.0].map(Some));
        Ok(Evaluation { tasks, task_scores, kl_divergence, kl_p99, top1_agreement, ..score })
    }

    fn score_text(&self, engine: &mut Engine, model: &Model, reference: Option<&Model>) -> Result<Evaluation> {
        let Some(windows) = &self.windows else {
            return Ok(Evaluation { perplexity: f64::NAN, device: engine.info().id.clone(), ..Evaluation::default() });
        };
        let (mut arena, reference_spec) = (Arena::default(), reference.map(|own| &own.spec));
        let choices = ExpertRoom::choices(&model.spec, engine.info().is_gpu);
        let evaluator = arena.first_fit(engine.room(), choices, |arena, experts| {
            Evaluator::new(arena, engine.info(), &model.spec, reference_spec, windows.size(), experts)
        });
        engine.reserve(&arena)?;
        let checkpoints = Vec::from_iter([model].into_iter().chain(reference).map(|own| own.checkpoint));
        let score = evaluator.score(engine, &checkpoints, windows, self.observer)?.finite()?;
        Ok(Evaluation { own_text: self.own_text, ..score })
    }

    fn answer(&self, engine: &mut Engine, model: &Model) -> Result<Vec<Likelihood>> {
        let (mut arena, choices) = (Arena::default(), ExpertRoom::choices(&model.spec, engine.info().is_gpu));
        let plan = |arena: &mut _, experts| {
            TaskScorer::new(arena, engine.room(), engine.info(), &model.spec, &self.tasks, experts)
        };
        let Some(scorer) = arena.first_fit(engine.room(), choices, plan) else {
            return Ok(Vec::new());
        };
        engine.reserve(&arena)?;
        scorer.run(engine, model.checkpoint, self.observer)
    }
}
