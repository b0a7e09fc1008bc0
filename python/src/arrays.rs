//! Kernels and solvers on matrices that come as DLPack capsules, in place.

use std::cell::RefCell;

use pyo3::prelude::*;
use tb_kernels::ops::{Axis, Geometry};
use tb_prune_host::internals::{BorrowedCall, Interop, Matrix, open_device};
use tb_prune_host::{DeviceChoice, Result, Silent};

use crate::{dlpack, raise};

thread_local! {
    /// A GPU stays with the thread that opened it.
    static OPEN: RefCell<Vec<(DeviceChoice, Interop)>> = const { RefCell::new(Vec::new()) };
}

type Capsule<'py> = Bound<'py, PyAny>;
/// The channels, and for each axis its pixels, taps, stride, dilation and both paddings.
type Shape = (u32, [[u32; 6]; 2]);

fn geometry((channels, axes): Shape) -> Geometry {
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
    fn visit<const N: usize, T: Send>(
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
            work(unsafe { open[known].1.visit(matrices, self.stream) })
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

    fn add_to_gram(&self, gram: Capsule, inputs: Capsule, shape: Option<Shape>) -> PyResult<u64> {
        self.visit([gram, inputs], |visit| visit.add_to_gram(shape.map(geometry)))
    }

    fn solve(
        &self,
        weights: Capsule,
        gram: Capsule,
        tokens: u64,
        sparsity: &str,
        method: &str,
    ) -> PyResult<(String, Option<f64>, Vec<String>)> {
        let solution = self.visit([weights, gram], |visit| visit.solve(tokens, sparsity.parse()?, method.parse()?))?;
        Ok((solution.method.to_string(), solution.relative_error(), solution.remarks))
    }

    fn keep_largest(&self, weights: Capsule, scores: Capsule, sparsity: &str) -> PyResult<()> {
        self.visit([weights, scores], |visit| visit.keep_largest(sparsity.parse()?))
    }

    fn fisher_diagonal(&self, gradients: Capsule, out: Capsule) -> PyResult<()> {
        self.visit([gradients, out], |visit| visit.fisher_diagonal())
    }

    fn importance(&self, weights: Capsule, fisher: Capsule, out: Capsule, damping: f32) -> PyResult<()> {
        self.visit([weights, fisher, out], |visit| visit.importance(damping))
    }

    fn im2col(&self, images: Capsule, patches: Capsule, shape: Shape) -> PyResult<()> {
        self.visit([images, patches], |visit| visit.im2col(geometry(shape)))
    }

    fn col2im(&self, patches: Capsule, images: Capsule, shape: Shape) -> PyResult<()> {
        self.visit([patches, images], |visit| visit.col2im(geometry(shape)))
    }

    fn compress(&self, dense: Capsule, values: Capsule, indices: Capsule) -> PyResult<()> {
        self.visit([dense, values, indices], |visit| visit.compress())
    }

    fn linear(&self, inputs: Capsule, values: Capsule, indices: Capsule, out: Capsule) -> PyResult<()> {
        self.visit([inputs, values, indices, out], |visit| visit.linear())
    }
}
