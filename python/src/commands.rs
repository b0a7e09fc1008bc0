//! The program's commands. A job runs on other threads, while Python's own shows its events and sees Ctrl-C.

use std::ffi::OsString;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use pyo3::prelude::*;
use tb_prune_host::{Error, Event, Observer};

use crate::errors::raise;

/// The arguments of Python's listener: the event's kind, its text, and for progress the steps done and in all.
type Notice = (String, String, u64, u64);

/// Passes a job's events to Python's thread, and a cancellation back to the job.
struct ChannelObserver<'a> {
    notices: Sender<Notice>,
    is_cancelled: &'a AtomicBool,
}

impl Observer for ChannelObserver<'_> {
    fn notify(&self, event: Event<'_>) {
        let notice = match event {
            Event::Progress { stage, done, total, .. } => ("progress".into(), stage.into(), done, total),
            Event::Message(level, message) => (level.to_string(), message.into(), 0, 0),
            Event::Text(text) => ("text".into(), text.into(), 0, 0),
            _ => return,
        };
        self.notices.send(notice).ok();
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

/// Runs a command line, and returns what `--json` would print. An exception in `listen` or a signal stops the job, and
/// is raised once that has cleaned up.
#[pyfunction]
pub fn answer(py: Python<'_>, arguments: Vec<OsString>, listen: Bound<'_, PyAny>) -> PyResult<String> {
    let ((notices, received), is_cancelled) = (channel(), AtomicBool::new(false));
    let (observer, received) = (ChannelObserver { notices, is_cancelled: &is_cancelled }, Mutex::new(received));
    std::thread::scope(|scope| {
        let job = scope.spawn(move || tb_prune::answer(arguments, &observer));
        let next = || {
            received
                .lock()
                .map_or(Err(RecvTimeoutError::Disconnected), |own| own.recv_timeout(Duration::from_millis(50)))
        };
        let follow = || loop {
            py.check_signals()?;
            match py.detach(next) {
                Ok(notice) => drop(listen.call1(notice)?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return PyResult::Ok(()),
            }
        };
        let followed = follow().inspect_err(|_| is_cancelled.store(true, Ordering::Relaxed));
        let outcome = py.detach(|| job.join()).unwrap_or_else(|_| Err(Error::Internal("a job panicked".into())));
        followed.and_then(|()| outcome.map(|json| json.to_string()).map_err(raise))
    })
}

/// Runs the whole program, and returns its exit status.
#[pyfunction]
pub fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tb_prune::main(arguments))
}
