//! The Gram matrix `Xᵀ X` of a layer's inputs. Up to a factor, it is the Hessian of the layer's squared output error.

use tb_kernels::ops::{Convert, Epilogue, Gemm};

use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Error, Matrix, Result};

/// Starts or continues the lower triangle of `Xᵀ X` with a batch of inputs, one token a row.
pub fn add_to_gram(engine: &Engine, gram: Matrix, inputs: Matrix, is_first: bool) -> Result<()> {
    let epilogue = if is_first { Epilogue::Assign } else { Epilogue::Add };
    engine.run(Gemm { lower_only: true, allow_int16: true, ..gemm(gram, epilogue, inputs.transposed(), inputs) })
}

/// The L2 norm of each input channel. Scaling by these gives the Hessian a unit diagonal.
#[derive(Clone, Copy)]
pub struct InputNorms {
    /// The norms, by which the columns of the weights are multiplied.
    pub scales: Matrix,
    /// Their inverses, by which the Hessian is scaled on both sides, and the weights are scaled back.
    pub inverse_scales: Matrix,
}

impl InputNorms {
    /// Plans for `width` channels.
    pub fn new(arena: &mut Arena, width: u64) -> Self {
        Self { scales: arena.matrix(DType::F32, 1, width), inverse_scales: arena.matrix(DType::F32, 1, width) }
    }

    /// Takes the norms from a Gram matrix's diagonal, with `damping` times its mean added. Returns the number of dead
    /// channels, whose inputs were all 0.
    pub fn measure(&self, engine: &Engine, gram: Matrix, damping: f32) -> Result<usize> {
        let column = self.scales.reused(DType::F32, gram.rows, 1);
        engine.run(Convert {
            source: Matrix { cols: 1, stride: gram.stride + 1, ..gram },
            out: column,
            reverse: false,
        })?;
        let squares: Vec<f32> = engine.fetch(column)?;
        let mean = squares.iter().copied().map(f64::from).sum::<f64>() / squares.len() as f64;
        if !mean.is_finite() {
            return Err(Error::Numerical("its inputs overflow on this text".into()));
        }
        let floor = if mean > 1e-20 { mean * 1e-12 } else { 1.0 };
        let norm = |square: f32| (f64::from(square) + f64::from(damping) * mean).max(floor).sqrt();
        // As in SparseGPT, the weights of a dead channel count as zero, and so are the first to go.
        let scales = squares.iter().map(|&square| if square == 0.0 && mean > 0.0 { 0.0 } else { norm(square) as f32 });
        engine.upload(self.scales, &scales.collect::<Vec<_>>())?;
        engine.upload(
            self.inverse_scales,
            &squares.iter().map(|&square| norm(square).recip() as f32).collect::<Vec<_>>(),
        )?;
        Ok(squares.iter().filter(|&&square| square == 0.0).count())
    }
}
