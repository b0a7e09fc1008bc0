//! Which of llama.cpp's architectures computes what a spec does.

use tb_kernels::Activation;

use crate::model::spec::{
    AttentionSpec, BlockSpec, DeltaNetSpec, LatentSpec, MlpSpec, MoeSpec, OperatorSpec, RopeScaling, Spec,
};

/// A model that llama.cpp can run. There, all blocks are alike but for their kind of mixer, their RoPE and their experts.
pub struct Architecture<'a> {
    pub name: &'static str,
    /// The last block's mixer of each kind.
    pub attention: Option<&'a AttentionSpec>,
    pub latent: Option<&'a LatentSpec>,
    pub delta_net: Option<&'a DeltaNetSpec>,
    /// The first block's MLP or experts.
    pub mlp: &'a MlpSpec,
    /// The last block's mixture.
    pub moe: Option<&'a MoeSpec>,
    /// The model's sliding window, if it has one.
    pub window: Option<u32>,
    /// That window, if llama.cpp would not apply it within the model's context.
    pub ignored_window: Option<u32>,
}

/// A block's attention, if it is of the plain kind.
pub fn attention_of(block: &BlockSpec) -> Option<&AttentionSpec> {
    if let OperatorSpec::Attention(own) = &block.mixer.operator { Some(own) } else { None }
}

/// A block's mixture.
pub fn moe_of(block: &BlockSpec) -> Option<&MoeSpec> {
    if let OperatorSpec::Moe(own) = &block.ffn.operator { Some(own) } else { None }
}

/// A block's dense MLP, unless that is a shared expert.
pub fn dense_mlp_of(block: &BlockSpec) -> Option<&MlpSpec> {
    if let OperatorSpec::Mlp(own) = &block.ffn.operator {
        Some(own)
    } else {
        Some(&moe_of(block)?.beside.as_ref()?.mlp)
    }
}

