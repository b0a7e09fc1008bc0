//! Compiles the kernel crate to PTX, for the host's build script and for `cargo ptx`.
//!
//! Each file of `kernels-rs/src/ops` is compiled apart, with only the files that it imports, into
//! `kernels-rs/ptx/<architecture>/<file>.ptx`. A manifest holds a hash of each one's sources, so a build compiles only
//! the kernels that an edit reaches, and needs no GPU toolchain when there are none.

mod finish;
mod sources;
mod store;
#[cfg(test)]
mod tests;
mod toolchain;

use std::collections::HashMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use sha2::{Digest, Sha256};
use sources::{SOURCES, SourceFile, Unit};
pub use store::{Module, Store};
pub use toolchain::{ARCHITECTURES, Architecture, Toolchain, ptxas, run};

/// Any failure, worded for a kernel author.
pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PINNED_TOOLCHAIN: &str = "rust-toolchain.toml";

/// The kernel crate of a checkout.
pub struct Kernels {
    root: PathBuf,
    units: Vec<Unit>,
    /// The hash of the compiler's version and flags, and of the code that finishes its output.
    settings: [u8; 32],
}

impl Kernels {
    /// Reads the kernel crate that lies beside this one.
    pub fn read() -> Result<Self> {
        Self::read_from(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))
    }

    fn read_from(root: &Path) -> Result<Self> {
        let settings = Sha256::new()
            .chain_update([&toolchain::LIBRARY_FLAGS[..], &toolchain::COMPILER_FLAGS].concat().join(" "))
            .chain_update(SourceFile::parse("finish.rs".into(), include_str!("finish.rs").into())?.digest)
            .chain_update(fs::read(root.join(PINNED_TOOLCHAIN))?);
        let units = sources::units(&root.join(SOURCES))?;
        Ok(Self { root: root.into(), units, settings: settings.finalize().into() })
    }

    /// The files and folders that decide the result of [`Self::current`].
    pub fn inputs(&self) -> [PathBuf; 3] {
        [self.root.join(SOURCES), self.root.join(PINNED_TOOLCHAIN), self.committed().0]
    }

    /// The PTX that is under version control.
    pub fn committed(&self) -> Store {
        Store(self.root.join("kernels-rs/ptx"))
    }

    /// The compiler for the GPU.
    pub fn toolchain(&self) -> Result<Toolchain> {
        Toolchain::open(&self.root)
    }

    /// The PTX of today's sources. Only what is neither committed nor cached is compiled.
    pub fn current(&self) -> Result<Vec<Module>> {
        let mut modules = self.modules();
        let stale = self.committed().load(&mut modules);
        if !stale.is_empty() {
            let toolchain = self.toolchain()?;
            let cache = Store(toolchain.scratch().join("cache"));
            self.compile(cache.load(stale), &toolchain)?;
            cache.save(&modules)?;
        }
        refuse_shared_names(&modules)?;
        Ok(modules)
    }

    /// The PTX of today's sources, all compiled anew.
    pub fn compile_all(&self, toolchain: &Toolchain) -> Result<Vec<Module>> {
        let mut modules = self.modules();
        self.compile(modules.iter_mut().collect(), toolchain)?;
        refuse_shared_names(&modules)?;
        Ok(modules)
    }

    /// A module for each kernel source and architecture, still without its PTX.
    fn modules(&self) -> Vec<Module> {
        let module = |unit: &Unit, architecture: &'static Architecture| {
            let inputs = Sha256::new().chain_update(self.settings).chain_update(unit.digest);
            let inputs = inputs.chain_update(architecture.flags().join(" ")).finalize().into();
            Module { architecture, name: unit.name.clone(), ptx: String::new(), inputs }
        };
        self.units.iter().flat_map(|unit| ARCHITECTURES.iter().map(|build| module(unit, build))).collect()
    }

    fn compile(&self, modules: Vec<&mut Module>, toolchain: &Toolchain) -> Result<()> {
        // The largest kernels are neighbours, so the threads take one module at a time and not a range of them.
        modules.into_iter().par_bridge().try_for_each(|module| {
            let unit = self.units.iter().find(|unit| unit.name == module.name).expect("a module comes from a unit");
            let compiled = toolchain.compile(unit, module.architecture);
            module.ptx = compiled.map_err(|error| format!("{}: {error}", module.path()))?;
            Ok(())
        })
    }
}

/// The host finds a kernel by its entry's name, and no linker is there to notice that two have the same.
fn refuse_shared_names(modules: &[Module]) -> Result<()> {
    let mut sources = HashMap::new();
    for module in modules {
        for entry in finish::entry_names(&module.ptx) {
            if let Some(other) = sources.insert((module.architecture.name, entry), &module.name) {
                return Err(format!("{other}.rs and {}.rs both have an entry {entry}: rename one", module.name).into());
            }
        }
    }
    Ok(())
}
