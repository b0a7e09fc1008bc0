//! The forward pass of a block.

use tb_kernels::ops::{Activate, AddBias, Gemm, Linear};

use super::attention::Memory;
use super::{Activations, Angles, Block, Inputs, Site, Spec};
use crate::device::{Engine, View};
use crate::types::{DType, Matrix, Result};

/// Runs blocks on batches of whole windows.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub(super) engine: &'a Engine,
    pub(super) spec: &'a Spec,
    pub(super) angles: Angles,
    pub(super) activations: Activations,
    pub(super) memory: Memory,
    /// Whether to use the kernels that are quickest for a few tokens, whose bits depend on the batch.
    pub(super) is_urgent: bool,
    pub(super) allow_int16: bool,
}

impl<'a> Pass<'a> {
    /// Prepares the angles.
    pub fn new(engine: &'a Engine, spec: &'a Spec, angles: Angles, activations: Activations) -> Result<Self> {
        angles.load(engine, spec)?;
        Ok(Self { engine, spec, angles, activations, memory: Memory::None, is_urgent: false, allow_int16: false })
    }

    /// The same pass, with its activations elsewhere.
    pub fn with(&self, activations: Activations) -> Self {
        Self { activations, ..*self }
    }

    /// The same pass for statistics alone, whose dense products may be [rough](MatMul::is_rough).
    pub fn rough(self) -> Self {
        Self { allow_int16: true, ..self }
    }

    /// Takes a batch of the residual stream through a block, in place.
    pub fn forward(&self, block: &Block, residual: Matrix) -> Result<()> {
        self.close_half(block, Site::AttentionOut, residual)?;
        self.close_half(block, Site::MlpOut, residual)
    }

    /// Takes a batch through the half that ends at `site`, in place. Parallel halves both join at the second.
    pub fn close_half(&self, block: &Block, site: Site, residual: Matrix) -> Result<()> {
        match (self.spec.is_parallel, site) {
            (false, _) => self.add_output(block, site, &self.input_of(block, site, residual)?, residual),
            (true, Site::AttentionOut) => Ok(()),
            (true, _) => {
                let inputs = self.all_inputs(block, residual)?;
                self.add_output(block, Site::AttentionOut, &inputs[1], residual)?;
                self.add_output(block, site, &inputs[3], residual)
            }
        }
    }

    /// Leaves all that a backward pass needs, and the residual stream unspecified.
    pub(super) fn recompute(&self, block: &Block, residual: Matrix) -> Result<()> {
        let needs_the_last_product = self.spec.is_mixture() || self.spec.family.post_norms.is_some();
        if needs_the_last_product { self.forward(block, residual) } else { self.all_inputs(block, residual).map(drop) }
    }

    /// Computes the inputs of all sites. The residual stream is left as it is before the second half.
    pub fn all_inputs(&self, block: &Block, residual: Matrix) -> Result<[Inputs; 4]> {
        let (attended, saved) = (self.input_of(block, Site::AttentionOut, residual)?, &self.activations.inputs);
        if !self.spec.is_parallel {
            self.add_output(block, Site::AttentionOut, &attended, residual)?;
        }
        let last = self.input_of(block, Site::MlpOut, residual)?;
        Ok([
            saved[0].top(residual.rows).into(),
            attended,
            Inputs { all: saved[2].top(last.all.rows), ..last.clone() },
            last,
        ])
    }

    /// Computes a site's input, from the residual stream as it is before that site's half.
    pub fn input_of(&self, block: &Block, site: Site, residual: Matrix) -> Result<Inputs> {
        let (half, saved) = (site.half(), &self.activations);
        let routes = saved.routes.filter(|_| half == 1);
        let out = routes.map_or(saved.inputs[2 * half], |routes| routes.normed).top(residual.rows);
        self.engine.run(block.norms[0][half].forward(self.spec, residual, out, saved.traces[0][half]))?;
        let normed = routes.map_or(Ok(out.into()), |routes| routes.share_out(self, block, out))?;
        if !site.closes_half() {
            return Ok(normed);
        }
        let mixed = saved.inputs[site as usize].top(normed.all.rows);
        if half == 0 {
            self.attend(block, &normed, mixed)?;
        } else {
            let projected = saved.projected[1].top(mixed.rows);
            self.project(block, Site::MlpIn, &normed, projected)?;
            let [gate, up] = self.split_mlp(projected);
            self.engine.run(Activate { gate, up, out: mixed, function: self.spec.activation })?;
        }
        Ok(Inputs { all: mixed, ..normed })
    }

    /// Ends a half, given its last site's input.
    pub fn add_output(&self, block: &Block, site: Site, inputs: &Inputs, residual: Matrix) -> Result<()> {
        let (saved, post_norm) = (&self.activations, block.norms[1][site.half()]);
        if let Some(routes) = saved.routes.filter(|_| site == Site::MlpOut) {
            self.project(block, site, inputs, routes.outputs.top(inputs.all.rows))?;
            return routes.combine(self.engine, residual);
        }
        if !post_norm.gain.is_present() {
            return self.project(block, site, inputs, residual);
        }
        self.project(block, site, inputs, saved.spare.top(residual.rows))?;
        self.engine.run(post_norm.forward(
            self.spec,
            saved.spare.top(residual.rows),
            residual,
            saved.traces[1][site.half()],
        ))
    }

    /// Computes a site's layers. Their result replaces a bf16 `out`, and is added to an f32 one.
    pub(super) fn project(&self, block: &Block, site: Site, inputs: &Inputs, out: Matrix) -> Result<()> {
        for (expert, share) in (0..).zip(inputs.shares()).filter(|(_, share)| !share.is_empty()) {
            let [weights, indices] =
                block.operands(site).map(|all| all.rows_if_any(self.spec.expert_rows(site, expert)));
            let [input, out] = [inputs.all, out].map(|all| all.rows_in(share.clone()));
            self.multiply(Linear { input, weights, indices, out, accumulate: out.dtype == DType::F32 })?;
        }
        let bias = block.biases[site as usize];
        if bias.is_present() { self.engine.run(AddBias { bias, out }) } else { Ok(()) }
    }

    pub(super) fn multiply(&self, op: Linear) -> Result<()> {
        match op.indices.is_present() || (self.is_urgent && op.input.cols.is_multiple_of(Linear::STEP)) {
            true => self.engine.run(op),
            false => self.engine.run(Gemm { allow_int16: self.allow_int16, ..op.as_gemm() }),
        }
    }

    /// The gate, and what it multiplies if anything.
    pub(super) fn split_mlp(&self, projected: Matrix) -> [Matrix; 2] {
        let (width, is_gated) = (self.spec.mlp_width, self.spec.family.is_gated);
        [projected.cols_in(0..width), if is_gated { projected.cols_in(width..2 * width) } else { Matrix::ABSENT }]
    }
}
