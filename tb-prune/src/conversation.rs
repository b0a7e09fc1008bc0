//! The user's turns of a chat, a line of stdin each.

use std::io::{IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tb_prune_host::{Error, Event, GenerateJob, Observer, Result};

use crate::stream::Stream;

/// Answers each line until the input ends.
pub fn hold(job: &GenerateJob, stream: &Stream) -> Result<()> {
    // A read outlasts Ctrl-C, so it has a thread of its own.
    let (sender, lines) = mpsc::sync_channel(0);
    std::thread::spawn(move || std::io::stdin().lines().try_for_each(|line| sender.send(line)));
    let (mut has_answered, mut outcome) = (false, Ok(()));
    let failure = &mut outcome;
    let turns = std::iter::from_fn(move || {
        if std::mem::replace(&mut has_answered, true) {
            stream.notify(Event::Text("\n"));
        }
        ask();
        while !stream.is_cancelled() {
            match lines.recv_timeout(Duration::from_millis(100)) {
                Ok(Ok(line)) if line.trim().is_empty() => ask(),
                Ok(Ok(line)) => return Some(line.trim_start_matches('\u{feff}').to_owned()),
                Ok(Err(why)) => {
                    *failure = Err(Error::Text(format!("cannot read the next turn: {why}; give lines of UTF-8")));
                    break;
                }
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        None
    });
    tb_prune_host::chat(job, turns, stream).and(outcome)
}

fn ask() {
    if std::io::stdin().is_terminal() {
        write!(std::io::stderr(), "> ").ok();
    }
}
