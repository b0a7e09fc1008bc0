//! Stands in for the crate through which `cust` finds and links a CUDA installation.

/// Links nothing: tb-prune opens the driver at run time, if there is one.
pub fn include_cuda() {}
