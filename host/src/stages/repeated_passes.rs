//! The passes through one block that every training step repeats, which a GPU runs as graphs.

use crate::device::{Engine, Replays};
use crate::model::Spec;
use crate::types::Result;

/// Each pass must run the same operations on the same matrices whenever it has the same number of tokens.
pub struct RepeatedPasses {
    /// A mixture has none. Its backward pass has a GEMM for each expert, whose rows the host must fetch.
    replays: Option<[Replays; 2]>,
}

impl RepeatedPasses {
    pub fn new(spec: &Spec) -> Self {
        Self { replays: (!spec.has_experts()).then(Default::default) }
    }

    pub fn forward(&self, engine: &Engine, tokens: u64, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match &self.replays {
            Some([forward, _]) => forward.run(engine, tokens, work),
            None => work(),
        }
    }

    pub fn backward(&self, engine: &Engine, tokens: u64, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match &self.replays {
            Some([_, backward]) => backward.run(engine, tokens, work),
            None => work(),
        }
    }
}
