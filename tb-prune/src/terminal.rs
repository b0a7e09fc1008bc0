//! Logs and progress on stderr, and Ctrl-C.

use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use tb_prune_host::{Error, Event, Level, Observer};

use crate::render;

/// Where there is no terminal to draw on, progress is a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A line with its control characters spelt out, so that a name in a file cannot drive the terminal.
pub fn printable(line: &str) -> String {
    line.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().collect() } else { String::from(letter) })
        .collect()
}

/// In UTC, so that logs from different machines line up.
fn time_of_day() -> String {
    let seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    format!("{:02}:{:02}:{:02}Z", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

struct Stage {
    bar: ProgressBar,
    last_line: Instant,
}

pub struct Terminal {
    lowest: Level,
    stage: Mutex<Option<Stage>>,
}

impl Terminal {
    pub fn new(lowest: Level) -> Self {
        // The first signal lets the job clean up; the second does not wait. Without a handler, both just kill it.
        let _ = ctrlc::set_handler(|| {
            if INTERRUPTED.swap(true, Ordering::Relaxed) {
                std::process::exit(1);
            }
        });
        Self { lowest, stage: Mutex::new(None) }
    }

    fn stage(&self) -> std::sync::MutexGuard<'_, Option<Stage>> {
        self.stage.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Takes the progress bar away.
    pub fn clear(&self) {
        if let Some(stage) = self.stage().take() {
            stage.bar.finish_and_clear();
        }
    }

    pub fn fail(&self, error: &Error) {
        self.clear();
        self.log(Level::Fatal, &format!("error: {error}"));
    }

    fn print(&self, line: &str) {
        let print = || drop(writeln!(std::io::stderr(), "{}", printable(line)));
        self.stage().as_ref().map_or_else(print, |stage| stage.bar.suspend(print));
    }

    fn log(&self, level: Level, message: &str) {
        if level >= self.lowest {
            self.print(&format!("{} {:5} {message}", time_of_day(), level.to_string().to_uppercase()));
        }
    }

    fn show_progress(&self, name: &str, done: u64, total: u64) {
        if done == 0 {
            self.clear();
            let style = ProgressStyle::with_template("{msg:16} {wide_bar} {percent:>3}%  {eta} left");
            let bar = ProgressBar::new(total)
                .with_message(name.to_owned())
                .with_style(style.unwrap_or(ProgressStyle::default_bar()));
            *self.stage() = Some(Stage { bar, last_line: Instant::now() });
        }
        let time_left = self.stage().as_mut().and_then(|stage| {
            stage.bar.set_position(done);
            let is_due = !std::io::stderr().is_terminal() && stage.last_line.elapsed() > LINE_INTERVAL;
            is_due.then(|| {
                stage.last_line = Instant::now();
                HumanDuration(stage.bar.eta())
            })
        });
        if let Some(time_left) = time_left {
            self.log(Level::Info, &format!("{name}: {}%, {time_left} left", 100 * done / total.max(1)));
        }
    }
}

impl Observer for Terminal {
    fn notify(&self, event: Event<'_>) {
        match event {
            Event::Planned(plan) => render::plan(plan).iter().for_each(|line| self.log(Level::Info, line)),
            Event::Progress { stage, done, total, .. } if self.lowest <= Level::Info => {
                self.show_progress(stage, done, total)
            }
            Event::Message(level, message) => self.log(level, message),
            _ => {}
        }
    }

    fn is_cancelled(&self) -> bool {
        INTERRUPTED.load(Ordering::Relaxed)
    }
}
