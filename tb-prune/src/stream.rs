//! Generated text on stdout, as it comes.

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
        let mut out = std::io::stdout();
        // A model must not drive the terminal either.
        let safe =
            |letter: char| if "\n\t".contains(letter) { letter.into() } else { printable(&String::from(letter)) };
        let text: String = if out.is_terminal() { text.chars().map(safe).collect() } else { text.into() };
        if let Err(error) = out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
            self.failure.set(error).ok();
        }
    }

    pub fn finish(self, generation: Result<Generation>) -> Result<bool> {
        if generation.is_ok() {
            self.print("\n");
        }
        match self.failure.get() {
            // A reader that has seen enough, such as `head`, is no failure.
            Some(error) if error.kind() == ErrorKind::BrokenPipe => Ok(true),
            Some(error) => Err(Error::Output(format!("cannot print the text: {error}"))),
            None => {
                self.terminal.notify(Event::Message(Level::Info, &crate::render::generation(&generation?)));
                Ok(true)
            }
        }
    }
}

impl Observer for Stream<'_> {
    fn notify(&self, event: Event<'_>) {
        if let Event::Text(text) = event {
            self.terminal.clear();
            self.print(text);
        }
        self.terminal.notify(event);
    }

    fn is_cancelled(&self) -> bool {
        self.failure.get().is_some() || self.terminal.is_cancelled()
    }
}