/// The blocks from one with full attention to the next, in a model that has DeltaNets between them.
pub fn attention_interval(spec: &Spec) -> usize {
    1 + spec.blocks.iter().take_while(|block| attention_of(block).is_none()).count()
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
            "qwen3_next" => "qwen3next",
            "qwen3_5_text" => "qwen35",
            "qwen3_5_moe_text" => "qwen35moe",
            "deepseek_v3" => "deepseek2",
            "gemma4_text" => "gemma4",
            _ => return Err("it does not have that family"),
        };
        let (first, attentions) = (&spec.blocks[0], Vec::from_iter(spec.blocks.iter().filter_map(attention_of)));
        let mlp =
            dense_mlp_of(first).or(moe_of(first).map(|moe| &moe.experts)).ok_or("it does not have such blocks")?;
        let (moe, window) = (spec.blocks.last().and_then(moe_of), attentions.iter().find_map(|own| own.sliding_window));
        let attention = attentions.last().copied();
        let mut own = Self { name, attention, latent: None, delta_net: None, mlp, moe, window, ignored_window: None };
        for block in &spec.blocks {
            match &block.mixer.operator {
                OperatorSpec::Latent(latent) => own.latent = Some(latent),
                OperatorSpec::DeltaNet(delta_net) => own.delta_net = Some(delta_net),
                _ => {}
            }
        }
        let has_windows = own.window_period().is_some() || name == "gemma4";
        own.ignored_window = window.filter(|&size| !has_windows && u64::from(size) < spec.context_length);
        let mixtures = Vec::from_iter(spec.blocks.iter().map(|block| moe_of(block).is_some()));
        let rules = [
            own.ffn_rules(spec, &mixtures),
            own.attention_rules(spec, &attentions),
            own.mixer_rules(spec),
            own.head_rules(spec),
        ];
        rules.concat().into_iter().find(|(holds, _)| !holds).map_or(Ok(own), |(_, why)| Err(why))
    }

    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name)
    }

    fn is_gemma(&self) -> bool {
        self.name.starts_with("gemma")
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
        let has_experts = self.name.ends_with("moe") || ["mixtral", "qwen3_next"].contains(&spec.family);
        let has_usual_blocks = match self.name {
            "glm4moe" | "deepseek2" => mixtures.is_sorted() && self.moe.is_some(),
            "gemma4" => true,
            _ => mixtures.iter().all(|&own| own == has_experts),
        };
        let normalizes = self.moe.map(|moe| moe.normalizes_top_k).filter(|_| !self.is(&["glm4moe", "deepseek2"]));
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
        let Self { name, attention: Some(attention), window, .. } = *self else { return Vec::new() };
        // It tells the one Gemma that scales its scores by another width from the number of blocks.
        let is_27b = [("gemma2", 46), ("gemma3", 62)].contains(&(name, blocks.len()));
        let scale =
            (if is_27b { spec.hidden_size / attention.heads } else { attention.head_dim } as f32).sqrt().recip();
        let numbered = || (1..).zip(blocks);
        let has_usual_windows =
            |period| numbered().all(|(number, own)| own.sliding_window == window.filter(|_| number % period != 0));
        let has_usual_local =
            spec.ropes.iter().skip(1).all(|local| {
                local.scaling == RopeScaling::None && (self.is_gemma() || local.base == spec.ropes[0].base)
            });
        let has_any_biases = self.is(&["llama", "qwen2", "qwen2moe", "granite", "granitemoe", "glm4", "glm4moe"]);
        vec![
            (
                name.starts_with("granite") || name == "gemma4" || blocks.iter().all(|own| own.scale == scale),
                "it scales attention's scores otherwise",
            ),
            (has_usual_local, "it does not have this scaling of RoPE"),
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

    fn mixer_rules(&self, spec: &Spec) -> Vec<Rule> {
        let (name, scaling) = (self.name, spec.ropes.first().map_or(RopeScaling::None, |rope| rope.scaling));
        let has_scaling = match scaling {
            RopeScaling::None | RopeScaling::Linear(_) => name != "gemma4",
            RopeScaling::Llama3 => name == "llama",
            RopeScaling::Yarn { has_usual_ramp, .. } => {
                has_usual_ramp && !self.is_gemma() && (self.latent.is_none() || spec.ropes[0].magnitude == 1.0)
            }
            RopeScaling::LongRope => name == "phi3",
            RopeScaling::Proportional => name == "gemma4",
        };
        let mut rules = vec![(has_scaling, "it does not have this scaling of RoPE")];
        if name == "qwen3next" || name.starts_with("qwen35") {
            let (interval, heads) = (attention_interval(spec), self.delta_net.map(|own| own.heads));
            let is_periodic =
                (1..).zip(&spec.blocks).all(|(number, own)| attention_of(own).is_some() == (number % interval == 0));
            rules.extend([
                (
                    name == "qwen3next"
                        || heads.is_some_and(|own| own.group() == 1 || own.value_dim.is_multiple_of(32)),
                    "it reorders the heads of a DeltaNet, which must be whole blocks of 32 weights",
                ),
                (is_periodic && self.attention.is_some(), "it has full attention at even intervals"),
                (
                    heads.is_some_and(|own| own.key_dim == own.value_dim),
                    "its DeltaNets have keys as wide as their values",
                ),
            ]);
        }
        if let Some(latent) = self.latent {
            // It tells the models whose queries have no latent from their number of blocks.
            let is_lite = [26, 27].contains(&spec.depth());
            rules.extend([
                (latent.interleaves_rope, "its RoPE always turns neighbours"),
                (latent.query_up.is_none() == is_lite, "queries have a latent unless there are 26 or 27 blocks"),
                (
                    latent.kv_norm.epsilon == spec.head.norm.epsilon,
                    "it gives the norms of latents the config's epsilon",
                ),
            ]);
        }
        if name == "gemma4" {
            // The last two blocks that have keys and values lend them, the one with a sliding window first.
            let owners = spec.blocks.iter().take_while(|own| own.kv_lender().is_none()).count();
            let has_usual_lender = |block: &BlockSpec| {
                let back = 1 + usize::from(attention_of(block).is_some_and(|own| own.sliding_window.is_some()));
                block.kv_lender().is_none_or(|index| index + back == owners)
            };
            rules.extend([
                (spec.blocks.iter().all(has_usual_lender), "it shares the keys and values of other blocks"),
                (self.window.is_some(), "it always has sliding windows"),
            ]);
        }
        rules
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
