//! Finds and runs the programs that a kernel build needs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;

/// Runs a command, and gives all that it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("cannot run {program}: {error}"))?;
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    if output.status.success() { Ok(printed.into_owned()) } else { Err(format!("{program} failed:\n{printed}").into()) }
}

/// A cargo subcommand on the kernel crate, for the GPU target, open for the compiler's flags.
pub fn cargo_for_gpu(subcommand: &str, root: &Path, scratch: &Path) -> Result<Command> {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // A build script inherits the host build's settings, which do not suit the GPU.
    for name in ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS"] {
        command.env_remove(name);
    }
    command
        .current_dir(root)
        .env("RUSTC_BOOTSTRAP", "1")
        // An incremental build keeps bounds checks that a whole one proves needless.
        .env("CARGO_INCREMENTAL", "0")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", standard_library(root)?)
        .args([subcommand, "--quiet", "--release", "--package=tb-kernels", "--target=nvptx64-nvidia-cuda"])
        .args(["-Zbuild-std=core", "--target-dir"])
        .arg(scratch)
        .arg("--");
    Ok(command)
}

/// The source of `core`: the toolchain's own if it has it, else conda-forge's.
fn standard_library(root: &Path) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let rustc = |argument| {
        run(Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into())).current_dir(root).arg(argument))
    };
    let own = Path::new(rustc("--print=sysroot")?.trim()).join(LIBRARY);
    if own.exists() {
        return Ok(own);
    }
    let version = rustc("--version")?.split(' ').nth(1).unwrap_or_default().to_owned();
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
