//! The backward pass of the whole built-in model, against PyTorch and against finite differences.

use std::collections::BTreeMap;

use half::bf16;
use tb_prune_host::Result;
use tb_prune_host::internals::*;

use crate::support::{get, put};
use crate::{Suite, Target as Backend};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Two windows, each of more than one tile of attention and not of whole ones.
const WINDOW: u64 = 100;
const TOKENS: u64 = 2 * WINDOW;

pub fn add_to(suite: &mut Suite) {
    if !matches!(suite.target, Backend::Simulated | Backend::Cpu(tb_prune_host::CpuTier::Scalar)) {
        suite.add("gradients::match_pytorch_and_repeat_exactly", |engine| {
            match_pytorch_and_repeat_exactly(engine).unwrap()
        });
        suite.add("gradients::match_finite_differences", |engine| match_finite_differences(engine).unwrap());
        suite.add("decoding::draws_what_a_whole_pass_predicts", |engine| {
            draws_what_a_whole_pass_predicts(engine).unwrap()
        });
    }
}

/// The built-in model on a device, with the fixture's tokens.
struct Rig {
    spec: Spec,
    tokens: Vec<u32>,
    network: Network,
    angles: Angles,
    /// One that keeps its activations, and one that computes them again.
    tapes: [Tape; 2],
    gradients: Gradients,
    loss: Loss,
    residual: Matrix,
    d_table: Matrix,
    decoder: Decoder,
}

fn fixture() -> Checkpoint {
    Checkpoint::open(format!("{ROOT}/tests/fixtures/pytorch-gradients.safetensors").as_ref()).unwrap()
}

