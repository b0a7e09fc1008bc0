//! How progress leaves the library, which never prints.

use super::{Error, Level, Plan, Result};

/// Something that happened in a job.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The work is planned and about to start.
    Planned(&'a Plan),
    /// A stage has done so many of its steps; it opens with none done.
    #[non_exhaustive]
    Progress {
        /// What the stage does.
        stage: &'a str,
        /// Steps done.
        done: u64,
        /// Steps in all.
        total: u64,
    },
    /// The next piece of a text that is being generated.
    Text(&'a str),
    /// A line for the log.
    Message(Level, &'a str),
    /// A server is ready for requests at this base URL.
    Listening(&'a str),
}

/// Follows a job, and may stop it.
pub trait Observer: Sync {
    /// Called for each event, perhaps from another thread.
    fn notify(&self, event: Event<'_>);

    /// Asked between steps. On `true` the job cleans up and fails with [`Error::Cancelled`].
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// An observer that ignores everything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silent;

impl Observer for Silent {
    fn notify(&self, _: Event<'_>) {}
}

impl dyn Observer + '_ {
    pub(crate) fn say(&self, level: Level, message: impl AsRef<str>) {
        self.notify(Event::Message(level, message.as_ref()));
    }

    pub(crate) fn stop_if_cancelled(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// The count of one stage's steps.
pub struct Progress<'a> {
    observer: &'a dyn Observer,
    stage: &'a str,
    done: u64,
    total: u64,
}

impl<'a> Progress<'a> {
    /// Opens a stage.
    pub fn start(observer: &'a dyn Observer, stage: &'a str, total: u64) -> Self {
        observer.notify(Event::Progress { stage, done: 0, total });
        Self { observer, stage, done: 0, total }
    }

    /// A count that nobody sees, for work within another stage. It can still be cancelled.
    pub fn unseen(observer: &'a dyn Observer) -> Self {
        Self { observer, stage: "", done: 0, total: 0 }
    }

    /// Counts finished steps, and fails if the observer asks to stop.
    pub fn advance(&mut self, steps: u64) -> Result<()> {
        let done = self.total.min(self.done + steps);
        if std::mem::replace(&mut self.done, done) != done {
            self.observer.notify(Event::Progress { stage: self.stage, done, total: self.total });
        }
        self.observer.stop_if_cancelled()
    }
}
