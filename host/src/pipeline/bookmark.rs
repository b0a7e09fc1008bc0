//! How far a job has come, so that another can go on from there.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Findings, Journal};
use crate::formats::{Staged, cannot_write, read_json, replace_file};
use crate::types::{Error, Level, Result};

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Bookmark {
    format_version: u64,
    /// All that decides the result's bytes.
    job: Map<String, Value>,
    /// Steps that are finished and judged. Each has written a draft of the model.
    pub steps: usize,
    /// The one whose draft is the best so far.
    pub best: usize,
    /// Blocks that the next step has written.
    pub blocks: u64,
    found: Findings,
    #[serde(skip)]
    workplace: PathBuf,
}

impl Bookmark {
    /// The one in a workplace, whose findings become the journal's, or else one at the start.
    pub fn open(staged: &Staged, job: Map<String, Value>, journal: &mut Journal) -> Result<Self> {
        let workplace = staged.workplace().to_owned();
        if !staged.is_resumable() {
            staged.empty()?;
            return Ok(Self {
                format_version: VERSION,
                job,
                steps: 0,
                best: 0,
                blocks: 0,
                found: Findings::default(),
                workplace,
            });
        }
        let refuse = |why: String| {
            Error::Output(format!(
                "cannot resume the job in {}: {why}; or start again with --force in place of --resume",
                workplace.display()
            ))
        };
        let json: Value = read_json(&workplace.join(Staged::BOOKMARK)).map_err(|error| refuse(error.to_string()))?;
        if json["format_version"].as_u64() > Some(VERSION) {
            return Err(refuse("a later tb-prune began it, so upgrade".into()));
        }
        let saved: Self =
            serde_json::from_value(json).map_err(|error| refuse(format!("its record is damaged ({error})")))?;
        let changed: Vec<&str> =
            saved.job.iter().filter(|&(key, was)| !agrees(was, job.get(key))).map(|(key, _)| key.as_str()).collect();
        if !changed.is_empty() {
            return Err(refuse(format!("it had another {}, so repeat its command", changed.join(", "))));
        }
        journal.observer.say(Level::Info, format!("resuming after {} stages and {} blocks", saved.steps, saved.blocks));
        let earlier = std::mem::replace(&mut journal.found, saved.found.clone());
        earlier
            .seconds
            .into_iter()
            .for_each(|(stage, seconds)| *journal.found.seconds.entry(stage).or_default() += seconds);
        Ok(Self { workplace, ..saved })
    }

    /// Where the job keeps its files.
    pub fn workplace(&self) -> &Path {
        &self.workplace
    }

    /// Takes the journal's findings, and gives its file as it would now be.
    pub fn update_file(&mut self, journal: &Journal) -> Result<(PathBuf, Vec<u8>)> {
        self.found = journal.found.clone();
        let json = serde_json::to_vec(self).map_err(|error| Error::Internal(error.to_string()))?;
        Ok((self.workplace.join(Staged::BOOKMARK), json))
    }

    /// All that it vouches for must be on disk.
    pub fn save(&mut self, journal: &Journal) -> Result<()> {
        let (path, json) = self.update_file(journal)?;
        replace_file(&path, |file| file.write_all(&json).map_err(cannot_write(&path)))
    }
}

/// A later release may know more settings than the one that saved them.
fn agrees(was: &Value, now: Option<&Value>) -> bool {
    match (was, now) {
        (Value::Object(was), Some(now)) => was.iter().all(|(key, was)| agrees(was, now.get(key))),
        _ => Some(was) == now,
    }
}
