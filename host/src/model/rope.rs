//! The cosines and sines of rotary position embedding (RoPE).

use super::spec::{RopeSpec, Spec};
use crate::device::{Arena, Engine};
use crate::types::{DType, Matrix, Result};

/// One variant for full attention, and one for sliding windows.
const MOST_VARIANTS: usize = 2;

/// For each RoPE variant of a model, a row for each position: its cosines and then its sines.
#[derive(Clone, Copy)]
pub struct RopeTables {
    seq_len: u64,
    tables: [Matrix; MOST_VARIANTS],
}

impl RopeTables {
    /// Plans for sequences of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, seq_len: u64) -> Self {
        let table = |variant| match spec.ropes.get(variant) {
            Some(RopeSpec { frequencies, .. }) => arena.matrix(DType::F32, seq_len, 2 * frequencies.len() as u64),
            None => Matrix::ABSENT,
        };
        Self { seq_len, tables: std::array::from_fn(table) }
    }

    /// The tokens in a sequence.
    pub fn seq_len(self) -> u64 {
        self.seq_len
    }

    pub(super) fn table(self, variant: usize) -> Matrix {
        self.tables[variant]
    }

    pub(super) fn load(self, engine: &Engine, spec: &Spec) -> Result<()> {
        spec.ropes.iter().zip(self.tables).try_for_each(|(rope, table)| engine.upload(table, &rows(rope, self.seq_len)))
    }
}

fn rows(rope: &RopeSpec, seq_len: u64) -> Vec<f32> {
    let long = rope.long.as_ref().filter(|(longest_short, _)| seq_len > *longest_short);
    let (frequencies, mut table) = (long.map_or(&rope.frequencies, |(_, long)| long), Vec::new());
    for position in 0..seq_len {
        for wave in [f64::cos, f64::sin] {
            table.extend(
                frequencies.iter().map(|frequency| (rope.magnitude * wave(position as f64 * frequency)) as f32),
            );
        }
    }
    table
}
