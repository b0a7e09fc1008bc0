//! One transformer block. Weights and activations are bf16; the residual stream and all sums are f32.

use tb_kernels::ops::{Attention, RmsNorm, Rope, SwiGlu, Update};

use super::{Angles, Model, Site, Spec, Transfer};
use crate::device::{Arena, Engine, View, product};
use crate::types::{DType, Matrix, Result};

/// A block's weights on the device.
#[derive(Clone, Copy)]
pub struct Block {
    /// For each half, f32.
    pub gains: [Matrix; 2],
    /// For each site.
    pub weights: [Matrix; 4],
}

impl Block {
    /// Plans one.
    pub fn new(arena: &mut Arena, spec: &Spec) -> Self {
        Self::of_type(arena, spec, DType::Bf16)
    }

    /// Plans a value of another type for each weight.
    pub fn of_type(arena: &mut Arena, spec: &Spec, dtype: DType) -> Self {
        Self {
            gains: [(); 2].map(|()| arena.matrix(DType::F32, 1, spec.width)),
            weights: Site::ALL.map(|site| spec.shape(site)).map(|(rows, cols)| arena.matrix(dtype, rows, cols)),
        }
    }

    /// Each of its tensors, by the name that it has in the block with this number: the layers, then the gains.
    pub fn tensors(&self, spec: &Spec, index: u64) -> Vec<(String, Matrix)> {
        let of_site = |site: Site| {
            spec.layers(index, site)
                .into_iter()
                .map(move |layer| (layer.name, self.weights[site as usize].rows_in(layer.rows)))
        };
        Site::ALL
            .into_iter()
            .flat_map(of_site)
            .chain([0, 1].map(|half| (spec.gain_name(index, half), self.gains[half])))
            .collect()
    }

    /// Makes it the model's block with this number.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model, index: u64) -> Result<()> {
        self.tensors(&model.spec, index)
            .iter()
            .try_for_each(|(name, matrix)| transfer.load(engine, model.checkpoint, name, *matrix))
    }

    /// Like [`Self::load`] for one half, beside the work since the engine was last synchronized, which must not use
    /// that half.
    pub fn load_half_early(
        &self,
        engine: &Engine,
        transfer: Transfer,
        model: &Model,
        index: u64,
        half: usize,
    ) -> Result<()> {
        for site in Site::ALL.into_iter().filter(|site| site.half() == half) {
            for layer in model.spec.layers(index, site) {
                let (tensor, out) =
                    (model.checkpoint.require(&layer.name)?, self.weights[site as usize].rows_in(layer.rows));
                match tensor.dtype() == Some(out.dtype) {
                    true => engine.upload_early(out, model.checkpoint.bytes(tensor))?,
                    false => transfer.load(engine, model.checkpoint, &layer.name, out)?,
                }
            }
        }
        transfer.load(engine, model.checkpoint, &model.spec.gain_name(index, half), self.gains[half])
    }
}

/// What a block computes on the way, for one batch of tokens.
#[derive(Clone, Copy)]
pub struct Activations {
    /// The input of each site.
    pub inputs: [Matrix; 4],
    /// The output of the first site of each half.
    pub(super) projected: [Matrix; 2],
    /// What only a backward pass needs, of each norm and of the attention.
    pub(super) units: [Matrix; 2],
    pub(super) scales: [Matrix; 2],
    pub(super) log_totals: Matrix,
}

impl Activations {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        Self {
            inputs: Site::ALL.map(|site| arena.matrix(DType::Bf16, tokens, spec.shape(site).1)),
            projected: [Site::AttentionIn, Site::MlpIn]
                .map(|site| arena.matrix(DType::Bf16, tokens, spec.shape(site).0)),
            units: [Matrix::ABSENT; 2],
            scales: [Matrix::ABSENT; 2],
            log_totals: Matrix::ABSENT,
        }
    }

    /// Like [`Self::new`], with all that a backward pass needs.
    pub fn for_backward(arena: &mut Arena, spec: &Spec, tokens: u64, window: u64) -> Self {
        Self {
            units: [(); 2].map(|()| arena.matrix(DType::Bf16, tokens, spec.width)),
            scales: [(); 2].map(|()| arena.matrix(DType::F32, tokens, 1)),
            log_totals: arena.matrix(DType::F32, tokens / window * spec.heads, window),
            ..Self::new(arena, spec, tokens)
        }
    }

    /// Cuts a residual stream into batches.
    pub fn batches(&self, residual: Matrix) -> impl Iterator<Item = Matrix> + use<> {
        let batch = self.inputs[0].rows;
        (0..residual.rows).step_by(batch as usize).map(move |top| residual.rows_in(top..residual.rows.min(top + batch)))
    }
}

