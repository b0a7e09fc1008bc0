//! Each gets a message that names the cause, and leaves no output.

use safetensors::Dtype;
use serde_json::json;

use crate::support::*;

#[test]
fn mistyped_flags() {
    let sandbox = Sandbox::new();
    for (flags, word) in [
        ("--sparsty 2:4", "--sparsity"),
        ("--sparsity 5:4", "0 < N < M"),
        ("--sparsity 2:4x", "N:M"),
        ("--method best", "admm"),
        ("--device gpu", "cuda"),
        ("--samples 0", "at least 1"),
        ("--samples many", "--samples"),
        ("--seq-len 1", "2 to 256"),
        ("--seq-len 257", "2 to 256"),
        ("--exclude mlp", "matches no weight"),
        ("--include [", "--include"),
        ("--model", "value is required"),
        ("org/name", "tb-prune --model"),
        ("prune --model tiny", "tb-prune --model"),
        ("--force eval tiny --text text.jsonl", "eval"),
    ] {
        sandbox.fail(flags, 2, &[word]);
    }
    sandbox.fail("--device cuda:99", 1, &["--device cpu"]);
}

#[test]
fn missing_models() {
    let sandbox = Sandbox::new();
    sandbox.write("pickled/pytorch_model.bin", "PK");
    sandbox.write("other/readme", "");
    for (model, word) in
        [("./none", "no model at"), ("org/none", "HF_HUB_OFFLINE"), ("pickled", "pickle"), ("other", "holds no")]
    {
        sandbox.fail(&format!("{QUICK} --model {model}"), 1, &[word]);
    }
    sandbox.shard();
    std::fs::remove_file(sandbox.path("tiny/b.safetensors")).unwrap();
    sandbox.fail(QUICK, 1, &["b.safetensors"]);
    sandbox.write("tiny/model.safetensors.index.json", json!({"weight_map": {"w": "../a.safetensors"}}).to_string());
    sandbox.fail(QUICK, 1, &["no .safetensors file of its folder"]);
}

#[test]
fn truncated_files() {
    for (file, word) in [("model.safetensors", "truncated"), ("config.json", "damaged"), ("tokenizer.json", "damaged")]
    {
        let sandbox = Sandbox::new();
        let whole = sandbox.read(&format!("tiny/{file}"));
        for length in [0, 5, 100, whole.len() - 3] {
            sandbox.write(&format!("tiny/{file}"), &whole[..length]);
            sandbox.fail(QUICK, 1, &[file, word]);
        }
    }
}

#[test]
fn unsupported_configs() {
    for (key, value, word) in [
        ("model_type", json!("mamba"), "mamba"),
        ("quantization_config", json!({}), "quantized"),
        ("attention_bias", json!(true), "q_proj.bias"),
        ("hidden_act", json!("relu2"), "hidden_act"),
        ("rope_scaling", json!({"rope_type": "mrope"}), "mrope"),
        ("rope_scaling", json!({"rope_type": "yarn", "factor": 2, "mscale": -2}), "mscale"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("final_logit_softcapping", json!(30), "final_logit_softcapping"),
        ("do_layer_norm_before", json!(false), "do_layer_norm_before"),
        ("head_dim", json!(1024), "head_dim"),
        ("num_key_value_heads", json!(3), "must divide"),
        ("num_attention_heads", json!(0), "positive"),
        ("hidden_size", json!(null), "hidden_size is missing"),
        ("intermediate_size", json!(128), "[128, 64]"),
        ("num_hidden_layers", json!(1_000_000_000), "up to 4096"),
        ("num_hidden_layers", json!(4000), "model.layers.4"),
        ("num_hidden_layers", json!(3), "model.layers.3"),
        ("tie_word_embeddings", json!(false), "lm_head.weight"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.set_config(key, value);
        sandbox.fail(QUICK, 1, &[word]);
    }
}

#[test]
fn bad_weights() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| tensors.get_mut(QUERY).unwrap().bytes[262..264].fill(0xff));
    sandbox.fail(QUICK, 1, &[QUERY, "NaN", "row 2, column 3"]);
    sandbox.edit_tensors("tiny", |tensors| tensors.get_mut(QUERY).unwrap().dtype = Dtype::I16);
    sandbox.fail(QUICK, 1, &[QUERY, "I16"]);
}

#[test]
fn bad_text() {
    let sandbox = Sandbox::new();
    let cases: &[(&str, &[u8], &str)] = &[
        ("empty.txt", b"", "too "),
        ("empty.json", b"[]", "too "),
        ("blank.jsonl", b"\n{\"text\": \" \"}\n", "too "),
        ("broken.jsonl", b"{\"text\": \"a\"}\n{\"text\": \"b", "line 2"),
        ("open.jsonl", b"\n{\"text\": \"a\"\n{\"text\": \"b\"}", "line 2: it is not JSON"),
        ("broken.json", b"[\"a\",\n{\n\"text\": b}]", "line 3: it is not JSON"),
        ("short.json", b"[\"a\",\n\"b\"", "line 2: the list has no end"),
        ("twice.json", b"[\"a\"]\n[\"b\"]", "line 2: more follows"),
        ("keyless.jsonl", b"{\"content\": \"a\"}", "but \"content\"; name the field with --text-field"),
        ("list.jsonl", b"[1]", "no \"text\""),
        ("number.jsonl", b"{\"text\": 1}", "line 1: \"text\" is neither"),
        ("roleless.jsonl", b"{\"messages\": [{\"from\": \"human\"}]}", "\"role\""),
        ("binary.txt", b"a\n\xff\xfe\x00", "line 2: it is not UTF-8"),
        ("unmarked.txt", b"a\x00b\x00", "line 1: it is not UTF-8"),
        ("packed.jsonl", b"\x1f\x8b\x08", "add .gz"),
        ("plain.txt.gz", b"Once upon a time", "no gzip file"),
        ("table.csv", b"a,b", ".jsonl"),
    ];
    sandbox.write("folder/README.md", "");
    for (text, word) in [("folder", "holds no file"), ("hf://org/name/a.txt", "hf://datasets/owner")] {
        sandbox.fail(&format!("eval tiny --text {text}"), 1, &[text, word]);
    }
    sandbox.fail("--text-field content", 2, &["--calibration"]);
    for (file, contents, word) in cases {
        sandbox.write(file, contents);
        sandbox.fail(&format!("--model tiny --calibration {file}"), 1, &[file, word]);
        sandbox.fail(&format!("eval tiny --text {file}"), 1, &[file, word]);
    }
}

#[test]
fn several_gpus_are_refused_at_once_where_they_cannot_be_had() {
    let sandbox = Sandbox::new();
    sandbox.fail("--gpus 2 --device cpu", 2, &["a GPU of its own", "CUDA_VISIBLE_DEVICES"]);
    sandbox.fail("quantize --distributed", 2, &["torchrun", "--gpus N"]);
    sandbox.fail("--gpus 0", 2, &["--gpus"]);
    sandbox.fail("--gpus 2 --distributed", 2, &["cannot be used with"]);
    sandbox.fail("--gpus 1024 --device auto", 1, &["GPU"]);
}
