//! Distillation's text, a round at a time. The first round is the calibration text. The teacher writes each later one,
//! or else it is the next stretch of the job's files.

use super::budget::Budget;
use super::snapshot::Position;
use crate::calibration::{TextSampler, TextSize, TextStream, Windows};
use crate::device::Engine;
use crate::inference::{BatchSampler, Weights};
use crate::types::{Error, Observer, Progress, Result};

/// Where the later rounds come from.
pub enum Supply<'a> {
    Teacher {
        weights: Weights<'a>,
        sampler: &'a TextSampler,
        memory: &'a BatchSampler,
    },
    /// With the seed that orders each round's windows, since neighbours in a file are alike.
    Files(Box<TextStream<'a>>, u64),
}

pub struct Rounds<'a> {
    engine: &'a Engine,
    supply: Supply<'a>,
    /// The largest round.
    most: TextSize,
    observer: &'a dyn Observer,
    /// The text of the present round.
    pub text: Windows,
    /// Whether there is no time left to write any more.
    is_last: bool,
}

impl<'a> Rounds<'a> {
    /// Starts with the round that `at` is in.
    pub fn new(
        engine: &'a Engine,
        supply: Supply<'a>,
        most: TextSize,
        first: &Windows,
        at: &Position,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let mut rounds = Self { engine, supply, most, observer, text: first.clone(), is_last: false };
        if at.round > 0 {
            if let Supply::Files(stream, _) = &mut rounds.supply {
                engine.agreed(stream.skip(at.fresh_tokens.saturating_sub(at.round_tokens)))?;
            }
            rounds.text = rounds.obtain(at.round, at.round_tokens, observer)?;
            if rounds.hash() != at.fresh_hash {
                return Err(Error::Text(
                    "the text has changed since the job began; restore it, or start again with --force".into(),
                ));
            }
        }
        Ok(rounds)
    }

    /// Goes on to the next round, or to the same text again if time is too short for another.
    pub fn advance(&mut self, at: &mut Position, budget: &mut Budget) -> Result<()> {
        let (is_written, began) = (matches!(self.supply, Supply::Teacher { .. }), budget.read_clock(self.engine)?);
        let wanted = budget.next_round(&Position { seconds: began, ..*at }, self.most.tokens, is_written);
        let (round, deadline) = (at.round + 1, budget.deadline(self.observer));
        let window_for_each = self.most.seq_len * u64::from(self.engine.rank().count);
        let tokens = wanted.filter(|_| !self.is_last).map(|tokens| tokens.next_multiple_of(window_for_each));
        let text = match tokens.map(|tokens| self.obtain(round, tokens, &deadline)) {
            // Either the deadline or the user has stopped it.
            Some(Err(Error::Cancelled)) => self.engine.agreed(self.observer.stop_if_cancelled()).map(|()| None)?,
            text => text.transpose()?,
        };
        let ended = budget.read_clock(self.engine)?;
        if let Some(text) = text {
            let round_tokens = text.size().tokens;
            let (fresh_tokens, fresh_seconds) = (at.fresh_tokens + round_tokens, at.fresh_seconds + ended - began);
            *at = Position { round, round_tokens, fresh_tokens, fresh_seconds, fresh_hash: self.hash(), ..*at };
            self.text = text;
        } else {
            self.is_last = true;
        }
        at.done_in_round = 0;
        Ok(())
    }

    /// How often so many tokens go through all of the files, if the text comes from any that have ended.
    pub fn passes(&self, tokens: u64) -> u64 {
        if let Supply::Files(stream, _) = &self.supply { stream.pass_tokens.map_or(0, |all| tokens / all) } else { 0 }
    }

    fn hash(&self) -> u64 {
        if let Supply::Files(stream, _) = &self.supply { stream.hash() } else { 0 }
    }

    /// `observer` may stop the teacher's writing.
    fn obtain(&mut self, round: u64, tokens: u64, observer: &dyn Observer) -> Result<Windows> {
        match &mut self.supply {
            Supply::Files(stream, seed) => {
                Ok(self.engine.agreed(stream.take(tokens))?.shuffled(seed.wrapping_add(round)))
            }
            Supply::Teacher { weights, sampler, memory } => {
                let (size, progress) = (TextSize { tokens, ..self.most }, &mut Progress::unseen(observer));
                Ok(sampler.sample(self.engine, *weights, memory, round, size, progress)?.windows)
            }
        }
    }
}
