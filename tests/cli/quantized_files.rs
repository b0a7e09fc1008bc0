//! The three formats of a quantized model.

use serde_json::Value;

use crate::support::*;

const PACKED: &str = "packed/model.packed.safetensors";

/// Replaces the first `old` in a file, and gives the file as it was.
fn replace(sandbox: &Sandbox, file: &str, old: &str, new: &str) -> Vec<u8> {
    let whole = sandbox.read(file);
    let at = whole.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    sandbox.write(file, [&whole[..at], new.as_bytes(), &whole[at + old.len()..]].concat());
    whole
}

#[test]
fn a_model_goes_through_all_three_with_nothing_rounded_twice_and_every_command_reads_each() {
    for flags in ["quantize --weights int4", "quantize --weights int3", "--weights int8"] {
        let sandbox = Sandbox::new();
        sandbox.succeed(&format!("{flags} {QUICK} --format packed --embeddings keep --output packed"));
        for conversion in ["packed hf", "hf one.gguf", "one.gguf back --format packed"] {
            sandbox.succeed(&format!("convert {conversion}"));
        }
        assert!(sandbox.tensors("back/model.packed.safetensors") == sandbox.tensors(PACKED), "{flags}");
        assert!(!String::from_utf8(sandbox.read("back/config.json")).unwrap().contains("quantization_config"));
        for command in ["eval @ --text text.jsonl --windows 2", "verify @", "generate @ --prompt Once --max-tokens 8"] {
            let answers = ["packed", "hf", "one.gguf"].map(|name| {
                let mut answer = sandbox.json(&command.replace('@', name));
                answer.as_object_mut().unwrap().retain(|key, _| key != "model" && !key.contains("second"));
                answer
            });
            assert!(answers[0] == answers[1] && answers[0] == answers[2], "{answers:?}");
        }
        assert!(sandbox.succeed("inspect one.gguf")[0].contains(&format!("{}/32", &flags[flags.len() - 4..])));
    }
}

/// Makes the MLPs wider. Their channels come several times, and share their weight.
fn widen(sandbox: &Sandbox, width: usize) {
    sandbox.set_config("intermediate_size", width.into());
    sandbox.edit_tensors("tiny", |tensors| {
        for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(".mlp.")) {
            let (old, is_down) = (tensor.values(), name.contains("down_proj"));
            let value = |at: usize| match (at / width, at % width % 160) {
                (row, channel) if is_down => old[row * 160 + channel] / (width - channel).div_ceil(160) as f32,
                _ => old[at % old.len()],
            };
            tensor.store(tensor.dtype, (0..64 * width).map(value).collect());
            tensor.shape = if is_down { vec![64, width] } else { vec![width, 64] };
        }
    });
}

#[test]
fn gguf_has_super_blocks_where_the_width_allows_and_training_stays_on_them() {
    let sandbox = Sandbox::new();
    widen(&sandbox, 256);
    let job = "quantize --model tiny --calibration text.jsonl --samples 32 --seq-len 256 --output one.gguf --force";
    let bytes_of = |name: &str| {
        let tensors = sandbox.json("inspect one.gguf")["tensors"].clone();
        tensors.as_array().unwrap().iter().find(|own| own["name"] == name).unwrap()["stored_bytes"].clone()
    };
    for (weights, block_bytes) in [("iq4", 136), ("int3", 110)] {
        let free = sandbox.json(&format!("{job} --weights {weights} --group-size 32"));
        assert!(free["quantization"]["super_blocks"] == false && bytes_of(DOWN) == 64 * 8 * 18);

        let report = sandbox.json(&format!("{job} --weights {weights} --effort max --epochs 2 --distill-tokens 8000"));
        assert!(report["quantization"]["super_blocks"] == true && report["applied_effort"] != "fast", "{report}");
        assert_eq!([bytes_of(DOWN), bytes_of(QUERY)], [64 * block_bytes, 64 * 2 * 18]);
        let [rounded, trained] = [&report["stages"][0]["kl_divergence"], &report["kl"]].map(number);
        assert!(rounded < 1.25 * number(&free["kl"]) && trained < rounded, "{rounded} {trained} {}", free["kl"]);

        sandbox.succeed("convert one.gguf packed --format packed --force");
        sandbox.succeed("convert packed back.gguf --force");
        assert!(sandbox.read("back.gguf") == sandbox.read("one.gguf"));
    }
    let grid = r#"\"int3\",\"group_size\":16,\"super_blocks\":true"#;
    replace(&sandbox, PACKED, grid, &grid.replace("int3", "int4"));
    sandbox.fail("verify packed", 1, &["do not fit"]);
}

