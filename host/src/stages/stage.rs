//! What a stage is to the job that runs it.

use serde::Serialize;
use serde_json::Value;

use super::context::StageContext;
use super::selection::Selection;
use crate::calibration::{Split, TextFiles, TextSize};
use crate::device::{Arena, DeviceInfo};
use crate::formats::Checkpoint;
use crate::model::Model;
use crate::types::{Effort, Error, Rank, Result};

/// The settings of one stage of a job.
///
/// A stage sees only these settings and the [`StageInputs`], and `--resume` compares both whole. So nothing can change
/// the result's bytes without also telling one job from another.
pub trait Stage: Settings {
    /// How the job treats it.
    fn info(&self) -> StageInfo;

    /// Lays out its memory. Stages run one at a time, so all of them get the same part of the arena.
    fn plan<'a>(&self, arena: &mut Arena, inputs: StageInputs<'a>) -> Result<Box<dyn StagePlan + 'a>>;
}

/// A stage whose memory is laid out.
pub trait StagePlan {
    /// Reads the best checkpoint so far, and writes the tensors that it changes through `context`. Rounds count from 1.
    fn run(&mut self, context: &mut StageContext, input: &Checkpoint, round: u32) -> Result<()>;

    /// The bytes that it offloads from the device to the host.
    fn offloaded_bytes(&self) -> u64 {
        0
    }
}

/// All of a stage's fields, as the resume state holds them.
pub trait Settings {
    fn to_json(&self) -> Value;
}

impl<T: Serialize> Settings for T {
    fn to_json(&self) -> Value {
        serde_json::json!(self)
    }
}

/// How a job treats a stage.
#[derive(Clone, Copy)]
pub struct StageInfo {
    /// Its key in the resume state.
    pub name: &'static str,
    /// The effort that ends with it, under which the report lists its score.
    pub effort: Effort,
    /// Whether it only recovers quality, so that the guard drops it if it does not help.
    pub is_repair: bool,
    /// Whether the tensors that the selection has grids for are quantized in its output.
    pub is_quantized: bool,
    /// The times that it runs, each on its own last output. The guard judges only the last.
    pub rounds: u32,
    pub text: TextNeed,
}

impl StageInfo {
    /// The name of the stage that leaves the model as it came.
    pub(super) const START: &str = "start";

    /// When its draft came about, such as `after fast`.
    pub fn moment(self) -> String {
        if self.name == Self::START { "at the start".into() } else { format!("after {}", self.effort) }
    }
}

/// The text that a stage needs. Each kind includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TextNeed {
    None,
    /// The job's calibration and held-out windows.
    Calibration,
    /// More text, which the stage samples from the dense model.
    Sampled,
}

/// What all stages of a job plan from.
#[derive(Clone, Copy)]
pub struct StageInputs<'a> {
    pub device: &'a DeviceInfo,
    pub rank: Rank,
    /// The most bytes that the arena may take.
    pub room: u64,
    /// Whether keeping data on the host frees any of that room, which it does not on a CPU.
    pub can_offload: bool,
    /// Whether any stage of the job is a repair.
    pub has_repairs: bool,
    /// The job's teacher, or else its source if that can be run.
    pub model: Option<&'a Model<'a>>,
    pub selection: &'a Selection<'a>,
    /// Fisher diagonals from a file.
    pub fishers: Option<&'a Checkpoint>,
    pub text: Split<TextSize>,
    /// The files that the text starts, and the field of their rows that has it.
    pub files: TextFiles<'a>,
    pub seed: u64,
}

impl<'a> StageInputs<'a> {
    /// That model, for a stage that needs text. The recipe lists no such stage for a model that cannot be run.
    pub fn dense_model(&self) -> Result<&'a Model<'a>> {
        self.model.ok_or_else(|| Error::Internal("a stage needs a model that cannot be run".into()))
    }
}
