//! `--method ehap`, and its flags.

use safetensors::Dtype;

use crate::support::*;

#[test]
fn real_gradients_beat_magnitude_unless_the_damping_drowns_them() {
    let sandbox = Sandbox::new();
    // The same model, but with some channels large and their weights small, as in real ones.
    sandbox.edit_tensors("tiny", |tensors| {
        for (name, tensor) in tensors.iter_mut() {
            let is_input =
                ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"].iter().any(|layer| name.contains(layer));
            let factor = if name.contains("layernorm") {
                4.0
            } else if is_input {
                0.25
            } else {
                1.0
            };
            let values = tensor.values().into_iter().zip([factor, 1.0].into_iter().cycle());
            tensor.store(Dtype::BF16, values.map(|(value, factor)| value * factor).collect());
        }
    });
    let score = |flags: &str| {
        number(
            &sandbox.json(&format!("--model tiny --calibration text.jsonl --samples 32 --force {flags}"))["pruned_perplexity"],
        )
    };
    let (ehap, magnitude) = (score("--method ehap"), score("--method magnitude"));
    assert!(ehap < 0.7 * magnitude, "{ehap} {magnitude}");
    assert!((score("--method ehap --damping 1e9 --absolute-damping") / magnitude - 1.0).abs() < 0.02);
}

#[test]
fn every_setting_changes_the_weights_and_hits_its_sparsity() {
    let sandbox = Sandbox::new();
    let mut results = Vec::new();
    for (flags, zeros) in [
        ("", 0.5),
        ("--score obd", 0.5),
        ("--ema-decay 0.5", 0.5),
        ("--normalize-fisher --absolute-damping", 0.5),
        ("--strategy iterative --rounds 3", 0.5),
        ("--strategy block-obs", 0.5),
        ("--strategy block-obs --gradient-history 0", 0.5),
        ("--strategy block-obs --gradient-history 6 --obs-block-size 32", 0.5),
        ("--compensation redist", 0.5),
        ("--redistribution uniform", 0.5),
        ("--redistribution proportional", 0.5),
        ("--compensation bias", 0.5),
        ("--sparsity 0.75", 0.75),
        ("--sparsity 0.75 --strategy iterative --rounds 2", 0.75),
        ("--sparsity 0.75 --strategy block-obs", 0.75),
    ] {
        sandbox.succeed(&format!("{QUICK} --method ehap {flags} --output out --force"));
        let query = sandbox.tensors("out/model.safetensors").remove(QUERY).unwrap();
        assert!((zeros..zeros + 0.002).contains(&query.zeros()) && !results.contains(&query), "{flags}");
        results.push(query);
    }
}

#[test]
fn less_memory_changes_no_byte() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --calibration text.jsonl --samples 4 --method ehap --strategy block-obs";
    // Scoring would otherwise be the phase that needs most.
    sandbox.write(
        "text.jsonl",
        sandbox
            .read("text.jsonl")
            .split_inclusive(|&byte| byte == b'\n')
            .take(12)
            .flatten()
            .copied()
            .collect::<Vec<_>>(),
    );
    let most = number(&sandbox.json(&format!("{job} --output all"))["peak_device_bytes"]);
    let less = number(&sandbox.json(&format!("{job} --output less --max-memory {}", most - 1e6))["peak_device_bytes"]);
    assert!(less <= most - 1e6 && sandbox.read("all/model.safetensors") == sandbox.read("less/model.safetensors"));
    sandbox.fail(&format!("{job} --max-memory 1MB"), 1, &["needs", "MiB"]);
}

#[test]
fn a_given_fisher_diagonal_decides_the_mask() {
    let sandbox = Sandbox::new();
    let mut fishers = sandbox.tensors("tiny/model.safetensors");
    for tensor in fishers.values_mut() {
        tensor.store(Dtype::F32, (0..tensor.values().len()).map(|at| (at % 2) as f32).collect());
    }
    sandbox.save("fisher.safetensors", &fishers);
    let job = "--model tiny --fisher fisher.safetensors --damping 0";
    assert_eq!(sandbox.json(job)["method"], "ehap");
    let [dense, pruned] =
        ["tiny", "tiny-2of4"].map(|folder| sandbox.tensors(&format!("{folder}/model.safetensors"))[QUERY].values());
    assert!((0..dense.len()).all(|at| pruned[at] == dense[at] * (at % 2) as f32));

    fishers.get_mut(QUERY).unwrap().bytes[7] |= 0x80;
    sandbox.save("fisher.safetensors", &fishers);
    sandbox.fail(&format!("{job} --force"), 1, &[QUERY, "negative"]);
    fishers.remove(QUERY);
    sandbox.save("fisher.safetensors", &fishers);
    sandbox.fail(&format!("{job} --force"), 1, &[QUERY, "no floats"]);
}

#[test]
fn a_model_that_cannot_run_is_pruned_by_magnitude_and_that_is_said() {
    let sandbox = Sandbox::new();
    sandbox.write("lone.safetensors", sandbox.read("tiny/model.safetensors"));
    let report = sandbox.json("--model lone.safetensors --method EHAP --format hf --output out");
    assert!(
        report["method"] == "magnitude" && report["fallbacks"][0]["message"].as_str().unwrap().contains("config.json")
    );
    sandbox.succeed("--model tiny --method magnitude");
    assert!(sandbox.tensors("out/model.safetensors") == sandbox.tensors("tiny-2of4/model.safetensors"));
}

#[test]
fn searches_priced_by_the_hessian_lower_the_layers_error() {
    let sandbox = Sandbox::new();
    let [top, optimal, swaps] = ["top-n", "optimal", "swap-refine"].map(|selection| {
        let report = sandbox.json(&format!("{QUICK} --method wanda --selection {selection} --force"));
        number(&report["layers"][0]["relative_error"])
    });
    assert!(optimal < 0.9 * top && swaps < 0.9 * top, "{top} {optimal} {swaps}");
}

#[test]
fn flags_that_would_do_nothing_are_refused() {
    let sandbox = Sandbox::new();
    for (flags, word) in [
        ("--method admm --strategy iterative", "--method ehap"),
        ("--method wanda --sparsity 0.5", "N:M"),
        ("--method sparsegpt --selection optimal", "--selection"),
        ("--damping=-1", "--damping"),
        ("--damping NaN", "--damping"),
        ("--strategy best", "block-obs"),
        ("--effort fast --epochs 2", "--effort balanced"),
        ("--minutes 1", "--effort max"),
    ] {
        sandbox.fail(flags, 2, &[word]);
    }
}
