//! Finds and runs the programs that a kernel build needs.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;
use crate::finish::finish;
use crate::sources::{SOURCES, Unit};
use crate::store::write;

const TARGET: &str = "nvptx64-nvidia-cuda";

/// For `core` and the kernels alike. Lints are left to clippy, which sees the whole crate.
pub const LIBRARY_FLAGS: [&str; 4] = ["--edition=2024", "--crate-type=rlib", "-Copt-level=3", "--cap-lints=allow"];

/// For the kernels alone.
pub const COMPILER_FLAGS: [&str; 6] = [
    "-Ccodegen-units=1",
    // An array stays in registers only if every loop over it is unrolled, and nothing is linked, so every call must
    // be inlined.
    "-Cllvm-args=-unroll-threshold=100000",
    "-Cllvm-args=-inline-threshold=100000",
    "-Cllvm-args=-inline-cold-callsite-threshold=100000",
    // Emit no function that only the host calls.
    "-Zcross-crate-inline-threshold=always",
    // Between two tests of one condition, this pass copies a barrier into both branches, where a split warp hangs.
    "-Zmir-enable-passes=-JumpThreading",
];

/// One build of the kernels.
#[derive(Debug, PartialEq)]
pub struct Architecture {
    /// The name of the target, and of the folder that holds its PTX.
    pub name: &'static str,
    /// The oldest version of PTX that has the build's instructions, because a later one needs a later driver.
    ptx_version: u32,
    /// The cards on which it must not spill. The driver assembles the sm_80 build for whatever card it finds.
    pub cards: &'static [&'static str],
}

/// The two builds: one for every card from Ampere on, and one with Hopper's own instructions.
pub static ARCHITECTURES: [Architecture; 2] = [
    Architecture { name: "sm_80", ptx_version: 80, cards: &["sm_80", "sm_89", "sm_90"] },
    Architecture { name: "sm_90a", ptx_version: 82, cards: &["sm_90a"] },
];

impl Architecture {
    pub(crate) fn flags(&self) -> [String; 2] {
        [format!("-Ctarget-cpu={}", self.name), format!("-Ctarget-feature=+ptx{}", self.ptx_version)]
    }
}

/// Runs a command, and gives all that it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("cannot run {program}: {error}"))?;
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    if output.status.success() { Ok(printed.into_owned()) } else { Err(format!("{program} failed:\n{printed}").into()) }
}

/// Rust's compiler for the GPU, with a sysroot of its own, because the target's `core` is not installed with it.
pub struct Toolchain {
    root: PathBuf,
    /// Holds the sysroot and all that this version of the compiler makes.
    scratch: PathBuf,
    /// Keeps a second build, such as an editor's, out of `scratch`.
    _lock: File,
}

impl Toolchain {
    /// Opens the compiler that a checkout pins. The first use compiles `core`.
    pub fn open(root: &Path) -> Result<Self> {
        let version = run(rustc_in(root).arg("--version"))?.split(' ').nth(1).unwrap_or_default().to_owned();
        let scratch = root.join("target/ptx").join(&version);
        fs::create_dir_all(&scratch)?;
        let lock = File::create(scratch.join("lock"))?;
        lock.lock()?;
        let toolchain = Self { root: root.into(), scratch, _lock: lock };
        toolchain.build_sysroot(&version)?;
        Ok(toolchain)
    }

    /// The folder for intermediate files.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Compiles a unit to finished PTX. The compiler sees a copy of the unit's files and no others, so the result
    /// cannot depend on a file that the unit's digest leaves out.
    pub(crate) fn compile(&self, unit: &Unit, architecture: &Architecture) -> Result<String> {
        let folder = self.scratch.join("build").join(architecture.name).join(&unit.name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        unit.files.iter().try_for_each(|(path, text)| write(&folder.join(SOURCES).join(path), text))?;
        let mut command = self.rustc(&folder, "tb_kernels");
        command.args(COMPILER_FLAGS).args(architecture.flags()).arg("--emit=asm=kernel.s");
        run(command.arg(Path::new(SOURCES).join("lib.rs")))?;
        finish(&fs::read_to_string(folder.join("kernel.s"))?)
    }

    /// Runs clippy on the whole kernel crate, as a GPU build sees it.
    pub fn lint(&self, architecture: &Architecture) -> Result<()> {
        let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        // Flags that are meant for the host do not suit the GPU.
        command.env_remove("RUSTFLAGS").env_remove("CARGO_ENCODED_RUSTFLAGS").env("RUSTC_BOOTSTRAP", "1");
        command.current_dir(&self.root).args(["clippy", "--quiet", "--package=tb-kernels", "--target", TARGET]);
        command.arg("--target-dir").arg(self.scratch.join("clippy"));
        command.args(["--", "-Dwarnings", "--sysroot"]).arg(&self.scratch);
        run(command.args(architecture.flags())).map(drop)
    }

    /// Nothing is linked, so only the metadata of the two libraries is needed.
    fn build_sysroot(&self, version: &str) -> Result<()> {
        let libraries = self.scratch.join("lib/rustlib").join(TARGET).join("lib");
        if libraries.join("libcompiler_builtins.rmeta").exists() {
            return Ok(());
        }
        let core = standard_library(&self.root, version)?.join("core/src/lib.rs");
        let builtins = libraries.join("compiler_builtins.rs");
        write(&builtins, "#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]")?;
        for (name, source) in [("core", core), ("compiler_builtins", builtins)] {
            let flags = ["--emit=metadata", "-Zalways-encode-mir", "-Zforce-unstable-if-unmarked"];
            run(self.rustc(&libraries, name).args(flags).arg(source))?;
        }
        Ok(())
    }

    fn rustc(&self, folder: &Path, crate_name: &str) -> Command {
        let mut command = rustc_in(folder);
        command.env("RUSTC_BOOTSTRAP", "1").args(["--target", TARGET, "--crate-name", crate_name]);
        command.args(LIBRARY_FLAGS).arg("--sysroot").arg(&self.scratch);
        command
    }
}

fn rustc_in(folder: &Path) -> Command {
    let mut command = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    command.current_dir(folder);
    command
}

/// The source of `core`: the toolchain's own if it has it, else conda-forge's.
fn standard_library(root: &Path, version: &str) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = Path::new(run(rustc_in(root).arg("--print=sysroot"))?.trim()).join(LIBRARY);
    if own.exists() {
        return Ok(own);
    }
    from_conda_forge(&format!("rust-src={version}"), LIBRARY).map_err(|error| {
        format!("compiling kernels needs Rust's sources: run `rustup component add rust-src`, or install micromamba ({error})").into()
    })
}

/// NVIDIA's assembler: the one on the path, else conda-forge's.
pub fn ptxas() -> Result<PathBuf> {
    if run(Command::new("ptxas").arg("--version")).is_ok() {
        return Ok("ptxas".into());
    }
    from_conda_forge("cuda-nvcc-tools", "bin/ptxas").map_err(|error| {
        format!("checking PTX needs ptxas: put it on the path, or install micromamba ({error})").into()
    })
}

/// A file of a package, which is installed into the user's cache on first use.
fn from_conda_forge(package: &str, file: &str) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let prefix = cache.ok_or("there is no home folder")?.join("tb-prune").join(package.replace('=', "-"));
    if !prefix.join(file).exists() {
        let arguments = ["create", "--yes", "--quiet", "--no-deps", "--channel=conda-forge", package, "--prefix"];
        run(Command::new("micromamba").args(arguments).arg(&prefix))?;
    }
    Ok(prefix.join(file))
}
