//! The command line: arguments to a job, events to the terminal.

mod arguments;
mod manual;
mod render;
mod terminal;

use std::io::Write;
use std::process::ExitCode;

use arguments::{Arguments, Command};
use serde::Serialize;
use tb_prune_host::{self as host, Error, Result};
use terminal::{Terminal, printable};

fn main() -> ExitCode {
    let arguments = Arguments::from_command_line();
    let terminal = Terminal::new(arguments.verbosity());
    match run(arguments, &terminal) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            terminal.fail(&error);
            ExitCode::from(if matches!(error, Error::Usage(_)) { 2 } else { 1 })
        }
    }
}

/// Whether the answer was a good one.
fn run(arguments: Arguments, terminal: &Terminal) -> Result<bool> {
    let out = Stdout { json: arguments.json, terminal };
    match arguments.command {
        None if arguments.version => {
            out.show(&concat!("tb-prune v", env!("CARGO_PKG_VERSION")), |line| vec![line.to_string()])
        }
        None if arguments.prune.dry_run => out.show(&host::plan(&arguments.prune.into(), terminal)?, render::dry_run),
        None => out.show(&host::prune(&arguments.prune.into(), terminal)?, render::report),
        Some(Command::Eval(eval)) => out.show(&host::evaluate(&eval.into(), terminal)?, render::evaluation),
        Some(Command::Convert(flags)) => out.show(&host::convert(&flags.into(), terminal)?, render::conversion),
        Some(Command::Inspect { model }) => out.show(&host::inspect(&model, terminal)?, render::inspection),
        Some(Command::Verify { model, sparsity }) => {
            let verification = host::verify(&model, sparsity, terminal)?;
            Ok(out.show(&verification, render::verification)? && verification.ok)
        }
        Some(Command::Completions { shell }) => print(&manual::completions(shell)),
        Some(Command::Manpage) => print(&manual::man_page()?),
        Some(Command::Doctor) => {
            let diagnosis = host::diagnose();
            Ok(out.show(&diagnosis, render::diagnosis)? && diagnosis.ok)
        }
    }
}

struct Stdout<'a> {
    json: bool,
    terminal: &'a Terminal,
}

impl Stdout<'_> {
    fn show<T: Serialize>(&self, answer: &T, render: fn(&T) -> Vec<String>) -> Result<bool> {
        self.terminal.clear();
        let text = match self.json {
            true => serde_json::to_string_pretty(answer).map_err(|error| Error::Internal(error.to_string()))?,
            false => render(answer).iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"),
        };
        print((text + "\n").as_bytes())
    }
}

fn print(text: &[u8]) -> Result<bool> {
    match std::io::stdout().write_all(text) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::Output(format!("cannot print the result: {error}")))
        }
        _ => Ok(true),
    }
}
