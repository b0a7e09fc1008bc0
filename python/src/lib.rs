//! The native part of the Python package: commands, and kernels on arrays that Python owns.

mod arrays;
mod commands;
mod dlpack;
mod files;

use pyo3::prelude::*;
use tb_prune_host::Error;

/// The exception of `tb_prune.errors` for an error.
fn raise(error: Error) -> PyErr {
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

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrays::Device>()?;
    module.add_function(wrap_pyfunction!(commands::answer, module)?)?;
    module.add_function(wrap_pyfunction!(commands::main, module)?)?;
    module.add_function(wrap_pyfunction!(files::read_tb, module)?)?;
    module.add_function(wrap_pyfunction!(files::write_tb, module)?)
}
