//! llama.cpp's name for each tensor, and the order that it wants the rows in.

use super::architecture::{Architecture, dense_mlp_of, moe_of};
use crate::formats::gguf::{Placement, RowOrder};
use crate::model::spec::{
    AttentionSpec, DeltaNetSpec, LatentSpec, MoeSpec, NormKind, NormSpec, OperatorSpec, ProjectionSpec, Spec, TailSpec,
    bias_name,
};

pub fn placements(spec: &Spec, architecture: &Architecture) -> Vec<Placement> {
    let mut all = Placements { list: Vec::new(), prefix: String::new() };
    all.add(&spec.embedding.name, "token_embd", false);
    if !spec.is_tied() {
        all.add(&spec.head.name, "output", false);
    }
    if let Some(table) = &spec.embedding.positions {
        all.add(&table.name, "position_embd", true);
    }
    if let Some(own) = &spec.embedding.per_layer {
        all.add(&own.table.0, "per_layer_token_embd", false);
        all.add(&own.projection, "per_layer_model_proj", false);
        all.norm(Some(&own.norm), "per_layer_proj_norm");
    }
    all.norm(Some(&spec.head.norm), "output_norm");
    // In these, llama.cpp's RoPE turns neighbours, and the model's does not.
    let reorders_heads = architecture.is(&["llama", "mistral3", "smollm3", "granite", "granitemoe"]);
    let names_ffn_norm_by_place = architecture.name == "glm4moe" || architecture.delta_net.is_some();
    for (index, block) in spec.blocks.iter().enumerate() {
        all.prefix = format!("blk.{index}.");
        all.norm(block.mixer.norm.as_ref(), "attn_norm");
        match &block.mixer.operator {
            OperatorSpec::Attention(own) => all.attention(own, reorders_heads),
            OperatorSpec::Latent(own) => all.latent(own),
            OperatorSpec::DeltaNet(own) => all.delta_net(own),
            OperatorSpec::Mlp(_) | OperatorSpec::Moe(_) => {}
        }
        all.norm(block.mixer.post_norm.as_ref(), "post_attention_norm");
        all.norm(block.ffn.norm.as_ref(), if names_ffn_norm_by_place { "post_attention_norm" } else { "ffn_norm" });
        moe_of(block).into_iter().for_each(|moe| all.mixture(moe));
        if let Some(mlp) = dense_mlp_of(block) {
            all.layers(&mlp.gate_up, &[plain("ffn_gate"), plain("ffn_up")][2 - mlp.gate_up.layers().len()..]);
            all.layers(&mlp.down, &[plain("ffn_down")]);
        }
        all.norm(block.ffn.post_norm.as_ref(), "post_ffw_norm");
        block.ffn.tail.iter().for_each(|tail| all.tail(tail));
    }
    all.list
}

fn plain(name: &str) -> (&str, RowOrder) {
    (name, RowOrder::Same)
}

struct Placements {
    list: Vec<Placement>,
    /// What the targets' names start with.
    prefix: String,
}

impl Placements {
    /// Places a weight, a bias or a scale in the tensor of that kind of one of llama.cpp's modules.
    fn add(&mut self, name: &str, module: &str, needs_f32: bool) -> &mut Placement {
        let kind = ["bias", "scale"].into_iter().find(|kind| name.ends_with(kind)).unwrap_or("weight");
        let (target, index) = (format!("{}{module}.{kind}", self.prefix), self.list.len());
        self.list.push(Placement { name: name.into(), targets: vec![target], needs_f32, ..Placement::default() });
        &mut self.list[index]
    }

    fn norm(&mut self, norm: Option<&NormSpec>, module: &str) {
        let Some(norm) = norm else { return };
        self.add(&norm.name, module, true).adds_one = norm.kind == NormKind::RmsZeroCentered;
        if norm.kind == NormKind::Layer {
            self.add(&bias_name(&norm.name), module, true);
        }
    }

    fn layers(&mut self, projection: &ProjectionSpec, modules: &[(&str, RowOrder)]) {
        for (layers, needs_f32) in [(projection.layers(), false), (projection.bias_layers(), true)] {
            for (layer, &(module, order)) in layers.iter().zip(modules) {
                self.add(&layer.name, module, needs_f32).order = order;
            }
        }
    }

    fn attention(&mut self, own: &AttentionSpec, reorders_heads: bool) {
        let rotary = if reorders_heads { RowOrder::Rotary(own.head_dim) } else { RowOrder::Same };
        let by_kind = RowOrder::Dealt { run: own.head_dim, parts: 3, kept: 0 };
        match own.qkv.layers().len() == 1 && own.qkv.outputs == own.qkv_width() {
            true => {
                self.layers(&own.qkv, &[("attn_qkv", if own.interleaves_heads { by_kind } else { RowOrder::Same })])
            }
            false => self.layers(&own.qkv, &[("attn_q", rotary), ("attn_k", rotary), plain("attn_v")]),
        }
        own.norms.iter().zip(["attn_q_norm", "attn_k_norm"]).for_each(|(norm, name)| self.norm(Some(norm), name));
        self.layers(&own.out, &[plain("attn_output")]);
    }

