//! Writes to files on another thread, so that a device need not wait for the disk.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use super::{cannot_write, replace_file};
use crate::types::{Error, Result};

/// The queue holds about as many tensors as a transformer block has.
const QUEUE: usize = 8;
/// The files are synced each time this many bytes are written, so that the last sync has little left to do.
const FLUSH_BYTES: usize = 1 << 30;

/// The path and contents of a small file that records progress. It is written only after earlier writes are synced.
type Mark = (PathBuf, Vec<u8>);

pub enum Task {
    /// Holds the index of a file, an offset in it, and the bytes to write there.
    Write(usize, u64, Vec<u8>),
    Mark(Mark),
}

/// A queue of writes. One thread performs them, and another syncs the files to disk.
pub struct WriteBehind {
    writer: Option<(SyncSender<Task>, JoinHandle<Result<()>>)>,
    flusher: Option<JoinHandle<Result<()>>>,
    used: Receiver<Vec<u8>>,
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl WriteBehind {
    /// The most buffers that exist at once: those in the queue, one that is being written and one that is being filled.
    pub const MOST_BUFFERS: usize = QUEUE + 2;

    pub(super) fn new(files: Vec<(PathBuf, File)>) -> Self {
        let ((queue, tasks), (give_back, used), (wake, calls)) = (sync_channel(QUEUE), channel(), channel());
        let files = Arc::new(files);
        let shared = files.clone();
        let flusher = Some(thread::spawn(move || flush_all(&shared, calls)));
        Self { writer: Some((queue, thread::spawn(move || write_all(&files, tasks, give_back, wake)))), flusher, used }
    }

    /// Returns the buffer of a finished write, whose pages are already faulted in, or else an empty buffer.
    pub(super) fn buffer(&self) -> Vec<u8> {
        self.used.try_recv().unwrap_or_default()
    }

    /// Queues a task. An error may come from an earlier task.
    pub(super) fn push(&mut self, task: Task) -> Result<()> {
        match self.writer.as_ref().is_some_and(|(queue, _)| queue.send(task).is_ok()) {
            true => Ok(()),
            false => self.flushed().and(Err(Error::Internal("a write came after the last".into()))),
        }
    }

    /// Waits until everything can be read from the files.
    pub(super) fn written(&mut self) -> Result<()> {
        let Some((queue, thread)) = self.writer.take() else { return Ok(()) };
        drop(queue);
        self.used.try_iter().for_each(drop);
        join(thread)
    }

    /// Waits until everything is on disk.
    pub fn flushed(&mut self) -> Result<()> {
        let written = self.written();
        written.and(self.flusher.take().map_or(Ok(()), join))
    }
}

impl Drop for WriteBehind {
    fn drop(&mut self) {
        // Only a job that has failed already comes here with work left.
        self.flushed().ok();
    }
}

fn write_all(
    files: &[(PathBuf, File)],
    tasks: Receiver<Task>,
    give_back: Sender<Vec<u8>>,
    wake: Sender<Option<Mark>>,
) -> Result<()> {
    let mut unflushed = 0;
    for task in tasks {
        let mark = match task {
            Task::Mark(mark) => Some(mark),
            Task::Write(number, place, bytes) => {
                write_at(&files[number].1, place, &bytes).map_err(cannot_write(&files[number].0))?;
                unflushed += bytes.len();
                give_back.send(bytes).ok();
                None
            }
        };
        if mark.is_some() || unflushed > FLUSH_BYTES {
            unflushed = 0;
            // If the syncing thread has failed, joining it reports the error.
            if wake.send(mark).is_err() {
                break;
            }
        }
    }
    wake.send(None).ok();
    Ok(())
}

fn flush_all(files: &[(PathBuf, File)], calls: Receiver<Option<Mark>>) -> Result<()> {
    calls.iter().try_for_each(|first| {
        let newest = calls.try_iter().flatten().last().or(first);
        files.iter().try_for_each(|(path, file)| file.sync_data().map_err(cannot_write(path)))?;
        newest.map_or(Ok(()), |(path, bytes)| {
            replace_file(&path, |file| file.write_all(&bytes).map_err(cannot_write(&path)))
        })
    })
}

fn write_at(mut file: &File, place: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(place))?;
    file.write_all(bytes)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_reported_with_the_files_name() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let mut files = WriteBehind::new(vec![("model".into(), full)]);
        let error = (0..20)
            .try_for_each(|_| files.push(Task::Write(0, 0, vec![1])))
            .and_then(|()| files.written())
            .unwrap_err();
        assert!(error.to_string().contains("cannot write model: No space"), "{error}");
    }
}
