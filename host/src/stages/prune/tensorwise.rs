//! Pruning each tensor on its own, by magnitude or by a given Fisher diagonal. It needs no model that can be run.

use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, Tensor, values};
use crate::model::Transfer;
use crate::solvers::{Curvature, EhapSolver, PruneTarget, Selector, ehap_host};
use crate::stages::context::StageContext;
use crate::types::{Compensation, DType, Error, Matrix, Method, Progress, Redistribution, Result, Strategy};

/// Groups that are on the device at once when only magnitudes count: few enough for a CPU's cache.
const GROUPS: u64 = 1 << 15;

/// The memory to prune some tensors one at a time.
pub struct Tensorwise<'a> {
    fishers: Option<&'a Checkpoint>,
    weights: Matrix,
    mode: Mode,
}

#[expect(clippy::large_enum_variant, reason = "a job has one")]
enum Mode {
    /// Each group decides alone, so a tensor streams through in its stored type.
    Streamed(Selector),
    /// A decision depends on the whole tensor, which is on the device in f32.
    Whole { transfer: Transfer, solver: EhapSolver, fisher: Matrix },
}

impl<'a> Tensorwise<'a> {
    /// Refuses `fishers` that do not hold a valid diagonal for each tensor.
    pub fn new(
        arena: &mut Arena,
        tensors: &[&Tensor],
        target: &PruneTarget,
        fishers: Option<&'a Checkpoint>,
    ) -> Result<Self> {
        fishers.map_or(Ok(()), |fishers| tensors.iter().try_for_each(|tensor| check_fisher(fishers, tensor)))?;
        let is_plain = (target.ehap.strategy, target.ehap.compensation, target.coring.redistribution)
            == (Strategy::OneShot, Compensation::None, Redistribution::None);
        let (count, mode) = match target.sparsity.pattern().filter(|_| is_plain && fishers.is_none()) {
            Some(pattern) => {
                let count = GROUPS * u64::from(pattern.group());
                (count, Mode::Streamed(Selector::new(arena, pattern, count)))
            }
            None => {
                let count = tensors.iter().map(|tensor| tensor.count()).fold(0, u64::max);
                let (transfer, solver) = (Transfer::new(arena), EhapSolver::new(arena, target.sparsity, count));
                (
                    count,
                    Mode::Whole { transfer, solver, fisher: arena.optional(fishers.is_some(), DType::F32, 1, count) },
                )
            }
        };
        Ok(Self { fishers, weights: arena.matrix(DType::F32, 1, count), mode })
    }

    /// Prunes the tensors that have these names in `source`, for one round.
    pub fn run(
        &self,
        context: &mut StageContext,
        source: &Checkpoint,
        tensors: &[&Tensor],
        target: &PruneTarget,
    ) -> Result<()> {
        let mut progress =
            Progress::start(context.journal.observer, "pruning", tensors.iter().map(|tensor| tensor.count()).sum());

        for tensor in tensors {
            let tensor = source.require(&tensor.name)?;
            let engine = context.engine;
            context.write(tensor, |pruned| self.prune(engine, tensor, &source.bytes(tensor), target, pruned))?;
            context.journal.lap("solve");
            context.journal.solved(tensor, if self.fishers.is_some() { Method::Ehap } else { Method::Magnitude }, None);
            progress.advance(tensor.count())?;
        }
        Ok(())
    }

    fn prune(
        &self,
        engine: &Engine,
        tensor: &Tensor,
        dense: &[u8],
        target: &PruneTarget,
        pruned: &mut Vec<u8>,
    ) -> Result<()> {
        let given = self
            .fishers
            .and_then(|fishers| fishers.get(&tensor.name).and_then(|own| Some((own.precision()?, fishers.bytes(own)))));
        match (tensor.dtype(), &self.mode) {
            (Some(dtype), Mode::Streamed(selector)) => {
                let piece = (self.weights.cols * dtype.bytes()) as usize;
                pruned.resize(dense.len(), 0);
                for (dense, pruned) in dense.chunks(piece).zip(pruned.chunks_mut(piece)) {
                    let weights = self.weights.reused(dtype, 1, dense.len() as u64 / dtype.bytes());
                    engine.upload(weights, dense)?;
                    selector.keep_largest(engine, weights, weights)?;
                    engine.download(weights, pruned)?;
                }
                Ok(())
            }
            (Some(dtype), &Mode::Whole { transfer, solver, fisher }) => {
                let (weights, mut curvature) = (self.weights.cols_in(0..tensor.count()), Curvature::UNKNOWN);
                transfer.upload(engine, dense, dtype, weights)?;
                if let Some((precision, bytes)) = &given {
                    curvature.fisher = fisher.cols_in(0..tensor.count());
                    engine.upload(curvature.fisher, &values::decode::<f32>(*precision, bytes))?;
                }
                solver.prune(engine, weights, curvature, target)?;
                transfer.download(engine, weights, tensor, pruned)
            }
            // No device computes in f64.
            (None, _) => {
                let precision = crate::types::Precision::F64;
                let (mut weights, mut fisher) = (
                    values::decode::<f64>(precision, dense),
                    given.map(|(precision, bytes)| values::decode(precision, &bytes)),
                );
                ehap_host::prune(&mut weights, fisher.as_deref_mut(), &[], target);
                *pruned = values::encode(precision, &weights);
                Ok(())
            }
        }
    }
}

fn check_fisher(fishers: &Checkpoint, tensor: &Tensor) -> Result<()> {
    let fault = |why: &str| {
        Err(Error::Model(format!(
            "the --fisher file {why}; it needs a diagonal for each pruned weight, under its name"
        )))
    };
    let Some((own, precision)) = fishers.get(&tensor.name).and_then(|own| Some((own, own.precision()?))) else {
        return fault(&format!("has no floats named {}", tensor.name));
    };
    if (own.shape != tensor.shape && own.shape != [tensor.count()]) || own.is_transposed != tensor.is_transposed {
        return fault(&format!("has {:?} for {}, which is {:?}", own.shape, tensor.name, tensor.shape));
    }
    match values::decode::<f32>(precision, &fishers.bytes(own)).iter().all(|value| (0.0..=f32::MAX).contains(value)) {
        true => Ok(()),
        false => fault(&format!("has a negative or non-finite value for {}", tensor.name)),
    }
}
