//! Each family's logits and gradients against those of transformers, for the models that tools/tiny_families.py has
//! written to `TB_FAMILIES`.

use std::path::{Path, PathBuf};

use tb_prune_host::Result;
use tb_prune_host::internals::cpu::Tier;
use tb_prune_host::internals::*;

use crate::batching::load_changes_no_logprob;
use crate::rig::{Rig, WINDOW, dot, floats, relative_error};
use crate::suite::{Suite, Target as Backend};

/// The rest is decoded.
const PROMPT: usize = 70;

pub fn add_to(suite: &mut Suite) {
    if !(suite.target.is_gpu() || matches!(suite.target, Backend::Cpu(name) if Tier::find(name) == Some(Tier::best())))
    {
        return;
    }
    let Some(root) = std::env::var_os("TB_FAMILIES").map(PathBuf::from) else {
        return suite.add_ignored("families::need_TB_FAMILIES");
    };
    let folders: Vec<_> =
        root.read_dir().expect("TB_FAMILIES is a folder").map(|entry| entry.unwrap().path()).collect();
    assert!(!folders.is_empty(), "TB_FAMILIES holds no models");
    // One has a recurrent state, and in the other blocks share their KV caches. Neither has a router, whose near-ties would show.
    for name in ["qwen3_5-with-vision", "gemma4-with-towers"] {
        let folder = root.join(name);
        suite.add(&format!("families::{name}-under-load"), move |engine| {
            load_changes_no_logprob(engine, &folder).unwrap()
        });
    }
    for folder in folders {
        suite.add(&format!("families::{}", folder.file_name().unwrap().display()), move |engine| {
            ["config.json", "config-4.json"]
                .iter()
                .for_each(|config| matches_transformers(engine, &folder, config).unwrap());
        });
    }
}

fn matches_transformers(engine: &mut Engine, folder: &Path, config: &str) -> Result<()> {
    let (mut checkpoint, expected) = (Checkpoint::open(folder)?, Checkpoint::open(&folder.join("expected"))?);
    checkpoint.config = serde_json::from_slice(&std::fs::read(folder.join(config)).unwrap()).unwrap();
    let rig = Rig::new(engine, &checkpoint, &expected)?;

    let (mut session, vocabulary) =
        (rig.decoder.start(engine, Weights::Resident(&rig.network))?, rig.network.spec.vocab_size as usize);
    let (windows, theirs): (Vec<_>, _) = (rig.tokens.chunks(WINDOW as usize).collect(), floats(&expected, "logits"));
    // The second sequence reads its prompt in two chunks, the later one beside the first sequence's decoding.
    let opening = [[0..PROMPT, 0..64], [PROMPT..PROMPT + 1, 64..PROMPT + 1]];
    for step in opening.into_iter().chain((PROMPT + 1..WINDOW as usize).map(|at| [at..at + 1, at..at + 1])) {
        let inputs = [0, 1].map(|own| Input {
            tokens: &windows[own][step[own].clone()],
            position: step[own].start,
            pages: [&[3, 0], &[1, 2]][own],
            slot: 1 - own as u32,
            temperature: 0.0,
            stream: 0,
        });
        session.step(&inputs, false)?;
        for (sequence, positions) in step.iter().enumerate() {
            let row = sequence * WINDOW as usize + positions.end - 1;
            let error = relative_error(&session.fetch_logits(sequence)?, &theirs[row * vocabulary..][..vocabulary]);
            assert!(error < 0.03, "{config}: the logits of row {row} are off by {error}");
        }
    }

    let (mut ours, recomputed) = (rig.backward(engine, &rig.tapes[0])?, rig.backward(engine, &rig.tapes[1])?);
    // No job trains the table, and the rig's gradient of it holds only for a tied one with no scale.
    ours.remove(&rig.network.spec.embedding.name);
    let largest = ours.values().map(|(_, gradient)| dot(gradient, gradient)).fold(0.0, f64::max);
    for (name, (_, gradient)) in &ours {
        let theirs = floats(&expected, name);
        // A softmax ignores a bias of the keys that no rotation follows, so that gradient is all rounding.
        let is_nothing = dot(&theirs, &theirs) < 1e-10 * largest && dot(gradient, gradient) < 1e-5 * largest;
        // Rounding moves a few inputs of a ReLU across its kink.
        let bound = if folder.file_name().unwrap().to_string_lossy().starts_with("opt") { 0.1 } else { 0.04 };
        let error = relative_error(gradient, &theirs);
        assert!(is_nothing || error < bound, "{config}: the gradient of {name} is off by {error}");
        assert!(*gradient == recomputed[name].1, "{name} differs when its activations are computed again");
    }
    Ok(())
}
