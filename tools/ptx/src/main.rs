//! `cargo ptx` brings the committed PTX up to date. `cargo ptx check` checks that it is what the sources give, that the
//! GPU's side of the kernels passes clippy, and that every kernel assembles without spills.

use std::process::{Command, ExitCode};

use rayon::prelude::*;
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
    match Kernels::read().and_then(|kernels| action(&kernels)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn update(kernels: &Kernels) -> Result<()> {
    for path in kernels.committed().save(&kernels.current()?)? {
        println!("updated kernels-rs/ptx/{path}");
    }
    Ok(())
}

fn check(kernels: &Kernels) -> Result<()> {
    let (toolchain, ptxas, committed) = (kernels.toolchain()?, ptxas()?, kernels.committed());
    ARCHITECTURES.iter().try_for_each(|architecture| toolchain.lint(architecture))?;
    let modules = kernels.compile_all(&toolchain)?;
    let stale: Vec<_> = committed.changes(&modules).into_keys().collect();
    if !stale.is_empty() {
        return Err(format!("stale in kernels-rs/ptx: {}. Run `cargo ptx` and commit it.", stale.join(", ")).into());
    }
    for architecture in &ARCHITECTURES {
        for card in architecture.cards {
            let own = modules.iter().filter(|module| module.architecture == architecture && !module.ptx.is_empty());
            let assemble = own.par_bridge().map(|module| {
                let cubin = toolchain.scratch().join(format!("{}.{card}.cubin", module.name));
                let mut command = Command::new(&ptxas);
                command.args(["--verbose", "--gpu-name", card, "--output-file"]).arg(cubin);
                let log = run(command.arg(committed.0.join(module.path())))?;
                registers(&log).map_err(|error| format!("{} on {card}: {error}", module.path()).into())
            });
            let mut summary = assemble.collect::<Result<Vec<_>>>()?.concat();
            summary.sort();
            println!("{card}: no spills; registers: {}", summary.join(", "));
        }
    }
    Ok(())
}

/// Each entry's name and count of registers, from a log of `ptxas` that shows no spill and no warning.
fn registers(log: &str) -> Result<Vec<String>> {
    if let Some(line) = log.lines().find(|line| line.contains("warning") || line.contains("Performance Loss")) {
        return Err(line.into());
    }
    let mut summary = Vec::new();
    for entry in log.split("Compiling entry function '").skip(1) {
        let name = entry.split('\'').next().unwrap_or_default();
        if !entry.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads") {
            return Err(format!("{name} spills:\n{entry}").into());
        }
        let registers = entry.split("Used ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or("?");
        summary.push(format!("{name} {registers}"));
    }
    if summary.is_empty() { Err(format!("ptxas reported no kernel:\n{log}").into()) } else { Ok(summary) }
}
