//! `quantize` and `--weights`: the methods, the grid, and what is refused.

use serde_json::{Value, json};

use crate::support::*;

const MORE_TEXT: &str = "--model tiny --calibration text.jsonl --samples 32 --seq-len 128";

/// The values of one tensor of a result.
fn expanded(sandbox: &Sandbox, result: &str, name: &str) -> Vec<f32> {
    sandbox.succeed(&format!("convert {result} expanded --format hf --dtype f32 --force"));
    sandbox.tensors("expanded/model.safetensors")[name].values()
}

fn divergences(report: &Value) -> Vec<f64> {
    report["stages"].as_array().unwrap().iter().map(|stage| number(&stage["kl_divergence"])).collect()
}

#[test]
fn by_default_it_writes_int4_for_transformers_and_says_what_that_cost() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("quantize {QUICK}"));
    let wanted = json!({"weights": "int4", "group_size": 32, "super_blocks": false, "embeddings": "keep", "positive_scales": false, "method": "gptq"});
    assert_eq!(
        [&report["output"], &report["sparsity"], &report["quantization"]],
        [&json!("tiny-int4"), &json!("none"), &wanted]
    );
    assert!(report["bits_per_weight"] == 4.5 && number(&report["kl"]) > 0.0);
    assert_eq!(sandbox.json("verify tiny-int4")["quantized_tensors"], 28);
    assert!(String::from_utf8(sandbox.read("tiny-int4/README.md")).unwrap().contains("# tiny quantized to int4"));

    let command = report["command"].as_str().unwrap().strip_prefix("tb-prune ").unwrap();
    sandbox.succeed(&format!("{command} --output again"));
    assert!(sandbox.read("again/model.safetensors") == sandbox.read("tiny-int4/model.safetensors"));
    sandbox.fail("quantize --model tiny-int4", 1, &["quantized already", "convert"]);
    sandbox.fail("--model tiny-int4 --method magnitude", 1, &["quantized already"]);
}

#[test]
fn more_bits_and_more_effort_lose_less() {
    let sandbox = Sandbox::new();
    let run = |flags: &str| {
        sandbox.json(&format!("quantize {MORE_TEXT} --format packed --embeddings keep --force --output out {flags}"))
    };
    let by_type =
        ["int8", "fp8", "iq4", "int4", "int3"].map(|weights| number(&run(&format!("--weights {weights}"))["kl"]));
    assert!(by_type.is_sorted(), "{by_type:?}");
    // With less text, chance moves a method's figure by a factor of two.
    let int3 = "--weights int3 --samples 64 --seq-len 256";
    let nearest = number(&run(&format!("{int3} --method rtn"))["kl"]);
    let by_effort = divergences(&run(&format!("{int3} --effort max --epochs 2 --distill-tokens 30000")));
    assert!(
        nearest > 1.5 * by_effort[0] && by_effort[0] > by_effort[1] && by_effort[1] > by_effort[2],
        "{nearest} {by_effort:?}"
    );
}

#[test]
fn attention_sinks_count_for_more_in_q_k_and_v_alone() {
    let sandbox = Sandbox::new();
    let run = |output: &str, flags: &str| {
        sandbox.succeed(&format!("quantize {MORE_TEXT} --weights int3 --output {output} --force {flags}"));
        sandbox.read(&format!("{output}/model.safetensors"))
    };
    assert!(run("weighted", "--include *mlp*") == run("published", "--include *mlp* --method gptq"));
    assert!(run("weighted", "--include *self_attn*") != run("published", "--include *self_attn* --method gptq"));
}

#[test]
fn every_weight_is_a_level_times_a_scale_that_f16_and_bf16_hold() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| {
        tensors.values_mut().for_each(|tensor| tensor.store(safetensors::Dtype::F32, tensor.values()))
    });
    for (flags, has_negatives) in [("", true), ("--positive-scales", false)] {
        sandbox.succeed(&format!(
            "quantize {QUICK} --format packed --output out --force --effort balanced --weights int3 {flags}"
        ));
        let scales = sandbox.tensors("out/model.packed.safetensors")[&format!("{DOWN}.scales")].values();
        assert!(scales.iter().all(|&scale| half::f16::from_f32(scale).to_f32() == scale && scale != 0.0));
        assert_eq!(scales.iter().any(|&scale| scale < 0.0), has_negatives);
        for (group, scale) in expanded(&sandbox, "out", DOWN).chunks(32).zip(scales) {
            assert!(
                group
                    .iter()
                    .map(|weight| weight / scale)
                    .all(|code| code.fract() == 0.0 && (-4.0..4.0).contains(&code))
            );
        }
    }
}

