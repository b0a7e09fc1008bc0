//! Jobs that succeed.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_readme_command_prunes_the_built_in_model_and_can_run_twice() {
    let sandbox = Sandbox::new();
    let [stdout, stderr] = sandbox.succeed("--sparsity 2:4");
    assert!(
        stderr.contains("28 layers to 2:4") && stdout.contains("Perplexity on held-out text: dense"),
        "{stderr}{stdout}"
    );
    let weights = sandbox.read("tiny-llama-2of4/model.safetensors");
    let report = sandbox.json("--sparsity 2:4");
    assert_eq!(weights, sandbox.read("tiny-llama-2of4/model.safetensors"));
    assert_eq!(report, serde_json::from_slice::<Value>(&sandbox.read("tiny-llama-2of4/report.json")).unwrap());
    for key in ["device", "method", "effort", "seed", "calibration_tokens", "peak_device_bytes", "fallbacks", "layers"]
    {
        assert!(!report[key].is_null(), "{key}");
    }
    assert!(number(&report["seconds"]["total"]) > number(&report["seconds"]["solve"]));
    assert!(number(&report["dense_perplexity"]) < number(&report["pruned_perplexity"]));
}

#[test]
fn methods_rank_as_published() {
    let sandbox = Sandbox::new();
    let scores = ["ADMM", "SparseGPT", "wanda", "magnitude"]
        .map(|method| number(&sandbox.json(&format!("--method {method} --samples 32"))["pruned_perplexity"]));
    assert!(scores.is_sorted(), "{scores:?}");
}

#[test]
fn the_output_keeps_names_types_and_all_that_is_not_pruned() {
    for (dtype, sparsity, zeros) in [(Dtype::BF16, "2:4", 0.5), (Dtype::F16, "1:4", 0.75), (Dtype::F32, "12:32", 0.625)]
    {
        let sandbox = Sandbox::new();
        sandbox.edit_tensors("tiny", |tensors| {
            tensors.values_mut().for_each(|tensor| tensor.store(dtype, tensor.values()))
        });
        sandbox.set_config("sparsity_config", json!({"format": "dense"}));
        sandbox.succeed(&format!("{QUICK} --method admm --sparsity {sparsity} --output out"));
        sandbox.succeed("verify out");
        let (dense, pruned) = (sandbox.tensors("tiny/model.safetensors"), sandbox.tensors("out/model.safetensors"));
        assert!(dense.keys().eq(pruned.keys()));
        for (name, tensor) in pruned {
            assert_eq!((tensor.dtype, &tensor.shape), (dtype, &dense[&name].shape));
            assert!(if name.contains("_proj") { tensor.zeros() == zeros } else { tensor == dense[&name] }, "{name}");
        }
        assert_eq!(sandbox.read("out/tokenizer.json"), sandbox.read("tiny/tokenizer.json"));
        let config: Value = serde_json::from_slice(&sandbox.read("out/config.json")).unwrap();
        assert!(config["sparsity_config"].is_null() && config["hidden_size"] == 64);
    }
}

#[test]
fn magnitude_keeps_the_largest_weights_as_they_are_and_needs_no_text() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json("--model tiny --method magnitude")["calibration_tokens"], 0);
    let cramped = sandbox.json("--model tiny --method magnitude --max-memory 20MB --output cramped");
    assert!(cramped["pruned_perplexity"].is_null() && cramped["verdict"]["grade"] == "unmeasured");
    let [dense, pruned] =
        ["tiny", "tiny-2of4"].map(|folder| sandbox.tensors(&format!("{folder}/model.safetensors"))[QUERY].values());
    for (dense, pruned) in dense.chunks(4).zip(pruned.chunks(4)) {
        let rank = |i: usize| (0..4).filter(|&j| (dense[j].abs(), i) > (dense[i].abs(), j)).count();
        assert_eq!(pruned, [0, 1, 2, 3].map(|i| if rank(i) < 2 { dense[i] } else { 0.0 }));
    }
}

#[test]
fn shards_an_index_and_a_cached_hub_name_give_the_same_weights() {
    let sandbox = Sandbox::new();
    sandbox.succeed(&format!("{QUICK} --effort fast --output whole"));
    sandbox.shard();
    for file in sandbox.list("tiny") {
        sandbox
            .write(&format!("cache/models--org--name/snapshots/c0ffee/{file}"), sandbox.read(&format!("tiny/{file}")));
    }
    sandbox.write("cache/models--org--name/refs/main", "c0ffee");
    for model in ["tiny", "tiny/model.safetensors.index.json", "org/name", "org/name@c0ffee"] {
        sandbox.succeed(&format!("{QUICK} --effort fast --model {model} --output out --force"));
        let shards = ["a", "b"].into_iter().flat_map(|shard| sandbox.tensors(&format!("out/{shard}.safetensors")));
        assert!(shards.eq(sandbox.tensors("whole/model.safetensors")), "{model}");
        sandbox.succeed("verify out");
    }
}

