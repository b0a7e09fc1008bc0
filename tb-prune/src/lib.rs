//! The command line: arguments to a job, events to the terminal. The program and the Python package both enter here;
//! Rust programs use `tb_prune_host`.
#![doc(hidden)]

mod arguments;
mod conversation;
mod launcher;
mod manual;
mod render;
mod stream;
mod terminal;

use std::ffi::OsString;
use std::io::Write;

use arguments::{Arguments, Command};
use launcher::Launcher;
use serde::Serialize;
use serde_json::{Value, json};
use stream::Stream;
use tb_prune_host::{self as host, Error, Event, Job, Level, Observer, Result};
use terminal::{Terminal, printable};

const GATE_NOT_MET: u8 = 3;

/// Runs a command line, without the program's name, and gives its exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let is_own_command_line = Vec::from_iter(std::env::args_os()).ends_with(&arguments);
    let arguments = match Arguments::read(arguments) {
        Ok(arguments) => arguments,
        Err(message) => return message.print().map_or(1, |()| message.exit_code() as u8),
    };
    let terminal = Terminal::new(arguments.verbosity());
    let checked = if is_own_command_line { Ok(()) } else { refuse_to_launch(&arguments) };
    match checked.and_then(|()| run(arguments, &terminal)) {
        Ok(status) => status,
        Err(error) => {
            terminal.fail(&error);
            1 + u8::from(matches!(error, Error::Usage(_)))
        }
    }
}

/// What `--json` would print for it.
pub fn answer(arguments: Vec<OsString>, observer: &dyn Observer) -> Result<Value> {
    let brief = |error: clap::Error| {
        let text = error.to_string();
        let advice = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
        Error::Usage(advice.flat_map(str::split_whitespace).skip(1).collect::<Vec<_>>().join(" "))
    };
    let arguments = Arguments::read(arguments).map_err(brief)?;
    refuse_to_launch(&arguments)?;
    Ok(execute(arguments, observer)?.json)
}

/// `--gpus` runs this process's command line again, which must not be that of a user's script.
fn refuse_to_launch(arguments: &Arguments) -> Result<()> {
    let remedy = "from a script, run it under torchrun with --distributed";
    match arguments.ranks().to_start().is_empty() {
        true => Ok(()),
        false => Err(Error::Usage(format!("only the tb-prune command takes --gpus; {remedy}"))),
    }
}

/// Gives the exit status.
fn run(arguments: Arguments, terminal: &Terminal) -> Result<u8> {
    let wants_json = arguments.json;
    let is_good = match arguments.command {
        Some(Command::Completions { shell }) => print(&manual::completions(shell)),
        Some(Command::Manpage) => print(&manual::man_page()?),
        Some(Command::Generate(flags)) if !wants_json => {
            let stream = Stream::new(terminal);
            let outcome = match flags.prompt {
                Some(_) => host::generate(&flags.into(), &stream).map(|generation| stream.close(generation)),
                None => conversation::hold(&flags.into(), &stream),
            };
            stream.finish(outcome)
        }
        #[cfg(feature = "serve")]
        Some(Command::Serve(flags)) if !wants_json => {
            let stream = Stream::new(terminal);
            let outcome = host::serve(&flags.into(), &stream);
            stream.finish(outcome)
        }
        _ if arguments.is_silent() => execute(arguments, terminal).map(|_| true),
        _ => {
            let Answer { json, lines } = execute(arguments, terminal)?;
            terminal.clear();
            let text = if wants_json {
                format!("{json:#}")
            } else {
                lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
            };
            print((text + "\n").as_bytes())?;
            if json["gate"]["passed"] == false {
                terminal.notify(Event::Message(Level::Error, &render::missed_gate(&json)));
                return Ok(GATE_NOT_MET);
            }
            Ok(json["ok"] != false)
        }
    };
    Ok(u8::from(!is_good?))
}

/// For programs, and for people.
struct Answer {
    json: Value,
    lines: Vec<String>,
}

fn execute(arguments: Arguments, observer: &dyn Observer) -> Result<Answer> {
    fn both<T: Serialize>(found: T, render: fn(&T) -> Vec<String>) -> Answer {
        Answer { json: json!(found), lines: render(&found) }
    }
    let ranks = arguments.ranks();
    let run_job = |is_dry_run, mut job: Job| {
        job.rank = ranks.rank()?;
        if is_dry_run {
            return host::plan(&job, observer).map(|plan| both(plan, render::dry_run));
        }
        let launcher = Launcher::new(ranks.to_start(), observer);
        let outcome = host::prune(&job, &launcher);
        launcher.finish(outcome).map(|report| both(report, render::report))
    };
    Ok(match arguments.command {
        None if arguments.version => {
            both(concat!("tb-prune v", env!("CARGO_PKG_VERSION")), |line| vec![line.to_string()])
        }
        None => run_job(arguments.prune.shared.dry_run, arguments.prune.into())?,
        Some(Command::Quantize(flags)) => run_job(flags.shared.dry_run, (*flags).into())?,
        Some(Command::Recover(flags)) => run_job(flags.shared.dry_run, (*flags).into())?,
        Some(Command::Eval(flags)) => both(host::evaluate(&flags.into(), observer)?, render::evaluation),
        Some(Command::Compare(flags)) => both(host::compare(&flags.into(), observer)?, render::comparison),
        Some(Command::Convert(flags)) => both(host::convert(&flags.into(), observer)?, render::conversion),
        Some(Command::Generate(flags)) if flags.prompt.is_none() => {
            return Err(Error::Usage("a conversation has no JSON result; give --prompt".into()));
        }
        #[cfg(feature = "serve")]
        Some(Command::Serve(_)) => return Err(Error::Usage("a server has no JSON result; leave out --json".into())),
        Some(Command::Generate(flags)) => {
            both(host::generate(&flags.into(), observer)?, |done| vec![done.text.clone()])
        }
        Some(Command::Bench(flags)) => both(host::bench(&flags.into(), observer)?, render::benchmark),
        Some(Command::Inspect { model }) => both(host::inspect(&model, observer)?, render::inspection),
        Some(Command::Verify { model, sparsity }) => {
            both(host::verify(&model, sparsity, observer)?, render::verification)
        }
        Some(Command::Doctor) => both(host::diagnose(), render::diagnosis),
        Some(Command::Completions { .. } | Command::Manpage) => {
            return Err(Error::Usage("that command only prints".into()));
        }
    })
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
