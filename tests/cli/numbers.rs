//! Awkward weights and inputs give a finite N:M model, and the report says what was done about them.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

const GAIN: &str = "model.layers.1.input_layernorm.weight";
const TABLE: &str = "model.embed_tokens.weight";

fn edit(sandbox: &Sandbox, name: &str, dtype: Dtype, change: impl Fn(usize, f32) -> f32) {
    sandbox.edit_tensors("tiny", |tensors| {
        let values =
            tensors[name].values().into_iter().enumerate().map(|(index, value)| change(index, value)).collect();
        tensors.get_mut(name).unwrap().store(dtype, values);
    });
}

/// Gives each job's fallbacks as text.
fn prune_every_way(sandbox: &Sandbox, flags: &str) -> [String; 5] {
    [
        "--effort fast",
        "--method sparsegpt",
        "--method wanda",
        "--method ehap",
        "--effort max --epochs 1 --distill-tokens 256",
    ]
    .map(|way| {
        let report = sandbox.json(&format!("{QUICK} {way} {flags} --output out --force"));
        assert_eq!(sandbox.json("verify out")["layers"], 28, "{way}");
        report["fallbacks"].to_string()
    })
}

#[test]
fn dead_and_duplicated_channels() {
    let sandbox = Sandbox::new();
    edit(&sandbox, GAIN, Dtype::BF16, |index, gain| if index < 5 { 0.0 } else { gain });
    let table = sandbox.tensors("tiny/model.safetensors")[TABLE].values();
    edit(&sandbox, TABLE, Dtype::BF16, |index, _| table[index / 8 * 8]);
    assert!(prune_every_way(&sandbox, "")[..3].iter().all(|said| said.contains("5 of its inputs are always 0")));
}

#[test]
fn fewer_tokens_than_columns() {
    assert!(
        prune_every_way(&Sandbox::new(), "--samples 1 --seq-len 16")[..3]
            .iter()
            .all(|said| said.contains("only 16 tokens"))
    );
}

#[test]
fn huge_activations() {
    let sandbox = Sandbox::new();
    edit(&sandbox, GAIN, Dtype::BF16, |index, gain| if index == 3 { 1e6 } else { gain });
    for said in prune_every_way(&sandbox, "") {
        // Only ehap needs gradients, and those of a softmax over such scores do not fit f32.
        assert_eq!(said.matches("by magnitude").count(), said.matches("its gradients overflow").count(), "{said}");
    }
    edit(&sandbox, GAIN, Dtype::BF16, |_, _| 1e30);
    assert!(
        prune_every_way(&sandbox, "").iter().all(|said| said.contains("by magnitude") && said.contains("overflows"))
    );
}

#[test]
fn all_equal_weights() {
    let sandbox = Sandbox::new();
    edit(&sandbox, QUERY, Dtype::BF16, |_, _| 0.01);
    prune_every_way(&sandbox, "");
    assert!((0.5..0.51).contains(&sandbox.tensors("out/model.safetensors")[QUERY].zeros()));
}

#[test]
fn a_result_beyond_f16() {
    let sandbox = Sandbox::new();
    // Its inputs are all alike, so each kept weight must also do the work of a dropped one.
    let [query, table] = [QUERY.replace(".1.", ".0."), TABLE.into()];
    edit(&sandbox, &table, Dtype::BF16, |index, _| 0.1 + (index / 64) as f32 * 1e-3);
    edit(&sandbox, &query, Dtype::F16, |_, _| 60_000.0);
    assert!(prune_every_way(&sandbox, "")[..2].iter().all(|said| said.contains("too large for f16")));
}

#[test]
fn a_model_that_is_pruned_already_stays_as_it_is() {
    let sandbox = Sandbox::new();
    sandbox.succeed(&format!("{QUICK} --output once"));
    for way in ["--effort fast", "--method sparsegpt", "--method ehap", "--method magnitude"] {
        let report = sandbox.json(&format!("{QUICK} --model once {way} --output twice --force"));
        assert!(sandbox.tensors("twice/model.safetensors") == sandbox.tensors("once/model.safetensors"), "{way}");
        assert!(
            report["layers"].as_array().unwrap().len() == 28 && report["fallbacks"].to_string().contains("already"),
            "{way}"
        );
    }
}

#[test]
fn a_huge_context_does_not_set_the_length() {
    let sandbox = Sandbox::new();
    sandbox.set_config("max_position_embeddings", json!(1u64 << 40));
    assert_eq!(sandbox.json("--model tiny --dry-run")["seq_len"], 2048);
}

#[test]
fn tied_weights_come_out_under_the_names_that_they_went_in_with() {
    let perplexity = |sandbox: &Sandbox| sandbox.json(&format!("{QUICK} --output out"))["pruned_perplexity"].clone();
    let usual: Value = perplexity(&Sandbox::new());
    for keeps_both in [true, false] {
        let sandbox = Sandbox::new();
        sandbox.edit_tensors("tiny", |tensors| {
            let table = if keeps_both { tensors[TABLE].clone() } else { tensors.remove(TABLE).unwrap() };
            tensors.insert("lm_head.weight".into(), table);
        });
        assert_eq!(perplexity(&sandbox), usual);
        assert!(sandbox.tensors("out/model.safetensors").keys().eq(sandbox.tensors("tiny/model.safetensors").keys()));
        sandbox.succeed("--model tiny --method magnitude --include lm_head --output head");
        let pruned = sandbox.tensors("head/model.safetensors");
        assert!(
            pruned["lm_head.weight"].zeros() >= 0.5
                && pruned.get(TABLE).is_none_or(|table| *table == pruned["lm_head.weight"])
        );
    }
}

#[test]
fn an_unknown_architecture_is_pruned_by_magnitude_but_a_quantized_one_is_not() {
    let sandbox = Sandbox::new();
    sandbox.set_config("model_type", json!("mamba"));
    sandbox.fail(QUICK, 1, &["mamba", "--method magnitude"]);
    sandbox.succeed("--model tiny --method magnitude --output out");
    assert_eq!(sandbox.json("verify out")["layers"], 28);
    sandbox.set_config("quantization_config", json!({"quant_method": "gptq"}));
    sandbox.fail("--model tiny --method magnitude", 1, &["quantized", "16-bit original"]);
}
