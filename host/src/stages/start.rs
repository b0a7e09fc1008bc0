//! The first stage of a job that only repairs. Its draft is the model as it came, whose score the repairs must beat.

use serde::Serialize;

use super::context::StageContext;
use super::stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
use crate::device::Arena;
use crate::formats::Checkpoint;
use crate::types::{Effort, Method, Result};

/// The settings of that stage.
#[derive(Clone, Copy, Serialize)]
pub struct Start {
    pub is_quantized: bool,
}

impl Stage for Start {
    fn info(&self) -> StageInfo {
        let (name, is_quantized) = (StageInfo::START, self.is_quantized);
        StageInfo { name, effort: Effort::Fast, is_repair: false, is_quantized, rounds: 1, text: TextNeed::None }
    }

    fn plan<'a>(&self, _: &mut Arena, _: StageInputs<'a>) -> Result<Box<dyn StagePlan + 'a>> {
        Ok(Box::new(*self))
    }
}

impl StagePlan for Start {
    fn run(&mut self, context: &mut StageContext, _: &Checkpoint, _: u32) -> Result<()> {
        context.selection.chosen.iter().for_each(|tensor| context.journal.solved(tensor, Method::Recover, None));
        Ok(())
    }
}
