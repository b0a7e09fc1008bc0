//! `resume.json`: which job a hidden folder belongs to, and how far that job has come.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::formats::{Staged, cannot_write, read_json, replace_file};
use crate::journal::{Journal, Results};
use crate::stages::ResumePoints;
use crate::types::{Error, Level, Result, Sparsity};

const VERSION: u64 = 2;

/// All that decides the bytes of a job's drafts: what its stages get as inputs, and each stage's own settings.
#[derive(Serialize)]
pub struct Identity {
    /// A hash of the source, and then that of any teacher.
    pub model: String,
    /// A hash of the text, or a word if it is the model's own or there is none.
    pub text: String,
    /// A hash of the Fisher diagonals.
    pub fisher: Option<String>,
    /// The names of the tensors to prune.
    pub layers: Vec<String>,
    /// The device's arithmetic.
    pub device: String,
    /// The number of ranks, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    pub sparsity: Sparsity,
    pub seed: u64,
    pub seq_len: u64,
    pub calibration_tokens: u64,
    pub held_out_tokens: u64,
    /// The settings of each stage under its name, in the order that the stages run.
    pub stages: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct ResumeState {
    format_version: u64,
    /// An [`Identity`].
    job: Value,
    /// The steps that are finished and judged. Each has written a draft of the model.
    pub steps: usize,
    /// The step whose draft is the best so far.
    pub best: usize,
    /// The blocks that the next step has written.
    blocks: u64,
    #[serde(rename = "found")]
    results: Results,
    #[serde(skip)]
    folder: PathBuf,
}

impl ResumeState {
    /// The state in a hidden folder, whose results become the journal's, or else a state at the start.
    pub fn open(staged: &Staged, identity: Identity, journal: &mut Journal) -> Result<Self> {
        let (folder, job) = (staged.workplace().to_owned(), json!(identity));
        if !staged.is_resumable() {
            staged.empty()?;
            return Ok(Self { job, ..Self::at(folder, [0; 3]) });
        }
        let refuse = |why: String| {
            Error::Output(format!(
                "cannot resume the job in {}: {why}; or start again with --force in place of --resume",
                folder.display()
            ))
        };
        let json: Value = read_json(&folder.join(Staged::RESUME_STATE)).map_err(|error| refuse(error.to_string()))?;
        if json["format_version"].as_u64() > Some(VERSION) {
            return Err(refuse("a later tb-prune began it, so upgrade".into()));
        }
        let saved: Self =
            serde_json::from_value(json).map_err(|error| refuse(format!("its record is damaged ({error})")))?;
        let began = if saved.format_version == 1 { identity_from_v1(saved.job) } else { saved.job };
        let changed = differences(&began, &job);
        if !changed.is_empty() {
            return Err(refuse(format!("it had another {}, so repeat its command", changed.join(", "))));
        }
        journal.observer.say(Level::Info, format!("resuming after {} stages and {} blocks", saved.steps, saved.blocks));
        let so_far = std::mem::replace(&mut journal.results, saved.results.clone());
        for (work, seconds) in so_far.seconds {
            *journal.results.seconds.entry(work).or_default() += seconds;
        }
        Ok(Self { format_version: VERSION, job, folder, ..saved })
    }

    /// How far the job has come, for [`Self::at`].
    pub fn position(&self) -> [u64; 3] {
        [self.steps as u64, self.best as u64, self.blocks]
    }

    /// A state that has only a position, which is all that the ranks after the first need.
    pub fn at(folder: PathBuf, [steps, best, blocks]: [u64; 3]) -> Self {
        let (steps, best) = (steps as usize, best as usize);
        Self { format_version: VERSION, job: Value::Null, steps, best, blocks, results: Results::default(), folder }
    }

    /// One field of the [`Identity`] of the unfinished job in a hidden folder.
    pub fn input_in<T: DeserializeOwned>(workplace: &Path, field: &str) -> Option<T> {
        T::deserialize(&read_json::<Value>(&workplace.join(Staged::RESUME_STATE)).ok()?["job"][field]).ok()
    }

    /// Whether a hidden folder holds the unfinished work of a job other than this one.
    pub fn is_of_another_job(staged: &Staged, identity: &Identity) -> bool {
        let saved = read_json::<Value>(&staged.workplace().join(Staged::RESUME_STATE));
        saved.is_ok_and(|saved| saved["job"].is_object() && !differences(&saved["job"], &json!(identity)).is_empty())
    }

