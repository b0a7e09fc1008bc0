//! Reading a quantized model's layers as the kernels take them.

use std::path::PathBuf;

use pyo3::prelude::*;
use tb_prune_host::internals::{Checkpoint, quantized_layer};

use crate::errors::raise;

/// A model's weights, in any format.
#[pyclass(frozen)]
pub struct StoredModel(Checkpoint);

#[pymethods]
impl StoredModel {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| Checkpoint::open(&path)).map(Self).map_err(raise)
    }

    /// A tensor's type and shape, and its codes, indices and scales, if it is quantized and the kernels take it.
    fn quantized(&self, py: Python<'_>, name: &str, may_be_sparse: bool) -> Option<(String, [u64; 2], [Vec<u8>; 3])> {
        let (weights, parts) = py.detach(|| quantized_layer(&self.0, name, may_be_sparse))?;
        self.0.get(name).map(|tensor| (weights.to_string(), [tensor.rows(), tensor.width()], parts))
    }
}
