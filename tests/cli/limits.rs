//! Files that are beyond the limits, or lie about themselves.

use serde_json::json;
use tb_prune_host::{Silent, inspect, verify};

use crate::support::*;

const WEIGHTS: &str = "tiny/model.safetensors";

fn with_header(header: &[u8], data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, &vec![0; data]].concat()
}

#[test]
fn headers_configs_and_indexes_have_limits() {
    let (sandbox, huge) = (Sandbox::new(), vec![b' '; (32 << 20) + 1]);
    let tensor = |shape, end| json!({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}).to_string();
    for (file, word) in [
        (with_header(&huge, 8), "over 32 MiB"),
        (with_header(format!("{{\"w\":{}", "[".repeat(100_000)).as_bytes(), 0), "not a valid"),
        (with_header(tensor(json!([4, 4]), 60).as_bytes(), 60), "not a valid"),
        (with_header(tensor(json!([0, 1u64 << 40, 1u64 << 40]), 0).as_bytes(), 0), "impossible shape"),
        (u64::MAX.to_le_bytes().into(), "fetch it again"),
    ] {
        sandbox.write(WEIGHTS, file);
        sandbox.fail(QUICK, 1, &["model.safetensors", word]);
    }
    for (config, word) in
        [(huge, "over 32 MiB"), (format!("{{\"a\":{}", "[".repeat(100_000)).into(), "recursion limit")]
    {
        sandbox.write("tiny/config.json", config);
        sandbox.fail(QUICK, 1, &["config.json", word]);
    }
}

#[test]
fn too_little_memory_is_refused_with_the_figure_and_what_limits_it() {
    let sandbox = Sandbox::new();
    sandbox.fail(&format!("{QUICK} --max-memory 1MiB"), 1, &["needs", "MiB", "raise --max-memory"]);
    for limit in ["", "--max-memory 100000GB"] {
        let job = format!("--model tiny --device cpu --samples 16000000 --dry-run {limit}");
        sandbox.fail(&job, 1, &["needs", "--samples", "free some"]);
    }
}

#[test]
fn a_cpu_has_no_other_memory_to_put_activations_in() {
    let sandbox = Sandbox::new();
    sandbox.fail("--model tiny --device cpu --samples 8192 --seq-len 32 --max-memory 40MiB", 1, &["needs", "40.0 MiB"]);
}

#[test]
fn no_value_in_a_config_causes_a_panic() {
    let sandbox = Sandbox::new();
    let original: serde_json::Value = serde_json::from_slice(&sandbox.read("tiny/config.json")).unwrap();
    let more = "sliding_window layer_types rope_scaling num_local_experts num_experts_per_tok text_config n_embd n_head n_layer \
        no_rope_layers no_rope_layer_interval residual_multiplier logits_scaling n_routed_experts n_group topk_group \
        rope_parameters first_k_dense_replace moe_intermediate_size linear_num_key_heads linear_value_head_dim \
        full_attention_interval kv_lora_rank q_lora_rank qk_rope_head_dim global_head_dim num_kv_shared_layers \
        per_layer_config hidden_size_per_layer_input word_embed_proj_dim";
    let keys: Vec<&str> = original.as_object().unwrap().keys().map(String::as_str).chain(more.split(' ')).collect();
    let families = "llama mistral qwen2 qwen3 phi3 gemma2 gemma3 gemma3_text gpt2 gpt_neox opt mixtral qwen3_moe \
        ministral ministral3 mistral3 smollm3 granite olmo2 olmo3 glm4 qwen2_moe glm4_moe granitemoe \
        qwen3_next qwen3_5 qwen3_5_moe deepseek_v3 gemma4 gemma4_text";
    let values = json!([null, 0, 1, 2, 3, 64, -1, 0.5, 1e300, 16_777_216, u64::MAX, true, "", [], {}, {"type": "yarn"}, ["sliding_attention"]]);
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(6), 0);
    for _ in 0..1200 {
        let mut config = original.clone();
        config["model_type"] = rng.choice(families.split(' ').collect::<Vec<_>>()).into();
        for _ in 0..rng.usize(1..4) {
            config[*rng.choice(&keys).unwrap()] = rng.choice(values.as_array().unwrap()).unwrap().clone();
        }
        sandbox.write("tiny/config.json", config.to_string());
        accepted += usize::from(verify(&sandbox.path("tiny"), None, &Silent).is_ok());
    }
    assert!((40..1160).contains(&accepted), "{accepted}");
}

#[test]
fn no_change_to_a_packed_header_causes_a_panic() {
    let (sandbox, mut rng, mut accepted) = (Sandbox::new(), fastrand::Rng::with_seed(7), 0);
    let original = std::fs::read(format!("{ROOT}/tests/fixtures/packed-v1/model.packed.safetensors")).unwrap();
    let digits: Vec<usize> = (0..original.len()).filter(|&at| original[at].is_ascii_digit()).collect();
    for _ in 0..1500 {
        let mut bytes = original.clone();
        let at = if rng.bool() { *rng.choice(&digits).unwrap() } else { rng.usize(..bytes.len()) };
        bytes[at] = if rng.bool() { rng.u8(b'0'..=b'9') } else { rng.u8(..) };
        sandbox.write("m.safetensors", bytes);
        accepted += usize::from(inspect(&sandbox.path("m.safetensors"), &Silent).is_ok());
    }
    assert!((20..1400).contains(&accepted), "{accepted}");
}
