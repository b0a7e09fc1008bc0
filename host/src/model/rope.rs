//! The cosines and sines of rotary position embedding (RoPE).

use super::spec::{QueryGrowth, RopeSpec, Spec};
use crate::device::{Arena, Engine};
use crate::types::{DType, Matrix, Result};

/// One variant for full attention, and one for sliding windows.
const MOST_VARIANTS: usize = 2;

/// For each RoPE variant of a model, a row for each position: its cosines and then its sines.
#[derive(Clone, Copy)]
pub struct RopeTables {
    seq_len: u64,
    /// Those of the queries and of the keys, which are one matrix unless queries grow within the sequence.
    tables: [[Matrix; 2]; MOST_VARIANTS],
}

impl RopeTables {
    /// Plans for sequences of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, seq_len: u64) -> Self {
        let table = |variant| {
            let Some(rope): Option<&RopeSpec> = spec.ropes.get(variant) else { return [Matrix::ABSENT; 2] };
            let mut plan = || arena.matrix(DType::F32, seq_len, 2 * rope.frequencies.len() as u64);
            let keys = plan();
            [if rope.query_growth.is_some_and(|growth| seq_len > growth.period) { plan() } else { keys }, keys]
        };
        Self { seq_len, tables: std::array::from_fn(table) }
    }

    /// The tokens in a sequence.
    pub fn seq_len(self) -> u64 {
        self.seq_len
    }

    pub(super) fn tables(self, variant: usize) -> [Matrix; 2] {
        self.tables[variant]
    }

    pub(super) fn load(self, engine: &Engine, spec: &Spec) -> Result<()> {
        for (rope, [queries, keys]) in spec.ropes.iter().zip(self.tables) {
            engine.upload(keys, &rows(rope, self.seq_len, None))?;
            if queries.address != keys.address {
                engine.upload(queries, &rows(rope, self.seq_len, rope.query_growth))?;
            }
        }
        Ok(())
    }
}

fn rows(rope: &RopeSpec, seq_len: u64, growth: Option<QueryGrowth>) -> Vec<f32> {
    let long = rope.long.as_ref().filter(|(longest_short, _)| seq_len > *longest_short);
    let (frequencies, mut table) = (long.map_or(&rope.frequencies, |(_, long)| long), Vec::new());
    for position in 0..seq_len {
        let grown = growth.map_or(1.0, |own| 1.0 + own.beta * ((position / own.period) as f64).ln_1p());
        let magnitude = rope.magnitude * grown;
        for wave in [f64::cos, f64::sin] {
            table.extend(frequencies.iter().map(|frequency| (magnitude * wave(position as f64 * frequency)) as f32));
        }
    }
    table
}
