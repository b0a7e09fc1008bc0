//! Pruning by magnitude, which needs neither text nor a model that can be run.

use super::Journal;
use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, HfWriter, Tensor};
use crate::solvers::Selector;
use crate::types::{DType, Matrix, Method, Pattern, Progress, Result};

/// Groups that are on the device at once: few enough for a CPU's cache.
const GROUPS: u64 = 1 << 17;

/// The plan of a pruning by magnitude.
pub struct Magnitude {
    weights: Matrix,
    selector: Selector,
}

impl Magnitude {
    pub fn new(arena: &mut Arena, pattern: Pattern) -> Self {
        let count = GROUPS * u64::from(pattern.group());
        Self { weights: arena.matrix(DType::F32, 1, count), selector: Selector::new(arena, pattern, count) }
    }

    /// Prunes each tensor in its stored type, so the weights that stay keep their bits.
    pub fn run(
        &self,
        engine: &Engine,
        source: &Checkpoint,
        tensors: &[&Tensor],
        writer: &mut HfWriter,
        journal: &mut Journal,
    ) -> Result<()> {
        let mut progress =
            Progress::start(journal.observer, "pruning", tensors.iter().map(|tensor| tensor.count()).sum());
        let mut pruned = Vec::new();
        for (tensor, dtype) in tensors.iter().filter_map(|tensor| Some((tensor, tensor.dtype()?))) {
            let (dense, piece) = (source.bytes(tensor), (self.weights.cols * dtype.bytes()) as usize);
            pruned.resize(dense.len(), 0);
            for (dense, pruned) in dense.chunks(piece).zip(pruned.chunks_mut(piece)) {
                let weights = self.weights.reused(dtype, 1, dense.len() as u64 / dtype.bytes());
                engine.upload(weights, dense)?;
                self.selector.keep_largest(engine, weights, weights)?;
                engine.download(weights, pruned)?;
            }
            journal.lap("solve");
            writer.write(tensor, &pruned)?;
            journal.lap("write");
            journal.pruned(tensor, Method::Magnitude, None);
            progress.advance(tensor.count())?;
        }
        Ok(())
    }
}
