//! The keys of an architecture, and the tables by which llama.cpp scales RoPE.

use super::architecture::Architecture;
use crate::formats::gguf::Entry;
use crate::model::spec::{MoeSpec, Multipliers, NormKind, OperatorSpec, RopeScaling, Spec};

/// llama.cpp's number for a router of sigmoids.
const SIGMOID_GATING: u32 = 2;

fn count(count: u64) -> Entry {
    Entry::Count(count as u32)
}

pub fn metadata(spec: &Spec, architecture: &Architecture) -> Vec<(String, Entry)> {
    let Architecture { name, attention, mlp, moe, window, ignored_window } = *architecture;
    let (norm, Multipliers { embedding, residual, logit_divisor }) = (&spec.head.norm, spec.multipliers);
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
        (epsilon, Entry::Number(norm.epsilon * residual.powi(2))),
    ];
    keys.extend(moe.into_iter().flat_map(|moe| expert_keys(spec, moe)));
    match name {
        "gemma2" | "gemma3" => {
            keys.push(("attention.sliding_window", count(window.map_or(spec.context_length, u64::from))));
            let caps =
                [("attn_logit_softcapping", attention.soft_cap), ("final_logit_softcapping", spec.head.soft_cap)];
            keys.extend(caps.into_iter().filter(|&(_, cap)| cap > 0.0).map(|(key, cap)| (key, Entry::Number(cap))));
        }
        "granite" | "granitemoe" => {
            let scales = [
                ("embedding_scale", embedding),
                ("residual_scale", residual),
                ("logit_scale", logit_divisor),
                ("attention.scale", attention.scale),
            ];
            keys.extend(scales.map(|(key, scale)| (key, Entry::Number(scale))));
        }
        "olmo2" => keys.extend(window.map(|window| ("attention.sliding_window", count(window.into())))),
        "phi3" => keys.push(("attention.sliding_window", count(0))),
        "gptneox" => keys.push(("use_parallel_residual", Entry::Flag(spec.blocks[0].is_parallel))),
        _ => {}
    }
    keys.extend(rope_keys(spec));
    let own = keys.into_iter().map(|(key, entry)| (format!("{name}.{key}"), entry));
    [("general.architecture".into(), Entry::Text(name.into()))].into_iter().chain(own).collect()
}

fn expert_keys(spec: &Spec, moe: &MoeSpec) -> Vec<(&'static str, Entry)> {
    let size = moe.experts.intermediate_size();
    let mut keys = vec![
        ("expert_count", count(moe.experts.down.experts)),
        ("expert_used_count", count(moe.top_k)),
        ("expert_feed_forward_length", count(size)),
    ];
    keys.extend(moe.shared.as_ref().map(|shared| match shared.gate {
        Some(_) => ("expert_shared_feed_forward_length", count(shared.mlp.intermediate_size())),
        None => ("expert_shared_count", count(shared.mlp.intermediate_size() / size)),
    }));
    if let Some(router) = &moe.sigmoid {
        let dense = spec.blocks.iter().filter(|block| matches!(block.ffn.operator, OperatorSpec::Mlp(_)));
        keys.extend([
            ("leading_dense_block_count", count(dense.count() as u64)),
            ("expert_gating_func", Entry::Count(SIGMOID_GATING)),
            ("expert_group_count", count(router.groups)),
            ("expert_group_used_count", count(router.top_groups)),
            ("expert_weights_scale", Entry::Number(router.scale)),
            ("expert_weights_norm", Entry::Flag(moe.normalizes_top_k)),
        ]);
    }
    keys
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
        RopeScaling::Yarn { factor, original: length, extra_magnitude, .. } => {
            keys.extend(scaled("yarn", factor).into_iter().chain([original(length)]));
            keys.extend((extra_magnitude as f32 != 1.0).then(|| ("rope.scaling.attn_factor", number(extra_magnitude))));
        }
        RopeScaling::LongRope => {
            keys.extend(rope.long.as_ref().map(|&(length, _)| original(length)));
            keys.push(("rope.scaling.attn_factor", number(rope.magnitude)));
        }
        RopeScaling::None | RopeScaling::Llama3 | RopeScaling::Proportional => {}
    }
    if let Some(growth) = rope.query_growth {
        keys.push(("attention.temperature_scale", number(growth.beta)));
        keys.extend((!matches!(rope.scaling, RopeScaling::Yarn { .. })).then(|| original(growth.period)));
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
