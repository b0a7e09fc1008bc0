//! From a block's normed input to its heads' outputs.

use tb_kernels::ops::{Attention, AttentionDecode, Convert, KvCacheStore, Rope};

use super::{Block, Inputs, Pass, Site};
use crate::device::View;
use crate::types::{DType, Matrix, Result};

/// What a pass does with a block's cache, in which a row is one position's keys and then its values.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    /// It has none.
    None,
    /// The batch is one window, whose keys and values go into these rows.
    Fill(Matrix),
    /// The batch is one token of each sequence, at these positions.
    Step { cache: Matrix, positions: Matrix },
}

impl Pass<'_> {
    pub(super) fn attend(&self, block: &Block, normed: &Inputs, out: Matrix) -> Result<()> {
        let (engine, saved) = (self.engine, &self.activations);
        let projected = saved.projected[0].top(out.rows);
        if self.spec.family.interleaves_heads {
            self.project(block, Site::AttentionIn, normed, saved.spare.top(out.rows))?;
            for [source, out] in self.interleaved_parts(saved.spare.top(out.rows), projected) {
                engine.run(Convert { source, out, reverse: false })?;
            }
        } else {
            self.project(block, Site::AttentionIn, normed, projected)?;
        }
        let op = self.attention(block, out);
        for ((norm, trace), heads) in block.norms[2].iter().zip(saved.traces[2]).zip([op.queries, op.keys]) {
            if norm.gain.is_present() {
                engine.run(norm.forward(self.spec, Matrix::ABSENT, heads, trace))?;
            }
        }
        self.rotate(block, projected, false)?;

        let halves = |cache: Matrix| [0, 1].map(|half| cache.cols_in(half * op.keys.cols..(half + 1) * op.keys.cols));
        match self.memory {
            Memory::None => engine.run(op),
            Memory::Fill(rows) => {
                [op.keys, op.values]
                    .into_iter()
                    .zip(halves(rows))
                    .try_for_each(|(source, out)| engine.run(Convert { source, out, reverse: false }))?;
                engine.run(op)
            }
            Memory::Step { cache, positions } => {
                let (Attention { queries, head_dim, scale, sliding_window, cap, .. }, [keys, values]) =
                    (op, halves(cache));
                let capacity = (cache.rows / out.rows) as u32;
                let store = |source, cache| engine.run(KvCacheStore { source, positions, cache, capacity });
                match self.spec.family.interleaves_heads {
                    true => store(op.keys, keys).and_then(|()| store(op.values, values))?,
                    false => store(projected.cols_in(queries.cols..projected.cols), cache)?,
                }
                let small_batch = self.is_urgent;
                engine.run(AttentionDecode {
                    queries,
                    keys,
                    values,
                    positions,
                    out,
                    capacity,
                    head_dim,
                    scale,
                    sliding_window,
                    cap,
                    small_batch,
                })
            }
        }
    }

    /// Turns the queries and the keys, or their gradients back.
    pub(super) fn rotate(&self, block: &Block, projected: Matrix, inverse: bool) -> Result<()> {
        let angles = self.angles.table(self.spec.is_local[block.number() as usize]);
        let positions = if let Memory::Step { positions, .. } = self.memory { positions } else { Matrix::ABSENT };
        let turn =
            |heads| self.engine.run(Rope { heads, angles, positions, head_dim: self.spec.head_dim as u32, inverse });
        match self.split_attention(projected) {
            _ if !angles.is_present() => Ok(()),
            [queries, keys, _] if self.spec.family.interleaves_heads => turn(queries).and_then(|()| turn(keys)),
            [queries, keys, _] => turn(projected.cols_in(0..queries.cols + keys.cols)),
        }
    }

    pub(super) fn attention(&self, block: &Block, out: Matrix) -> Attention {
        let (spec, number, window) = (self.spec, block.number(), self.angles.window());
        let [queries, keys, values] = self.split_attention(self.activations.projected[0].top(out.rows));
        Attention {
            queries,
            keys,
            values,
            out,
            lse: self.activations.lse.top(out.rows / window * spec.heads),
            window: window as u32,
            head_dim: spec.head_dim as u32,
            scale: spec.score_scale / if spec.scales_by_depth { number as f32 + 1.0 } else { 1.0 },
            sliding_window: if spec.is_local[number as usize] { spec.sliding_window } else { u32::MAX },
            cap: spec.score_cap,
        }
    }

    /// The queries, keys and values. Those that come interleaved lie one after another, and the others side by side.
    pub(super) fn split_attention(&self, projected: Matrix) -> [Matrix; 3] {
        let ((queries, keys), tokens) = (self.spec.attention_widths(), projected.rows);
        match self.spec.family.interleaves_heads {
            true => [0, 1, 2].map(|part| {
                projected.reused(DType::Bf16, 3 * tokens, queries).rows_in(part * tokens..(part + 1) * tokens)
            }),
            false => [0..queries, queries..queries + keys, queries + keys..projected.cols]
                .map(|cols| projected.cols_in(cols)),
        }
    }

    /// Each of the three with a row for each head: where it is in the layer's output, and where in `projected`.
    pub(super) fn interleaved_parts(&self, output: Matrix, projected: Matrix) -> [[Matrix; 2]; 3] {
        let (heads, width, parts) =
            (output.rows * self.spec.heads, self.spec.head_dim, self.split_attention(projected));
        let output = output.reused(DType::Bf16, heads, 3 * width);
        [0, 1, 2].map(|part| {
            [output.cols_in(part * width..(part + 1) * width), parts[part as usize].reused(DType::Bf16, heads, width)]
        })
    }
}
