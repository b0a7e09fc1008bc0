//! Packs sampled documents into windows that resemble those of real text.

use fastrand::Rng;

use super::windows::{TextSize, Windows};

/// What a round of own text is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    /// Calibration, tuning and the held-out windows.
    First,
    /// Distillation, where writing competes with learning for the time.
    Later,
}

impl Round {
    /// Each token of a longer document reads more KV cache.
    pub(super) fn document_tokens(self) -> u64 {
        if self == Self::First { 512 } else { 256 }
    }
}

/// Joins documents of one length, with the end token between them, and cuts them into windows.
pub(super) fn pack(documents: &[Vec<u32>], size: TextSize, end: Option<u32>, round: Round, mut rng: Rng) -> Windows {
    let (mut tokens, length) = (Vec::<u32>::new(), documents.first().map_or(0, Vec::len));
    for document in documents {
        if let Some((last, end)) = tokens.last_mut().zip(end).filter(|&(_, end)| document[0] != end) {
            *last = end;
        }
        tokens.extend(document);
    }
    tokens.truncate(size.tokens as usize);
    for (number, window) in tokens.chunks_mut(size.seq_len as usize).enumerate() {
        if round == Round::Later && number % 2 == 1 && window.len() > length {
            interleave(window, length, end);
        }
        // Three windows in four open in mid-document, as those of real text do. A model tuned only on windows that
        // open with its start token breaks on any other.
        if number % 4 != 0 {
            window.rotate_left(rng.usize(..window.len()));
        }
    }
    Windows { tokens, seq_len: size.seq_len }
}

/// Puts the first halves of a window's documents before all their second halves, so that short documents too make a model
/// attend far back. The end tokens between them would tell it not to, and give way to a repeat of the window's start.
fn interleave(window: &mut [u32], length: usize, end: Option<u32>) {
    let mut halves = [Vec::new(), Vec::new()];
    for (at, &token) in (0..length).cycle().zip(&*window) {
        if Some(token) != end || (1..length - 1).contains(&at) {
            halves[2 * at / length].push(token);
        }
    }
    window.iter_mut().zip(halves.concat().into_iter().cycle()).for_each(|(place, token)| *place = token);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaving_drops_only_the_end_tokens_between_documents() {
        let mut window = [0, 11, 12, 13, 14, 0, 21, 22, 0, 24, 25, 26];
        interleave(&mut window, 6, Some(0));
        assert_eq!(window, [11, 12, 21, 22, 0, 13, 14, 24, 25, 26, 11, 12]);
    }

    #[test]
    fn only_every_other_window_of_a_later_round_is_interleaved() {
        let documents = Vec::from_iter((0..8).map(|number| Vec::from_iter(4 * number..4 * number + 4)));
        let jumps = |round, seq_len| {
            let windows = pack(&documents, TextSize { tokens: 32, seq_len }, None, round, Rng::with_seed(0));
            // A window is read as a ring, which its rotation leaves as it is.
            let in_ring =
                |own: &[u32]| own.iter().zip(own.iter().cycle().skip(1)).filter(|&(a, b)| a + 1 != *b).count();
            Vec::from_iter(windows.iter().map(in_ring))
        };
        assert_eq!([jumps(Round::First, 8), jumps(Round::Later, 8)], [[1, 1, 1, 1], [1, 4, 1, 4]]);
        assert_eq!(jumps(Round::Later, 4), [1; 8]);
    }
}
