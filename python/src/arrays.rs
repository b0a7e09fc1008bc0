//! Kernels and solvers on matrices that come as DLPack capsules, in place.

use std::cell::RefCell;

use pyo3::prelude::*;
use tb_kernels::ops::{Axis, Geometry};
use tb_prune_host::internals::{BorrowedCall, Interop, Matrix, open_device};
use tb_prune_host::{DeviceChoice, Error, Result, Silent};

use crate::dlpack;
use crate::errors::raise;

thread_local! {
    /// A GPU stays with the thread that opened it.
    static OPEN: RefCell<Vec<(DeviceChoice, Interop)>> = const { RefCell::new(Vec::new()) };
}

type Capsule<'py> = Bound<'py, PyAny>;
/// A convolution as Python passes it: the channels, and for each axis its pixels, taps, stride, dilation and both
/// paddings.
type ConvolutionShape = (u32, [[u32; 6]; 2]);

fn geometry((channels, axes): ConvolutionShape) -> Geometry {
    let axis = |[pixels, taps, stride, dilation, before, after]: [u32; 6]| Axis {
        pixels,
        taps,
        stride,
        dilation,
        padding: [before, after],
    };
    Geometry { channels, axes: axes.map(axis) }
}

/// Where some arrays are, and the CUDA stream that their owner works on.
#[pyclass(frozen)]
pub struct Device {
    choice: DeviceChoice,
    stream: u64,
}

impl Device {
    /// Runs `work` on the matrices in some capsules, without the GIL. The device is opened on first use.
    fn with_matrices<const N: usize, T: Send>(
        &self,
        capsules: [Capsule; N],
        work: impl FnOnce(BorrowedCall<N>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut matrices = [Matrix::ABSENT; N];
        for (matrix, capsule) in matrices.iter_mut().zip(&capsules) {
            *matrix = dlpack::matrix(capsule, self.choice)?;
        }
        let run = |open: &mut Vec<(DeviceChoice, Interop)>| {
            let known = open.iter().position(|(choice, _)| *choice == self.choice).unwrap_or(open.len());
            if known == open.len() {
                open.push((self.choice, Interop::new(open_device(self.choice, &Silent)?)));
            }
            // SAFETY: the capsules keep these matrices alive on this device, and their owner frees on this stream.
            work(unsafe { open[known].1.borrow(matrices, self.stream) })
        };
        capsules[0].py().detach(|| OPEN.with_borrow_mut(run)).map_err(raise)
    }
}

#[pymethods]
impl Device {
    #[new]
    fn new(name: &str, stream: u64) -> PyResult<Self> {
        Ok(Self { choice: name.parse().map_err(raise)?, stream })
    }

    fn add_to_gram(&self, gram: Capsule, inputs: Capsule, shape: Option<ConvolutionShape>) -> PyResult<u64> {
        self.with_matrices([gram, inputs], |call| call.add_to_gram(shape.map(geometry)))
    }

    fn solve(
        &self,
        weights: Capsule,
        gram: Capsule,
        tokens: u64,
        sparsity: &str,
        method: &str,
    ) -> PyResult<(String, Option<f64>, Vec<String>)> {
        let solution =
            self.with_matrices([weights, gram], |call| call.solve(tokens, sparsity.parse()?, method.parse()?))?;
        Ok((solution.method.to_string(), solution.relative_error(), solution.remarks))
    }

    fn keep_largest(&self, weights: Capsule, scores: Capsule, sparsity: &str) -> PyResult<()> {
        self.with_matrices([weights, scores], |call| call.keep_largest(sparsity.parse()?))
    }

    fn fisher_diagonal(&self, gradients: Capsule, out: Capsule) -> PyResult<()> {
        self.with_matrices([gradients, out], |call| call.fisher_diagonal())
    }

    fn importance(&self, weights: Capsule, fisher: Capsule, out: Capsule, damping: f32) -> PyResult<()> {
        self.with_matrices([weights, fisher, out], |call| call.importance(damping))
    }

    fn im2col(&self, images: Capsule, patches: Capsule, shape: ConvolutionShape) -> PyResult<()> {
        self.with_matrices([images, patches], |call| call.im2col(geometry(shape)))
    }

    fn col2im(&self, patches: Capsule, images: Capsule, shape: ConvolutionShape) -> PyResult<()> {
        self.with_matrices([patches, images], |call| call.col2im(geometry(shape)))
    }

    fn compress(&self, dense: Capsule, values: Capsule, indices: Capsule) -> PyResult<()> {
        self.with_matrices([dense, values, indices], |call| call.compress())
    }

    fn linear(&self, inputs: Capsule, values: Capsule, indices: Capsule, out: Capsule) -> PyResult<()> {
        self.with_matrices([inputs, values, indices, out], |call| call.linear())
    }

    fn decompress(&self, codes: Capsule, scales: Capsule, out: Capsule, weights: &str) -> PyResult<()> {
        self.with_matrices([codes, scales, out], |call| call.decompress(weights.parse()?))
    }

    /// `matrices` are the inputs, the output, the codes, the scales and any indices.
    fn quantized_linear(&self, matrices: Vec<Capsule>, weights: &str) -> PyResult<()> {
        match <[Capsule; 5]>::try_from(matrices).map_err(<[Capsule; 4]>::try_from) {
            Ok(sparse) => self.with_matrices(sparse, |call| call.quantized_linear(weights.parse()?)),
            Err(Ok(dense)) => self.with_matrices(dense, |call| call.quantized_linear(weights.parse()?)),
            Err(Err(_)) => Err(raise(Error::Usage("a quantized layer takes four or five arrays".into()))),
        }
    }
}
