//! The keys of an architecture, and the tables by which llama.cpp scales RoPE.

use super::architecture::Architecture;
use crate::formats::gguf::Entry;
use crate::model::spec::{NormKind, RopeScaling, Spec};

pub fn metadata(spec: &Spec, architecture: &Architecture) -> Vec<(String, Entry)> {
    let Architecture { name, attention, mlp, moe, window, ignored_window } = *architecture;
    let (count, norm) = (|count: u64| Entry::Count(count as u32), &spec.head.norm);
    let epsilon =
        if norm.kind == NormKind::Layer { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
    let mut keys = vec![
        ("block_count", count(spec.depth())),
        ("context_length", count(ignored_window.map_or(spec.context_length, u64::from))),
        ("embedding_length", count(spec.hidden_size)),
        ("feed_forward_length", count(mlp.intermediate_size())),
        ("vocab_size", count(spec.vocab_size)),
        ("attention.head_count", count(attention.heads)),
        ("attention.head_count_kv", count(attention.kv_heads)),
        ("attention.key_length", count(attention.head_dim)),
        ("attention.value_length", count(attention.head_dim)),
        (epsilon, Entry::Number(norm.epsilon)),
    ];
    if let Some(moe) = moe {
        keys.extend([
            ("expert_count", count(mlp.down.experts)),
            ("expert_used_count", count(moe.top_k)),
            ("expert_feed_forward_length", count(mlp.intermediate_size())),
        ]);
    }
    match name {
        "gemma2" | "gemma3" => {
            keys.push(("attention.sliding_window", count(window.map_or(spec.context_length, u64::from))));
            let caps =
                [("attn_logit_softcapping", attention.soft_cap), ("final_logit_softcapping", spec.head.soft_cap)];
            keys.extend(caps.into_iter().filter(|&(_, cap)| cap > 0.0).map(|(key, cap)| (key, Entry::Number(cap))));
        }
        "phi3" => keys.push(("attention.sliding_window", count(0))),
        "gptneox" => keys.push(("use_parallel_residual", Entry::Flag(spec.blocks[0].is_parallel))),
        _ => {}
    }
    keys.extend(rope_keys(spec));
    let own = keys.into_iter().map(|(key, entry)| (format!("{name}.{key}"), entry));
    [("general.architecture".into(), Entry::Text(name.into()))].into_iter().chain(own).collect()
}

fn rope_keys(spec: &Spec) -> Vec<(&'static str, Entry)> {
    let Some((rope, local)) = spec.ropes.split_first() else { return Vec::new() };
    let number = |number: f64| Entry::Number(number as f32);
    let scaled =
        |kind: &str, factor| [("rope.scaling.type", Entry::Text(kind.into())), ("rope.scaling.factor", number(factor))];
    let original = |length: u64| ("rope.scaling.original_context_length", Entry::Count(length as u32));
    let mut keys = vec![
        ("rope.freq_base", number(rope.base)),
        ("rope.dimension_count", Entry::Count(2 * rope.frequencies.len() as u32)),
    ];
    keys.extend(local.first().map(|local| ("rope.freq_base_swa", number(local.base))));
    match rope.scaling {
        RopeScaling::Linear(factor) => keys.extend(scaled("linear", factor)),
        RopeScaling::Yarn { factor, original: length, .. } => {
            keys.extend(scaled("yarn", factor).into_iter().chain([original(length)]))
        }
        RopeScaling::LongRope => {
            keys.extend(rope.long.as_ref().map(|&(length, _)| original(length)));
            keys.push(("rope.scaling.attn_factor", number(rope.magnitude)));
        }
        RopeScaling::None | RopeScaling::Llama3 => {}
    }
    keys
}

/// For each pair of channels, its plain frequency over its scaled one, where no key describes that scaling.
pub fn rope_factors(spec: &Spec) -> Vec<(String, Vec<f32>)> {
    let Some(rope) = spec.ropes.first() else { return Vec::new() };
    let table = |name: &str, scaled: &[f64]| {
        let factor =
            |(pair, scaled_one): (usize, &f64)| rope.base.powf(-(pair as f64) / scaled.len() as f64) / scaled_one;
        (format!("{name}.weight"), scaled.iter().enumerate().map(|own| factor(own) as f32).collect())
    };
    match (rope.scaling, &rope.long) {
        (RopeScaling::Llama3, _) => vec![table("rope_freqs", &rope.frequencies)],
        (_, Some((_, long))) => vec![table("rope_factors_long", long), table("rope_factors_short", &rope.frequencies)],
        _ => Vec::new(),
    }
}
