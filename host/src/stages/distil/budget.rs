//! How long distillation goes on, and how much text each round can afford.

use std::time::Instant;

use super::snapshot::Position;
use crate::device::Engine;
use crate::types::{Event, Observer, Result, TuningSettings};

/// What writing a token is taken to cost before any has been timed, as a multiple of training on it.
const ASSUMED_WRITING_COST: f64 = 3.0;
/// The share of the time left after which writing a round is given up.
const WRITING_SHARE: f64 = 0.85;

/// A number of tokens, or else of minutes, and the clock.
#[derive(Clone, Copy)]
pub struct Budget {
    settings: TuningSettings,
    started: Instant,
    /// The seconds that an earlier job has used.
    earlier: f64,
    /// The last reading of the clock.
    seconds: f64,
}

impl Budget {
    pub fn start(settings: TuningSettings, earlier: f64) -> Self {
        Self { settings, started: Instant::now(), earlier, seconds: earlier }
    }

    fn now(&self) -> f64 {
        self.earlier + self.started.elapsed().as_secs_f64()
    }

    /// Takes a new reading. All ranks take that of rank 0, since it decides their steps.
    pub fn read_clock(&mut self, engine: &Engine) -> Result<f64> {
        self.seconds = engine.gather(&[self.now()])?[0];
        Ok(self.seconds)
    }

    /// The share that is used once so many tokens are done.
    pub fn share_done(&self, tokens: u64) -> f64 {
        let TuningSettings { distill_tokens, minutes, .. } = self.settings;
        distill_tokens.map_or(self.seconds / 60.0 / minutes, |all| tokens as f64 / all as f64)
    }

    /// The seconds that are left once so many tokens are done, at the pace so far.
    pub fn seconds_left(&self, tokens: u64) -> f64 {
        self.seconds / self.share_done(tokens) - self.seconds
    }

    /// The tokens of the whole run, at the pace at which so many were done.
    pub fn expected_tokens(&self, tokens: u64) -> f64 {
        self.settings.distill_tokens.map_or(tokens as f64 / self.share_done(tokens), |all| all as f64)
    }

    /// The tokens of the round after `at`, up to `most`: as many as the rest of the budget allows at the pace so far.
    ///
    /// Writing takes a step for each token of a document however few the documents are. So if time is left for only a
    /// small round, there is none, and the last round's text is used again.
    pub fn next_round(&self, at: &Position, most: u64, is_written: bool) -> Option<u64> {
        match self.settings.distill_tokens {
            Some(all) => Some(all.saturating_sub(at.tokens).min(most)),
            None if !is_written => Some(most),
            None => {
                let training = (at.seconds - at.fresh_seconds) / at.tokens as f64;
                let writing = match at.fresh_tokens {
                    0 => ASSUMED_WRITING_COST * training,
                    tokens => at.fresh_seconds / tokens as f64,
                };
                let affordable = ((60.0 * self.settings.minutes - at.seconds) / (training + writing)) as u64;
                (affordable >= (at.round_tokens / 4).max(most / 16).max(1)).then_some(affordable.min(most))
            }
        }
    }

    /// An observer that also cancels once writing has taken nearly all of the time that is left now.
    pub fn deadline<'a>(&self, observer: &'a dyn Observer) -> Deadline<'a> {
        let (now, TuningSettings { distill_tokens, minutes, .. }) = (self.seconds, self.settings);
        let seconds = distill_tokens.map_or(now + WRITING_SHARE * (60.0 * minutes - now), |_| f64::INFINITY);
        Deadline { observer, budget: *self, seconds }
    }
}

pub struct Deadline<'a> {
    observer: &'a dyn Observer,
    budget: Budget,
    seconds: f64,
}

impl Observer for Deadline<'_> {
    fn notify(&self, event: Event<'_>) {
        self.observer.notify(event);
    }

    fn is_cancelled(&self) -> bool {
        self.observer.is_cancelled() || self.budget.now() >= self.seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Silent;

    const MOST: u64 = 1_000_000;

    fn minutes(minutes: f64, used: f64) -> Budget {
        Budget::start(TuningSettings { minutes, ..TuningSettings::default() }, used)
    }

    #[test]
    fn a_round_leaves_the_time_to_write_it_and_to_train_on_it() {
        // Training has taken 10 s for 250,000 tokens, and 80 s are left.
        let first = Position { tokens: 250_000, seconds: 10.0, ..Position::default() };
        let next = |budget: Budget, at| budget.next_round(&at, MOST, true).map(|tokens| (tokens + 500) / 1000);
        assert_eq!(next(minutes(1.5, 0.0), first), Some(500));
        // Writing has since turned out to cost as much as training, and 40 s are left.
        let (tokens, fresh_tokens) = (750_000, 500_000);
        let second =
            Position { tokens, seconds: 50.0, round_tokens: fresh_tokens, fresh_tokens, fresh_seconds: 20.0, ..first };
        assert_eq!(
            [1.5, 60.0, 0.95, 0.5].map(|limit| next(minutes(limit, 0.0), second)),
            [Some(500), Some(1000), None, None]
        );
        assert_eq!(minutes(0.95, 0.0).next_round(&second, MOST, false), Some(MOST));
    }

    #[test]
    fn either_kind_of_budget_extrapolates_its_pace() {
        let tokens = TuningSettings { distill_tokens: Some(4000), ..TuningSettings::default() };
        for budget in [minutes(2.0, 30.0), Budget::start(tokens, 30.0)] {
            assert_eq!([budget.seconds_left(1000), budget.expected_tokens(1000)], [90.0, 4000.0]);
        }
    }

    #[test]
    fn only_a_budget_of_time_cuts_writing_short() {
        let tokens = TuningSettings { distill_tokens: Some(100), minutes: 1.0, ..TuningSettings::default() };
        let budgets = [minutes(1.0, 60.0), minutes(1e5, 60.0), Budget::start(tokens, 60.0)];
        assert_eq!(budgets.map(|budget| budget.deadline(&Silent).is_cancelled()), [true, false, false]);
    }
}
