//! The thread that runs the model. It never waits for a client.

use std::sync::Weak;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::GRACE;
use super::metrics::Metrics;
use crate::inference::{Request, Runner, Token};
use crate::types::{Level, Observer, Result};

/// How often an idle server asks whether it is to stop.
const POLL: Duration = Duration::from_millis(100);

/// The sequences of one request, which join the queue together.
pub type Job = Vec<(Request, Client)>;

/// Where one sequence's tokens go.
pub struct Client {
    /// Its place among the request's choices.
    pub choice: usize,
    /// It never holds more than the request's `max_tokens`, so it needs no bound of its own.
    pub tokens: UnboundedSender<(usize, Result<Token>)>,
    /// Lives while more tokens are wanted.
    pub interest: Weak<()>,
    /// Its place in the batch or the queue, which is free again however slowly the answer is read.
    pub place: Option<OwnedSemaphorePermit>,
    /// The time of its last token, or of the request.
    pub since: Instant,
    pub has_begun: bool,
}

/// Runs jobs until the observer cancels and all are done. Dropping `stop` makes the server take no more.
pub fn run(
    mut runner: Runner<Client>,
    inbox: Receiver<Job>,
    metrics: &Metrics,
    stop: oneshot::Sender<()>,
    observer: &dyn Observer,
) -> Result<()> {
    let (mut stop, mut last_work) = (Some(stop), Instant::now());
    loop {
        if observer.is_cancelled() && stop.take().is_some() {
            observer.say(Level::Info, "stopping once the open requests are answered; a second signal does not wait");
            last_work = Instant::now();
        }
        let first = match runner.is_busy() {
            true => None,
            false if stop.is_none() && last_work.elapsed() > GRACE => return Ok(()),
            false => match inbox.recv_timeout(POLL) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                received => received.ok(),
            },
        };
        for (request, client) in first.into_iter().chain(inbox.try_iter()).flatten() {
            metrics.prompt_tokens.inc_by(request.prompt.len() as u64);
            runner.submit(request, client)?;
        }
        runner.cancel(|client| client.interest.strong_count() == 0);
        if runner.is_busy() {
            metrics.show(runner.load());
            runner.step(|client, token| {
                let waits = if client.has_begun { &metrics.next_token_seconds } else { &metrics.first_token_seconds };
                waits.observe(client.since.elapsed().as_secs_f64());
                metrics.written_tokens.inc();
                (client.since, client.has_begun) = (Instant::now(), true);
                // A client that has its last token may send its next request at once, and must find the place free.
                client.place.take_if(|_| !token.as_ref().is_ok_and(|token| token.finish.is_none()));
                // A client that has gone is dropped before the next step.
                client.tokens.send((client.choice, token)).ok();
                Ok(())
            })?;
            last_work = Instant::now();
        }
        metrics.show(runner.load());
    }
}