#[test]
fn tensors_that_are_read_in_several_runs_are_tuned_written_and_run_whole() {
    let sandbox = Sandbox::new();
    widen(&sandbox, 33_280);
    let layers = "--include *.1.mlp.*";
    let tuned = "quantize --method rtn --weights int3 --effort balanced --epochs 2 --output tuned";
    assert_eq!(sandbox.json(&format!("{tuned} {QUICK} --seq-len 128 {layers}"))["applied_effort"], "balanced");
    sandbox.succeed(&format!("--model tiny --method magnitude --output sparse {layers}"));
    sandbox.succeed(&format!("quantize --model sparse --method rtn --format packed --output both {layers}"));
    for result in ["tuned", "both"] {
        sandbox.succeed(&format!("convert {result} expanded --format hf --dtype bf16 --force"));
        let [kept, expanded] = [result, "expanded"].map(|model| {
            let score = sandbox.json(&format!("eval {model} --text text.jsonl --windows 1 --seq-len 32"));
            let written = sandbox.continue_story(&format!("{model} --max-tokens 4"), "fog");
            [score["perplexity"].clone(), written["token_ids"].clone()]
        });
        assert_eq!(kept, expanded, "{result}");
    }
}

#[test]
fn shards_keep_an_index_that_names_what_they_hold() {
    let sandbox = Sandbox::new();
    sandbox.shard();
    sandbox.succeed(&format!("quantize {QUICK} --output hf"));
    let listed = |folder: &str| {
        let index: Value =
            serde_json::from_slice(&sandbox.read(&format!("{folder}/model.safetensors.index.json"))).unwrap();
        let mut names: Vec<_> = index["weight_map"].as_object().unwrap().keys().cloned().collect();
        names.sort();
        let held = ["a", "b"].map(|shard| sandbox.tensors(&format!("{folder}/{shard}.safetensors")).into_keys());
        assert_eq!(names, Vec::from_iter(held.into_iter().flatten()), "{folder}");
        names
    };
    assert!(listed("hf").contains(&format!("{QUERY}_packed")));
    sandbox.succeed("convert hf packed --format packed");
    sandbox.succeed("convert packed plain --dtype bf16");
    assert_eq!(listed("plain"), listed("tiny"));
}

#[test]
fn a_layer_whose_parts_are_in_two_shards_is_read() {
    let sandbox = Sandbox::new();
    sandbox.succeed("quantize --model tiny --method rtn --output hf");
    sandbox.succeed("convert hf whole.gguf");
    let mut first = sandbox.tensors("hf/model.safetensors");
    let second = first.split_off(&format!("{QUERY}_scale"));
    let mut files = serde_json::Map::new();
    for (file, tensors) in [("a.safetensors", first), ("b.safetensors", second)] {
        sandbox.save(&format!("hf/{file}"), &tensors);
        files.extend(tensors.into_keys().map(|name| (name, file.into())));
    }
    sandbox.write("hf/model.safetensors.index.json", serde_json::json!({ "weight_map": files }).to_string());
    std::fs::remove_file(sandbox.path("hf/model.safetensors")).unwrap();
    sandbox.succeed("convert hf split.gguf");
    assert!(sandbox.read("split.gguf") == sandbox.read("whole.gguf"));
}

#[test]
fn embeddings_are_int8_where_the_format_holds_them() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("quantize {QUICK} --format gguf"));
    assert_eq!([&report["output"], &report["quantization"]["embeddings"]], ["tiny-iq4.gguf", "int8"]);
    let tensors = sandbox.json("inspect tiny-iq4.gguf")["tensors"].clone();
    assert!(tensors[0]["weights"] == "int8" && tensors[0]["stored_bytes"] == 767 * 2 * 34, "{}", tensors[0]);
    sandbox.fail("convert tiny-iq4.gguf hf", 2, &["uneven", "--dtype bf16"]);

    sandbox.succeed(&format!("quantize {QUICK} --format packed --output packed"));
    assert!(sandbox.succeed("convert packed hf")[1].contains("embed_tokens.weight: is expanded"));
}

