//! A dense model and its results side by side.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::examiner::{Exam, Named, require_same_shape};
use super::pool::in_pool;
use super::{devices, loading};
use crate::device::{Arena, Engine};
use crate::evaluation::{Answers, Questions, require_finite};
use crate::formats::{Destination, RecordFile, Replace, cannot_write, has_extension};
use crate::model::Model;
use crate::report::{ComparedModel, Comparison, Sizes};
use crate::types::{DeviceChoice, Error, Level, Observer, Result, require};

const MOST_PROMPTS: usize = 100;

/// Models to compare, and on what.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompareJob {
    /// The dense model, named as [`Job::model`](crate::Job::model) is.
    pub dense: PathBuf,
    /// The results that were made from it.
    pub others: Vec<PathBuf>,
    /// As for [`EvalJob::text`](crate::EvalJob::text).
    pub text: Vec<PathBuf>,
    /// As for [`Job::text_field`](crate::Job::text_field).
    pub text_field: Option<String>,
    /// As for [`Job::tasks`](crate::Job::tasks).
    pub tasks: Vec<PathBuf>,
    /// A file with a prompt on each line, or with rows that have a `prompt` or a `text`; by default three fixed ones.
    pub prompts: Option<PathBuf>,
    /// An `.html` file for the page.
    pub output: Option<PathBuf>,
    /// As for [`Job::seq_len`](crate::Job::seq_len).
    pub seq_len: Option<u64>,
    /// Score only the first so many windows.
    pub windows: Option<u64>,
    /// Decides the dense model's own text.
    pub seed: u64,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
    /// Whether the page may replace a file that is not such a page.
    pub force: bool,
}

impl CompareJob {
    /// On the dense model's own text, on the best device.
    pub fn new(dense: impl Into<PathBuf>, others: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let (text, text_field, tasks, prompts, output, seq_len, windows, seed, device, force) = Default::default();
        let (dense, others) = (dense.into(), others.into_iter().map(Into::into).collect());
        Self { dense, others, text, text_field, tasks, prompts, output, seq_len, windows, seed, device, force }
    }
}

/// Scores and times a dense model and its results in the same way, and writes a page if the job names one.
pub fn compare(job: &CompareJob, observer: &dyn Observer) -> Result<Comparison> {
    require(&[
        (!job.others.is_empty(), "`compare` needs a result beside the dense model"),
        (job.output.as_ref().is_none_or(|path| has_extension(path, "html")), "--output needs an .html file"),
    ])?;
    let (seq_len, windows, seed) = (job.seq_len, job.windows, job.seed);
    let exam =
        Exam { text: &job.text, text_field: job.text_field.as_deref(), tasks: &job.tasks, seq_len, windows, seed };
    in_pool(|| {
        exam.check()?;
        let page = job.output.as_ref().map(|path| page_destination(path, job.force)).transpose()?;
        let prompts = job.prompts.as_ref().map(|name| read_prompts(name, observer)).transpose()?;
        let names = || [&job.dense].into_iter().chain(&job.others).map(PathBuf::as_path);
        let checkpoints = names().map(|name| loading::open(name, observer)).collect::<Result<Vec<_>>>()?;
        let models = checkpoints.iter().map(Model::new).collect::<Result<Vec<_>>>()?;
        let (dense, all) = (&models[0], Vec::from_iter(names().zip(&models)));
        all.iter().try_for_each(|&own| require_same_shape(own, dense, "first"))?;
        checkpoints.iter().try_for_each(require_finite)?;
        let questions = prompts.map_or_else(|| Questions::fixed(dense), |own| Questions::given(dense, &own))?;
        let (mut examiner, mut engine) = (exam.read(dense, observer)?, devices::open(job.device, observer)?);
        examiner.set_reference(&mut engine, &exam, all[0])?;

        let mut comparison = Comparison {
            device_name: engine.info().name.clone(),
            prompts: questions.prompts.iter().map(|(text, _)| text.clone()).collect(),
            models: Vec::new(),
            output: job.output.as_ref().map(|path| path.display().to_string()),
        };
        for (index, &(name, model)) in all.iter().enumerate() {
            observer.say(Level::Info, format!("scoring {}", name.display()));
            let evaluation = if index == 0 {
                examiner.score_reference(&mut engine)
            } else {
                examiner.score(&mut engine, (name, model))
            }?;
            let Answers { texts: answers, tokens_per_second } = ask(&mut engine, &questions, (name, model), observer)?;
            let (name, bytes) = (name.display().to_string(), Sizes::stored(model.checkpoint));
            comparison.models.push(ComparedModel { name, bytes, evaluation, tokens_per_second, answers });
        }
        page.map_or(Ok(()), |page| write_page(page, &comparison)).map(|()| comparison)
    })
}

fn page_destination(path: &Path, is_forced: bool) -> Result<Destination> {
    Destination::check(path, if is_forced || Comparison::is_page(path) { Replace::File } else { Replace::Nothing }, &[])
}

fn write_page(destination: Destination, comparison: &Comparison) -> Result<()> {
    let mut staged = destination.stage()?;
    let path = staged.new_folder()?.join("compare.html");
    std::fs::write(&path, comparison.page()?).map_err(cannot_write(&path))?;
    staged.commit(&path)
}

fn read_prompts(name: &Path, observer: &dyn Observer) -> Result<Vec<String>> {
    let mut prompts = Vec::new();
    for file in RecordFile::find(&[name.into()], observer)? {
        prompts.extend(file.read(observer, |record| {
            match [&record, &record["prompt"], &record["text"]].into_iter().find_map(Value::as_str) {
                Some(text) => Ok((!text.trim().is_empty()).then(|| text.to_owned())),
                None => Err("the row has no \"prompt\" or \"text\"; give it one, or use a .txt file of lines".into()),
            }
        })?);
    }
    match prompts.len() {
        ..=MOST_PROMPTS => Ok(prompts),
        count => Err(Error::Text(format!("{} has {count} prompts; give at most {MOST_PROMPTS}", name.display()))),
    }
}

/// Scoring takes one block at a time, so a model that is too large to answer still has its scores.
fn ask(engine: &mut Engine, questions: &Questions, (name, model): Named, observer: &dyn Observer) -> Result<Answers> {
    let mut arena = Arena::default();
    let generator = questions.plan(&mut arena, engine.info(), &model.spec, model.checkpoint);
    if let Err(why) = engine.reserve(&arena) {
        observer.say(Level::Warn, format!("{} is not timed and answers no prompts: {why}", name.display()));
        return Ok(Answers { texts: Vec::new(), tokens_per_second: None });
    }
    questions.ask(engine, &generator, model.checkpoint, observer)
}
