//! llama.cpp's name for each tensor, and the order that it wants the rows in.

use super::architecture::{Architecture, parts};
use crate::formats::gguf::{Placement, RowOrder};
use crate::model::spec::{MoeSpec, NormKind, NormSpec, ProjectionSpec, Spec, bias_name};

pub fn placements(spec: &Spec, architecture: &Architecture) -> Vec<Placement> {
    let mut all = Placements { list: Vec::new(), prefix: String::new() };
    all.add(&spec.embedding.name, "token_embd", false);
    if !spec.is_tied() {
        all.add(&spec.head.name, "output", false);
    }
    if let Some(table) = &spec.embedding.positions {
        all.add(&table.name, "position_embd", true);
    }
    all.norm(Some(&spec.head.norm), "output_norm");
    // In these, llama.cpp's RoPE turns neighbours, and the model's does not.
    let reorders_heads = architecture.is(&["llama", "mistral3", "smollm3", "granite", "granitemoe"]);
    for (index, block) in spec.blocks.iter().enumerate() {
        let Some((attention, mlp, moe)) = parts(block) else { continue };
        all.prefix = format!("blk.{index}.");
        let rotary = if reorders_heads { RowOrder::Rotary(attention.head_dim) } else { RowOrder::Same };
        let by_kind = RowOrder::Dealt { run: attention.head_dim, parts: 3 };
        all.norm(block.mixer.norm.as_ref(), "attn_norm");
        match attention.qkv.layers().len() {
            1 if attention.interleaves_heads => all.layers(&attention.qkv, &[("attn_qkv", by_kind)]),
            1 => all.layers(&attention.qkv, &[plain("attn_qkv")]),
            _ => all.layers(&attention.qkv, &[("attn_q", rotary), ("attn_k", rotary), plain("attn_v")]),
        }
        for (norm, name) in attention.norms.iter().zip(["attn_q_norm", "attn_k_norm"]) {
            all.norm(Some(norm), name);
        }
        all.layers(&attention.out, &[plain("attn_output")]);
        all.norm(block.mixer.post_norm.as_ref(), "post_attention_norm");
        all.norm(
            block.ffn.norm.as_ref(),
            if architecture.name == "glm4moe" { "post_attention_norm" } else { "ffn_norm" },
        );
        if let Some(moe) = moe {
            all.mixture(moe);
        } else {
            all.layers(&mlp.gate_up, &[plain("ffn_gate"), plain("ffn_up")][2 - mlp.gate_up.layers().len()..]);
            all.layers(&mlp.down, &[plain("ffn_down")]);
        }
        all.norm(block.ffn.post_norm.as_ref(), "post_ffw_norm");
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
    /// Places a weight or a bias in the tensor of that kind of one of llama.cpp's modules.
    fn add(&mut self, name: &str, module: &str, needs_f32: bool) -> &mut Placement {
        let target = format!("{}{module}.{}", self.prefix, if name.ends_with("bias") { "bias" } else { "weight" });
        let index = self.list.len();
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

    fn mixture(&mut self, moe: &MoeSpec) {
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
                placement.order = RowOrder::Dealt { run: projection.outputs / parts, parts };
            }
        }
    }
}