    /// Counts a step as finished and judged.
    pub fn finish_step(&mut self, is_best: bool) {
        if is_best {
            self.best = self.steps;
        }
        (self.steps, self.blocks) = (self.steps + 1, 0);
    }

    /// Replaces the file. All that it vouches for must be on disk.
    pub fn save(&mut self, journal: &Journal) -> Result<()> {
        let (path, json) = self.finish_blocks(self.blocks, journal)?;
        replace_file(&path, |file| file.write_all(&json).map_err(cannot_write(&path)))
    }
}

impl ResumePoints for ResumeState {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn finished_blocks(&self) -> u64 {
        self.blocks
    }

    fn finish_blocks(&mut self, count: u64, journal: &Journal) -> Result<(PathBuf, Vec<u8>)> {
        (self.blocks, self.results) = (count, journal.results.clone());
        let json = serde_json::to_vec(self).map_err(|error| Error::Internal(error.to_string()))?;
        Ok((self.folder.join(Staged::RESUME_STATE), json))
    }
}

/// Version 1 held all settings in one flat object, and its `effort` implied the stages.
fn identity_from_v1(flat: Value) -> Value {
    let Value::Object(mut job) = flat else { return flat };
    let mut take = |key: &str| job.shift_remove(key).unwrap_or_default();
    let prune = Value::from_iter(["method", "ehap", "coring", "reorders_channels"].map(|key| (key, take(key))));
    let repair = json!({ "tuning": take("tuning") });
    let stages = match take("effort").as_str() {
        Some("max") => json!({ "prune": prune, "tune": repair, "distil": repair }),
        Some("balanced") => json!({ "prune": prune, "tune": repair }),
        _ => json!({ "prune": prune }),
    };
    job.insert("stages".into(), stages);
    job.into()
}

/// The names of the inputs and settings in which the job that began differs from the job that would go on.
fn differences<'a>(began: &'a Value, now: &Value) -> Vec<&'a str> {
    fn entries(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
        object.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
    }
    let changed_in = |began: &'a Value, now: &Value| -> Vec<&'a str> {
        entries(began).filter(|&(key, was)| key != "stages" && !agrees(was, now.get(key))).map(|(key, _)| key).collect()
    };
    let (mut changed, [stages_then, stages_now]) = (changed_in(began, now), [&began["stages"], &now["stages"]]);
    if began["gpus"].is_null() && !now["gpus"].is_null() {
        changed.push("gpus");
    }
    if !entries(stages_then).map(|(name, _)| name).eq(entries(stages_now).map(|(name, _)| name)) {
        changed.push("effort");
    }
    for (name, settings) in entries(&began["stages"]) {
        for key in stages_now.get(name).map(|now| changed_in(settings, now)).unwrap_or_default() {
            if !changed.contains(&key) {
                changed.push(key);
            }
        }
    }
    changed
}

/// A later release may know more settings than the one that saved them, so keys that only `now` has do not count.
fn agrees(was: &Value, now: Option<&Value>) -> bool {
    match (was, now) {
        (Value::Object(was), Some(now)) => was.iter().all(|(key, was)| agrees(was, now.get(key))),
        _ => Some(was) == now,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_setting_of_any_stage_tells_two_jobs_apart() {
        let job = |seed, bits, stages: &[&str]| {
            let stages = Value::from_iter(stages.iter().map(|&name| (name, json!({ "bits": bits, "same": 1 }))));
            json!({ "seed": seed, "stages": stages })
        };
        let began = job(0, 4, &["a", "b"]);
        assert!(differences(&began, &began).is_empty());
        assert_eq!(differences(&began, &job(1, 3, &["a", "b"])), ["seed", "bits"]);
        for stages in [&["a"][..], &["b", "a"], &["a", "b", "c"]] {
            assert_eq!(differences(&began, &job(0, 4, stages)), ["effort"], "{stages:?}");
        }
    }

    #[test]
    fn each_effort_of_version_1_becomes_its_stages() {
        for (effort, stages) in [("fast", 1), ("balanced", 2), ("max", 3)] {
            let job =
                identity_from_v1(json!({ "seed": 7, "method": "wanda", "effort": effort, "tuning": { "epochs": 2 } }));
            assert_eq!(Vec::from_iter(job.as_object().unwrap().keys()), ["seed", "stages"]);
            assert_eq!(
                Vec::from_iter(job["stages"].as_object().unwrap().keys()),
                ["prune", "tune", "distil"][..stages]
            );
            assert_eq!(job["stages"]["prune"]["method"], "wanda");
            assert_eq!(job["stages"]["tune"]["tuning"]["epochs"] == 2, stages > 1);
        }
    }
}
