//! Hands the kernels' PTX to the compiler: the committed files that are fresh, and a new build of the others.

#[cfg(not(feature = "cuda"))]
fn main() {}

#[cfg(feature = "cuda")]
fn main() {
    if let Err(error) = provide_ptx() {
        eprintln!("the kernels changed and could not be compiled: {error}");
        std::process::exit(1);
    }
}

/// Writes the PTX into `OUT_DIR`, and for each architecture a Rust array that includes its files.
#[cfg(feature = "cuda")]
fn provide_ptx() -> tb_ptx::Result<()> {
    let kernels = tb_ptx::Kernels::read()?;
    for input in kernels.inputs() {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    let modules = kernels.current()?;
    if !kernels.committed().changes(&modules).is_empty() {
        println!("cargo::warning=using the edited kernels; `cargo ptx` brings the committed PTX up to date");
    }
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    tb_ptx::Store(out.clone()).save(&modules)?;
    for architecture in &tb_ptx::ARCHITECTURES {
        let own = modules.iter().filter(|module| module.architecture == architecture && !module.ptx.is_empty());
        let items: String = own.map(|module| format!("include_str!({:?}),\n", module.path())).collect();
        std::fs::write(out.join(format!("{}.rs", architecture.name)), format!("[\n{items}]\n"))?;
    }
    Ok(())
}
