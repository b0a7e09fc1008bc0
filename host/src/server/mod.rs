//! An OpenAI-compatible HTTP server in front of a [`Runner`](crate::inference::Runner). It has no model logic.
//!
//! One thread runs the model. Tokio's threads parse, tokenize and write, and reach it through channels that never block.

mod error;
mod metrics;
mod stop_strings;

mod fields;

mod parameters;

mod worker;

mod choice;

mod reply;

mod routes;

use std::time::Duration;

use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

pub use self::parameters::Served;
use crate::inference::Runner;
use crate::types::{Error, Event, Observer, Result};

/// How long clients have to read their answers, once a server that is stopping has finished all of them.
const GRACE: Duration = Duration::from_secs(5);

/// Who may send how much.
pub struct Access<'a> {
    pub api_key: Option<&'a str>,
    /// The most sequences that run or wait.
    pub sequences: usize,
}

/// Answers requests on a listening socket. When the observer cancels, it finishes those that it has taken, and returns.
pub fn run(
    listener: std::net::TcpListener,
    mut runner: Runner<worker::Client>,
    served: Served,
    access: Access,
    observer: &dyn Observer,
) -> Result<()> {
    let failed = |error| Error::Output(format!("cannot start the server: {error}"));
    // Each thread that tokenizes keeps memory of its own, and more of them than cores would gain nothing.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(rayon::current_num_threads().clamp(2, 4))
        .enable_all()
        .build()
        .map_err(failed)?;
    let url = format!("http://{}", listener.local_addr().map_err(failed)?);
    let listener = {
        let _context = runtime.enter();
        listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)).map_err(failed)?
    };
    let (metrics, (jobs, inbox), (stop, stopped)) =
        (metrics::Metrics::new(served.pages), std::sync::mpsc::channel(), oneshot::channel::<()>());
    let router = routes::router(served, access, jobs, metrics.clone());
    // Nagle's algorithm would hold a token back until the last one is acknowledged.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let server =
        runtime.spawn(axum::serve(listener, router).with_graceful_shutdown(async { _ = stopped.await }).into_future());
    observer.notify(Event::Listening(&url));
    // A token is sent as soon as it exists, and a request joins the very next step.
    runner.runs_ahead = false;
    let outcome = worker::run(runner, inbox, &metrics, stop, observer);
    let grace = if outcome.is_ok() { Duration::ZERO } else { GRACE };
    runtime.block_on(async { tokio::time::timeout(grace, server).await.ok() });
    runtime.shutdown_background();
    outcome
}
