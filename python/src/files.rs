//! `.tb` files, with weights as the bytes of f64.

use std::borrow::Cow;
use std::path::PathBuf;

use pyo3::prelude::*;
use tb_prune_host::{Mask, Pattern, TbFile};

use crate::errors::raise;

/// Reads a `.tb` file, and returns the weights, their stored type and their pattern.
#[pyfunction]
pub fn read_tb(py: Python<'_>, path: PathBuf) -> PyResult<(Cow<'static, [u8]>, String, Option<String>)> {
    let file = py.detach(|| TbFile::read(&path)).map_err(raise)?;
    let weights = file.weights::<f64>().into_iter().flat_map(f64::to_ne_bytes).collect();
    Ok((weights, file.precision().to_string(), file.pattern().map(|pattern| pattern.to_string())))
}

/// Writes a `.tb` file. `pruned` is a pattern, and a mask with a byte for each weight.
#[pyfunction]
pub fn write_tb(
    py: Python<'_>,
    path: PathBuf,
    weights: &[u8],
    dtype: &str,
    pruned: Option<(String, Vec<u8>)>,
) -> PyResult<()> {
    let write = || {
        let weights: Vec<f64> = weights.as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes)).collect();
        let masked = pruned.map(|(pattern, kept)| {
            let (pattern, mask): (Pattern, Mask) =
                (pattern.parse()?, kept.into_iter().map(|byte| byte != 0).collect::<Vec<_>>().into());
            mask.to_bytes(pattern).map(|bytes| (pattern, bytes))
        });
        TbFile::new(&weights, dtype.parse()?, masked.transpose()?)?.write(&path)
    };
    py.detach(write).map_err(raise)
}