#[test]
fn rounding_and_training_through_it_keep_a_pattern() {
    let sandbox = Sandbox::new();
    let effort = "--effort max --epochs 2 --distill-tokens 40000";
    sandbox.succeed(&format!("{QUICK} --output sparse --sparsity 3:8"));
    let report = sandbox
        .json(&format!("quantize {MORE_TEXT} --model sparse --output out --format packed --weights int3 {effort}"));
    assert!(
        report["applied_effort"] != "fast" && (2.75..2.77).contains(&number(&report["bits_per_weight"])),
        "{report}"
    );
    sandbox.succeed("verify out --sparsity 3:8");
    sandbox.fail("quantize --model sparse --weights iq4 --format packed", 2, &["no zero", "int4"]);

    for (weights, bits) in [("int4", 3.5), ("int8", 5.5)] {
        let report = sandbox.json(&format!("{MORE_TEXT} --weights {weights} --format packed {effort}"));
        let names: Vec<_> = report["stages"].as_array().unwrap().iter().map(|stage| &stage["name"]).collect();
        assert_eq!(names, ["prune", "tune", "quantize", "tune-quantized", "distil"]);
        assert!(report["bits_per_weight"] == bits && divergences(&report)[4] < divergences(&report)[2], "{report}");
        assert_eq!(sandbox.json(&format!("verify tiny-2of4-{weights}"))["sparsity"], "2:4");
    }
}

#[test]
fn groups_of_zeros_and_of_tiny_weights_get_finite_scales() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| {
        let down = tensors.get_mut(DOWN).unwrap();
        let mut values = down.values();
        values[..160].fill(0.0);
        values[160..320].fill(1e-25);
        down.store(down.dtype, values);
    });
    // iq4 has no zero, so its weights there are levels of up to 127 times the smallest scale.
    for (weights, bound) in [("int4", 0.0), ("iq4", 127.0 / 16_777_216.0), ("int8", 0.0), ("fp8", 0.0)] {
        sandbox.succeed(&format!("quantize {QUICK} --weights {weights} --format packed --output out --force"));
        assert!(expanded(&sandbox, "out", DOWN)[..320].iter().all(|weight| weight.abs() <= bound), "{weights}");
    }
}

#[test]
fn what_cannot_be_stored_is_refused_while_planning_with_the_nearest_choice() {
    let sandbox = Sandbox::new();
    for (flags, words) in [
        ("quantize --group-size 64", &["160 inputs", "down_proj", "--group-size 32"][..]),
        ("quantize --group-size 48", &["32, 64 or 128"]),
        ("quantize --weights iq4", &["uneven", "gguf"]),
        ("quantize --weights fp8 --format gguf", &["--weights int8"]),
        ("quantize --weights fp8 --group-size 32", &["each row"]),
        ("quantize --format tb", &["packed"]),
        ("quantize --embeddings int8", &["--embeddings keep"]),
        ("quantize --exclude *.k_proj", &["q_proj", "k_proj", "both or neither"]),
        ("quantize --format gguf --output out", &["end its name in .gguf"]),
        ("quantize --format packed --output out.gguf", &["name a folder"]),
        ("quantize --method wanda", &["gptq or rtn"]),
        ("quantize --effort balanced --optimizer sgd", &["adam"]),
        ("--weights iq4", &["no zero"]),
        ("--method gptq", &["tb-prune quantize"]),
        ("--positive-scales", &["need --weights"]),
    ] {
        sandbox.fail(&format!("{flags} --model tiny --dry-run"), 2, words);
    }
    let report = sandbox.json(&format!("quantize {QUICK} --group-size 64 --exclude *.down_proj"));
    assert!(report["bits_per_weight"] == 4.25 && report["layers_left_dense"].as_array().unwrap().len() == 4);
}

#[test]
fn a_file_that_cannot_be_run_is_rounded_to_nearest_and_a_misfit_stays_as_it_is() {
    let (sandbox, odd) = (Sandbox::new(), "model.layers.9.odd.weight");
    let mut tensors = sandbox.tensors("tiny/model.safetensors");
    tensors.insert(odd.into(), Tensor { shape: vec![256, 16], ..tensors[QUERY].clone() });
    sandbox.save("alone/weights.safetensors", &tensors);
    let report = sandbox.json("quantize --model alone/weights.safetensors --output out");
    assert_eq!(
        [&report["method"], &report["format"], &report["layers_left_dense"]],
        [&json!("rtn"), &json!("packed"), &json!([odd])]
    );
    assert!(sandbox.tensors("out/model.packed.safetensors")[odd] == tensors[odd]);
}
