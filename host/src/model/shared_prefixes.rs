//! Attention for sequences that start alike. A shared token has one row in the batch, so every GEMM computes it once.
//! Only attention sees whole sequences, which are gathered for it.

use tb_kernels::ops::{Attention, GatherRows};

use super::spec::{DeltaNetSpec, LatentSpec, OperatorSpec, Spec};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// How the rows of a batch make up sequences. Each is padded at its end, to a window of one length.
#[derive(Clone, Copy)]
pub struct SharedPrefixes {
    /// Each row's position, u32.
    pub positions: Matrix,
    /// For each token of each window, its row, u32.
    pub rows: Matrix,
    /// For each row, a token of a window that has it, u32.
    pub places: Matrix,
    /// The tokens in a window.
    pub window: u32,
    /// From [`Self::plan_scratch`].
    pub scratch: [Matrix; 4],
}

impl SharedPrefixes {
    /// Plans for the queries, keys, values and outputs of so many tokens in windows.
    pub fn plan_scratch(arena: &mut Arena, spec: &Spec, tokens: u64) -> [Matrix; 4] {
        let widths = spec.blocks.iter().filter_map(|block| match &block.mixer.operator {
            OperatorSpec::Attention(own) => Some([own.query_width(), own.kv_width()]),
            OperatorSpec::Latent(LatentSpec { out, .. }) | OperatorSpec::DeltaNet(DeltaNetSpec { out, .. }) => {
                Some([out.inputs.max(out.outputs), 0])
            }
            OperatorSpec::Mlp(_) | OperatorSpec::Moe(_) => None,
        });
        let [queries, keys] = widths.fold([0, 0], |most, own| [0, 1].map(|part| own[part].max(most[part])));
        [queries, keys, keys, queries].map(|width| arena.matrix(DType::Bf16, tokens, width))
    }

    pub(super) fn attend(self, engine: &Engine, op: Attention) -> Result<()> {
        let parts = [op.queries, op.keys, op.values, op.out];
        let [queries, keys, values, out] =
            [0, 1, 2, 3].map(|part| self.scratch[part].reused(DType::Bf16, self.rows.rows, parts[part].cols));
        parts
            .into_iter()
            .zip([queries, keys, values])
            .try_for_each(|(own, whole)| gather(engine, own, self.rows, whole))?;
        engine.run(Attention { queries, keys, values, out, window: self.window, ..op })?;
        gather(engine, out, self.places, op.out)
    }

    /// Lets a whole mixer work on the windows, and gives its result for the batch's rows.
    pub(super) fn mix(
        self,
        engine: &Engine,
        normed: Matrix,
        mix: impl FnOnce(Matrix) -> Result<Matrix>,
    ) -> Result<Matrix> {
        let windows = self.scratch[0].reused(DType::Bf16, self.rows.rows, normed.cols);
        gather(engine, normed, self.rows, windows)?;
        let mixed = mix(windows)?;
        let out = self.scratch[3].reused(DType::Bf16, normed.rows, mixed.cols);
        gather(engine, mixed, self.places, out).map(|()| out)
    }
}

fn gather(engine: &Engine, table: Matrix, picks: Matrix, out: Matrix) -> Result<()> {
    engine.run(GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false })
}