impl Rig {
    fn new(engine: &mut Engine) -> Result<Self> {
        let checkpoint = Checkpoint::open(format!("{ROOT}/host/assets/tiny-llama").as_ref())?;
        let (model, arena, fixture) = (Model::new(&checkpoint)?, &mut Arena::default(), fixture());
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
            decoder: Decoder::new(arena, spec, 3, WINDOW),
        };
        engine.reserve(arena)?;
        rig.network.load(engine, transfer, &model).map(|()| rig)
    }

    /// Each token's loss.
    fn forward(&self, engine: &Engine, tape: &Tape) -> Result<Vec<f32>> {
        self.network.embedder.embed(engine, &self.tokens, self.residual)?;
        tape.forward(&Pass::new(engine, &self.spec, self.angles, tape.spare())?, &self.network.blocks, self.residual)?;
        let places = LossGradients { below: &self.gradients, weights: self.d_table };
        self.loss.compute(
            engine,
            &self.network.head,
            self.residual,
            Target::NextTokens(&self.tokens, WINDOW),
            Some(places),
        )?;
        Ok(self.loss.fetch(engine, TOKENS)?.iter().map(|[loss, _]| *loss).collect())
    }

    /// Each tensor's place and the gradient of the summed loss, by its name.
    fn backward(&self, engine: &Engine, tape: &Tape) -> Result<BTreeMap<String, (Matrix, Vec<f32>)>> {
        self.forward(engine, tape)?;
        let Network { embedder, blocks, head } = &self.network;
        let mut all = BTreeMap::from([(Spec::FINAL_GAIN.into(), (head.gain, get(engine, self.loss.d_gain)))]);
        tape.backward(
            &Pass::new(engine, &self.spec, self.angles, tape.spare())?,
            blocks,
            (&self.gradients, TOKENS),
            0,
            |index| {
                let [own, gradients] =
                    [blocks[index], self.gradients.block].map(|block| block.tensors(&self.spec, index as u64));
                all.extend(
                    own.into_iter()
                        .zip(gradients)
                        .map(|((name, weights), (_, gradient))| (name, (weights, get(engine, gradient)))),
                );
                Ok(())
            },
        )?;
        embedder.backward(engine, &self.tokens, self.gradients.residual, self.d_table)?;
        all.insert(self.spec.embedding.into(), (embedder.table, get(engine, self.d_table)));
        Ok(all)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn match_pytorch_and_repeat_exactly(engine: &mut Engine) -> Result<()> {
    let (rig, fixture) = (Rig::new(engine)?, fixture());
    let (ours, recomputed) = (rig.backward(engine, &rig.tapes[0])?, rig.backward(engine, &rig.tapes[1])?);
    assert_eq!(ours.len() + 1, fixture.tensors().len());
    for (name, (_, gradient)) in &ours {
        let theirs: Vec<f32> = fixture
            .bytes(fixture.require(name)?)
            .as_chunks()
            .0
            .iter()
            .map(|&pair| bf16::from_le_bytes(pair).to_f32())
            .collect();
        let difference: Vec<f32> = gradient.iter().zip(&theirs).map(|(ours, theirs)| ours - theirs).collect();
        // PyTorch computed in f32, and our activations are bf16.
        let error = (dot(&difference, &difference) / dot(&theirs, &theirs)).sqrt();
        assert!(error < 0.05, "{name}: relative error {error}");
        assert!(*gradient == recomputed[name].1, "{name} differs when its activations are computed again");
    }
    Ok(())
}

fn match_finite_differences(engine: &mut Engine) -> Result<()> {
    let rig = Rig::new(engine)?;
    for (name, (place, gradient)) in rig.backward(engine, &rig.tapes[0])? {
        // A step along the gradient that changes the summed loss by about 2, which is well above its rounding.
        let (start, step) = (get(engine, place), (2.0 / dot(&gradient, &gradient)) as f32);
        let [(up, high), (down, low)] = [step, -step].map(|step| {
            put(
                engine,
                place,
                &start.iter().zip(&gradient).map(|(weight, slope)| weight + step * slope).collect::<Vec<_>>(),
            );
            (
                dot(&get(engine, place), &gradient),
                rig.forward(engine, &rig.tapes[0]).unwrap().into_iter().map(f64::from).sum::<f64>(),
            )
        });
        put(engine, place, &start);
        assert!(
            ((high - low) / (up - down) - 1.0).abs() < 0.15,
            "{name}: the loss moved by {}, not {}",
            high - low,
            up - down
        );
    }
    Ok(())
}

/// With the sampler's own noise added, each drawn token must be the favourite of a pass over the finished text.
fn draws_what_a_whole_pass_predicts(engine: &mut Engine) -> Result<()> {
    let mut rig = Rig::new(engine)?;
    let draw = |seeds: &[u32]| {
        let mut sequences = vec![[&rig.tokens[..3], &[Decoder::OPEN; WINDOW as usize - 3]].concat(); seeds.len()];
        rig.decoder.fill(engine, (&rig.spec, &rig.network), &mut sequences, seeds, || Ok(())).map(|()| sequences)
    };
    let (three, two) = (draw(&[5, 6, 7])?, draw(&[6, 7])?);
    assert!(three[1..] == two && two[0] != two[1] && two[0][..3] == rig.tokens[..3]);
    rig.tokens = two.concat();
    rig.forward(engine, &rig.tapes[0])?;
    let (head, width) = (rig.network.head, rig.spec.width as usize);
    let (outputs, gain, table) = (get(engine, rig.residual), get(engine, head.gain), get(engine, head.weights));
    for (row, output) in outputs.chunks(width).enumerate().filter(|(row, _)| (2..99).contains(&(row % 100))) {
        let scale = (dot(output, output) / width as f64).sqrt().recip() as f32;
        let normed: Vec<f32> = output.iter().zip(&gain).map(|(x, gain)| x * scale * gain).collect();
        let noise =
            |token| f64::from(tb_kernels::ops::Sample::noise(6 + row as u32 / 100, row as u32 % 100 + 1, token));
        let noisy: Vec<f64> =
            table.chunks(width).zip(0..).map(|(weights, token)| dot(weights, &normed) + noise(token)).collect();
        assert!(noisy.iter().all(|&other| other < noisy[rig.tokens[row + 1] as usize] + 0.25), "row {row}");
    }
    Ok(())
}
