//! What the forward and backward passes of every kind of sublayer work with.

use tb_kernels::ops::InterleavedRope;

use super::fp8_gradients::Fp8Gradients;
use super::paged_attention::KvAccess;
use super::rope::RopeTables;
use super::shared_prefixes::SharedPrefixes;
use super::spec::{Half, Spec};
use super::weight::KernelPolicy;
use super::workspace::{BlockWorkspace, Workspace};
use crate::device::{Arena, Engine, View};
use crate::linalg::ColumnSums;
use crate::types::{Matrix, Result};

/// The context of a forward pass, and of the backward pass that follows it.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// The device.
    pub engine: &'a Engine,
    /// Their length is that of the sequences in a batch.
    pub rope: RopeTables,
    /// Where the sublayers' intermediate results go.
    pub activations: Activations,
    /// The block's KV cache. Without one, the batch is whole sequences.
    pub kv_cache: Option<KvAccess<'a>>,
    /// The sequences of a batch that has no KV cache, if they share rows.
    pub prefixes: Option<SharedPrefixes>,
    /// Which GEMM kernels may be used.
    pub policy: KernelPolicy,
    /// Within a sublayer: the batch's columns of the residual stream that follow the hidden state.
    pub carried: Matrix,
}

impl<'a> Pass<'a> {
    /// Loads the RoPE tables, for a pass over whole sequences.
    pub fn new(engine: &'a Engine, spec: &Spec, rope: RopeTables, activations: Activations) -> Result<Self> {
        rope.load(engine, spec)?;
        Ok(Self {
            engine,
            rope,
            activations,
            kv_cache: None,
            prefixes: None,
            policy: KernelPolicy::default(),
            carried: Matrix::ABSENT,
        })
    }

    /// A pass in the same memory that no backward pass follows, and which so stores less.
    pub fn forward_only(self) -> Self {
        let largest = BatchShape { for_backward: false, ..self.activations.largest };
        Self { activations: Activations { largest, ..self.activations }, ..self }
    }

    /// The tokens in each sequence of a batch that has no KV cache.
    pub(super) fn window(&self) -> u64 {
        self.prefixes.map_or(self.rope.seq_len(), |prefixes| prefixes.window.into())
    }

    /// Applies RoPE to the start of each head, in place. It turns neighbours only if it `interleaves`.
    pub(super) fn rotate(&self, rope: InterleavedRope, interleaves: bool) -> Result<()> {
        if interleaves { self.engine.run(rope) } else { self.engine.run(rope.with_halves()) }
    }
}

/// What decides the size of a sublayer's activations.
#[derive(Clone, Copy)]
pub(super) struct BatchShape {
    pub tokens: u64,
    /// Whether the forward pass also keeps what only a backward pass needs.
    pub for_backward: bool,
}

/// Room for what one block computes from a batch. Activations are bf16; the residual stream and all sums are f32.
#[derive(Clone, Copy)]
pub struct Activations {
    pub(super) largest: BatchShape,
    pub(super) norms: BlockWorkspace,
    pub(super) operators: BlockWorkspace,
}

impl Activations {
    /// The most tokens in a batch.
    pub fn tokens(&self) -> u64 {
        self.largest.tokens
    }

    /// Cuts a residual stream into batches.
    pub fn batches(&self, residual: Matrix) -> impl Iterator<Item = Matrix> + use<> {
        let batch = self.tokens();
        (0..residual.rows).step_by(batch as usize).map(move |top| residual.rows_in(top..residual.rows.min(top + batch)))
    }

    pub(super) fn shape(&self, tokens: u64) -> BatchShape {
        BatchShape { tokens, ..self.largest }
    }

    /// An operator's buffers for a batch of so many tokens.
    pub(super) fn of_operator<T>(
        &self,
        half: Half,
        tokens: u64,
        lay_out: impl FnOnce(&mut Arena, BatchShape) -> T,
    ) -> T {
        self.operators.of(half).lay_out(|arena| lay_out(arena, self.shape(tokens)))
    }
}

/// Room for the backward pass of one block at a time.
pub struct Gradients {
    /// The f32 gradient of the residual stream, which carries on to the block below.
    pub residual: Matrix,
    /// The gradient of the residual stream in bf16, which GEMMs read.
    pub rounded: Matrix,
    /// The gradient of a sublayer's normed input.
    pub(super) normed: Matrix,
    /// Optional: the gradient of an operator's output, before a post norm.
    pub(super) unnormed: Matrix,
    /// The gradients of a block's parameters.
    pub(super) parameters: BlockWorkspace,
    /// The gradients of an operator's activations. Both sublayers use it in turn.
    pub(super) scratch: Workspace,
    pub(super) sums: ColumnSums,
    /// One row: the gradient of a gain that heads share, before their parts are added.
    pub(super) by_head: Matrix,
    /// With it, the GEMMs of the projections that it takes are in fp8.
    pub fp8: Option<Fp8Gradients>,
}

impl Gradients {
    /// The hidden state's part of [`Self::residual`] and of [`Self::rounded`], for so many tokens.
    pub fn of_hidden(&self, tokens: u64) -> [Matrix; 2] {
        [self.residual, self.rounded].map(|all| all.top(tokens).cols_in(0..self.normed.cols))
    }

    /// The rest of [`Self::residual`].
    pub(super) fn of_carried(&self, tokens: u64) -> Matrix {
        self.residual.top(tokens).cols_in(self.normed.cols..self.residual.cols)
    }
}
