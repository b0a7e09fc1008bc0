//! Waiting for the hub, and for how long. Every wait ends at once when the job is cancelled.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use reqwest::blocking::Response;

use super::client::header;
use crate::types::{Observer, Result};

/// How often a wait checks whether the job is cancelled.
const POLL: Duration = Duration::from_millis(50);
/// The hub counts requests in windows of five minutes, so it never needs a longer pause.
const LONGEST_PAUSE: Duration = Duration::from_secs(301);

pub fn pause(length: Duration, observer: &dyn Observer) -> Result<()> {
    let start = Instant::now();
    while let Some(left) = length.checked_sub(start.elapsed()) {
        observer.stop_if_cancelled()?;
        std::thread::sleep(left.min(POLL));
    }
    Ok(())
}

/// Runs blocking network calls on a thread of their own, so that a silent server cannot delay a cancellation.
pub struct Background<T>(Receiver<T>);

impl<T: Send + 'static> Background<T> {
    /// The thread stops at its next item once this is dropped.
    pub fn start(mut items: impl Iterator<Item = T> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::sync_channel(4);
        std::thread::spawn(move || items.try_for_each(|item| sender.send(item).ok()));
        Self(receiver)
    }

    /// Returns `None` after the last item.
    pub fn next(&self, observer: &dyn Observer) -> Result<Option<T>> {
        loop {
            observer.stop_if_cancelled()?;
            match self.0.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                item => return Ok(item.ok()),
            }
        }
    }
}

/// The pause that a refusal asks for, in its `RateLimit` or its `Retry-After` header.
pub fn requested_pause(response: &Response) -> Option<Duration> {
    // The hub sends `RateLimit` with every response, so it counts only where it is the reason for the refusal.
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429).and_then(quota_reset);
    let retry_after = || {
        let value = header(response, "retry-after")?.trim();
        value.parse().ok().map(Duration::from_secs).or_else(|| {
            // A date is by the server's clock, which may differ from this machine's.
            let now = header(response, "date").and_then(|date| httpdate::parse_http_date(date).ok());
            let then = httpdate::parse_http_date(value).ok()?;
            Some(then.duration_since(now.unwrap_or_else(SystemTime::now)).unwrap_or_default())
        })
    };
    limit.or_else(retry_after).map(|pause| pause.min(LONGEST_PAUSE))
}

/// Reads a list such as `"resolvers";r=0;t=55`, where `r` counts the requests that remain and `t` the seconds until
/// the quota is reset. A second is added because `t` is rounded.
fn quota_reset(header: &str) -> Option<Duration> {
    let number = |quota: &str, name: &str| {
        let mut parameters = quota.split(';').filter_map(|parameter| parameter.split_once('='));
        parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
    };
    let used_up = header.split(',').filter(|quota| number(quota, "r") == Some(0));
    used_up.filter_map(|quota| number(quota, "t")).max().map(|seconds| Duration::from_secs(seconds.saturating_add(1)))
}
