//! Models as people really save them, and what travels with them.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

const MAGNITUDE: &str = "--model tiny --method magnitude --output out";

type Edit<'a> = &'a dyn Fn(&Sandbox);

fn matrix(shape: &[usize]) -> Tensor {
    let mut tensor = Tensor { dtype: Dtype::F32, shape: shape.into(), bytes: Vec::new() };
    tensor.store(Dtype::F32, (1..=shape.iter().product::<usize>()).map(|at| (at as f32).sin()).collect());
    tensor
}

fn subjects(report: &Value) -> Vec<&str> {
    report["fallbacks"].as_array().unwrap().iter().map(|own| own["subject"].as_str().unwrap()).collect()
}

#[test]
fn processor_configs_and_custom_code_travel_and_training_files_do_not() {
    let sandbox = Sandbox::new();
    sandbox.set_config("auto_map", json!({ "AutoModel": "modeling.Model", "AutoConfig": "other/repo--remote.Config" }));
    let needed = [
        ("processor_config.json", r#"{"auto_map": {"AutoTokenizer": ["tokenizing.Slow", null], "X": "../secret.A"}}"#),
        ("preprocessor_config.json", "{}"),
        ("modeling.py", "import torch\nfrom .layers import (\n    Block,\n)\n"),
        ("layers.py", "from . import modeling, kernels\n"),
        ("kernels.py", ""),
        ("tokenizing.py", ""),
        ("modules.json", r#"[{"path": ""}, {"path": "1_Pooling"}, {"path": ".."}]"#),
        ("1_Pooling/config.json", "{}"),
        ("additional_chat_templates/tools.jinja", "{{ tools }}"),
    ];
    let unwanted = ["pytorch_model.bin", "optimizer.pt", "train.py", "trainer_state.json", "../secret.py"];
    needed.into_iter().chain(unwanted.map(|name| (name, ""))).for_each(|(name, text)| {
        sandbox.write(&format!("tiny/{name}"), text);
    });
    for format in ["hf", "packed", "tb"] {
        sandbox.succeed(&format!("--model tiny --method magnitude --format {format} --output deep/{format}"));
        for (name, text) in needed {
            assert_eq!(sandbox.read(&format!("deep/{format}/{name}")), text.as_bytes(), "{format}: {name}");
        }
        assert!(unwanted.iter().all(|name| !sandbox.path(&format!("deep/{format}/{name}")).exists()), "{format}");
    }
}

#[test]
fn an_adapter_is_never_passed_over_in_silence() {
    let sandbox = Sandbox::new();
    let factors = ["A", "B"].map(|part| (format!("base.layers.0.v_proj.lora_{part}.weight"), matrix(&[8, 8])));
    for folder in ["tiny", "adapter"] {
        sandbox.save(&format!("{folder}/adapter_model.safetensors"), &factors.clone().into());
        sandbox.write(&format!("{folder}/adapter_config.json"), r#"{"base_model_name_or_path": "org/base"}"#);
    }
    assert_eq!(subjects(&sandbox.json(MAGNITUDE)), ["adapter"]);
    for command in ["eval tiny --text text.jsonl --windows 1", "generate tiny --prompt Once", "convert tiny copy"] {
        assert!(sandbox.succeed(command)[1].contains("adapter in tiny is left out"), "{command}");
    }
    for command in ["--model adapter --method magnitude", "--model adapter", "generate adapter --prompt Once"] {
        sandbox.fail(command, 1, &["holds an adapter", "org/base"]);
    }
}

#[test]
fn a_dropped_sparsity_config_is_reported() {
    let sandbox = Sandbox::new();
    sandbox.set_config("sparsity_config", json!({ "format": "dense" }));
    assert_eq!(subjects(&sandbox.json(MAGNITUDE)), ["config.json"]);
    assert_eq!(subjects(&sandbox.json("convert tiny packed --format packed"))[0], "config.json");
}

#[test]
fn numbers_that_only_python_writes_are_read_and_kept() {
    let sandbox = Sandbox::new();
    let config = String::from_utf8(sandbox.read("tiny/config.json")).unwrap();
    let odd = r#"{"limits": [-Infinity, Infinity, NaN], "longest": 1000000000000000019884624838656, "word": "NaN","#;
    sandbox.write("tiny/config.json", config.replacen('{', odd, 1));
    // Another type makes the job write the config anew.
    sandbox.succeed(&format!("{QUICK} --dtype f32 --output out"));
    let written = String::from_utf8(sandbox.read("out/config.json")).unwrap().replace(char::is_whitespace, "");
    assert!(
        ["[-Infinity,Infinity,NaN]", r#""word":"NaN""#, "float32"].iter().all(|own| written.contains(own)),
        "{written}"
    );
    sandbox.write(
        "tiny/config.json",
        config.replacen('{', r#"{"head_dim": Infinity,"#, 1).replacen("\"head_dim\": 16", "\"a\": 0", 1),
    );
    sandbox.fail(QUICK, 1, &["head_dim is Infinity"]);
}

#[test]
fn a_block_for_multi_token_prediction_stays_dense_and_whole() {
    let sandbox = Sandbox::new();
    let extra = "model.layers.4.self_attn.q_proj.weight";
    sandbox.edit_tensors("tiny", |tensors| drop(tensors.insert(extra.into(), matrix(&[64, 64]))));
    sandbox.fail(QUICK, 1, &[extra, "beyond the blocks"]);
    sandbox.set_config("num_nextn_predict_layers", json!(1));
    assert_eq!(sandbox.json(&format!("{QUICK} --output out"))["layers_left_dense"], json!([extra]));
    assert!(sandbox.tensors("out/model.safetensors")[extra] == matrix(&[64, 64]));
    sandbox.succeed("verify out");
}

#[test]
fn saves_of_one_model_in_other_shapes_give_the_same_weights() {
    let pruned = |edit: Edit| {
        let sandbox = Sandbox::new();
        edit(&sandbox);
        sandbox.succeed(&format!("{QUICK} --output out"));
        sandbox.succeed("verify out");
        let files = sandbox.list("out").into_iter().filter(|name| name.ends_with(".safetensors"));
        let tensors = files.flat_map(|name| sandbox.tensors(&format!("out/{name}")));
        Tensors::from_iter(tensors.map(|(name, tensor)| (name.trim_start_matches("_orig_mod.").into(), tensor)))
    };
    let rename = |sandbox: &Sandbox, from: &str, to: &str| {
        std::fs::rename(sandbox.path("tiny").join(from), sandbox.path("tiny").join(to)).unwrap();
    };
    let index = "tiny/model.safetensors.index.json";
    let wanted = pruned(&|_| ());
    let edits: [(&str, Edit); 4] = [
        ("torch.compile", &|sandbox| {
            let prefixed = |(name, tensor)| (format!("_orig_mod.{name}"), tensor);
            sandbox.edit_tensors("tiny", |all| *all = std::mem::take(all).into_iter().map(prefixed).collect());
        }),
        ("a stale index", &|sandbox| {
            rename(sandbox, "model.safetensors", "model-00001-of-00001.safetensors");
            sandbox.write(index, json!({ "weight_map": { QUERY: "model-00001-of-00003.safetensors" } }).to_string());
        }),
        ("a shard with the name of a whole model", &|sandbox| {
            sandbox.shard();
            rename(sandbox, "a.safetensors", "model.safetensors");
            sandbox.write(index, String::from_utf8(sandbox.read(index)).unwrap().replace("a.safe", "model.safe"));
        }),
        ("dual chunk attention", &|sandbox| {
            sandbox.set_config("dual_chunk_attention_config", json!({ "chunk_size": 8 }))
        }),
    ];
    for (name, edit) in edits {
        assert!(pruned(edit) == wanted, "{name}");
    }
}

#[test]
fn a_missing_shard_is_blamed_on_its_index() {
    let sandbox = Sandbox::new();
    sandbox.shard();
    std::fs::remove_file(sandbox.path("tiny/b.safetensors")).unwrap();
    sandbox.fail(QUICK, 1, &["index.json names b.safetensors", "fetch that shard"]);
}

#[test]
fn a_reward_model_is_pruned_by_magnitude_and_keeps_its_head() {
    let sandbox = Sandbox::new();
    sandbox.set_config("tie_word_embeddings", json!(false));
    sandbox.edit_tensors("tiny", |tensors| {
        tensors.remove("lm_head.weight");
        tensors.insert("score.weight".into(), matrix(&[1, 64]));
    });
    sandbox.fail(MAGNITUDE, 1, &["lm_head.weight", "shard"]);
    sandbox.set_config("architectures", json!(["LlamaForSequenceClassification"]));
    sandbox.fail(QUICK, 1, &["SequenceClassification", "--method magnitude"]);
    sandbox.succeed(MAGNITUDE);
    assert!(sandbox.tensors("out/model.safetensors")["score.weight"] == matrix(&[1, 64]));
    sandbox.succeed("verify out");
}

#[test]
fn magnitude_finds_the_linear_layers_of_unknown_architectures_and_no_others() {
    let sandbox = Sandbox::new();
    let linear = [
        "bert.encoder.layer.0.attention.self.query.weight",
        "encoder.layer.1.output.dense.weight",
        "encoder.block.0.layer.1.DenseReluDense.wi.weight",
        "model.layers.0.mlp.gate_proj.weight",
    ];
    let others = [
        "bert.embeddings.word_embeddings.weight",
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        "model.layers.0.block_sparse_moe.router.layer.weight",
        "model.layers.0.mlp.gate.wg.weight",
        "model.layers.0.mlp.shared_expert_gate.weight",
    ];
    let stack = "model.layers.0.block_sparse_moe.experts.w13.weight";
    let mut tensors = Tensors::from_iter(linear.iter().chain(&others).map(|&name| (name.into(), matrix(&[8, 16]))));
    tensors.insert(stack.into(), matrix(&[2, 8, 16]));
    sandbox.save("tiny/model.safetensors", &tensors);
    sandbox.set_config("model_type", json!("heron"));
    assert_eq!(subjects(&sandbox.json(MAGNITUDE)), [stack]);
    for (name, tensor) in sandbox.tensors("out/model.safetensors") {
        assert_eq!(tensor.zeros(), if linear.contains(&name.as_str()) { 0.5 } else { 0.0 }, "{name}");
    }
    assert_eq!(sandbox.json("verify out")["layers"], linear.len());
}

#[test]
fn verify_checks_the_tensors_of_every_known_family_and_accepts_what_it_cannot_run() {
    let sandbox = Sandbox::new();
    sandbox.succeed(MAGNITUDE);
    let config = String::from_utf8(sandbox.read("out/config.json")).unwrap();
    sandbox.write("out/config.json", config.replacen('{', r#"{"alibi": true,"#, 1));
    sandbox.succeed("verify out");
    sandbox.write("out/config.json", config.replace("\"llama\"", "\"gemma3\""));
    sandbox.fail("verify out", 1, &["has no tensor", "q_norm"]);
}
