//! How many tokens each of distillation's steps has.
//!
//! A narrow model's usual batch leaves much of a GPU idle. As the loss falls, the gradient's noise grows beside its mean, so
//! that a larger batch learns nearly as much from each token. A run against the clock therefore doubles its batch.

use super::snapshot::Position;
use crate::calibration::TextSize;

/// The windows in a usual step of one rank, and those of each of several.
const WINDOWS_IN_STEP: [u64; 2] = [4, 2];
/// The batch doubles once the tokens so far would fill this many usual ones, and again at four times that.
const STEPS_TO_DOUBLE: u64 = 256;
const MOST_DOUBLINGS: u32 = 2;
/// With about so many tokens times the hidden size, a batch's GEMMs fill a GPU.
const MOST_VALUES: u64 = 20 << 20;

/// Its sizes are tokens of all ranks together.
#[derive(Clone, Copy)]
pub struct BatchSchedule {
    pub usual: u64,
    doublings: u32,
}

impl BatchSchedule {
    /// The usual batch throughout, given the first round of text.
    pub fn constant(text: TextSize, ranks: u64) -> Self {
        let of_a_rank = (WINDOWS_IN_STEP[usize::from(ranks > 1)] * text.seq_len).min(text.tokens / ranks);
        Self { usual: of_a_rank * ranks, doublings: 0 }
    }

    /// The schedules that double this batch and suit a model of this width, the fastest first.
    pub fn growing(self, hidden_size: u64) -> impl Iterator<Item = Self> {
        let all = (1..=MOST_DOUBLINGS).rev().map(move |doublings| Self { doublings, ..self });
        all.filter(move |own| own.largest().saturating_mul(hidden_size) <= MOST_VALUES)
    }

    pub fn largest(self) -> u64 {
        self.usual << self.doublings
    }

    /// The batch that follows `at` in its round, if any of that is left.
    pub fn next<'a>(self, round: &'a [u32], at: &Position) -> Option<&'a [u32]> {
        let periods = at.tokens / (STEPS_TO_DOUBLE * self.usual);
        let doublings = periods.checked_ilog(4).map_or(0, |fourfolds| fourfolds + 1).min(self.doublings);
        round.get(at.done_in_round as usize..)?.chunks((self.usual << doublings) as usize).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: TextSize = TextSize { tokens: 128 * 2048, seq_len: 2048 };

    #[test]
    fn two_ranks_have_the_batch_of_one() {
        assert_eq!([1, 2, 3].map(|ranks| BatchSchedule::constant(TEXT, ranks).largest() / 2048), [4, 4, 6]);
        assert_eq!(BatchSchedule::constant(TextSize { tokens: 2048, ..TEXT }, 1).largest(), 2048);
    }

    #[test]
    fn a_narrower_model_may_double_more_often() {
        let windows =
            |width| Vec::from_iter(BatchSchedule::constant(TEXT, 1).growing(width).map(|own| own.largest() / 2048));
        assert_eq!([576, 960, 2048].map(windows), [vec![16, 8], vec![8], vec![]]);
    }

    #[test]
    fn the_batch_follows_the_tokens_so_far_and_ends_with_its_round() {
        let (usual, round) = (BatchSchedule { usual: 2, doublings: 0 }, Vec::from_iter(0..20));
        let next = |schedule: BatchSchedule, tokens, done_in_round| {
            schedule.next(&round, &Position { tokens, done_in_round, ..Position::default() })
        };
        let growing = BatchSchedule { doublings: 2, ..usual };
        assert_eq!(
            [511, 512, 2047, 2048, 1 << 40].map(|so_far| next(growing, so_far, 0).unwrap().len()),
            [2, 4, 4, 8, 8]
        );
        assert_eq!(next(usual, 1 << 40, 3), Some(&[3, 4][..]));
        assert_eq!([18, 20, 21].map(|done| next(growing, 2048, done)), [Some(&[18, 19][..]), None, None]);
    }
}
