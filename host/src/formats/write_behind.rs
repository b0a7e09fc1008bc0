//! Writes to files on another thread, so that a device need not wait for the disk.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use super::cannot_write;
use crate::types::{Error, Result};

/// About a block's tensors.
const QUEUE: usize = 6;
/// After so many bytes the disk is set to work, so that it has little left to do at the end.
const FLUSH_BYTES: usize = 1 << 30;

/// A file's number, a place in it, and the bytes.
type Piece = (usize, u64, Vec<u8>);

pub struct WriteBehind {
    work: Option<(SyncSender<Piece>, JoinHandle<Result<()>>)>,
    written: Receiver<Vec<u8>>,
}

impl WriteBehind {
    pub fn new(files: Vec<(PathBuf, File)>) -> Self {
        let ((queue, pieces), (give_back, written)) = (sync_channel(QUEUE), channel());
        let thread = thread::spawn(move || write_all(&files, pieces, |buffer| drop(give_back.send(buffer))));
        Self { work: Some((queue, thread)), written }
    }

    /// One that has been written, whose pages are mapped already, or else an empty one.
    pub fn buffer(&self) -> Vec<u8> {
        self.written.try_recv().unwrap_or_default()
    }

    /// A failure may be that of an earlier piece.
    pub fn write(&mut self, piece: Piece) -> Result<()> {
        match self.work.as_ref().is_some_and(|(queue, _)| queue.send(piece).is_ok()) {
            true => Ok(()),
            false => self.finish().and(Err(Error::Internal("a write came after the last".into()))),
        }
    }

    /// Waits until every piece is in its file.
    pub fn finish(&mut self) -> Result<()> {
        let Some((queue, thread)) = self.work.take() else { return Ok(()) };
        drop(queue);
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for WriteBehind {
    fn drop(&mut self) {
        // Only a job that has failed already comes here with work left.
        self.finish().ok();
    }
}

fn write_all(files: &[(PathBuf, File)], pieces: Receiver<Piece>, give_back: impl Fn(Vec<u8>)) -> Result<()> {
    thread::scope(|scope| {
        let (wake, calls) = sync_channel::<()>(1);
        let flush = || files.iter().try_for_each(|(path, file)| file.sync_data().map_err(cannot_write(path)));
        let flusher = scope.spawn(move || calls.iter().try_for_each(|()| flush()));
        let mut unflushed = 0;
        for (number, place, bytes) in pieces {
            let (path, file) = &files[number];
            write_at(file, place, &bytes).map_err(cannot_write(path))?;
            unflushed += bytes.len();
            if unflushed > FLUSH_BYTES && wake.try_send(()).is_ok() {
                unflushed = 0;
            }
            give_back(bytes);
        }
        drop(wake);
        flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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
        let error = (0..20).try_for_each(|_| files.write((0, 0, vec![1]))).and_then(|()| files.finish()).unwrap_err();
        assert!(error.to_string().contains("cannot write model: No space"), "{error}");
    }
}
