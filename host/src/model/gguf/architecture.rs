//! Which of llama.cpp's architectures computes what a spec does.

use tb_kernels::Activation;

use crate::model::spec::{AttentionSpec, BlockSpec, MlpSpec, MoeSpec, OperatorSpec, RopeScaling, Spec};

/// A model that llama.cpp can run. There, all blocks are alike but for their sliding windows.
pub struct Architecture<'a> {
    pub name: &'static str,
    pub attention: &'a AttentionSpec,
    pub mlp: &'a MlpSpec,
    pub moe: Option<&'a MoeSpec>,
    /// The model's sliding window, if it has one.
    pub window: Option<u32>,
    /// That window, if llama.cpp would not apply it within the model's context.
    pub ignored_window: Option<u32>,
}

/// A block's attention, its MLP or experts, and its mixture.
pub fn parts(block: &BlockSpec) -> Option<(&AttentionSpec, &MlpSpec, Option<&MoeSpec>)> {
    match (&block.mixer.operator, &block.ffn.operator) {
        (OperatorSpec::Attention(attention), OperatorSpec::Mlp(mlp)) => Some((attention, mlp, None)),
        (OperatorSpec::Attention(attention), OperatorSpec::Moe(moe)) => Some((attention, &moe.experts, Some(moe))),
        _ => None,
    }
}

impl<'a> Architecture<'a> {
    /// The architecture, or what llama.cpp would do otherwise than the model.
    pub fn of(spec: &'a Spec) -> Result<Self, &'static str> {
        let name = match spec.family {
            "llama" | "mistral" | "mixtral" => "llama",
            "qwen3_moe" => "qwen3moe",
            "gemma3_text" => "gemma3",
            "gpt_neox" => "gptneox",
            same @ ("qwen2" | "qwen3" | "phi3" | "gemma2" | "gpt2") => same,
            _ => return Err("it does not have that family"),
        };
        let blocks = spec.blocks.iter().map(parts).collect::<Option<Vec<_>>>().ok_or("it does not have such blocks")?;
        let (attention, mlp, moe) = blocks[0];
        let (is, window) = (|names: &[&str]| names.contains(&name), blocks.iter().find_map(|own| own.0.sliding_window));
        let (is_gemma, is_classic) = (is(&["gemma2", "gemma3"]), is(&["gpt2", "gptneox"]));

        // It tells the one Gemma that scales its scores by another width from the number of blocks.
        let is_27b = [("gemma2", 46), ("gemma3", 62)].contains(&(name, blocks.len()));
        let scale =
            (if is_27b { spec.hidden_size / attention.heads } else { attention.head_dim } as f32).sqrt().recip();
        let period = if name == "gemma2" { 2 } else { 6 };
        let has_usual_windows =
            (1..).zip(&blocks).all(|(number, own)| own.0.sliding_window == window.filter(|_| number % period != 0));
        let activations: &[_] =
            if is_gemma || is_classic { &[Activation::GeluTanh, Activation::Gelu] } else { &[Activation::Silu] };
        let has_rope = match spec.ropes.first().map(|rope| rope.scaling) {
            None | Some(RopeScaling::None | RopeScaling::Linear(_)) => true,
            Some(RopeScaling::Llama3) => name == "llama",
            Some(RopeScaling::Yarn { is_usual, .. }) => is_usual && !is_gemma,
            Some(RopeScaling::LongRope) => name == "phi3",
        };
        let rules = [
            (
                blocks.iter().all(|own| own.2.is_some() == (name == "qwen3moe" || spec.family == "mixtral")),
                "it has no dense blocks among those with experts",
            ),
            (moe.is_none_or(|moe| moe.normalizes_top_k), "it always scales the chosen experts' weights to sum to 1"),
            (blocks.iter().all(|own| own.0.scale == scale), "it scales attention's scores otherwise"),
            (activations.contains(&mlp.activation), "it has another activation function"),
            (
                has_rope && spec.ropes.iter().skip(1).all(|rope| rope.scaling == RopeScaling::None),
                "it does not have this scaling of RoPE",
            ),
            (!is_gemma || has_usual_windows, "it has sliding windows in other blocks"),
            (name != "gemma2" || (attention.soft_cap > 0.0 && spec.head.soft_cap > 0.0), "it always has soft caps"),
            (name != "gemma2" || spec.is_tied(), "it always ties the LM head to the token table"),
            (name != "gptneox" || !spec.is_tied(), "it never ties the LM head to the token table"),
            (is(&["llama", "qwen2"]) || attention.qkv.has_bias == is_classic, "it has other biases in attention"),
            (
                !is(&["qwen2", "phi3"]) || attention.query_width() == spec.hidden_size,
                "it needs the heads together to be as wide as the residual stream",
            ),
        ];
        if let Some((_, why)) = rules.into_iter().find(|(holds, _)| !holds) {
            return Err(why);
        }
        let ignored_window = window.filter(|&window| !is_gemma && u64::from(window) < spec.context_length);
        Ok(Self { name, attention, mlp, moe, window, ignored_window })
    }
}
