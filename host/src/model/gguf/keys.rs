//! The keys of an architecture, and the tables by which llama.cpp scales RoPE.

use tb_kernels::ops::CausalConv;

use super::architecture::{Architecture, attention_interval, attention_of, dense_mlp_of};
use crate::formats::gguf::Entry;
use crate::model::spec::{
    AttentionSpec, DeltaNetSpec, LatentSpec, MoeSpec, Multipliers, NormKind, OperatorSpec, RopeScaling, Spec,
};

/// llama.cpp's number for a router of sigmoids.
const SIGMOID_GATING: u32 = 2;

fn count(count: u64) -> Entry {
    Entry::Count(count as u32)
}

pub fn metadata(spec: &Spec, architecture: &Architecture) -> Vec<(String, Entry)> {
    let Architecture { name, attention, latent, delta_net, mlp, moe, window, ignored_window } = *architecture;
    let (norm, Multipliers { embedding, residual, logit_divisor }) = (&spec.head.norm, spec.multipliers);
    let epsilon =
        if norm.kind == NormKind::Layer { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
    let mut keys = vec![
        ("block_count", count(spec.depth())),
        ("context_length", count(ignored_window.map_or(spec.context_length, u64::from))),
        ("embedding_length", count(spec.hidden_size)),
        ("feed_forward_length", count(mlp.intermediate_size())),
        ("vocab_size", count(spec.vocab_size)),
        (epsilon, Entry::Number(norm.epsilon * residual.powi(2))),
    ];
    keys.extend(moe.into_iter().flat_map(|moe| expert_keys(spec, moe)));
    keys.extend(attention.into_iter().flat_map(|own| head_keys([own.heads, own.kv_heads, own.head_dim, own.head_dim])));
    keys.extend(latent.into_iter().flat_map(|own| latent_keys(spec, own)));
    keys.extend(delta_net.into_iter().flat_map(|own| delta_keys(spec, own)));
    let (soft_cap, scale) = attention.map_or((0.0, 0.0), |own| (own.soft_cap, own.scale));
    match name {
        "gemma2" | "gemma3" | "gemma4" => {
            keys.push(("attention.sliding_window", count(window.map_or(spec.context_length, u64::from))));
            let caps = [("attn_logit_softcapping", soft_cap), ("final_logit_softcapping", spec.head.soft_cap)];
            keys.extend(caps.into_iter().filter(|&(_, cap)| cap > 0.0).map(|(key, cap)| (key, Entry::Number(cap))));
        }
        "granite" | "granitemoe" => {
            let scales = [
                ("embedding_scale", embedding),
                ("residual_scale", residual),
                ("logit_scale", logit_divisor),
                ("attention.scale", scale),
            ];
            keys.extend(scales.map(|(key, scale)| (key, Entry::Number(scale))));
        }
        "olmo2" => keys.extend(window.map(|window| ("attention.sliding_window", count(window.into())))),
        "phi3" => keys.push(("attention.sliding_window", count(0))),
        "gptneox" => keys.push(("use_parallel_residual", Entry::Flag(spec.blocks[0].is_parallel))),
        _ => {}
    }
    keys.extend(rope_keys(spec, latent.is_some()));
    if name == "gemma4" {
        let by_block = gemma4_keys(spec);
        keys.retain(|(key, _)| by_block.iter().all(|(other, _)| other != key));
        keys.extend(by_block);
    }
    let own = keys.into_iter().map(|(key, entry)| (format!("{name}.{key}"), entry));
    [("general.architecture".into(), Entry::Text(name.into()))].into_iter().chain(own).collect()
}

fn head_keys(sizes: [u64; 4]) -> impl Iterator<Item = (&'static str, Entry)> {
    let keys = ["attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.value_length"];
    keys.into_iter().zip(sizes.map(count))
}

/// These make llama.cpp expand the latents before it caches them. To absorb the expansion it needs that layer transposed,
/// which would round it twice.
fn latent_keys(spec: &Spec, own: &LatentSpec) -> Vec<(&'static str, Entry)> {
    let mut keys = Vec::from_iter(head_keys([own.heads, own.heads, own.head_dim(), own.value_dim]));
    keys.push(("attention.kv_lora_rank", count(own.kv_up.inputs)));
    keys.extend(own.query_up.as_ref().map(|up| ("attention.q_lora_rank", count(up.1.inputs))));
    if let Some(RopeScaling::Yarn { factor, .. }) = spec.ropes.first().map(|rope| rope.scaling) {
        let growth = (f64::from(own.scale) * (own.head_dim() as f64).sqrt()).sqrt();
        keys.push(("rope.scaling.yarn_log_multiplier", Entry::Number(((growth - 1.0) / factor.ln().max(1e-9)) as f32)));
    }
    keys
}

fn delta_keys(spec: &Spec, DeltaNetSpec { heads, interleaves_heads, .. }: &DeltaNetSpec) -> Vec<(&'static str, Entry)> {
    let mut keys = vec![
        ("ssm.conv_kernel", count(CausalConv::TAPS as u64)),
        ("ssm.inner_size", count(heads.value_width())),
        ("ssm.state_size", Entry::Count(heads.key_dim)),
        ("ssm.time_step_rank", Entry::Count(heads.value_heads)),
        ("ssm.group_count", Entry::Count(heads.key_heads)),
        ("full_attention_interval", count(attention_interval(spec) as u64)),
    ];
    // Qwen3.5 deals the pairs of RoPE to three axes of a position, which in text are all the same.
    let pairs = spec.ropes[0].frequencies.len() as i32;
    let sections = vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
    keys.extend((!interleaves_heads).then_some(("rope.dimension_sections", Entry::Integers(sections))));
    keys
}

/// The keys that differ between Gemma 4's blocks.
fn gemma4_keys(spec: &Spec) -> Vec<(&'static str, Entry)> {
    let attentions = || spec.blocks.iter().filter_map(attention_of);
    let is_local = |own: &AttentionSpec| own.sliding_window.is_some();
    let local = attentions().find(|own| is_local(own)).map_or(0, |own| own.head_dim);
    let inner = spec.blocks.iter().filter_map(dense_mlp_of).map(|own| own.intermediate_size() as i32);
    vec![
        ("feed_forward_length", Entry::Integers(inner.collect())),
        ("attention.head_count_kv", Entry::Integers(attentions().map(|own| own.kv_heads as i32).collect())),
        ("attention.sliding_window_pattern", Entry::Flags(attentions().map(is_local).collect())),
        ("attention.shared_kv_layers", count(spec.blocks.iter().filter_map(|own| own.kv_lender()).count() as u64)),
        ("attention.key_length_swa", count(local)),
        ("attention.value_length_swa", count(local)),
        ("rope.dimension_count_swa", count(local)),
        ("embedding_length_per_layer_input", count(spec.embedding.per_layer.as_ref().map_or(0, |own| own.norm.size))),
    ]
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

/// With `has_latents`, another key gives YaRN's magnitude.
fn rope_keys(spec: &Spec, has_latents: bool) -> Vec<(&'static str, Entry)> {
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
            keys.extend(
                (extra_magnitude as f32 != 1.0 && !has_latents)
                    .then(|| ("rope.scaling.attn_factor", number(extra_magnitude))),
            );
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
        let factor = |(pair, scaled_one): (usize, &f64)| {
            rope.base.powf(-(pair as f64) / scaled.len() as f64) / scaled_one.max(1e-36)
        };
        (format!("{name}.weight"), scaled.iter().enumerate().map(|own| factor(own) as f32).collect())
    };
    match (rope.scaling, &rope.long) {
        (RopeScaling::Llama3 | RopeScaling::Proportional, _) => vec![table("rope_freqs", &rope.frequencies)],
        (_, Some((_, long))) => vec![table("rope_factors_long", long), table("rope_factors_short", &rope.frequencies)],
        _ => Vec::new(),
    }
}