/// Runs blocks on batches of whole windows.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub(super) engine: &'a Engine,
    pub(super) spec: &'a Spec,
    pub(super) angles: Angles,
    pub(super) activations: Activations,
}

impl<'a> Pass<'a> {
    /// Prepares the angles.
    pub fn new(engine: &'a Engine, spec: &'a Spec, angles: Angles, activations: Activations) -> Result<Self> {
        angles.load(engine, spec)?;
        Ok(Self { engine, spec, angles, activations })
    }

    /// The same pass, with its activations elsewhere.
    pub fn with(&self, activations: Activations) -> Self {
        Self { activations, ..*self }
    }

    /// Takes a batch of the residual stream through a block, in place.
    pub fn forward(&self, block: &Block, residual: Matrix) -> Result<()> {
        self.close_half(block, Site::AttentionOut, residual)?;
        self.close_half(block, Site::MlpOut, residual)
    }

    /// Takes a batch through the half that ends at `site`, in place.
    pub fn close_half(&self, block: &Block, site: Site, residual: Matrix) -> Result<()> {
        self.add_output(block, site, self.input_of(block, site, residual)?, residual)
    }

    /// Computes a site's input, from the residual stream as it is before that site's half.
    pub fn input_of(&self, block: &Block, site: Site, residual: Matrix) -> Result<Matrix> {
        let normed = self.normalize(block, site.half(), residual)?;
        if !site.closes_half() {
            return Ok(normed);
        }
        let (projected, mixed) =
            (self.project(block, site.half(), normed)?, self.activations.inputs[site as usize].top(normed.rows));
        if site == Site::AttentionOut {
            self.engine.run(self.rope(projected))?;
            self.engine.run(self.attention(projected, mixed))?;
        } else {
            let [gate, up] = self.split_mlp(projected);
            self.engine.run(SwiGlu { gate, up, out: mixed })?;
        }
        Ok(mixed)
    }

    pub(super) fn normalize(&self, block: &Block, half: usize, input: Matrix) -> Result<Matrix> {
        let Activations { inputs, units, scales, .. } = self.activations;
        let [out, unit, scales] = [inputs[2 * half], units[half], scales[half]].map(|all| all.top(input.rows));
        self.engine.run(RmsNorm {
            input,
            gain: block.gains[half],
            out,
            unit,
            scales,
            epsilon: self.spec.norm_epsilon,
        })?;
        Ok(out)
    }

    pub(super) fn project(&self, block: &Block, half: usize, normed: Matrix) -> Result<Matrix> {
        let projected = self.activations.projected[half].top(normed.rows);
        self.engine.run(product(projected, Update::Assign, normed, block.weights[2 * half].transposed()))?;
        Ok(projected)
    }

    /// Ends a half, given its last site's input.
    pub fn add_output(&self, block: &Block, site: Site, input: Matrix, residual: Matrix) -> Result<()> {
        self.engine.run(product(residual, Update::Add, input, block.weights[site as usize].transposed()))
    }

    pub(super) fn rope(&self, projected: Matrix) -> Rope {
        let (queries, keys) = self.spec.attention_widths();
        Rope { heads: projected.cols_in(0..queries + keys), angles: self.angles.0, inverse: false }
    }

    pub(super) fn attention(&self, projected: Matrix, out: Matrix) -> Attention {
        let [queries, keys, values] = self.split_attention(projected);
        let (window, head_width) = (self.angles.window() as u32, self.spec.head_width as u32);
        let log_totals = self.activations.log_totals.top(out.rows / self.angles.window() * self.spec.heads);
        Attention {
            queries,
            keys,
            values,
            out,
            log_totals,
            window,
            head_width,
            scale: (head_width as f32).sqrt().recip(),
        }
    }

    pub(super) fn split_attention(&self, projected: Matrix) -> [Matrix; 3] {
        let (queries, keys) = self.spec.attention_widths();
        [0..queries, queries..queries + keys, queries + keys..projected.cols].map(|cols| projected.cols_in(cols))
    }

    pub(super) fn split_mlp(&self, projected: Matrix) -> [Matrix; 2] {
        [0..self.spec.mlp_width, self.spec.mlp_width..projected.cols].map(|cols| projected.cols_in(cols))
    }
}
