//! The backward pass of the whole built-in model, against PyTorch and against finite differences.

use tb_prune_host::Result;
use tb_prune_host::internals::*;

use crate::rig::{Rig, dot, floats, relative_error};
use crate::suite::{Suite, Target as Backend};
use crate::support::{get, put};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
fn fixture() -> Checkpoint {
    Checkpoint::open(format!("{ROOT}/tests/fixtures/pytorch-gradients.safetensors").as_ref()).unwrap()
}

fn built_in(engine: &mut Engine) -> Result<Rig> {
    Rig::new(engine, &Checkpoint::open(format!("{ROOT}/host/assets/tiny-llama").as_ref())?, &fixture())
}

pub fn add_to(suite: &mut Suite) {
    if !matches!(suite.target, Backend::Simulated | Backend::Cpu(tb_prune_host::CpuTier::Scalar)) {
        suite.add("gradients::match_pytorch_and_repeat_exactly", |engine| {
            match_pytorch_and_repeat_exactly(engine).unwrap()
        });
        suite.add("gradients::match_finite_differences", |engine| match_finite_differences(engine).unwrap());
        suite.add("gradients::in_fp8_stay_near_pytorchs", |engine| in_fp8_stay_near_pytorchs(engine).unwrap());
        suite.add("decoding::draws_what_a_whole_pass_predicts", |engine| {
            draws_what_a_whole_pass_predicts(engine).unwrap()
        });
    }
}

fn match_pytorch_and_repeat_exactly(engine: &mut Engine) -> Result<()> {
    let (rig, fixture) = (built_in(engine)?, fixture());
    let (ours, recomputed) = (rig.backward(engine, &rig.tapes[0])?, rig.backward(engine, &rig.tapes[1])?);
    assert_eq!(ours.len() + 1, fixture.tensors().len());
    for (name, (_, gradient)) in &ours {
        // PyTorch computed in f32, and our activations are bf16.
        let error = relative_error(gradient, &floats(&fixture, name));
        assert!(error < 0.05, "{name}: relative error {error}");
        assert!(*gradient == recomputed[name].1, "{name} differs when its activations are computed again");
    }
    Ok(())
}

fn in_fp8_stay_near_pytorchs(engine: &mut Engine) -> Result<()> {
    let (mut rig, fixture) = (built_in(engine)?, fixture());
    let in_bf16 = rig.backward(engine, &rig.tapes[0])?;
    rig.gradients.fp8 = Some(rig.fp8);
    for (name, (_, gradient)) in rig.backward(engine, &rig.tapes[0])? {
        // Each of the GEMMs on the way rounds two operands by 3%.
        let error = relative_error(&gradient, &floats(&fixture, &name));
        assert!(error < 0.15, "{name}: relative error {error}");
        assert!(!name.contains("self_attn") || gradient != in_bf16[&name].1, "{name} was not computed in fp8");
    }
    Ok(())
}

fn match_finite_differences(engine: &mut Engine) -> Result<()> {
    let rig = built_in(engine)?;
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
    let mut rig = built_in(engine)?;
    let draw = |seeds: &[u32]| {
        let mut sequences = vec![rig.tokens[..3].to_vec(); seeds.len()];
        rig.sampler.fill(engine, Weights::Resident(&rig.network), &mut sequences, seeds, |_| Ok(())).map(|()| sequences)
    };
    let (three, two) = (draw(&[5, 6, 7])?, draw(&[6, 7])?);
    assert!(three[1..] == two && two[0] != two[1] && two[0][..3] == rig.tokens[..3]);
    rig.tokens = two.concat();
    rig.forward(engine, &rig.tapes[0])?;
    let (head, width) = (&rig.network.head, rig.network.spec.hidden_size as usize);
    let (outputs, gain, table) =
        (get(engine, rig.residual), get(engine, head.norm.gain.value), get(engine, head.weights));
    for (row, output) in outputs.chunks(width).enumerate().filter(|(row, _)| (2..99).contains(&(row % 100))) {
        let scale = (dot(output, output) / width as f64).sqrt().recip() as f32;
        let normed: Vec<f32> = output.iter().zip(&gain).map(|(x, gain)| x * scale * gain).collect();
        let stream = tb_kernels::ops::Sample::stream(6 + row as u32 / 100, row as u32 % 100 + 1);
        let noise = |token| f64::from(tb_kernels::ops::Sample::noise(stream, token));
        let noisy: Vec<f64> =
            table.chunks(width).zip(0..).map(|(weights, token)| dot(weights, &normed) + noise(token)).collect();
        assert!(noisy.iter().all(|&other| other < noisy[rig.tokens[row + 1] as usize] + 0.25), "row {row}");
    }
    Ok(())
}
