//! A whole model on a device, with all that its forward and backward passes need.

use std::collections::BTreeMap;

use half::bf16;
use tb_prune_host::Result;
use tb_prune_host::internals::*;

use crate::support::get;

/// Two windows, each of more than one tile of attention and not of whole ones.
pub const WINDOW: u64 = 100;
const TOKENS: u64 = 2 * WINDOW;

pub struct Rig {
    pub spec: Spec,
    pub tokens: Vec<u32>,
    pub network: Network,
    angles: Angles,
    /// One that keeps its activations, and one that computes them again.
    pub tapes: [Tape; 2],
    gradients: Gradients,
    loss: Loss,
    pub residual: Matrix,
    d_table: Matrix,
    pub sampler: Sampler,
    pub decoder: Decoder,
}

impl Rig {
    /// With the tokens of a fixture.
    pub fn new(engine: &mut Engine, checkpoint: &Checkpoint, fixture: &Checkpoint) -> Result<Self> {
        let (model, arena) = (Model::new(checkpoint)?, &mut Arena::default());
        let (spec, transfer) = (&model.spec, Transfer::new(arena));
        let rig = Self {
            spec: spec.clone(),
            tokens: fixture
                .bytes(fixture.require("tokens")?)
                .as_chunks()
                .0
                .iter()
                .map(|&id| u32::from_le_bytes(id))
                .collect(),
            network: Network::new(arena, spec, TOKENS),
            angles: Angles::new(arena, spec, WINDOW),
            tapes: [false, true].map(|recompute| Tape::new(arena, spec, [TOKENS, WINDOW], recompute)),
            gradients: Gradients::new(arena, spec, TOKENS),
            loss: Loss::new(arena, spec, TOKENS, false, true),
            residual: arena.matrix(DType::F32, TOKENS, spec.width),
            d_table: arena.matrix(DType::F32, spec.vocabulary, spec.width),
            sampler: Sampler::new(arena, spec, 3, WINDOW),
            decoder: Decoder::for_prompts(arena, spec, [2, WINDOW], WINDOW),
        };
        engine.reserve(arena)?;
        rig.network.load(engine, transfer, &model).map(|()| rig)
    }

    /// Each token's loss.
    pub fn forward(&self, engine: &Engine, tape: &Tape) -> Result<Vec<f32>> {
        self.network.embedder.embed(engine, &self.tokens, WINDOW, self.residual)?;
        tape.forward(&Pass::new(engine, &self.spec, self.angles, tape.spare())?, &self.network.blocks, self.residual)?;
        let places = LossGradients { below: &self.gradients, weights: self.d_table };
        self.loss.compute(
            engine,
            (&self.spec, &self.network.head, self.residual),
            Target::text(&self.tokens, WINDOW),
            Some(places),
        )?;
        Ok(self.loss.fetch(engine, TOKENS)?.iter().map(|token| token.losses[0]).collect())
    }

    /// Each tensor's place and the gradient of the summed loss, by its name.
    pub fn backward(&self, engine: &Engine, tape: &Tape) -> Result<BTreeMap<String, (Matrix, Vec<f32>)>> {
        self.forward(engine, tape)?;
        let Network { embedder, blocks, head } = &self.network;
        let mut all = BTreeMap::from([(self.spec.final_gain(), (head.norm.gain, get(engine, self.loss.d_norm.gain)))]);
        tape.backward(
            &Pass::new(engine, &self.spec, self.angles, tape.spare())?,
            blocks,
            (&self.gradients, TOKENS),
            0,
            |index| {
                let [own, gradients] =
                    [&blocks[index], &self.gradients.block].map(|block| block.tensors(&self.spec, index as u64));
                all.extend(
                    own.into_iter()
                        .zip(gradients)
                        .map(|((name, weights), (_, gradient))| (name, (weights, get(engine, gradient)))),
                );
                Ok(())
            },
        )?;
        embedder.backward(engine, &self.tokens, self.gradients.residual, self.d_table)?;
        all.insert(self.spec.embedding.clone(), (embedder.table, get(engine, self.d_table)));
        Ok(all)
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn relative_error(ours: &[f32], theirs: &[f32]) -> f64 {
    assert_eq!(ours.len(), theirs.len());
    let difference: Vec<f32> = ours.iter().zip(theirs).map(|(ours, theirs)| ours - theirs).collect();
    (dot(&difference, &difference) / dot(theirs, theirs)).sqrt()
}

/// A tensor of bf16.
pub fn floats(file: &Checkpoint, name: &str) -> Vec<f32> {
    file.bytes(file.require(name).unwrap())
        .as_chunks()
        .0
        .iter()
        .map(|&pair| bf16::from_le_bytes(pair).to_f32())
        .collect()
}