#[test]
fn the_number_of_threads_changes_no_byte() {
    let sandbox = Sandbox::new();
    let [one, three] = ["1", "3"].map(|threads| {
        let mut command = sandbox.command(&format!("{QUICK} --device cpu --output {threads}"));
        assert!(command.env("RAYON_NUM_THREADS", threads).output().unwrap().status.success());
        sandbox.read(&format!("{threads}/model.safetensors"))
    });
    assert!(one == three);
}

#[test]
fn globs_choose_the_layers() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("{QUICK} --include *.q_proj --include *embed* --exclude *.0.*"));
    let tensors = sandbox.tensors("tiny-2of4/model.safetensors");
    let sparse: Vec<_> =
        tensors.iter().filter(|(_, tensor)| tensor.zeros() >= 0.5).map(|(name, _)| &name[6..14]).collect();
    assert_eq!(sparse, ["embed_to", "layers.1", "layers.2", "layers.3"]);
    assert_eq!(report["fallbacks"][0]["subject"], "model.embed_tokens.weight");
    assert_eq!(sandbox.json("verify tiny-2of4")["layers"], 4);
}

#[test]
fn a_width_that_the_group_does_not_divide_stays_dense() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("{QUICK} --sparsity 2:5"));
    assert_eq!([&report["layers"], &report["layers_left_dense"]].map(|list| list.as_array().unwrap().len()), [4, 24]);
    assert!(report["fallbacks"][0]["message"].as_str().unwrap().contains("not whole groups of 2:5"));
}

#[test]
fn little_text_is_used_and_reported() {
    let sandbox = Sandbox::new();
    sandbox.write("short.TXT", "Once upon a time there was a cat. ".repeat(20));
    let report = sandbox.json("--model tiny --calibration short.TXT --effort fast");
    assert!(report["fallbacks"][0]["message"].as_str().unwrap().contains("short.TXT has only"));
    assert!(number(&report["calibration_tokens"]) > 50.0 && number(&report["held_out_tokens"]) > 50.0);
}

#[test]
fn a_dry_run_plans_the_real_run_and_writes_nothing() {
    let sandbox = Sandbox::new();
    let plan = sandbox.json(&format!("{QUICK} --output deep/out --dry-run"));
    assert_eq!(sandbox.list("."), ["text.jsonl", "tiny"]);
    let report = sandbox.json(&format!("{QUICK} --output deep/out"));
    assert_eq!(plan["calibration_tokens"], 512);
    assert!(plan.as_object().unwrap().iter().all(|(key, value)| report[key] == *value || key == "estimate"));
}

#[test]
fn reordering_lowers_the_mlps_error_and_spares_an_mlp_with_a_dense_layer() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --calibration text.jsonl --samples 16 --effort fast --exclude *.3.mlp.up_proj";
    let [sorted, plain] =
        ["--output sorted", "--output plain --keep-order"].map(|flags| sandbox.json(&format!("{job} {flags}")));
    let error = |report: &Value| number(&report["layers"][6]["relative_error"]);
    assert!(
        sorted["layers"][6]["name"] == "model.layers.0.mlp.down_proj.weight" && error(&sorted) < 0.95 * error(&plain)
    );
    // Layers that disagreed on the order would wreck the model.
    assert!(number(&sorted["pruned_perplexity"]) < 1.02 * number(&plain["pruned_perplexity"]));
    let [dense, sorted] = ["tiny", "sorted"].map(|folder| sandbox.tensors(&format!("{folder}/model.safetensors")));
    for (block, is_in_place) in [(2, false), (3, true)] {
        let [dense, sorted] =
            [&dense, &sorted].map(|all| all[&format!("model.layers.{block}.mlp.gate_proj.weight")].values());
        let turned = dense.iter().zip(&sorted).filter(|(before, after)| *before * *after < 0.0).count();
        assert_eq!(turned < dense.len() / 10, is_in_place, "block {block}");
    }
}

#[test]
fn a_cpu_tier_can_be_forced_and_those_in_f32_give_the_same_bytes() {
    let sandbox = Sandbox::new();
    let (machine, mut results) = (sandbox.json("doctor"), Vec::new());
    for tier in ["avx512", "avx2", "neon", "scalar"] {
        let job = format!("{QUICK} --include *.1.* --device cpu:{tier} --force");
        if machine["cpu_tiers"].as_array().unwrap().contains(&json!(tier)) {
            assert!(sandbox.json(&job)["device_name"].as_str().unwrap().starts_with(&format!("{tier},")));
            results.push(sandbox.read("tiny-2of4/model.safetensors"));
        } else {
            sandbox.fail(&job, 1, &["does not offer", tier]);
        }
    }
    assert!(results.iter().all(|bytes| *bytes == results[0]));
    sandbox.fail("--device cpu:sse", 2, &["avx2"]);
}
