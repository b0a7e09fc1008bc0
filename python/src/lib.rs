//! The native part of the Python package: commands, and kernels on arrays that Python owns.

mod arrays;
mod commands;
mod dlpack;
mod errors;
mod files;
mod quantized;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrays::Device>()?;
    module.add_class::<quantized::StoredModel>()?;
    module.add_function(wrap_pyfunction!(commands::answer, module)?)?;
    module.add_function(wrap_pyfunction!(commands::main, module)?)?;
    module.add_function(wrap_pyfunction!(files::read_tb, module)?)?;
    module.add_function(wrap_pyfunction!(files::write_tb, module)?)
}
