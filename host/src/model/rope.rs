//! The angles of rotary position embedding.

use std::f64::consts::TAU;

use super::Spec;
use super::fields::{Fields, Parsed, unsupported};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// How fast each pair of a head's channels turns with position.
#[derive(Clone, Debug)]
pub(super) struct Rotary {
    /// Radians a token.
    frequencies: Vec<f64>,
    /// Others, for windows longer than this.
    long: Option<(u64, Vec<f64>)>,
    /// Multiplies the cosines and sines.
    magnitude: f64,
}

impl Rotary {
    /// That of all blocks, and then that of the blocks with a sliding window if they have their own.
    pub fn parse(config: &Fields, head_dim: u64, context: u64) -> Parsed<Vec<Self>> {
        let (parameters, has_local) = (config.inner("rope_parameters")?, config.knows("rope_local_base_freq"));
        let (key, global) = match config.get("rope_scaling") {
            Some(_) => ("rope_scaling", config.inner("rope_scaling")?),
            None if has_local => ("rope_parameters", parameters.inner("full_attention")?),
            None => ("rope_parameters", config.inner("rope_parameters")?),
        };
        let local = has_local.then(|| parameters.inner("sliding_attention")).transpose()?;
        let kinds = [(global, "rope_theta")].into_iter().chain(local.map(|local| (local, "rope_local_base_freq")));
        kinds
            .map(|(own, base)| Self::of_kind((key, &own), config, config.number(base, Some(1e4))?, [head_dim, context]))
            .collect()
    }

    fn of_kind(
        (key, own): (&str, &Fields),
        config: &Fields,
        usual_base: f64,
        [head_dim, context]: [u64; 2],
    ) -> Parsed<Self> {
        const SHARE: &str = "partial_rotary_factor";
        const ORIGINAL: &str = "original_max_position_embeddings";
        [config, own].iter().filter(|_| !config.knows(SHARE)).try_for_each(|fields| fields.only(SHARE, 1))?;
        let turning = (head_dim as f64 * own.number(SHARE, Some(config.number(SHARE, Some(1.0))?))?) as u64;
        if !turning.is_multiple_of(2) || !(2..=head_dim).contains(&turning) {
            return Err(format!("{} must turn an even number of a head's {head_dim} channels", config.name(SHARE)));
        }
        let (base, pairs) = (own.number("rope_theta", Some(usual_base))?, turning / 2);
        let plain = |pair: u64| base.powf(-(pair as f64) / pairs as f64);
        let original = || config.number(ORIGINAL, Some(own.number(ORIGINAL, Some(context as f64))?));
        // Each pair lies between its own speed and that slowed by the factor.
        let blended = |factor: f64, slowed_share: &dyn Fn(u64) -> f64| {
            let blend = |pair, share: f64| plain(pair) * (1.0 - share + share / factor);
            (0..pairs).map(|pair| blend(pair, slowed_share(pair).clamp(0.0, 1.0))).collect()
        };
        let simple = |frequencies| Ok(Self { frequencies, long: None, magnitude: 1.0 });
        let kind = own.get("rope_type").or(own.get("type")).cloned().unwrap_or("default".into());
        match kind.as_str() {
            // Dynamic scaling starts only beyond the context, where no window reaches.
            Some("default" | "dynamic") => simple((0..pairs).map(plain).collect()),
            Some("linear") => {
                let factor = own.number("factor", None)?;
                simple((0..pairs).map(|pair| plain(pair) / factor).collect())
            }
            Some("llama3") => {
                let (low, high, original) =
                    (own.number("low_freq_factor", None)?, own.number("high_freq_factor", None)?, original()?);
                simple(blended(own.number("factor", None)?, &|pair| {
                    (high - plain(pair) * original / TAU) / (high - low).max(1e-9)
                }))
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
                })
            }
            Some("yarn") => {
                ["mscale", "mscale_all_dim"].into_iter().try_for_each(|key| own.only(key, serde_json::Value::Null))?;
                let (original, truncates) = (original()?, own.flag("truncate", true)?);
                let factor = own.number("factor", Some(context as f64 / original))?;
                let pair_with = |turns: f64| pairs as f64 * (original / (turns * TAU)).ln() / base.ln();
                let (low, high) =
                    (pair_with(own.number("beta_fast", Some(32.0))?), pair_with(own.number("beta_slow", Some(1.0))?));
                let (low, high) = if truncates { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(turning as f64 - 1.0));
                let frequencies =
                    blended(factor, &|pair| (pair as f64 - low) / if high == low { 1e-3 } else { high - low });
                Ok(Self {
                    frequencies,
                    long: None,
                    magnitude: own.number("attention_factor", Some(1.0 + 0.1 * factor.max(1.0).ln()))?,
                })
            }
            _ => Err(unsupported(
                &format!("the type of {key}"),
                &kind,
                "default, linear, dynamic, llama3, yarn and longrope are",
            )),
        }
    }

    pub fn pairs(&self) -> u64 {
        self.frequencies.len() as u64
    }

    fn table(&self, window: u64) -> Vec<f32> {
        let frequencies =
            self.long.as_ref().filter(|(shortest, _)| window > *shortest).map_or(&self.frequencies, |(_, long)| long);
        let mut table = Vec::new();
        for position in 0..window {
            for wave in [f64::cos, f64::sin] {
                table.extend(
                    frequencies.iter().map(|frequency| (self.magnitude * wave(position as f64 * frequency)) as f32),
                );
            }
        }
        table
    }
}

/// For each position of a window, its cosines and then its sines.
#[derive(Clone, Copy)]
pub struct Angles {
    window: u64,
    /// Optional: of blocks that see everything, and of those with a sliding window.
    tables: [Matrix; 2],
}

impl Angles {
    /// Plans for windows of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, window: u64) -> Self {
        let mut tables = spec.rotaries.iter().map(|rotary| arena.matrix(DType::F32, window, 2 * rotary.pairs()));
        let global = tables.next().unwrap_or(Matrix::ABSENT);
        Self { window, tables: [global, tables.next().unwrap_or(global)] }
    }

    /// Tokens in a window.
    pub fn window(self) -> u64 {
        self.window
    }

    /// The same, for a shorter window.
    pub(super) fn first(self, window: u64) -> Self {
        Self { window, tables: self.tables.map(|table| table.top(window)) }
    }

    pub(super) fn table(self, is_local: bool) -> Matrix {
        self.tables[usize::from(is_local)]
    }

    pub(super) fn load(self, engine: &Engine, spec: &Spec) -> Result<()> {
        spec.rotaries
            .iter()
            .zip(self.tables)
            .try_for_each(|(rotary, place)| engine.upload(place, &rotary.table(self.window)))
    }
}
