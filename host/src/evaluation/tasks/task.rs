//! Tasks as a model's tokens, and the marking of its answers.

use std::ops::Range;
use std::path::PathBuf;

use rayon::prelude::*;

use super::batches::Continuation;
use super::forms::{self, Question};
use super::score::{Metric, TaskScore};
use crate::formats::{RecordFile, Tokenizer};
use crate::model::{Model, Spec};
use crate::types::{Error, Level, Observer, Result};

/// A longer question loses its first tokens, as does one that is longer than the model's context.
const MOST_TOKENS: u64 = 16_384;

/// What a model makes of a continuation.
#[derive(Clone, Copy)]
pub struct Likelihood {
    pub log_probability: f64,
    /// Whether each of its tokens is the likeliest one.
    pub is_greedy: bool,
}

/// The questions of some files.
#[derive(Default)]
pub struct Tasks {
    tasks: Vec<Task>,
    pub(super) continuations: Vec<Continuation>,
}

struct Task {
    name: String,
    questions: Vec<Question>,
    /// The index of its first continuation.
    first: usize,
}

impl Task {
    /// Each question, with the indices of its continuations.
    fn groups(&self) -> impl Iterator<Item = (&Question, Range<usize>)> {
        self.questions.iter().scan(self.first, |next, question| {
            *next += question.pairs.len();
            Some((question, *next - question.pairs.len()..*next))
        })
    }

    fn marks(&self, found: &[Likelihood]) -> Vec<bool> {
        self.groups().map(|(question, own)| is_right(question, &found[own])).collect()
    }
}

impl Tasks {
    /// Each file is a task.
    pub fn read(names: &[PathBuf], model: &Model, observer: &dyn Observer) -> Result<Self> {
        let (files, mut all) = (RecordFile::find(names, observer)?, Self::default());
        if files.is_empty() {
            return Ok(all);
        }
        let encoder = Encoder::new(model)?;
        for file in &files {
            let (stem, mut metric) = (file.stem(), None);
            let questions = file.read(observer, |record| match forms::parse(&record, &stem)? {
                Some(own) if *metric.get_or_insert(own.metric) != own.metric => {
                    Err("its form is not that of the first row; give each task a file of its own".into())
                }
                question => Ok(question),
            })?;
            let is_unique = files.iter().filter(|other| other.stem() == stem).count() == 1;
            let name = if is_unique { stem } else { file.name().into() };
            if all.tasks.iter().any(|task| task.name == name) {
                return Err(Error::Usage(format!("--tasks names {name} twice; name it once")));
            }
            let pairs = questions.par_iter().flat_map_iter(|question| &question.pairs);
            let encoded: Vec<_> = pairs.map(|pair| encoder.encode(pair, &name)).collect::<Result<_>>()?;
            if let cut @ 1.. = encoded.iter().filter(|(_, is_cut)| *is_cut).count() {
                let why = format!("{name}: {cut} texts are longer than {} tokens, and lose their start", encoder.most);
                observer.say(Level::Warn, why);
            }
            all.tasks.push(Task { name, questions, first: all.continuations.len() });
            all.continuations.extend(encoded.into_iter().map(|(own, _)| own));
        }
        Ok(all)
    }

    /// A hash of their tokens and answers, if there are any.
    pub fn digest(&self) -> Option<u64> {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        self.continuations.iter().for_each(|own| hash.update(bytemuck::cast_slice(&own.tokens)));
        self.tasks.iter().flat_map(|task| &task.questions).for_each(|own| hash.update(&own.gold.to_le_bytes()));
        (!self.tasks.is_empty()).then(|| hash.digest())
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        self.tasks.iter().flat_map(Task::groups).map(|(_, own)| own)
    }

    /// Marks a model's answers, and those of any reference.
    pub fn mark(&self, own: &[Likelihood], reference: Option<&[Likelihood]>) -> Vec<TaskScore> {
        let score = |task: &Task| {
            let reference = reference.map(|found| task.marks(found));
            TaskScore::new(&task.name, task.questions[0].metric, &task.marks(own), reference.as_deref())
        };
        self.tasks.iter().map(score).collect()
    }
}

/// Of equal choices the first is the answer. A model that overflows has none.
fn is_right(question: &Question, found: &[Likelihood]) -> bool {
    let score = |choice: usize| match question.metric {
        // The length is without the space before the choice.
        Metric::NormalizedAccuracy => {
            found[choice].log_probability / (question.pairs[choice][1].chars().count() - 1).max(1) as f64
        }
        _ => found[choice].log_probability,
    };
    let gold = question.gold;
    match question.metric {
        Metric::Greedy => found[gold].is_greedy,
        _ => {
            (0..gold).all(|other| score(gold) > score(other))
                && (gold..found.len()).all(|own| score(gold) >= score(own))
        }
    }
}

struct Encoder<'a> {
    tokenizer: Tokenizer,
    spec: &'a Spec,
    /// The start token, if the tokenizer puts it before every text.
    opening: Option<u32>,
    most: usize,
}

impl<'a> Encoder<'a> {
    fn new(model: &'a Model) -> Result<Self> {
        let (tokenizer, spec) = (model.tokenizer()?, &model.spec);
        let (opening, most) = (tokenizer.opening(spec.start_token), spec.context_length.min(MOST_TOKENS) as usize);
        Ok(Self { tokenizer, spec, opening, most })
    }

    /// As in the harness, the continuation is the tokens of the whole text after as many as the context has alone, and
    /// takes the spaces at the context's end. Also tells whether the context was cut.
    fn encode(&self, [context, rest]: &[String; 2], task: &str) -> Result<(Continuation, bool)> {
        let own = self.tokenizer.encode(context.trim_end(), false)?;
        let whole = self.tokenizer.encode(&format!("{context}{rest}"), false)?;
        // A target that merges with the context's last token is scored with that token.
        let kept = own.len().min(whole.len().saturating_sub(1));
        let opening = self.opening.or(self.spec.start_token.or(self.spec.end_token).filter(|_| kept == 0));
        let mut tokens = Vec::from_iter(opening.iter().chain(&own[..kept]).chain(&whole[kept..]).copied());
        let (scored, cut) = (whole.len() - kept, tokens.len().saturating_sub(self.most + 1));
        tokens.drain(..cut);
        match tokens.len().saturating_sub(scored) {
            start @ 1.. if scored > 0 => Ok((Continuation { tokens, start }, cut > 0)),
            _ => Err(Error::Text(format!(
                "{task}: the choice \"{rest:.40}\" must have a context, and from 1 to {} tokens; mend that row",
                self.most
            ))),
        }
    }
}
