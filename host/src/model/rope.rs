//! The angles of rotary position embedding.

use std::f64::consts::TAU;

use super::Spec;
use crate::device::{Arena, Engine};
use crate::types::{DType, Matrix, Result};

/// How fast each pair of a head's channels turns with position.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rotary {
    pub base: f64,
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Pairs below `low` turns a token are slowed by `factor`, those above `high` are not, and the rest are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
    },
}

impl Rotary {
    /// Radians a token.
    fn frequency(self, pair: u64, pairs: u64) -> f64 {
        let plain = self.base.powf(-(pair as f64) / pairs as f64);
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 { factor, low, high } => {
                let unscaled_share = ((plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                plain * (unscaled_share + (1.0 - unscaled_share) / factor)
            }
        }
    }
}

/// For each position of a window, its cosines and then its sines.
#[derive(Clone, Copy)]
pub struct Angles(pub(super) Matrix);

impl Angles {
    /// Plans for windows of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, window: u64) -> Self {
        Self(arena.matrix(DType::F32, window, spec.head_width))
    }

    /// Tokens in a window.
    pub fn window(self) -> u64 {
        self.0.rows
    }

    pub(super) fn load(self, engine: &Engine, spec: &Spec) -> Result<()> {
        let pairs = spec.head_width / 2;
        let frequencies: Vec<f64> = (0..pairs).map(|pair| spec.rotary.frequency(pair, pairs)).collect();
        let mut table = Vec::new();
        for position in 0..self.window() {
            for wave in [f64::cos, f64::sin] {
                table.extend(frequencies.iter().map(|frequency| wave(position as f64 * frequency) as f32));
            }
        }
        engine.upload(self.0, &table)
    }
}
