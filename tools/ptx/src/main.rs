//! `cargo ptx` rewrites the committed PTX. `cargo ptx check` checks that it is what the sources give, that the GPU's
//! side of the kernels passes clippy, and that every kernel assembles without spills.

use std::fs;
use std::process::{Command, ExitCode};

use tb_ptx::{ARCHITECTURES, Kernels, Result, ptxas, run};

fn main() -> ExitCode {
    let action = match std::env::args().nth(1).as_deref() {
        None => update,
        Some("check") => check,
        Some(_) => {
            eprintln!("usage: cargo ptx [check]");
            return ExitCode::from(2);
        }
    };
    match ARCHITECTURES.iter().try_for_each(|architecture| action(&Kernels::locate(), architecture)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn update(kernels: &Kernels, architecture: &str) -> Result<()> {
    Ok(fs::write(kernels.committed_path(architecture), kernels.compile(architecture, &kernels.scratch())?)?)
}

fn check(kernels: &Kernels, architecture: &str) -> Result<()> {
    if kernels.fresh(architecture)? != Some(kernels.compile(architecture, &kernels.scratch())?) {
        return Err(format!("the committed {architecture} PTX is stale: run `cargo ptx` and commit the result").into());
    }
    kernels.lint(architecture, &kernels.scratch())?;
    // The driver assembles the sm_80 build for whatever card it finds, so its registers must suffice on later ones.
    let cards: &[&str] = if architecture == "sm_80" { &["sm_80", "sm_89", "sm_90"] } else { &[architecture] };
    cards.iter().try_for_each(|card| assemble(kernels, architecture, card))
}

fn assemble(kernels: &Kernels, architecture: &str, card: &str) -> Result<()> {
    let mut command = Command::new(ptxas()?);
    command
        .args(["--verbose", "--gpu-name", card, "--output-file"])
        .arg(kernels.scratch().join(format!("{card}.cubin")));
    let log = run(command.arg(kernels.committed_path(architecture)))?;
    if let Some(line) = log.lines().find(|line| line.contains("warning") || line.contains("Performance Loss")) {
        return Err(format!("{card}: {line}").into());
    }
    let mut summary = Vec::new();
    for entry in log.split("Compiling entry function '").skip(1) {
        let name = entry.split('\'').next().unwrap_or_default();
        if !entry.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads") {
            return Err(format!("{name} spills on {card}:\n{entry}").into());
        }
        let registers = entry.split("Used ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or("?");
        summary.push(format!("{name} {registers}"));
    }
    if summary.is_empty() {
        return Err(format!("ptxas reported no kernel for {card}:\n{log}").into());
    }
    summary.sort();
    println!("{card}: no spills; registers: {}", summary.join(", "));
    Ok(())
}
