//! `--gpus N`: this process is rank 0, and starts the others with its own command line.

use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tb_prune_host::{Error, Event, Observer, Result};

/// Watches a job, and starts its other ranks once it is planned. A bad input then gets one message, and not one from each.
pub struct Launcher<'a> {
    observer: &'a dyn Observer,
    ranks: Range<u32>,
    started: Mutex<Vec<std::io::Result<Child>>>,
}

impl<'a> Launcher<'a> {
    pub fn new(ranks: Range<u32>, observer: &'a dyn Observer) -> Self {
        Self { observer, ranks, started: Mutex::default() }
    }

    fn started(&self) -> MutexGuard<'_, Vec<std::io::Result<Child>>> {
        self.started.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How the first of the other ranks to fail has ended.
    fn failure(&self) -> Option<String> {
        self.ranks.clone().zip(self.started().iter_mut()).find_map(|(rank, child)| match child {
            Ok(child) => {
                let status = child.try_wait().ok()?.filter(|status| !status.success())?;
                Some(format!("rank {rank} has ended with {status}"))
            }
            Err(error) => Some(format!("cannot start rank {rank}: {error}")),
        })
    }

    /// Ends the other ranks, which have nothing left to do once this one has an outcome.
    pub fn finish<T>(self, outcome: Result<T>) -> Result<T> {
        let failure = self.failure().filter(|_| !self.observer.is_cancelled());
        for child in self.started().iter_mut().flatten() {
            child.kill().and_then(|()| child.wait()).ok();
        }
        match (outcome, failure) {
            (Err(Error::Cancelled), Some(failure)) => Err(Error::Device(failure)),
            (outcome, _) => outcome,
        }
    }
}

impl Observer for Launcher<'_> {
    fn notify(&self, event: Event<'_>) {
        if matches!(event, Event::Planned(_)) {
            // The first word is Python's if the package's script was run, and `current_exe` would lose its environment.
            let start = |rank| {
                let mut words = std::env::args_os();
                let mut command = Command::new(words.next().unwrap_or_default());
                command.args(words).arg(format!("--rank={rank}")).stdin(Stdio::null()).spawn()
            };
            self.started().extend(self.ranks.clone().map(start));
        }
        self.observer.notify(event);
    }

    fn is_cancelled(&self) -> bool {
        self.observer.is_cancelled() || self.failure().is_some()
    }
}