    fn latent(&mut self, own: &LatentSpec) {
        self.layers(
            &own.down,
            &[plain(if own.query_up.is_some() { "attn_q_a" } else { "attn_q" }), plain("attn_kv_a_mqa")],
        );
        if let Some((norm, up)) = own.query_up.as_deref() {
            self.norm(Some(norm), "attn_q_a_norm");
            self.layers(up, &[plain("attn_q_b")]);
        }
        self.norm(Some(&own.kv_norm), "attn_kv_a_norm");
        self.layers(&own.kv_up, &[plain("attn_kv_b")]);
        self.layers(&own.out, &[plain("attn_output")]);
    }

    /// In Qwen3.5, llama.cpp has the first value head of every key, then the second of each, and so on.
    fn delta_net(&mut self, own: &DeltaNetSpec) {
        let (parts, width, keys) = (own.heads.group().into(), own.heads.value_dim.into(), 2 * own.heads.key_width());
        let is_dealt = !own.interleaves_heads && parts > 1;
        let order = |run, kept| if is_dealt { RowOrder::Dealt { run, parts, kept } } else { RowOrder::Same };
        let (inputs, gates): (&[_], &[_]) = match own.interleaves_heads {
            true => (&[plain("ssm_in")], &["ssm_ba"]),
            false => (&[("attn_qkv", order(width, keys)), ("attn_gate", order(width, 0))], &["ssm_beta", "ssm_alpha"]),
        };
        self.layers(&own.input, inputs);
        own.gates.iter().zip(gates).for_each(|(name, module)| self.add(name, module, false).order = order(1, 0));
        self.add(&own.convolution, "ssm_conv1d", true).order = order(width, keys);
        self.add(&own.rate_bias, "ssm_dt", true).order = order(1, 0);
        let (targets, rates) = (vec![format!("{}ssm_a", self.prefix)], self.add(&own.log_rates, "", true));
        (rates.targets, rates.order, rates.is_log_rate) = (targets, order(1, 0), true);
        self.norm(Some(&own.norm), "ssm_norm");
        let input_heads = is_dealt.then(|| (own.heads.value_heads.into(), order(1, 0)));
        own.out.layers().iter().for_each(|layer| self.add(&layer.name, "ssm_out", false).input_heads = input_heads);
    }

    fn tail(&mut self, own: &TailSpec) {
        if let Some(input) = &own.input {
            self.add(&input.gate, "inp_gate", false);
            self.add(&input.down, "proj", false);
            self.norm(Some(&input.norm), "post_norm");
        }
        self.add(&own.scalar, "layer_output_scale", true);
    }

    fn mixture(&mut self, moe: &MoeSpec) {
        if let Some(own) = &moe.beside {
            let modules = ["ffn_norm", "pre_ffw_norm_2", "ffn_gate_inp", "post_ffw_norm_1", "post_ffw_norm_2"];
            own.input_norms
                .iter()
                .chain(&own.output_norms)
                .zip(modules)
                .for_each(|(norm, name)| self.norm(Some(norm), name));
        }
        moe.expert_scales.iter().for_each(|name| _ = self.add(name, "ffn_down_exps", true));
        self.add(&moe.router, "ffn_gate_inp", true);
        if let Some(router) = &moe.sigmoid {
            self.add(&router.selection_bias, "exp_probs_b", true);
        }
        if let Some(gate) = moe.shared_gate() {
            self.add(gate, "ffn_gate_inp_shexp", true);
        }
        if let Some(shared) = &moe.shared {
            self.layers(&shared.mlp.gate_up, &[plain("ffn_gate_shexp"), plain("ffn_up_shexp")]);
            self.layers(&shared.mlp.down, &[plain("ffn_down_shexp")]);
        }
        self.experts(&moe.experts.gate_up, &["ffn_gate_exps", "ffn_up_exps"]);
        self.experts(&moe.experts.down, &["ffn_down_exps"]);
    }

    /// llama.cpp stacks the experts of each layer. A checkpoint has a tensor for each expert and layer, or one for all.
    fn experts(&mut self, projection: &ProjectionSpec, modules: &[&str]) {
        let (layers, parts) = (projection.layers(), modules.len() as u64);
        let targets = Vec::from_iter(modules.iter().map(|module| format!("{}{module}.weight", self.prefix)));
        for (layer, module) in layers.iter().zip(modules.iter().cycle()) {
            let placement = self.add(&layer.name, module, false);
            placement.experts = Some(projection.experts);
            if layers.len() == 1 {
                placement.targets = targets.clone();
                placement.order = RowOrder::Dealt { run: projection.outputs / parts, parts, kept: 0 };
            }
        }
    }
}
