//! Hands the kernels' PTX to the compiler: the committed text if it is fresh, else a new build. Stale PTX never runs.

#[cfg(not(feature = "cuda"))]
fn main() {}

#[cfg(feature = "cuda")]
fn main() {
    if let Err(error) = provide_ptx() {
        eprintln!("the kernels changed and could not be compiled: {error}");
        std::process::exit(1);
    }
}

#[cfg(feature = "cuda")]
fn provide_ptx() -> tb_ptx::Result<()> {
    let kernels = tb_ptx::Kernels::locate();
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed={}", kernels.sources().display());
    for architecture in tb_ptx::ARCHITECTURES {
        println!("cargo::rerun-if-changed={}", kernels.committed_path(architecture).display());
        let ptx = match kernels.fresh(architecture)? {
            Some(ptx) => ptx,
            None => {
                println!("cargo::warning=compiled the edited kernels for {architecture}; `cargo ptx` commits them");
                kernels.compile(architecture, &kernels.scratch())?
            }
        };
        std::fs::write(out.join(format!("{architecture}.ptx")), ptx)?;
    }
    Ok(())
}
