//! A mixture whose blocks are too large for the card.

use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::{MIB, Memory, PLENTY, job_in, run, run_within};
use crate::formats::values;
use crate::job::Job;
use crate::types::{Effort, Method, Precision, Silent, Sparsity};

/// Two blocks of random weights. No group of a few experts divides their number.
fn write_mixture(folder: &Path, precision: Precision) -> PathBuf {
    let (model, assets) = (folder.join("mixture"), Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/tiny-llama"));
    let (width, inner, experts, vocabulary, mut rng) = (128, 512, 19, 1024, fastrand::Rng::with_seed(0));
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![vocabulary, width]),
        ("model.norm.weight".into(), vec![width]),
    ];
    for block in 0..2 {
        let mut add = |name: &str, shape: &[usize]| shapes.push((format!("model.layers.{block}.{name}"), shape.into()));
        ["q", "k", "v", "o"].iter().for_each(|name| add(&format!("self_attn.{name}_proj.weight"), &[width, width]));
        ["input", "post_attention"].iter().for_each(|name| add(&format!("{name}_layernorm.weight"), &[width]));
        add("mlp.gate.weight", &[experts, width]);
        add("mlp.experts.gate_up_proj", &[experts, 2 * inner, width]);
        add("mlp.experts.down_proj", &[experts, width, inner]);
    }
    let mut fill = |shape: &[usize]| {
        let value = |_| if shape.len() == 1 { 1.0 } else { (rng.f32() - 0.5) / 4.0 };
        values::encode(precision, &Vec::from_iter((0..shape.iter().product()).map(value)))
    };
    let (bytes, dtype): (Vec<_>, Dtype) = (shapes.iter().map(|own| fill(&own.1)).collect(), precision.stored());
    let views =
        shapes.into_iter().zip(&bytes).map(|((name, shape), own)| (name, TensorView::new(dtype, shape, own).unwrap()));
    let config = serde_json::json!({
        "model_type": "mixtral", "hidden_size": width, "intermediate_size": inner, "num_local_experts": experts,
        "vocab_size": vocabulary, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
        "tie_word_embeddings": true,
    });
    std::fs::create_dir_all(&model).unwrap();
    std::fs::write(model.join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    std::fs::write(model.join("config.json"), config.to_string()).unwrap();
    std::fs::copy(assets.join("tokenizer.json"), model.join("tokenizer.json")).unwrap();
    model
}

#[test]
fn experts_are_worked_a_few_at_a_time_and_no_byte_changes() {
    let folder = tempfile::tempdir().unwrap();
    for (method, precision) in
        [(Method::Admm, Precision::Bf16), (Method::Wanda, Precision::F32), (Method::Gptq, Precision::F16)]
    {
        let model = write_mixture(folder.path(), precision);
        let mut job = Job {
            model: Some(model),
            method: Some(method),
            seq_len: Some(64),
            ..job_in(folder.path(), Effort::Fast, 8)
        };
        (job.include, job.exclude) = (Vec::new(), vec!["*.1.*.down_proj".into()]);
        if method == Method::Gptq {
            (job.sparsity, job.weights) = (Sparsity::Dense, "int4".parse().ok());
            job.storage.dtype = Some(Precision::F32);
        }
        let (roomy, wanted) = run(&job, PLENTY).unwrap();
        let (tight, found) = run_within(&job, PLENTY, 1, &Silent).unwrap();
        assert!(found == wanted && tight.kl == roomy.kl && tight.kl.is_some(), "{method}");
        let [roomy, tight] = [roomy, tight].map(|own| own.plan.peak_device_bytes);
        assert!(tight + 5 * MIB < roomy, "{method}: {tight} {roomy}");
        let refusal = run_within(&job, Memory { host: 5 * MIB, ..PLENTY }, 1, &Silent).unwrap_err();
        assert!(refusal.to_string().contains("the host's memory"), "{method}");
    }
}
