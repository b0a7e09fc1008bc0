//! How the ranks of a job find each other, and notice that one has died.
//!
//! Each rank has a small file in the job's hidden folder, which a thread of its own rewrites several times a second. Rank 0
//! reads all the others, and they read only its. NCCL carries the data, but it waits for ever for a rank that is gone.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::{Control, Engine, Transport};
use crate::formats::cannot_write;
use crate::types::{Error, Observer, Rank, Result};

const BEAT: Duration = Duration::from_millis(200);
/// A rank is dead after so many beats without one of its own. They are counted, not timed, so that all ranks may be
/// suspended together.
const SILENT_BEATS: u32 = 100;
/// A file that has gone counts as so many of them.
const BEATS_OF_MISSING: u32 = 10;
/// How long a rank waits for the others to start, which may have a model to download.
const JOINING_BEATS: u32 = 3000;

/// What a rank's file says.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Heartbeat {
    beat: u64,
    /// A hash of its job.
    job: String,
    /// The transport's id, which rank 0 gives once all ranks are there.
    id: Option<Vec<u8>>,
    /// Why the job cannot go on.
    failure: Option<String>,
}

impl Heartbeat {
    fn read(path: &Path) -> std::io::Result<Self> {
        // The file is never truncated, so it may end with the rest of a longer beat.
        Ok(Self::deserialize(&mut serde_json::Deserializer::from_slice(&std::fs::read(path)?))?)
    }
}

/// What a rank and its watchdog share.
#[derive(Default)]
struct Known {
    own: Heartbeat,
    /// The ranks that it watches, each with its last heartbeat if it has come, and the beats since that.
    others: Vec<(u32, Option<Heartbeat>, u32)>,
    connection: Option<Arc<dyn Control>>,
}

impl Known {
    /// Reads the files of the others, and gives the first reason to stop.
    fn listen(&mut self, folder: &Path) -> Option<String> {
        for (index, last, silence) in &mut self.others {
            match Heartbeat::read(&folder.join(index.to_string())) {
                Ok(beat) if last.as_ref() != Some(&beat) => (*last, *silence) = (Some(beat), 0),
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => *silence += BEATS_OF_MISSING,
                _ => *silence += 1,
            }
            match last {
                Some(Heartbeat { failure: Some(failure), .. }) => return Some(failure.clone()),
                Some(beat) if beat.job != self.own.job => {
                    return Some("the ranks differ in their commands, their files or their kinds of GPU".into());
                }
                Some(_) if *silence >= SILENT_BEATS => {
                    return Some(format!("rank {index} has died or cannot be reached"));
                }
                _ => {}
            }
        }
        None
    }
}

/// One rank's place in a team. Its watchdog runs until it is dropped.
pub struct Team {
    rank: Rank,
    path: PathBuf,
    known: Arc<Mutex<Known>>,
    watchdog: Option<(Sender<()>, JoinHandle<()>)>,
}

fn lock(known: &Mutex<Known>) -> MutexGuard<'_, Known> {
    known.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It creates nothing, so rank 0 can remove the folder at any time. A failure shows as silence.
fn publish(path: &Path, beat: &Heartbeat) {
    File::options().write(true).open(path).and_then(|mut file| file.write_all(&serde_json::to_vec(beat)?)).ok();
}

impl Team {
    /// Waits for the other ranks of the job with this hash, and joins the engine to them. Rank 0 must have the lock of
    /// the hidden folder.
    pub fn join(
        engine: &mut Engine,
        (rank, transport): (Rank, &dyn Transport),
        workplace: &Path,
        job: String,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let folder = workplace.join("ranks");
        if rank.index == 0 {
            std::fs::remove_dir_all(&folder).ok();
            std::fs::create_dir(&folder).map_err(cannot_write(&folder))?;
        } else {
            // A file that an earlier job has left never changes.
            let read = || Heartbeat::read(&folder.join("0")).ok();
            let stale = read();
            wait(observer, || Ok(read().filter(|now| stale.as_ref() != Some(now)).map(drop).ok_or(0)))?;
        }
        let team = Self::start(rank, folder, job)?;
        team.connect(engine, transport, observer).map_err(|error| team.fail(error, observer)).map(|()| team)
    }

