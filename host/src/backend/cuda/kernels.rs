//! The PTX of both builds, and the kernels that the driver has assembled from it so far.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;

use cust::module::Module;
use cust::sys::{self, CUfunction, CUfunction_attribute};
use tb_kernels::{Entry, HALF_SHARED_BYTES};

use super::driver;
use super::errors::Explain;
use crate::types::{Error, Result};

/// The shared memory that keeps two blocks of a kernel off one of Hopper's multiprocessors.
pub(super) const OVER_HALF_SHARED_BYTES: u32 = HALF_SHARED_BYTES + 1024;

/// One compilation of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// For any card from Ampere on.
    Sm80,
    /// With Hopper's own instructions.
    Sm90a,
}

impl Build {
    /// Both builds, the faster one first.
    pub const ALL: [Self; 2] = [Self::Sm90a, Self::Sm80];

    pub(super) fn runs_on(self, capability: (i32, i32)) -> bool {
        if self == Self::Sm90a { capability == (9, 0) } else { capability.0 >= 8 }
    }

    /// A module of one entry. Assembling only what a job launches keeps its first start short.
    fn module_source(self, name: &str) -> Option<String> {
        const ENTRY: &str = ".visible .entry ";
        let files: &[&str] = match self {
            Self::Sm80 => &include!(concat!(env!("OUT_DIR"), "/sm_80.rs")),
            Self::Sm90a => &include!(concat!(env!("OUT_DIR"), "/sm_90a.rs")),
        };
        files.iter().find_map(|file| {
            let mut parts = file.split(ENTRY);
            let preamble = parts.next()?;
            let entry = parts.find(|entry| entry.strip_prefix(name).is_some_and(|rest| rest.starts_with('(')))?;
            Some([preamble, ENTRY, entry].concat())
        })
    }
}

impl fmt::Display for Build {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Sm80 { "sm_80" } else { "sm_90a" })
    }
}

pub(super) struct Kernels {
    build: Build,
    loaded: RefCell<HashMap<&'static str, (CUfunction, Module)>>,
}

impl Kernels {
    pub fn new(build: Build) -> Self {
        Self { build, loaded: RefCell::default() }
    }

    pub fn build(&self) -> Build {
        self.build
    }

    /// The driver's handle of a kernel, valid while `self` lives.
    pub fn function<E: Entry>(&self) -> Result<CUfunction> {
        if let Some(&(function, _)) = self.loaded.borrow().get(E::NAME) {
            return Ok(function);
        }
        let missing = || Error::Internal(format!("the {} build has no kernel {}", self.build, E::NAME));
        let doing = format!("loading {}", E::NAME);
        let module = Module::from_ptx(self.build.module_source(E::NAME).ok_or_else(missing)?, &[]).doing(&doing)?;
        let function = module.get_function(E::NAME).doing(&doing)?.to_raw();
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = if E::TAKES_HALF && self.build == Build::Sm90a { OVER_HALF_SHARED_BYTES } else { E::SHARED_BYTES };
        // SAFETY: the handle is of a live module.
        driver::check(unsafe { sys::cuFuncSetAttribute(function, limit, bytes as i32) }).doing(&doing)?;
        self.loaded.borrow_mut().insert(E::NAME, (function, module));
        Ok(function)
    }
}

#[cfg(test)]
mod tests {
    use super::Build;

    #[test]
    fn a_module_holds_exactly_the_named_entry() {
        let source = Build::Sm90a.module_source("gemm_wgmma_nt").unwrap();
        assert!(source.contains(".target sm_90a") && source.contains("wgmma.mma_async"));
        assert_eq!(source.matches(".entry").count(), 1);
        assert_eq!(Build::Sm80.module_source("gemm_wgmma_nt"), None);
        assert_eq!(Build::Sm80.module_source("gemm"), None);
    }
}
