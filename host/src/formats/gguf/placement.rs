//! Where the rows of a checkpoint's tensor go in a GGUF file.

use serde::{Deserialize, Serialize};

use super::blocks::GgmlType;
use crate::types::{Grid, Precision};

/// The order in which llama.cpp wants a tensor's rows. Each element of a bias counts as a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowOrder {
    /// As they are.
    #[default]
    Same,
    /// In each head of so many rows, the two halves are interleaved, because RoPE there turns neighbours.
    Rotary(u64),
    /// Runs of rows are dealt out to some parts in turn, and the parts follow one another.
    Dealt {
        /// The rows of a run.
        run: u64,
        /// The number of parts.
        parts: u64,
        /// The rows at the top that stay as they are.
        #[serde(default)]
        kept: u64,
    },
}

impl RowOrder {
    pub(super) fn fits(self, rows: u64) -> bool {
        match self {
            Self::Same => true,
            Self::Rotary(head) => head.is_multiple_of(2) && rows.is_multiple_of(head),
            Self::Dealt { run, parts, kept } => {
                run.checked_mul(parts).is_some_and(|round| kept < rows && (rows - kept).is_multiple_of(round))
            }
        }
    }

    /// Puts so many rows into this order, or takes them `back` out of it.
    pub(super) fn apply(self, bytes: &[u8], rows: u64, back: bool) -> Vec<u8> {
        let (mut moved, size) = (vec![0; bytes.len()], bytes.len() / rows as usize);
        for row in 0..rows {
            let place = match self {
                Self::Same => row,
                Self::Rotary(head) => row - row % head + row % (head / 2) * 2 + row % head / (head / 2),
                Self::Dealt { kept, .. } if row < kept => row,
                Self::Dealt { run, parts, kept } => {
                    let (row, rows) = (row - kept, rows - kept);
                    kept + row / run % parts * (rows / parts) + row / run / parts * run + row % run
                }
            };
            let [from, to] = if back { [place, row] } else { [row, place] }.map(|row| row as usize * size);
            moved[to..to + size].copy_from_slice(&bytes[from..from + size]);
        }
        moved
    }
}

/// What becomes of one tensor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// Its name in the checkpoint.
    pub name: String,
    /// The file's tensors. Its rows, once in order, are split equally among them, after any that they already have.
    pub targets: Vec<String>,
    /// The order of its rows.
    pub order: RowOrder,
    /// If each target is a stack of experts, their number.
    pub experts: Option<u64>,
    /// Whether llama.cpp takes it only in f32.
    pub needs_f32: bool,
    /// Whether it is a gain that the checkpoint stores less 1, and llama.cpp does not.
    pub adds_one: bool,
    /// Whether it holds logarithms of decay rates, of which llama.cpp wants the negative rates.
    #[serde(default)]
    pub is_log_rate: bool,
    /// If its inputs are heads that llama.cpp has in another order: their number, and that order.
    #[serde(default)]
    pub input_heads: Option<(u64, RowOrder)>,
}

impl Placement {
    /// Whether the heads of its inputs are whole blocks of a type, in rows of this width.
    pub(super) fn has_whole_heads(&self, kind: GgmlType, width: u64) -> bool {
        self.input_heads.is_none_or(|(heads, order)| {
            heads > 0
                && order.fits(heads)
                && heads.checked_mul(kind.block()).is_some_and(|least| width.is_multiple_of(least))
        })
    }

    /// Puts so many rows and their inputs into llama.cpp's order, or takes them `back` out of it.
    pub(super) fn reorder(&self, bytes: &[u8], rows: u64, back: bool) -> Vec<u8> {
        let moved = self.order.apply(bytes, rows, back);
        let Some((heads, order)) = self.input_heads else { return moved };
        moved.chunks(moved.len() / rows as usize).flat_map(|row| order.apply(row, heads, back)).collect()
    }

    /// What llama.cpp wants in place of one of the checkpoint's values, or the way `back`.
    pub(super) fn restate(&self, value: f32, back: bool) -> f32 {
        match (self.adds_one, self.is_log_rate, back) {
            (true, _, false) => value + 1.0,
            (true, _, true) => value - 1.0,
            (_, true, false) => -value.exp(),
            (_, true, true) => (-value).ln(),
            _ => value,
        }
    }
}

/// A placement with all that reading the tensor back needs.
#[derive(Serialize, Deserialize)]
pub(super) struct Placed {
    #[serde(flatten)]
    pub placement: Placement,
    pub shape: Vec<u64>,
    pub dtype: Precision,
    pub transposed: bool,
    pub grid: Option<Grid>,
}

impl Placed {
    pub fn kind(&self) -> Option<GgmlType> {
        GgmlType::of(self.grid, if self.placement.needs_f32 { Precision::F32 } else { self.dtype })
    }
}

/// The rows of a tensor of this shape and width, as a [`RowOrder`] counts them.
pub(super) fn ordered_rows(shape: &[u64], width: u64) -> u64 {
    shape.iter().product::<u64>() / if shape.len() > 1 { width } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::RowOrder;

    #[test]
    fn each_order_moves_rows_as_llama_cpp_expects_and_back() {
        let rows = Vec::from_iter(0..12);
        for (order, wanted) in [
            (RowOrder::Rotary(6), [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]),
            (RowOrder::Dealt { run: 2, parts: 3, kept: 0 }, [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]),
            (RowOrder::Dealt { run: 2, parts: 2, kept: 4 }, [0, 1, 2, 3, 4, 5, 8, 9, 6, 7, 10, 11]),
        ] {
            assert_eq!(order.apply(&rows, 12, false), wanted);
            assert_eq!(order.apply(&wanted, 12, true), rows);
        }
    }
}
