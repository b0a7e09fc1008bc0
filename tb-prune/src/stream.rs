//! Generated text, or a server's URL, on stdout as it comes.

use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::OnceLock;

use tb_prune_host::{Error, Event, Generation, Level, Observer, Result};

use crate::terminal::{Terminal, printable};

pub struct Stream<'a> {
    terminal: &'a Terminal,
    failure: OnceLock<std::io::Error>,
}

impl<'a> Stream<'a> {
    pub fn new(terminal: &'a Terminal) -> Self {
        Self { terminal, failure: OnceLock::new() }
    }

    fn print(&self, text: &str) {
        self.terminal.clear();
        let mut out = std::io::stdout();
        // A model must not drive the terminal either.
        let safe =
            |letter: char| if "\n\t".contains(letter) { letter.into() } else { printable(&String::from(letter)) };
        let text: String = if out.is_terminal() { text.chars().map(safe).collect() } else { text.into() };
        if let Err(error) = out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
            self.failure.set(error).ok();
        }
    }

    /// Ends a command, with a failure to print in place of its outcome.
    pub fn finish(self, outcome: Result<()>) -> Result<bool> {
        match self.failure.get() {
            // A reader that has seen enough, such as `head`, is no failure.
            Some(error) if error.kind() == ErrorKind::BrokenPipe => Ok(true),
            Some(error) => Err(Error::Output(format!("cannot print the text: {error}"))),
            None => outcome.map(|()| true),
        }
    }

    /// Ends the text's line, and logs its speed.
    pub fn close(&self, generation: Generation) {
        self.print("\n");
        if self.failure.get().is_none() {
            self.terminal.notify(Event::Message(Level::Info, &crate::render::generation(&generation)));
        }
    }
}

impl Observer for Stream<'_> {
    fn notify(&self, event: Event<'_>) {
        match event {
            Event::Text(text) => self.print(text),
            Event::Listening(url) => self.print(&format!("{url}\n")),
            _ => {}
        }
        self.terminal.notify(event);
    }

    fn is_cancelled(&self) -> bool {
        self.failure.get().is_some() || self.terminal.is_cancelled()
    }
}
