//! Turning the library's errors into Python exceptions.

use pyo3::prelude::*;
use tb_prune_host::Error;

/// The exception of `tb_prune.errors` for an error.
pub fn raise(error: Error) -> PyErr {
    let name = match error {
        Error::Usage(_) => "UsageError",
        Error::Model(_) => "ModelError",
        Error::Text(_) => "TextError",
        Error::Output(_) => "OutputError",
        Error::Device(_) => "DeviceError",
        Error::Numerical(_) => "NumericalError",
        _ => "Error",
    };
    Python::attach(|py| {
        let exception = py.import("tb_prune.errors").and_then(|errors| errors.call_method1(name, (error.to_string(),)));
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}