    fn start(rank: Rank, folder: PathBuf, job: String) -> Result<Self> {
        let path = folder.join(rank.index.to_string());
        File::create_new(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => Error::Output(format!(
                "another process is rank {} of a job for this output; wait for it, or choose another --output",
                rank.index
            )),
            _ => cannot_write(&path)(error),
        })?;
        let watched = if rank.index == 0 { 1..rank.count } else { 0..1 };
        let others = watched.map(|index| (index, None, 0)).collect();
        let known = Known { own: Heartbeat { job, ..Heartbeat::default() }, others, connection: None };
        let (known, (stop, stopped)) = (Arc::new(Mutex::new(known)), channel());
        let (shared, own_path) = (known.clone(), path.clone());
        let thread = std::thread::spawn(move || {
            loop {
                beat(&shared, &folder, &own_path);
                if stopped.recv_timeout(BEAT) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        });
        Ok(Self { rank, path, known, watchdog: Some((stop, thread)) })
    }

    fn connect(&self, engine: &mut Engine, transport: &dyn Transport, observer: &dyn Observer) -> Result<()> {
        let id = wait(observer, || {
            let mut known = lock(&self.known);
            known.own.failure.clone().map_or(Ok(()), |failure| Err(Error::Device(failure)))?;
            if let Some((missing, ..)) = known.others.iter().find(|(_, last, _)| last.is_none()) {
                return Ok(Err(*missing));
            }
            if self.rank.index == 0 {
                return Ok(Ok(known.own.id.insert(transport.new_id()?).clone()));
            }
            Ok(known.others[0].1.as_ref().and_then(|first| first.id.clone()).ok_or(0))
        })?;
        let communicator = transport.connect(&id, self.rank)?;
        lock(&self.known).connection = Some(communicator.control());
        engine.join(self.rank, communicator);
        Ok(())
    }

    /// Tells the other ranks of this one's error, and ends the connection. Gives the error that came first.
    pub fn fail(&self, error: Error, observer: &dyn Observer) -> Error {
        let mut known = lock(&self.known);
        let earlier = known.own.failure.clone().or_else(|| known.listen(self.path.parent()?));
        let own = match &error {
            Error::Cancelled => format!("rank {} was stopped", self.rank.index),
            _ => format!("rank {} failed: {error}", self.rank.index),
        };
        known.own.failure = earlier.clone().or(Some(own));
        publish(&self.path, &known.own);
        known.connection.iter().for_each(|connection| connection.abort());
        match earlier {
            _ if observer.is_cancelled() || matches!(error, Error::Cancelled) => Error::Cancelled,
            // What a broken connection causes is always a device's error.
            Some(failure) if matches!(error, Error::Device(_)) => Error::Device(failure),
            _ => error,
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.watchdog.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

/// One turn of the watchdog.
fn beat(known: &Mutex<Known>, folder: &Path, path: &Path) {
    let mut known = lock(known);
    if known.own.failure.is_none() {
        let fault = known.listen(folder);
        known.own.failure = fault.or_else(|| Some(known.connection.as_ref()?.check().err()?.to_string()));
    }
    known.own.beat += 1;
    publish(path, &known.own);
    if known.own.failure.is_some() {
        known.connection.iter().for_each(|connection| connection.abort());
    }
}

/// Asks until the answer is a value, and not the index of a rank to wait for.
fn wait<T>(observer: &dyn Observer, mut ask: impl FnMut() -> Result<Result<T, u32>>) -> Result<T> {
    let mut missing = 0;
    for _ in 0..JOINING_BEATS {
        match ask()? {
            Ok(value) => return Ok(value),
            Err(index) => missing = index,
        }
        observer.stop_if_cancelled()?;
        std::thread::sleep(BEAT);
    }
    Err(Error::Device(format!(
        "rank {missing} has not joined in ten minutes; see its log, and check that all machines share the output's folder"
    )))
}
