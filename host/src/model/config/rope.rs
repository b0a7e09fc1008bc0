//! The RoPE settings of a config, with its variants for longer contexts.

use std::f64::consts::TAU;

use super::fields::{Fields, Parsed, unsupported};
use crate::model::spec::{QueryGrowth, RopeScaling, RopeSpec};

impl RopeSpec {
    /// The variant of full attention, and then that of sliding windows if they have their own. Each has a head's width.
    pub(super) fn parse(config: &Fields, head_dims: [u64; 2], context: u64) -> Parsed<Vec<Self>> {
        let (parameters, has_local) = (config.inner("rope_parameters")?, config.knows("rope_local_base_freq"));
        let (key, global) = match config.get("rope_scaling") {
            Some(_) => ("rope_scaling", config.inner("rope_scaling")?),
            None if has_local => {
                // Versions of transformers differ on the blocks that a scaling for no kind of block is meant for.
                parameters.get("full_attention").map_or_else(|| parameters.only("rope_type", "default"), |_| Ok(()))?;
                ("rope_parameters", parameters.inner("full_attention")?)
            }
            None => ("rope_parameters", config.inner("rope_parameters")?),
        };
        let local = has_local.then(|| parameters.inner("sliding_attention")).transpose()?;
        let kinds = [(global, "rope_theta")].into_iter().chain(local.map(|local| (local, "rope_local_base_freq")));
        kinds
            .zip(head_dims)
            .map(|((own, base), head_dim)| {
                Self::of_kind(key, &own, config, config.number(base, Some(1e4))?, head_dim, context)
            })
            .collect()
    }

    /// One variant, from the object `own` that stands under `key` in the config.
    fn of_kind(key: &str, own: &Fields, config: &Fields, usual_base: f64, head_dim: u64, context: u64) -> Parsed<Self> {
        const SHARE: &str = "partial_rotary_factor";
        const ORIGINAL: &str = "original_max_position_embeddings";
        if own.get("rope_type").is_some_and(|kind| kind == "proportional") {
            let (base, factor) = (own.number("rope_theta", Some(usual_base))?, own.number("factor", Some(1.0))?);
            let (pairs, turning) = (head_dim / 2, (own.number(SHARE, Some(1.0))? * head_dim as f64) as u64 / 2);
            let frequency = |pair| if pair < turning { base.powf(-(pair as f64) / pairs as f64) / factor } else { 0.0 };
            let (frequencies, scaling) = ((0..pairs).map(frequency).collect(), RopeScaling::Proportional);
            return Ok(Self { frequencies, long: None, magnitude: 1.0, base, scaling, query_growth: None });
        }
        [config, own].iter().filter(|_| !config.knows(SHARE)).try_for_each(|fields| fields.only(SHARE, 1))?;
        let turning = (head_dim as f64 * own.number(SHARE, Some(config.number(SHARE, Some(1.0))?))?) as u64;
        if !turning.is_multiple_of(2) || !(2..=head_dim).contains(&turning) {
            return Err(
                format!("{} must turn an even number of a head's {head_dim} channels", config.name(SHARE)).into()
            );
        }
        let (base, pairs) = (own.number("rope_theta", Some(usual_base))?, turning / 2);
        let plain = |pair: u64| base.powf(-(pair as f64) / pairs as f64);
        let original = || config.number(ORIGINAL, Some(own.number(ORIGINAL, Some(context as f64))?));
        // Each pair's frequency is interpolated between its own and its own divided by the factor.
        let blended = |factor: f64, slowed_share: &dyn Fn(u64) -> f64| {
            let blend = |pair, share: f64| plain(pair) * (1.0 - share + share / factor);
            (0..pairs).map(|pair| blend(pair, slowed_share(pair).clamp(0.0, 1.0))).collect()
        };
        let beta = if config.knows("llama_4_scaling_beta") { own.number_or_zero("llama_4_scaling_beta")? } else { 0.0 };
        let query_growth =
            if beta > 0.0 { Some(QueryGrowth { beta, period: original()?.max(1.0) as u64 }) } else { None };
        let simple =
            |scaling, frequencies| Ok(Self { frequencies, long: None, magnitude: 1.0, base, scaling, query_growth });
        let kind = own.get("rope_type").or(own.get("type")).cloned().unwrap_or("default".into());
        match kind.as_str() {
            // Dynamic scaling starts only beyond the context, which no sequence reaches.
            Some("default" | "dynamic") => simple(RopeScaling::None, (0..pairs).map(plain).collect()),
            Some("linear") => {
                let factor = own.number("factor", None)?;
                simple(RopeScaling::Linear(factor), (0..pairs).map(|pair| plain(pair) / factor).collect())
            }
            Some("llama3") => {
                let (low, high, original) =
                    (own.number("low_freq_factor", None)?, own.number("high_freq_factor", None)?, original()?);
                simple(
                    RopeScaling::Llama3,
                    blended(own.number("factor", None)?, &|pair| {
                        (high - plain(pair) * original / TAU) / (high - low).max(1e-9)
                    }),
                )
            }
            Some("longrope" | "su" | "yarn") if own.get("long_factor").is_some() => {
                let of = |key| {
                    own.typed(key, None, &format!("{pairs} positive numbers"), |factors| {
                        let factors = factors.as_array().filter(|factors| factors.len() as u64 == pairs)?;
                        (0..)
                            .zip(factors)
                            .map(|(pair, factor)| Some(plain(pair) / factor.as_f64().filter(|&factor| factor > 0.0)?))
                            .collect()
                    })
                };
                let stretch = own.number("factor", Some(context as f64 / original()?))?.max(1.0);
                let magnitude =
                    own.number("attention_factor", Some((1.0 + stretch.ln() / original()?.max(2.0).ln()).sqrt()))?;
                Ok(Self {
                    frequencies: of("short_factor")?,
                    long: Some((original()? as u64, of("long_factor")?)),
                    magnitude,
                    base,
                    scaling: RopeScaling::LongRope,
                    query_growth,
                })
            }
            Some("yarn") => {
                let (original, truncates) = (original()?, own.flag("truncate", true)?);
                let factor = own.number("factor", Some(context as f64 / original))?;
                let pair_with = |turns: f64| pairs as f64 * (original / (turns * TAU)).ln() / base.ln();
                let betas = [own.number("beta_fast", Some(32.0))?, own.number("beta_slow", Some(1.0))?];
                let [low, high] = betas.map(pair_with);
                let (low, high) = if truncates { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(turning as f64 - 1.0));
                let frequencies =
                    blended(factor, &|pair| (pair as f64 - low) / if high == low { 1e-3 } else { high - low });
                let grown = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
                let [mscale, all_dim] = [own.number_or_zero("mscale")?, own.number_or_zero("mscale_all_dim")?];
                let implied = if mscale * all_dim > 0.0 { grown(mscale) / grown(all_dim) } else { grown(1.0) };
                let magnitude = own.number("attention_factor", Some(implied))?;
                let scaling = RopeScaling::Yarn {
                    factor,
                    original: original as u64,
                    has_usual_ramp: truncates && betas == [32.0, 1.0],
                    extra_magnitude: magnitude / grown(1.0),
                };
                Ok(Self { frequencies, long: None, magnitude, base, scaling, query_growth })
            }
            _ => Err(unsupported(
                &format!("the type of {key}"),
                &kind,
                "default, linear, dynamic, llama3, yarn, longrope and proportional are",
            )),
        }
    }
}
