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
        Self {
            gains: [(); 2].map(|()| arena.matrix(DType::F32, 1, spec.width)),
            weights: Site::ALL.map(|site| spec.shape(site)).map(|(rows, cols)| arena.matrix(DType::Bf16, rows, cols)),
        }
    }

    /// Makes it the model's block with this number.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model, index: u64) -> Result<()> {
        for (half, &gain) in self.gains.iter().enumerate() {
            transfer.load(engine, model.checkpoint, &model.spec.gain_name(index, half), gain)?;
        }
        for site in Site::ALL {
            for layer in model.spec.layers(index, site) {
                transfer.load(
                    engine,
                    model.checkpoint,
                    &layer.name,
                    self.weights[site as usize].rows_in(layer.rows),
                )?;
            }
        }
        Ok(())
    }
}

/// What a block computes on the way, for one batch of tokens.
#[derive(Clone, Copy)]
pub struct Activations {
    /// The input of each site.
    pub inputs: [Matrix; 4],
    /// The output of the first site of each half.
    projected: [Matrix; 2],
}

impl Activations {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        Self {
            inputs: Site::ALL.map(|site| arena.matrix(DType::Bf16, tokens, spec.shape(site).1)),
            projected: [Site::AttentionIn, Site::MlpIn]
                .map(|site| arena.matrix(DType::Bf16, tokens, spec.shape(site).0)),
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
    engine: &'a Engine,
    spec: &'a Spec,
    angles: Angles,
    activations: Activations,
}

impl<'a> Pass<'a> {
    /// Prepares the angles.
    pub fn new(engine: &'a Engine, spec: &'a Spec, angles: Angles, activations: Activations) -> Result<Self> {
        angles.load(engine, spec)?;
        Ok(Self { engine, spec, angles, activations })
    }

    /// Takes a batch of the residual stream through a block, in place.
    pub fn forward(&self, block: &Block, residual: Matrix) -> Result<()> {
        self.close_half(block, Site::AttentionOut, residual)?;
        self.close_half(block, Site::MlpOut, residual)
    }

    /// Takes a batch through the half that ends at `site`, in place.
    pub fn close_half(&self, block: &Block, site: Site, residual: Matrix) -> Result<()> {
        let input = self.input_of(block, site, residual)?;
        self.engine.run(product(residual, Update::Add, input, block.weights[site as usize].transposed()))
    }

    /// Computes a site's input, from the residual stream as it is before that site's half.
    pub fn input_of(&self, block: &Block, site: Site, residual: Matrix) -> Result<Matrix> {
        let (half, tokens) = (site.half(), residual.rows);
        let [normed, mixed] = [0, 1].map(|step| self.activations.inputs[2 * half + step].top(tokens));
        self.engine.run(RmsNorm {
            input: residual,
            gain: block.gains[half],
            out: normed,
            epsilon: self.spec.norm_epsilon,
        })?;
        if !site.closes_half() {
            return Ok(normed);
        }
        let projected = self.activations.projected[half].top(tokens);
        self.engine.run(product(projected, Update::Assign, normed, block.weights[2 * half].transposed()))?;
        if site == Site::AttentionOut {
            self.engine.run(self.rope(projected))?;
            self.engine.run(self.attention(projected, mixed))?;
        } else {
            let [gate, up] = self.split_mlp(projected);
            self.engine.run(SwiGlu { gate, up, out: mixed })?;
        }
        Ok(mixed)
    }

    fn rope(&self, projected: Matrix) -> Rope {
        let (queries, keys) = self.spec.attention_widths();
        Rope { heads: projected.cols_in(0..queries + keys), angles: self.angles.0 }
    }

    fn attention(&self, projected: Matrix, out: Matrix) -> Attention {
        let [queries, keys, values] = self.split_attention(projected);
        let (window, head_width) = (self.angles.window() as u32, self.spec.head_width as u32);
        Attention { queries, keys, values, out, window, head_width, scale: (head_width as f32).sqrt().recip() }
    }

    fn split_attention(&self, projected: Matrix) -> [Matrix; 3] {
        let (queries, keys) = self.spec.attention_widths();
        [0..queries, queries..queries + keys, queries + keys..projected.cols].map(|cols| projected.cols_in(cols))
    }

    fn split_mlp(&self, projected: Matrix) -> [Matrix; 2] {
        [0..self.spec.mlp_width, self.spec.mlp_width..projected.cols].map(|cols| projected.cols_in(cols))
    }
}
