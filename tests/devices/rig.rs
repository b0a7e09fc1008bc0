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
    pub tokens: Vec<u32>,
    pub network: Network,
    rope: RopeTables,
    /// One that keeps its activations, and one that computes them again.
    pub tapes: [Tape; 2],
    pub gradients: Gradients,
    /// For [`Gradients::fp8`], which starts without it.
    pub fp8: Fp8Gradients,
    loss: Loss,
    pub residual: Matrix,
    d_table: Matrix,
    pub sampler: BatchSampler,
    pub decoder: Decoder,
}

impl Rig {
    /// With the tokens of a fixture.
    pub fn new(engine: &mut Engine, checkpoint: &Checkpoint, fixture: &Checkpoint) -> Result<Self> {
        let (model, arena) = (Model::new(checkpoint)?, &mut Arena::default());
        let (spec, transfer) = (&model.spec, Transfer::new(arena));
        let gradients = Gradients::new(arena, spec, TOKENS);
        let shape = DecoderShape::new(2, WINDOW, 2 * WINDOW);
        let rig = Self {
            tokens: fixture
                .bytes(fixture.require("tokens")?)
                .as_chunks()
                .0
                .iter()
                .map(|&id| u32::from_le_bytes(id))
                .collect(),
            network: Network::new(arena, spec, TOKENS, BlockLayout::trainable(&gradients)),
            rope: RopeTables::new(arena, spec, WINDOW),
            tapes: [false, true].map(|checkpoints| Tape::new(arena, spec, TOKENS, checkpoints)),
            gradients,
            fp8: Fp8Gradients::new(arena, spec, TOKENS),
            loss: Loss::new(arena, spec, TOKENS, LossOptions { has_teacher: false, has_gradients: true }),
            residual: arena.matrix(DType::F32, TOKENS, spec.stream_width),
            d_table: arena.matrix(DType::F32, spec.vocab_size, spec.hidden_size),
            sampler: BatchSampler::new(arena, spec, 3, WINDOW),
            decoder: Decoder::new(arena, spec, shape, KernelPolicy::LowLatency),
        };
        engine.reserve(arena)?;
        rig.network.load(engine, transfer, checkpoint).map(|()| rig)
    }

    /// Each token's loss.
    pub fn forward(&self, engine: &Engine, tape: &Tape) -> Result<Vec<f32>> {
        self.network.embedder.embed(engine, &self.tokens, WINDOW, self.residual)?;
        tape.forward(
            &Pass::new(engine, &self.network.spec, self.rope, tape.spare())?,
            &self.network.blocks,
            self.residual,
        )?;
        let places = LossGradients { below: &self.gradients, head: self.d_table };
        self.loss.compute(
            engine,
            Prediction { head: &self.network.head, residual: self.residual },
            Target::text(&self.tokens, WINDOW),
            Some(places),
        )?;
        Ok(self.loss.fetch(engine, TOKENS)?.iter().map(|token| token.cross_entropy).collect())
    }

    /// Each tensor's place and the gradient of the summed loss, by its name.
    pub fn backward(&self, engine: &Engine, tape: &Tape) -> Result<BTreeMap<String, (Matrix, Vec<f32>)>> {
        self.forward(engine, tape)?;
        let Network { spec, embedder, blocks, head } = &self.network;
        let fetched = |(name, own): (String, Parameter)| (name, (own.value, get(engine, own.gradient)));
        let mut all = BTreeMap::from([fetched((spec.head.norm.name.clone(), head.norm.gain))]);
        let pass = Pass::new(engine, spec, self.rope, tape.spare())?;
        tape.backward(&pass, blocks, &self.gradients, TOKENS, 0, |index| {
            all.extend(blocks[index].tensors().into_iter().filter(|(_, own)| own.gradient.is_present()).map(fetched));
            Ok(())
        })?;
        embedder.backward(engine, &self.tokens, self.gradients.of_hidden(TOKENS)[0], self.d_table)?;
        all.insert(spec.embedding.name.clone(), (embedder.table, get(engine, self.d_table)));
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
