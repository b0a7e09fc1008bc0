//! Which of llama.cpp's architectures computes what a spec does.

use tb_kernels::Activation;

use crate::model::spec::{AttentionSpec, BlockSpec, MlpSpec, MoeSpec, OperatorSpec, RopeScaling, Spec};

/// A model that llama.cpp can run. There, all blocks are alike but for their sliding windows, RoPE and experts.
pub struct Architecture<'a> {
    pub name: &'static str,
    pub attention: &'a AttentionSpec,
    /// The first block's MLP or experts.
    pub mlp: &'a MlpSpec,
    /// The last block's mixture.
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

/// A condition, and what llama.cpp does if that fails.
type Rule = (bool, &'static str);

impl<'a> Architecture<'a> {
    /// The architecture, or what llama.cpp would do otherwise than the model.
    pub fn of(spec: &'a Spec) -> Result<Self, &'static str> {
        let name = match spec.family {
            "llama" | "mistral" | "ministral" | "mixtral" => "llama",
            "ministral3" => "mistral3",
            "qwen2_moe" => "qwen2moe",
            "qwen3_moe" => "qwen3moe",
            "glm4_moe" => "glm4moe",
            "gemma3_text" => "gemma3",
            "gpt_neox" => "gptneox",
            "olmo2" | "olmo3" => "olmo2",
            same @ ("qwen2" | "qwen3" | "phi3" | "gemma2" | "gpt2" | "smollm3" | "granite" | "granitemoe" | "glm4") => {
                same
            }
            "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text" | "deepseek_v3" | "gemma4_text" => {
                return Err("tb-prune cannot lay out its mixers as llama.cpp reads them");
            }
            _ => return Err("it does not have that family"),
        };
        let blocks = spec.blocks.iter().map(parts).collect::<Option<Vec<_>>>().ok_or("it does not have such blocks")?;
        let ((attention, mlp, _), (.., moe)) = (blocks[0], blocks[blocks.len() - 1]);
        let window = blocks.iter().find_map(|own| own.0.sliding_window);
        let mut own = Self { name, attention, mlp, moe, window, ignored_window: None };
        own.ignored_window =
            window.filter(|&size| own.window_period().is_none() && u64::from(size) < spec.context_length);
        let (attentions, mixtures): (Vec<_>, Vec<_>) = blocks.iter().map(|block| (block.0, block.2.is_some())).unzip();
        let rules = [own.ffn_rules(spec, &mixtures), own.attention_rules(spec, &attentions), own.head_rules(spec)];
        rules.concat().into_iter().find(|(holds, _)| !holds).map_or(Ok(own), |(_, why)| Err(why))
    }

    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name)
    }

    fn is_gemma(&self) -> bool {
        self.is(&["gemma2", "gemma3"])
    }

    fn is_classic(&self) -> bool {
        self.is(&["gpt2", "gptneox"])
    }

    /// If it has sliding windows, they are in all blocks but the last of so many.
    fn window_period(&self) -> Option<u64> {
        [("gemma2", 2), ("gemma3", 6), ("olmo2", 4)].into_iter().find(|own| own.0 == self.name).map(|own| own.1)
    }

    /// `mixtures` says for each block whether it has experts.
    fn ffn_rules(&self, spec: &Spec, mixtures: &[bool]) -> Vec<Rule> {
        let has_experts = self.name.ends_with("moe") || spec.family == "mixtral";
        let has_usual_blocks = match self.name {
            "glm4moe" => mixtures.is_sorted() && self.moe.is_some(),
            _ => mixtures.iter().all(|&own| own == has_experts),
        };
        let normalizes = self.moe.map(|moe| moe.normalizes_top_k).filter(|_| self.name != "glm4moe");
        let activations: &[_] = match self.is_gemma() || self.is_classic() {
            true => &[Activation::GeluTanh, Activation::Gelu],
            false => &[Activation::Silu],
        };
        vec![
            (has_usual_blocks, "it has no dense blocks among those with experts"),
            match self.name {
                "qwen2moe" => (normalizes != Some(true), "it never scales the chosen experts' weights to sum to 1"),
                _ => (normalizes != Some(false), "it always scales the chosen experts' weights to sum to 1"),
            },
            (activations.contains(&self.mlp.activation), "it has another activation function"),
            (self.name != "smollm3" || !self.mlp.down.has_bias, "it has no biases in the MLP"),
        ]
    }

    fn attention_rules(&self, spec: &Spec, blocks: &[&AttentionSpec]) -> Vec<Rule> {
        let Self { name, attention, window, .. } = *self;
        // It tells the one Gemma that scales its scores by another width from the number of blocks.
        let is_27b = [("gemma2", 46), ("gemma3", 62)].contains(&(name, blocks.len()));
        let scale =
            (if is_27b { spec.hidden_size / attention.heads } else { attention.head_dim } as f32).sqrt().recip();
        let numbered = || (1..).zip(blocks);
        let has_usual_windows =
            |period| numbered().all(|(number, own)| own.sliding_window == window.filter(|_| number % period != 0));
        let has_scaling = match spec.ropes.first().map(|rope| rope.scaling) {
            None | Some(RopeScaling::None | RopeScaling::Linear(_)) => true,
            Some(RopeScaling::Llama3) => name == "llama",
            Some(RopeScaling::Yarn { has_usual_ramp, .. }) => has_usual_ramp && !self.is_gemma(),
            Some(RopeScaling::LongRope) => name == "phi3",
            Some(RopeScaling::Proportional) => name == "gemma4",
        };
        let has_usual_local =
            spec.ropes.iter().skip(1).all(|local| {
                local.scaling == RopeScaling::None && (self.is_gemma() || local.base == spec.ropes[0].base)
            });
        let has_any_biases = self.is(&["llama", "qwen2", "qwen2moe", "granite", "granitemoe", "glm4", "glm4moe"]);
        vec![
            (
                name.starts_with("granite") || blocks.iter().all(|own| own.scale == scale),
                "it scales attention's scores otherwise",
            ),
            (has_scaling && has_usual_local, "it does not have this scaling of RoPE"),
            (
                name != "smollm3" || numbered().all(|(number, own)| own.rope.is_some() == (number % 4 != 0)),
                "it leaves RoPE out of every fourth block, and of no other",
            ),
            (self.window_period().is_none_or(has_usual_windows), "it has sliding windows in other blocks"),
            (name != "gemma2" || (attention.soft_cap > 0.0 && spec.head.soft_cap > 0.0), "it always has soft caps"),
            (has_any_biases || attention.qkv.has_bias == self.is_classic(), "it has other biases in attention"),
            (
                !self.is(&["qwen2", "qwen2moe", "phi3", "olmo2", "glm4"])
                    || attention.query_width() == spec.hidden_size,
                "it needs the heads together to be as wide as the residual stream",
            ),
        ]
    }

    fn head_rules(&self, spec: &Spec) -> Vec<Rule> {
        vec![
            (self.name != "gemma2" || spec.is_tied(), "it always ties the LM head to the token table"),
            (
                !self.is(&["gptneox", "olmo2", "qwen2moe"]) || !spec.is_tied(),
                "it never ties the LM head to the token table",
            ),
        ]
    }
}