#[test]
fn the_report_of_a_gguf_file_stands_beside_it_and_replaces_nothing_else() {
    let (sandbox, job) = (Sandbox::new(), format!("quantize {QUICK} --output out.gguf"));
    sandbox.write("out.gguf.report.html", "mine");
    assert!(
        sandbox.succeed(&job)[1].contains("report is not saved") && sandbox.read("out.gguf.report.html") == b"mine"
    );
    let first = sandbox.read("out.gguf");
    std::fs::remove_file(sandbox.path("out.gguf.report.html")).unwrap();
    sandbox.fail(&job, 1, &["--force"]);
    sandbox.succeed(&format!("{job} --force"));
    assert!(
        sandbox.read("out.gguf") == first && sandbox.succeed(&format!("{job} --resume"))[1].contains("finished result")
    );
    assert_eq!(sandbox.list("."), ["out.gguf", "out.gguf.report.html", "out.gguf.report.json", "text.jsonl", "tiny"]);
}

#[test]
fn what_llama_cpp_would_misread_is_refused_by_the_name_of_the_format() {
    let sandbox = Sandbox::new();
    sandbox.fail("convert tiny one.gguf --dtype f64", 2, &["GGUF", "--dtype f32"]);
    let mut tokenizer: Value = serde_json::from_slice(&sandbox.read("tiny/tokenizer.json")).unwrap();
    tokenizer["pre_tokenizer"] = serde_json::json!({"type": "Whitespace"});
    sandbox.write("tiny/tokenizer.json", tokenizer.to_string());
    sandbox.fail("convert tiny one.gguf", 1, &["GGUF", "way to split text", "--format hf"]);
    sandbox.set_config("hidden_act", "gelu".into());
    sandbox.fail("convert tiny one.gguf", 1, &["GGUF", "cannot run", "--format hf"]);
    assert!(!sandbox.path("one.gguf").exists());
}

#[test]
fn damage_is_named_and_never_a_panic() {
    let (sandbox, mut rng) = (Sandbox::new(), fastrand::Rng::with_seed(3));
    sandbox.succeed("quantize --model tiny --method rtn --embeddings keep --format packed --output packed");
    sandbox.succeed("convert packed hf");
    sandbox.succeed("convert packed one.gguf");
    for (file, old, new, words) in [
        (PACKED, r#"group_size\":32"#, r#"group_size\":64"#, "do not fit"),
        (PACKED, r#"group_size\":32"#, r#"group_size\":0 "#, "do not fit"),
        (PACKED, ".scales", ".scalez", "lacks its scales"),
        ("hf/config.json", r#""num_bits": 4"#, r#""num_bits": 8"#, "does not read"),
        ("hf/config.json", r#""symmetric": true"#, r#""symmetric": false"#, "does not read"),
        ("one.gguf", "tb_prune.version", "tb_prune.versioN", "did not write"),
        ("one.gguf", "tb_prune.version\x04\0\0\0\x01", "tb_prune.version\x04\0\0\0\x02", "upgrade"),
        ("one.gguf", "blk.0.attn_q", "blk.0.attn_x", "damaged"),
    ] {
        let whole = replace(&sandbox, file, old, new);
        sandbox.fail(&format!("generate {} --prompt a", file.split('/').next().unwrap()), 1, &[words]);
        sandbox.write(file, whole);
    }
    let whole = sandbox.read("one.gguf");
    for round in 0..40 {
        let length = if round % 4 == 0 { rng.usize(1..whole.len()) } else { whole.len() };
        let (mut bytes, at) = (whole[..length].to_vec(), rng.usize(..length.min(30_000)));
        bytes[at] ^= 1 << rng.u32(..8);
        sandbox.write("one.gguf", bytes);
        assert!(matches!(sandbox.run("verify one.gguf").status.code(), Some(0 | 1)), "byte {at} of {length}");
    }
}

#[test]
fn files_of_each_version_open_whole() {
    let (sandbox, fixture) =
        (Sandbox::new(), |name: &str| std::fs::read(format!("{ROOT}/tests/fixtures/{name}")).unwrap());
    sandbox.write(PACKED, fixture("packed-v2/model.packed.safetensors"));
    sandbox.write("one.gguf", fixture("gguf-v1/model.gguf"));
    sandbox.write("wanted.safetensors", fixture("packed-v2/expanded.safetensors"));
    for input in ["packed", "one.gguf"] {
        sandbox.succeed(&format!("convert {input} back --dtype bf16 --force"));
        assert!(sandbox.tensors("back/model.safetensors") == sandbox.tensors("wanted.safetensors"), "{input}");
    }
}
